"""Every spelling of a flag in vllm_args counts as that flag."""

import json
from dataclasses import replace

import pytest

from pool.config import models_file
from pool.config.vllm_flags import flag_value, flag_values
from pool.config.warnings import warnings_of
from pool.domain.backend import Backend
from pool.engines.stub.setup import parse_flags
from pool.engines.vllm.command import arguments
from pool.errors import PoolError, UsageError
from pool.node.hardware.simulated import StubHost
from pool.serve.launcher import plan_launch
from pool.store.folder import StateFolder
from tests.models.folders import MI350P, spec_of


@pytest.fixture
def load(tmp_path):
    def load(*args, keys="", yaml=None):
        if yaml is not None:
            (tmp_path / "x.yaml").write_bytes(yaml if isinstance(yaml, bytes) else yaml.encode())
        (tmp_path / "models.toml").write_text(f"[models.m]\nvllm_args = {json.dumps(args)}\n{keys}")
        return models_file.load(tmp_path / "models.toml")

    return load


@pytest.mark.parametrize(
    "args", [["--tensor-parallel", "2"], ["--tensor_par=2"], ["--tens", 2], ["-tp", "2"], ["-tp=2"], ["-t", "2"]]
)
def test_tensor_parallelism_points_to_its_key_in_every_spelling(load, args):
    with pytest.raises(UsageError, match="remove --tensor-parallel-size, because gpus_per_replica sets it"):
        load(*args)


def test_a_prefix_replaces_the_pools_flag_and_reaches_the_stub(load):
    args = arguments(load("--max-num-se", "4", "--no-enable-per-request"), "m", Backend.STUB)
    assert not {"--max-num-seqs", "--enable-per-request-metrics"} & set(args)
    assert flag_value(args, "--max-num-seqs") == "4"
    assert parse_flags(["serve", "m", *args]).max_num_seqs == 4


def test_a_whole_flag_does_not_abbreviate_a_longer_one_and_a_longer_one_is_not_it():
    assert flag_value(["--tokenizer", "t"], "--tokenizer-mode") is None
    assert flag_value(["--model-impl", "vllm"], "--model") is None


def test_a_value_ends_at_the_next_flag_but_may_be_negative():
    assert flag_value(["--enable-lora", "-q", "fp8"], "--enable-lora") == ""
    assert flag_value(["--max-model-len", "-1"], "--max-model-len") == "-1"
    assert flag_values(["--allowed-media", "a", "b", "-q", "fp8"], "--allowed-media-domains") == ["a", "b"]


@pytest.mark.parametrize(("given", "tokens"), [("2000", 2000), ("2k", 2000), ("2K", 2048), ("1.5k", 1500)])
def test_the_router_and_the_stub_read_the_same_step_size(given, tokens):
    spec = spec_of("8b", f'vllm_args = ["--max-num-batched-tokens", "{given}"]', Backend.STUB)
    assert spec.step_tokens() == parse_flags(["serve", "m", *spec.arguments]).max_num_batched_tokens == tokens


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["--max-lora-rank", "64.5"], "--max-lora-rank takes"),
        (["--max-lora-rank", "64.0"], "--max-lora-rank takes"),
        (["--max-loras", "0"], "--max-loras takes"),
        (["--max-cpu-loras", "many"], "--max-cpu-loras takes"),
        (["--max-loras", "4", "--max-cpu-loras", "2"], "must be at least --max-loras"),
    ],
)
def test_sizes_for_adapters_that_vllm_would_refuse_are_refused_first(load, args, said):
    with pytest.raises(PoolError, match=said):
        arguments(load(*args, keys='[models.x]\nbase = "m"'), "m", Backend.STUB)


YAML = """
max_num_seqs: 4
dtype: half
enforce-eager: true
enable-prefix-caching: false
disable-log-stats: false
allowed-media-domains: [a.example, b.example]
hf-overrides: {rope_theta: 5}
"""


@pytest.mark.parametrize("given", [["--config", "x.yaml"], ["--config=x.yaml"]])
@pytest.mark.parametrize("saved", [YAML, YAML.replace("\n", "\r\n").encode("utf-8-sig"), YAML.encode("utf-16")])
def test_a_yaml_file_is_read_as_flags_that_the_others_override(load, given, saved):
    assert load("--dtype", "auto", *given, yaml=saved).models["m"].vllm_args == [
        *("--max-num-seqs", "4", "--dtype", "half", "--enforce-eager", "--no-enable-prefix-caching"),
        *("--allowed-media-domains", "a.example", "b.example", "--hf-overrides", '{"rope_theta": 5}'),
        *("--dtype", "auto"),
    ]


def test_a_yaml_file_in_the_working_directory_comes_first_as_in_vllm(load, tmp_path, monkeypatch):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "x.yaml").write_text("seed: 1")
    monkeypatch.chdir(elsewhere)
    assert load("--config", "x.yaml", yaml="seed: 2").models["m"].vllm_args == ["--seed", "1"]


@pytest.mark.parametrize(
    ("args", "yaml", "said"),
    [
        (["x.yaml"], "tensor-parallel-size: 2", "x.yaml, which models.m.vllm_args names.*gpus_per_replica"),
        (["x.yaml"], "api-key: hunter2", "remove --api-key"),
        (["x.yaml"], "seed: 1\nhf-token: hunter2: b", r"not valid YAML \(line 2\)"),
        (["x.yaml"], "- seed", "one flag on each line"),
        (["x.yaml"], "config: x.yaml", "no other config"),
        (["x.yaml"], None, "Cannot read .*x.yaml.*--config in models.m.vllm_args"),
        (["x.json"], None, "follow it with a YAML file"),
        ([], None, "follow it with a YAML file"),
        (["x.yaml", "--config", "x.yaml"], "", "give --config once"),
    ],
)
def test_a_bad_yaml_file_is_named_and_its_secrets_are_not(load, args, yaml, said):
    with pytest.raises(UsageError, match=said) as raised:
        load("--config", *args, yaml=yaml)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("module", ["sql=/adapters/sql", '{"name": "sql", "path": "/adapters/sql"}'])
@pytest.mark.parametrize("alias", ["sql", "s*"])
def test_an_alias_cannot_put_the_base_in_an_adapters_place(load, module, alias):
    with pytest.raises(UsageError, match=r'\[models.sql\] with base = "m"'):
        load("--enable-lora", "--lora-mod", "other=/adapters/other", module, keys=f'aliases = ["{alias}"]')


def test_an_adapter_that_no_caller_can_reach_draws_a_warning(load):
    (warning,) = warnings_of(load("--enable-lora", "--lora-modules", "sql=/adapters/sql", "m=/adapters/m"))
    assert "no caller can reach sql" in warning


@pytest.mark.parametrize("key", ["gpus", "tensor-parallel-size", "TP"])
def test_another_tools_word_for_gpus_per_replica_offers_that_key(load, key):
    with pytest.raises(UsageError, match=r"Did you mean gpus_per_replica\?"):
        load(keys=f"{key} = 2")


def test_a_price_for_one_token_draws_a_warning(load):
    (warning,) = warnings_of(load(keys="price = { input = 0.00000002, output = 0 }"))
    assert "per million tokens" in warning
    assert not list(warnings_of(load(keys="price = { input = 0.02, cached_input = 0.002, output = 0 }")))


@pytest.mark.parametrize(
    ("args", "keys", "said"),
    [
        ([], 'revision = ""', "use a commit, a tag or a branch"),
        ([], 'revision = "a/../../b"', "use a commit, a tag or a branch"),
        ([], "revision = 1234567", "use a text in quotes"),
        (["--revis", "v1"], 'revision = "v2"', "set the same thing"),
        (["-tp", "1"], "gpus_per_replica = 2", "gpus_per_replica sets --tensor-parallel-size"),
    ],
)
def test_a_key_that_is_wrong_or_that_a_flag_contradicts_is_refused(load, args, keys, said):
    with pytest.raises(UsageError, match=said):
        load(*args, keys=keys)


def test_a_revision_of_a_folder_draws_a_warning(load):
    (warning,) = warnings_of(load(keys='source = "./m"\nrevision = "v1"'))
    assert "pins nothing" in warning


def test_the_engine_of_a_group_sees_and_locks_exactly_its_gpus(tmp_path):
    host, spec = StubHost(4), spec_of("70b-fp8", "gpus_per_replica = 2", Backend.STUB)
    launch = plan_launch(spec, gpus := host.gpus()[1::2], host, "weights", "", StateFolder(tmp_path))
    assert launch.env["ROCR_VISIBLE_DEVICES"] == ",".join(gpu.id for gpu in gpus)
    assert launch.env["HIP_VISIBLE_DEVICES"] == launch.env["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert len(set(launch.locks)) == 2 and launch.env["NCCL_SOCKET_IFNAME"] == "lo"
    assert "--disable-custom-all-reduce" in launch.command


def test_a_hybrid_that_nearly_fills_its_gpu_gets_no_more_streams_than_it_has_states_for():
    spec = spec_of("8b", backend=Backend.STUB)
    shape = replace(spec.weights.shape, weight_bytes=130e9, state_bytes=50 << 20)
    hybrid = replace(spec, weights=replace(spec.weights, shape=shape))
    assert spec.streams_on(MI350P) == 512 and 1 < hybrid.streams_on(MI350P) < 12e9 / shape.state_bytes
