import json
import os
import re

import pytest

from pool.config import models_file
from pool.control.resolver import CannotPlaceError, catalog_of, resolve
from pool.domain.backend import Backend
from pool.node.hardware.simulated import StubHost
from pool.sizing.shape import SHIPPED_SOURCES
from tests import hub
from tests.planning.test_architecture import LLAMA_70B, QWEN_27B_HYBRID, QWEN_30B, QWEN_480B, SMOL
from tests.running import Pool

VLLM = os.environ.get("POOL_VLLM")
SMOL_ON_CPU = '[models.chat]\nsource = "{}"\nvllm_args = ["--dtype", "float32", "--kv-cache-memory-bytes", "1G"]\n'
CODER = QWEN_480B | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
CODER |= {"model_type": "qwen3_moe", "max_position_embeddings": 262144}


def folder(path, config):
    path.mkdir()
    (path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    return path


@pytest.mark.parametrize("name", ["llama-3.3-70b", "large", " Llama-3.3-70B "])
def test_the_70b_model_holds_13_sessions_of_32k(pool, name):
    ran = pool("fit", name, "--context", "32768", "--json")
    assert (ran.status, ran.json["fits"], ran.json["weights_gb"], ran.json["sessions"]) == (0, True, 70, 13)


def test_the_whole_shipped_catalog_is_sized_offline(pool):
    config = models_file.load(models_file.SHIPPED)
    assert set(map(config.source_of, config.models)) == SHIPPED_SOURCES
    assert {pool("fit", name, "--json").json["origin"] for name in config.models} == {"built-in"}


def test_gpu_types_and_precisions_can_be_tried(pool):
    def sessions(*args):
        return pool("fit", "large", "--context=32768", "--json", *args).json["sessions"]

    assert (sessions("--kv=BF16"), sessions("--weights=fp4"), sessions("--card=MI325X")) == (6, 19, 33)
    assert sessions("--card=192 GB") == sessions("--card=mi308x") == 22


def test_a_model_that_is_too_large_exits_1_with_fixes_that_work(pool):
    ran = pool("fit", "96b-fp16", "--card=mi308x", "--json")
    assert (ran.status, ran.json["fits"], ran.json["sessions"], ran.json["origin"]) == (1, False, 0, "guess")
    gpus, precision, card = ran.json["ways_out"]
    assert gpus.startswith("set gpus_per_replica = 2")
    assert pool("fit", "96b-fp16", "--card=mi308x", "--gpus=2").status == 0
    assert "FP8 weights of 96.9 GB" in precision
    assert pool("fit", "96b-fp16", "--card=mi308x", "--weights=fp8").status == 0
    least = int(re.search(r"(\d+) GiB", card)[1])
    assert [pool("fit", "96b-fp16", f"--card={size}").status for size in (least - 1, least)] == [1, 0]


def test_it_refuses_exactly_what_pool_up_refuses(pool, tmp_path):
    catalog, gpu = tmp_path / "models.toml", StubHost(1).gpus()[0]

    def both(context):
        args = '["--gpu-memory-utilization", "0.6"]'
        catalog.write_text(f'[models.a]\nsource = "llama-3.3-70b"\ncontext_length = {context}\nvllm_args = {args}')
        try:
            resolve(catalog_of(models_file.load(catalog), Backend.STUB, catalog, {}), "a", gpu)
        except CannotPlaceError as error:
            return pool("fit", "a", "--json").json, str(error)
        return pool("fit", "a", "--json").json, None

    longest = both(1000)[0]["longest_context"]
    fit, refusal = both(longest)
    assert (fit["sessions"], refusal) == (1, None)
    fit, refusal = both(longest + 1)
    assert fit["problem"] in refusal and f"context_length to {longest:,}" in refusal and "FP8 KV" in refusal


def test_a_folder_with_only_a_config_is_counted(pool, tmp_path):
    folder(tmp_path / "coder", QWEN_480B | {"quantization_config": {"quant_method": "fp8"}})
    (tmp_path / "coder/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    ran = pool("fit", "coder", "--json")
    assert (ran.status, ran.json["origin"], round(ran.json["weights_gb"])) == (1, "config", 482)


@pytest.mark.parametrize("model", ["coder", "Qwen3-Coder-480B-A35B-Instruct-FP8"])
@pytest.mark.parametrize(("card", "gpus", "sessions"), [("mi350p", 4, 1), ("mi308x", 8, 15), ("mi308x", 4, 4)])
def test_qwen3_coder_in_fp8_fits_with_its_whole_context(pool, tmp_path, model, card, gpus, sessions):
    folder(tmp_path / "coder", CODER)
    ran = pool("fit", model, f"--card={card}", f"--gpus={gpus}", "--json")
    assert (ran.status, ran.json["gpus_needed"], ran.json["context"]) == (0, 4, 262144)
    assert ran.json["sessions"] == sessions


def test_a_catalog_can_make_two_replicas_of_qwen3_coder_from_8_mi308x(pool, tmp_path):
    catalog = tmp_path / "models.toml"
    source = folder(tmp_path / "coder", CODER)
    catalog.write_text(f'[models.a]\nsource = "{source}"\ngpus_per_replica = 4\nmin_gpus = 8')
    assert models_file.load(catalog).models["a"].min_replicas == 2
    assert "a fits 4 MI308Xs." in pool("fit", "a", "--card=mi308x").out
    assert pool("fit", "a", "--card=mi308x", "--gpus=2").status == 1


def test_a_number_of_gpus_that_the_heads_forbid_is_refused_with_those_that_they_allow(pool, tmp_path):
    folder(tmp_path / "coder", CODER)
    ran = pool("fit", "coder", "--gpus=6")
    assert ran.status == 1 and "8 KV heads" in ran.out
    assert "It needs 4 GPUs. Its heads allow gpus_per_replica = 1, 2, 4, 8, 16 or 32." in ran.out


def test_the_share_that_a_small_model_needs_is_the_least_that_fits(pool, tmp_path):
    def fit(*args):
        return pool("fit", "a", "--context=8192", "--json", *args).json

    (tmp_path / "models.toml").write_text('[models.a]\nsource = "llama-3.1-8b"\ngpu_share = 0.05')
    least = fit()["share_needed"]
    assert (fit()["share"], fit()["fits"], fit("--gpus=2")["share"]) == (0.05, False, 1)
    assert [fit(f"--share={share:.2f}")["fits"] for share in (least - 0.01, least)] == [False, True]


def test_lora_slots_take_memory_from_the_cache(pool, tmp_path):
    source = folder(tmp_path / "m", LLAMA_70B | {"quantization_config": {"quant_method": "fp8"}})
    args = '["--enable-lora", "--max-loras", "4", "--max-lora-rank", "64"]'
    (tmp_path / "models.toml").write_text(f'[models.a]\nsource = "{source}"\nvllm_args = {args}')
    plain, adapted = (pool("fit", name, "--json").json for name in ("m", "a"))
    slot_gb = 2 * 4 * 207_093_760 / 1e9  # PEFT counts that many parameters in an adapter of rank 16 on Llama 70B
    assert (plain["adapters_gb"], adapted["adapters_gb"]) == (0, round(4 * slot_gb, 3))
    assert plain["kv_cache_gb"] - adapted["kv_cache_gb"] == pytest.approx(4 * slot_gb, abs=0.01)
    assert re.search(r"LoRA slots +6.6 GB", pool("fit", "a").out) and "LoRA" not in pool("fit", "m").out


@pytest.mark.parametrize(("model", "total", "active"), [("renamed", 30.5, 3.3), ("235b-a22b-fp4", 235, 22)])
def test_a_mixture_of_experts_shows_its_active_parameters(pool, tmp_path, model, total, active):
    folder(tmp_path / "renamed", QWEN_30B)
    fit = pool("fit", model, "--json").json
    assert (fit["parameters"], fit["active_parameters"]) == pytest.approx((total * 1e9, active * 1e9), rel=0.02)
    assert f"Each token uses {active:.1f} of its" in pool("fit", model).out


def test_a_hybrid_that_nearly_fills_the_gpu_gets_only_the_streams_whose_states_fit(pool, tmp_path):
    folder(tmp_path / "hybrid", QWEN_27B_HYBRID)
    fit = pool("fit", "hybrid", "--card=64GB", "--json").json
    assert fit["fits"] and 16 < fit["max_streams"] < fit["kv_cache_gb"] * 1e9 / 153_944_064  # vLLM's size of a state
    assert re.search(rf"Streams +{fit['max_streams']} ", pool("fit", "hybrid", "--card=64GB").out)
    assert pool("fit", "large", "--json").json["max_streams"] is None


def test_an_unknown_layout_says_so_and_only_its_weights_can_be_refused(pool, tmp_path):
    folder(tmp_path / "novel", LLAMA_70B | {"model_type": "novel", "num_key_value_heads": 3})
    ran = pool("fit", "novel", "--gpus=2", "--context=100000000", "--json")
    assert (ran.status, ran.json["cache_known"], ran.json["kv_bytes_per_token"]) == (0, False, None)
    assert "layout is unknown, because its model_type, 'novel'," in pool("fit", "novel", "--gpus=2").out
    assert pool("fit", "novel", "--card=h100").status == 1


def test_a_partial_download_is_sized_by_its_index(pool, tmp_path):
    path, shards = folder(tmp_path / "m", LLAMA_70B), {"a": "m-1-of-2.safetensors", "b": "m-2-of-2.safetensors"}
    (path / "m.index.json").write_text(json.dumps({"metadata": {"total_size": 50 * 10**9}, "weight_map": shards}))
    (path / shards["a"]).write_bytes(b"w" * 5000)
    assert pool("fit", "m", "--json").json["weights_gb"] == 50


def test_a_hub_model_is_sized_without_fetching_its_weights(tmp_path):
    with hub.serving(tmp_path) as server:
        fit = json.loads(Pool(tmp_path, **server.env).spawn("fit", "org/large", "--json").stdout)
    assert (fit["weights_gb"], fit["origin"]) == (70, "files")
    assert not [path for method, path in server.asked if method == "GET" and "safetensors" in path]


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["lage"], "Did you mean large?"),
        ([""], "printable"),
        (["./nowhere"], "does not exist"),
        (["."], "no config.json"),
        (["empty"], "num_hidden_layers"),
        (["meta-llama/Llama-3.3-70B-Instruct"], "HF_HUB_OFFLINE"),
        (["large", "--card=mi350"], "Did you mean"),
        (["large", "--card=host"], "no usable GPU"),
        (["large", "--kv=fp3"], "fp8"),
        (["large", "--context=0"], "--context"),
        (["large", "--gpus=0"], "from 1 to"),
        (["large", "--share=25"], "such as 0.25"),
        (["large", "--share=nan"], "such as 0.25"),
        (["large", "--gpus=2", "--share=0.5"], "either --gpus or --share"),
    ],
)
def test_bad_input_exits_2_with_its_cause(pool, tmp_path, args, said):
    folder(tmp_path / "empty", {"text_config": 3})
    ran = pool("fit", *args)
    assert ran.status == 2 and said in ran.err


def test_the_cache_of_smollm2_is_what_vllm_0_32_reported(pool, tmp_path):
    (tmp_path / "models.toml").write_text(SMOL_ON_CPU.format(folder(tmp_path / "smol", SMOL)))
    assert pool("fit", "chat", "--json").json["kv_tokens"] == pytest.approx(23_296, rel=0.001)


@pytest.mark.skipif(not VLLM, reason="POOL_VLLM is not set")
@pytest.mark.timeout(700)
def test_the_cache_of_smollm2_is_what_real_vllm_reports(tmp_path):
    pool = Pool(tmp_path, SMOL_ON_CPU.format("HuggingFaceTB/SmolLM2-135M-Instruct"), POOL_VLLM=VLLM)
    with pool.up("--cpu", "1", wait_s=600):
        reported = re.search(r"KV cache size: ([\d,]+) tokens", pool.do("logs", "0", "-n", "1000"))[1]
    fit = json.loads(pool.do("fit", "chat", "--json"))
    assert fit["kv_tokens"] == pytest.approx(int(reported.replace(",", "")), rel=0.05)


def test_the_slots_for_adapters_follow_the_share_that_is_tried_or_advised(pool, tmp_path):
    def fit(share, *args):
        base = f'[models.a]\nsource = "llama-3.1-8b-fp8"\ncontext_length = 131072\ngpu_share = {share}'
        (tmp_path / "models.toml").write_text(f'{base}\n[models.x]\nbase = "a"')
        return pool("fit", "a", "--json", *args).json

    small = fit(0.12)
    assert not small["fits"] and fit(small["share_needed"])["fits"]
    assert fit(1, "--share=0.12") == small
    assert 0 < fit(1, "--card=48GB")["adapters_gb"] <= 0.08 * 48 * 2**30 / 1e9
