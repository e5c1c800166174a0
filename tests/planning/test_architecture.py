"""Sizing a model from its config.json. The expected parameter counts are those that the makers publish."""

import pytest

from pool.sizing.architecture import Architecture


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
        ({"load_in_8bit": True, "load_in_4bit": False, "bnb_4bit_quant_type": "fp4"}, 73),
    ],
)
def test_quantization_shrinks_all_but_the_embeddings(scheme, gigabytes):
    assert round(Architecture(LLAMA_70B | {"quantization_config": scheme}).shape(None).weight_bytes / 1e9) == gigabytes


def test_32_bit_files_load_as_16_bit():
    assert Architecture(SMOL | {"torch_dtype": "float32"}).shape(540e6).weight_bytes == 270e6
