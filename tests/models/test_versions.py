"""The pool on each version of vLLM. vllm_flags.json holds what their wheels' own argument parsers take."""

import pytest

from pool.control.resolver import CannotPlaceError
from pool.domain.deployment import Served
from pool.domain.descriptions import vllm_warnings
from pool.domain.vllm_build import UNASKED, Build
from pool.domain.vllm_versions import SHARED_CACHE
from pool.engines.vllm.families import FAMILIES
from pool.node import vllm_inquiry
from router.protocol import Software
from tests.models import folders
from tests.models.vllm_releases import command_lines, parser_of, releases, write_command

each_version = pytest.mark.parametrize("version", ["0.19.1", "0.24.0", "0.25.0", "0.27.1", "0.36.0"])


def build_of(version):
    return Build.parse(version, parser_of(version).format_help())


@pytest.fixture
def spec_on(tmp_path):
    def spec_on(version, keys="", architecture="LlamaForCausalLM"):
        folder = tmp_path / architecture
        folder.exists() or folders.write(folder, architecture)
        return folders.spec_of(folder, f'vllm = "{write_command(tmp_path / "vllm", version)}"\n{keys}')

    return spec_on


@each_version
@pytest.mark.parametrize("has_help", [True, False])
def test_the_shipped_catalog_passes_the_parser_of_each_version(version, has_help):
    release, lines = releases()[version], command_lines(build_of(version) if has_help else Build(version))
    parsed = [parser_of(version).parse_args(line) for line in lines]
    assert len(parsed) == 8
    assert [it.tool_call_parser for it in parsed[:5]] == ["openai", "llama3_json", "hermes", "mistral", "llama3_json"]
    assert {it.tool_call_parser for it in parsed} <= {None, *release["tool_parsers"].split()}
    assert {it.reasoning_parser for it in parsed} <= {None, *release["reasoning_parsers"].split()}
    for flag in ("--enable-per-request-metrics", "--enable-prompt-token-ids"):
        assert (flag in lines[0]) == (flag in release["flags"]["0"].split())


def test_the_command_line_for_a_recent_vllm_would_not_pass_the_oldest():
    with pytest.raises(SystemExit):
        parser_of("0.19.1").parse_args(command_lines(UNASKED)[0])


@each_version
def test_a_family_whose_tool_parser_a_version_has_also_finds_its_reasoning_parser(version):
    known, build = {None, *releases()[version]["reasoning_parsers"].split()}, build_of(version)
    kept = [it for it in FAMILIES if not it.tool_parser or build.has_tool_parser(it.tool_parser)]
    assert {it.reasoning_parser for it in kept} <= known


@each_version
def test_a_version_says_what_it_lacks_and_above_all_whether_keys_share_its_cache(spec_on, version):
    spec = spec_on(version)
    warnings = " ".join(vllm_warnings(spec))
    assert spec.vllm_version == f"{version}+rocm721"
    assert (SHARED_CACHE in warnings, bool(warnings)) == (version < "0.27",) * 2
    assert ("is an estimate" in warnings) == (spec.flag("--enable-per-request-metrics") is None)


def test_without_a_prefix_cache_no_isolation_is_lost(spec_on):
    assert SHARED_CACHE not in str(vllm_warnings(spec_on("0.25.0", 'vllm_args = ["--no-enable-prefix-caching"]')))


@pytest.mark.parametrize(
    ("version", "warns"), [("0.26.0", True), ("0.1.dev7+g12", True), ("", True), ("0.27.0", False)]
)
def test_a_running_vllms_own_version_decides_and_an_unknown_one_is_not_trusted(version, warns):
    spec = folders.spec_of("8b", backend=folders.Backend.STUB)
    assert (
        SHARED_CACHE in str(vllm_warnings(spec, Served("m", software=Software.VLLM, vllm_version=version)))
    ) == warns


def test_an_old_version_serves_without_the_tiers_and_the_parser_that_it_lacks(spec_on):
    keys, architecture = "kv_tiers = { memory_gb = 1 }", "DeepseekV4ForCausalLM"
    old, new = spec_on("0.19.1", keys, architecture), spec_on("0.27.1", keys, architecture)
    assert (old.tiers, folders.parsers(old), old.flag("--enable-auto-tool-choice")) == (None, (None, None), None)
    assert ["kv_tiers" in old.left_out[0], "deepseek_v4" in old.left_out[1]] == [True, True]
    assert (bool(new.tiers), folders.parsers(new), new.left_out) == (True, ("deepseek_v4", "deepseek_v4"), [])


@pytest.mark.parametrize(
    ("args", "said"),
    [
        ('"--enable-per-request-metrics"', "vLLM 0.19.1.rocm721 has no flag --enable-per-request-metrics"),
        ('"--kv_cache_dtyp_e=fp8"', r"has no flag --kv-cache-dtyp-e \(did you mean --kv-cache-dtype\?\)"),
        ('"--tool-call-parser", "deepseek_v4"', "no tool parser deepseek_v4; in vllm_args, name one of deepseek_v3,"),
    ],
)
def test_a_flag_that_the_version_would_refuse_is_refused_before_any_engine_starts(spec_on, args, said):
    with pytest.raises(CannotPlaceError, match=said):
        spec_on("0.19.1", f"vllm_args = [{args}]")


def test_every_spelling_that_vllm_takes_is_let_through():
    args = ["--kv_cache_dtype=fp8", "--enforce-eag", "--compilation-config.mode", "3", "-O3", "--seed", "-1"]
    args += ["--no-enable-prefix-caching", "--tool-call-parser", "mine", "--tool-parser-plugin", "mine.py"]
    assert build_of("0.19.1").require_support(args) is None


def test_a_version_before_the_oldest_is_refused_with_the_one_to_install(tmp_path):
    model = folders.write(tmp_path / "model", "LlamaForCausalLM")
    with pytest.raises(CannotPlaceError, match=r"vLLM 0.19.0 is too old; install vLLM 0.19.1 or later"):
        folders.spec_of(model, """vllm = "sh -c 'echo 0.19.0'" """)


def test_statistics_that_are_turned_off_take_the_flag_that_needs_them_along(spec_on):
    assert spec_on("0.36.0", 'vllm_args = ["--disable-log-stats"]').flag("--enable-per-request-metrics") is None


@pytest.mark.parametrize("script", ["echo 0.19.1; exit 1", "echo 0.19.1; sleep 600"])
def test_a_command_that_fails_or_hangs_when_asked_has_said_nothing(monkeypatch, caplog, script):
    monkeypatch.setattr(vllm_inquiry, "TIMEOUT_S", 0.2)
    assert vllm_inquiry.ask(["/bin/sh", "-c", script], {"PATH": "/bin:/usr/bin"}) == UNASKED
    assert "`vllm --version` failed" in caplog.text
