"""Sizing a model from its config.json. The expected parameter counts are those that the makers publish."""

import pytest

from pool.sizing.architecture import Architecture
from pool.sizing.engine_memory import fit_of
from tests.planning.small_configs import SMALL_CONFIGS


def config(layers, hidden, heads, kv_heads, inner, vocabulary, **more):
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads intermediate_size vocab_size"
    return dict(zip(keys.split(), (layers, hidden, heads, kv_heads, inner, vocabulary), strict=True)) | more


LLAMA_70B = config(80, 8192, 64, 8, 28672, 128256)
SMOL = config(30, 576, 9, 3, 1536, 49152, tie_word_embeddings=True, max_position_embeddings=8192)
GEMMA_27B = {"text_config": config(62, 5376, 32, 16, 21504, 262208, head_dim=128, sliding_window=1024)}
GEMMA_27B["text_config"]["model_type"] = "gemma3_text"
MIXTRAL = config(32, 4096, 32, 8, 14336, 32000, num_local_experts=8, num_experts_per_tok=2)
QWEN_480B = config(62, 6144, 96, 8, 8192, 151936, head_dim=128, num_experts=160, num_experts_per_tok=8)
QWEN_480B |= {"moe_intermediate_size": 2560}
QWEN_30B = config(48, 2048, 32, 4, 6144, 151936, head_dim=128, num_experts=128, num_experts_per_tok=8)
QWEN_30B |= {"moe_intermediate_size": 768}
QWEN_27B_HYBRID = config(64, 5120, 24, 4, 17408, 248320, model_type="qwen3_5_text", mamba_ssm_dtype="float32")
QWEN_27B_HYBRID |= {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_conv_kernel_dim": 4}
QWEN_27B_HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
DEEPSEEK = config(61, 7168, 128, 128, 18432, 129280, kv_lora_rank=512, q_lora_rank=1536, v_head_dim=128)
DEEPSEEK |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "first_k_dense_replace": 3, "n_shared_experts": 1}
DEEPSEEK |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}


@pytest.mark.parametrize(
    ("model", "billions", "active"),
    [
        (LLAMA_70B, 70.6, 70.6),
        (SMOL, 0.135, 0.135),
        (GEMMA_27B, 27, 27),
        (MIXTRAL, 46.7, 12.9),
        (QWEN_30B, 30.5, 3.3),
        (QWEN_27B_HYBRID, 27, 27),
        (QWEN_480B, 480, 35),
        (DEEPSEEK, 671, 37),
    ],
)
def test_parameters_are_counted_from_a_config(model, billions, active):
    shape = Architecture(model).shape(None)
    assert shape.parameters == pytest.approx(billions * 1e9, rel=0.005)
    assert shape.parameters * shape.active_share == pytest.approx(active * 1e9, rel=0.02)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (DEEPSEEK, 61 * (512 + 64) * 2 * 10_000),
        (GEMMA_27B, (10 * 10_000 + 52 * 1024) * 8192),
        (LLAMA_70B | {"sliding_window": 4096}, 80 * 4096 * 4096),
        (LLAMA_70B | {"sliding_window": 4096, "use_sliding_window": False}, 80 * 10_000 * 4096),
        (LLAMA_70B | {"sliding_window": 100, "sliding_window_pattern": "LLLG"}, (20 * 10_000 + 60 * 100) * 4096),
        (LLAMA_70B | {"sliding_window": 100, "model_type": "gemma2"}, (40 * 10_000 + 40 * 100) * 8192),
        (LLAMA_70B | {"layer_types": ["linear_attention", "full_attention"] * 40}, 40 * 10_000 * 4096),
        (LLAMA_70B | {"multi_query": True}, 80 * 10_000 * 512),
    ],
)
def test_each_kind_of_attention_caches_what_it_should(model, expected):
    assert Architecture(model).shape(None).kv_bytes(10_000) == expected


@pytest.mark.parametrize(
    ("scheme", "gigabytes"),
    [
        (None, 141),
        ({"quant_method": "fp8"}, 73),
        ({"quant_method": "gptq", "bits": 8}, 73),
        ({"quant_method": "awq", "bits": 4}, 42),
        ({"config_groups": {"a": {"input_activations": {"num_bits": 8}, "weights": {"num_bits": 4}}}}, 42),
        ({"quant_algo": "NVFP4", "ignore": ["re:.*self_attn.*"]}, 59),
        ({"quant_algo": "NVFP4", "ignore": [f"model.layers.{layer}.self_attn*" for layer in range(80)]}, 59),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.0.self_attn*", "visual.*.attn*"]}, 42),
        ({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}, 141),
        ({"load_in_8bit": True, "load_in_4bit": False, "bnb_4bit_quant_type": "fp4"}, 73),
    ],
)
def test_quantization_shrinks_all_but_the_embeddings(scheme, gigabytes):
    assert round(Architecture(LLAMA_70B | {"quantization_config": scheme}).shape(None).weight_bytes / 1e9) == gigabytes


def test_32_bit_files_load_as_16_bit():
    assert Architecture(SMOL | {"torch_dtype": "float32"}).shape(540e6).weight_bytes == 270e6


def test_a_checkpoint_can_ask_for_an_8_bit_cache_and_a_flag_overrides_it():
    scheme = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    shape = Architecture(LLAMA_70B | {"quantization_config": scheme}).shape(None)
    assert [shape.with_kv_dtype(flag).kv_value_bytes for flag in (None, "auto", "bfloat16")] == [1, 1, 2]


def test_gpus_cannot_split_a_block_of_fp8_weights_in_an_mlp():
    blocks = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert Architecture(LLAMA_70B).shape(None).split_problem(64) is None
    assert "224 FP8 blocks" in Architecture(LLAMA_70B | blocks).shape(None).split_problem(64)


def test_an_encoder_has_no_cache():
    shape = Architecture(SMOL | {"model_type": "xlm-roberta"}).shape(None)
    assert (shape.has_cache, shape.unknown_layout) == (False, "")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "novel"}, "'novel'"),
        ({"layer_types": ["full_attention", "conv"] * 40}, "'conv'"),
        ({"layer_types": ["full_attention"] * 3}, "names 3 layers but counts 80"),
        ({"layer_types": ["full_attention", "mamba"] * 40}, "state of its 'mamba' layers"),
        ({"hybrid_override_pattern": "-" * 80}, "none of its layers"),
        ({"num_hidden_layers": 10**9}, "number of layers"),
    ],
)
def test_an_unknown_layout_gives_its_reason_and_refuses_no_context(changes, reason):
    shape = Architecture(LLAMA_70B | changes).shape(70e9)
    assert reason in shape.unknown_layout
    assert fit_of(shape, 144 << 30, ["--max-model-len", "100M"]).problem is None


@pytest.mark.parametrize("junk", [None, True, 1, -1, 1e400, 2**31 - 1, "x", [], [[]], {"a": {}}])
def test_a_malformed_value_under_any_key_still_gives_a_verdict(junk):
    for model in SMALL_CONFIGS.values():
        for key in [*model, "quantization_config"]:
            fit = fit_of(Architecture(model | {key: junk}).shape(None), 144 << 30, ["--max-model-len", "4096"])
            assert fit.sessions >= 0 and fit.max_streams != 0 and fit.fits == (fit.problem is None), key
