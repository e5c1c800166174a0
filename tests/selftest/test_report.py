"""What a report keeps of the logs and the configuration."""

import json
import shlex

import pytest

from pool.config.schema import Config
from pool.node import logs
from pool.selftest.log_ends import LEFT_OUT, MAX_LINES, log_ends
from pool.selftest.redaction import Redactor, plain_arguments
from tests.models import folders
from tests.models.vllm_releases import write_command
from tests.running import Pool
from tests.sysfs import attach

START = "[pool] starting /bin/vllm serve /w --hf-token hunter22 --max-num-seqs 512"
HEAD = "(EngineCore pid=7) ERROR 01-01 10:00:00 [core.py:9]"


def end_of(tmp_path, name, *lines):
    (tmp_path / f"{name}.log").write_text("\n".join(lines))
    return next((it["lines"] for it in log_ends(tmp_path, ["GPU-1"]) if it["name"] == name), None)


@pytest.mark.parametrize("loaded", [f"[pool] {logs.LOADED}", "INFO:     Application startup complete."])
def test_an_engines_last_start_is_kept_whole_and_what_follows_only_in_known_pieces(tmp_path, loaded):
    served = [
        f"{HEAD} RuntimeError: HIP error: an illegal memory access in my diary",
        f'{HEAD}   File "/env/site-packages/vllm/v1/engine/core.py", line 12, in step',
        'File "/home/me/diary.py", line 1',
        "dear diary",
    ]
    lines = START, "an old secret", START, f"{HEAD} no kernel for gfx950", loaded, *served
    assert "gfx950" not in str(end_of(tmp_path, "GPU-2", *lines))
    assert end_of(tmp_path, "GPU-1", *lines) == [
        start := "[pool] starting *** *** *** --hf-token *** --max-num-seqs 512",
        LEFT_OUT,
        start,
        f"{HEAD} no kernel for gfx950",
        loaded,
        f"{HEAD} ... RuntimeError ... HIP error ... illegal memory access",
        f'{HEAD} ... vllm/v1/engine/core.py", line 12',
        LEFT_OUT,
    ]


def test_a_report_says_why_a_pool_does_not_start(tmp_path):
    attach(tmp_path / "sys", 1, 0xA1, bus=0x13)
    model, vllm = folders.write(tmp_path / "model", "LlamaForCausalLM"), write_command(tmp_path / "vllm", "0.19.1")
    (tmp_path / "adapters/globex").mkdir(parents=True)
    tables = f'[models.a]\nsource = "{model}"\n[models.tuned]\nbase = "a"\nsource = "./adapters/globex"\n'
    (tmp_path / "prod.toml").write_text(f'[models.b]\nsource = "{model}"\nvllm_args = ["--bogus"]\n{tables}')
    pool = Pool(tmp_path, "[models.a]\npassword = hunter2", POOL_SYSFS=str(tmp_path / "sys"), POOL_VLLM=str(vllm))

    assert pool.run("selftest", "--report", "r.json", "--config", "prod.toml").returncode == 1
    text = (tmp_path / "r.json").read_text()
    assert "has no flag --bogus" in text and "adapter-1: replicas" in text and "globex" not in text
    assert json.loads(text)["versions"]["vllm"] == ["0.19.1+rocm721"]

    vllm.write_text("#!/bin/sh\necho 'ImportError: libamdhip64.so.7 is missing'; exit 1")
    pool.run("selftest", "--report", "r.json", "--config", "prod.toml")
    assert "`vllm --version` failed: ImportError: libamdhip64" in (tmp_path / "r.json").read_text()

    assert "not valid TOML" in pool.run("selftest", "--report", "r.json").stdout
    assert [it["name"] for it in json.loads((tmp_path / "r.json").read_text())["checks"]] == ["pool", "catalog"]


def test_the_routers_log_has_no_start_and_the_log_of_requests_is_left_out(tmp_path):
    line = '{"at": 1.5, "level": "warning", "message": "replica 0123456789ab: it says my diary is wrong"}'
    assert end_of(tmp_path, "router", START, line)[1:] == ['{"at": 1.5, "level": "warning" ... replica 0123456789ab']
    assert end_of(tmp_path, "requests", "anything") is None


def test_the_log_of_downloads_names_no_adapter_that_the_catalog_has_lost(tmp_path):
    lines = "[pool] starting the download of globex/support", "GatedRepoError: 403 Client Error for globex/support"
    assert end_of(tmp_path, "download", *lines) == [
        "[pool] starting *** *** *** ***",
        "GatedRepoError ... 403 Client Error",
    ]


def test_no_line_of_a_flags_value_is_kept(tmp_path):
    args = ["--chat-template", "{# one #}\nThe PIN is\n4711"]
    logs.append(tmp_path / "GPU-1.log", f"starting vllm {shlex.join(args)}")
    logs.write(tmp_path / "GPU-1.log", b"a syntax error at: The PIN is")
    kept = str(Redactor(Config(models={"a": {"vllm_args": args}}), [], []).scrubbed(log_ends(tmp_path, ["GPU-1"])))
    assert "a syntax error" in kept and "PIN" not in kept and "4711" not in kept


def test_only_the_end_of_a_log_is_taken(tmp_path):
    lines = end_of(tmp_path, "probe", *map(str, range(1000)), "x" * 100_000)
    assert (len(lines), lines[-2], len(lines[-1])) == (MAX_LINES, "999", 1000)


def test_a_command_line_keeps_its_numbers_and_choices():
    args = "--kv-cache-dtype fp8 --max-num-batched-tokens=2k --hf-token 123456 --chat-template Hello --api_key=abc -O3"
    plain = "--kv-cache-dtype fp8 --max-num-batched-tokens=2k --hf-token *** --chat-template *** --api_key=*** -O3"
    assert plain_arguments(args.split()) == plain.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("GET https://me:pw@hub.test/a?Signature=abc&x=1 failed", "GET https://***@hub.test/a?*** failed"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        ("{'password': 'a b c', 'api_key': 12}", "{'password': ***, 'api_key': ***"),
        ("sk-pool-0123456789abcdef and hf_0123456789", "*** and ***"),
        ("the login is root:pw1, or pw1", "the login is ***, or ***"),
        ("ACME's model acme_v2, but not acmes", "a-customer's model a-customer_v2, but not acmes"),
        ("http://10.0.0.5:9100/tenant-token is down", "*** is down"),
        ("/usr/lib has 512 tokens: 4096 in all", "/usr/lib has 512 tokens: 4096 in all"),
    ],
)
def test_secrets_and_names_are_removed_from_any_text(text, expected):
    config = Config(models={"m": {"urls": ["http://10.0.0.5:9100/tenant-token"], "api_key_env": "LOGIN"}})
    redactor = Redactor(config, [{"LOGIN": "root:pw1", "PATH": "/usr/lib", "PWD": "/usr/lib"}], ["Acme"])
    assert redactor.scrubbed({"lines": [text]}) == {"lines": [expected]}


def test_a_key_or_a_user_that_is_named_with_the_reports_own_word_garbles_nothing():
    redactor = Redactor(Config.model_validate({"models": {"m": {}}}), [{"USER": "gpu-pool"}], ["GPU", "passed", "acme"])
    text = "gpu-pool has passed on GPU-1"
    assert redactor.scrubbed([text, "acme has left"]) == [text, "a-customer has left"]
