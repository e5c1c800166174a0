"""The model families whose cache layout is known, by the `model_type` in their config.json.

A family's entry holds the keys that its config.json may omit, because the family's code has defaults for them. Keys
that start with "pool_" are the pool's own, for what only that code says:

    pool_mlp_matrices   2 if the MLP has no gate; the default is 3
    pool_gated_queries  whether attention projects a gate beside each query
    pool_position_table whether it learns an embedding for each position
    pool_no_kv_copies   whether vLLM fails with more GPUs than KV heads, instead of copying the heads

To add a family, add its entry here and a config to tests/planning/small_configs.py, and run
scripts/record_vllm_sizes.py. The tests then compare our figures with vLLM's.
"""

from collections.abc import Mapping

Defaults = Mapping[str, object]

_PLAIN: Defaults = {}
_TIED: Defaults = {"tie_word_embeddings": True}
_UNGATED: Defaults = {"pool_mlp_matrices": 2}
_GEMMA: Defaults = {**_TIED, "head_dim": 256}
_QWEN_3_NEXT: Defaults = {"pool_gated_queries": True, "full_attention_interval": 4, "head_dim": 256}
_GPT_2: Defaults = {**_TIED, **_UNGATED, "pool_position_table": True}
ENCODER: Defaults = {**_TIED, **_UNGATED}

FAMILIES: dict[str, Defaults] = {
    "cohere": _TIED,
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
    "deepseek_v2": _PLAIN,
    "deepseek_v3": _PLAIN,
    "deepseek_v32": _PLAIN,
    "deepseek_v4": _PLAIN,
    "exaone4": {"sliding_window_pattern": 4},
    "falcon": {**_TIED, **_UNGATED, "multi_query": True},
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2, "sliding_window": 4096},
    "gemma3_text": {
        **_GEMMA,
        "sliding_window_pattern": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
    },
    "gemma4_text": {
        **_GEMMA,
        "sliding_window_pattern": 6,
        "global_head_dim": 512,
        "vocab_size_per_layer_input": 262144,
    },
    "glm4": _PLAIN,
    "glm4_moe": _PLAIN,
    "glm4_moe_lite": _PLAIN,
    "glm_moe_dsa": _PLAIN,
    "gpt2": _GPT_2,
    "gpt_neox": _UNGATED,
    "gpt_oss": {"sliding_window_pattern": 2, "pool_no_kv_copies": True},
    "gptj": _UNGATED,
    "granite": _PLAIN,
    "granitemoe": _PLAIN,
    "granitemoehybrid": _PLAIN,
    "kimi_k2": _PLAIN,
    "llama": _PLAIN,
    "llama4_text": {"sliding_window_pattern": 4, "attention_chunk_size": 8192, "n_shared_experts": 1},
    "minimax_m2": _PLAIN,
    "minimax_m3": _PLAIN,
    "ministral3": _PLAIN,
    "mistral": _PLAIN,
    "mixtral": _PLAIN,
    "nemotron": _UNGATED,
    "nemotron-nas": _PLAIN,
    "nemotron_h": {**_UNGATED, "mamba_ssm_cache_dtype": "float32"},
    "olmo2": _PLAIN,
    "olmo3": {"sliding_window_pattern": 4},
    "olmoe": _PLAIN,
    "opt": _GPT_2,
    "phi": _UNGATED,
    "phi3": _PLAIN,
    "qwen2": {"use_sliding_window": False},
    "qwen2_5_vl_text": {"use_sliding_window": False},
    "qwen2_moe": {"use_sliding_window": False},
    "qwen2_vl_text": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False, "head_dim": 128},
    "qwen3_5_moe_text": _QWEN_3_NEXT,
    "qwen3_5_text": _QWEN_3_NEXT,
    "qwen3_moe": {"use_sliding_window": False},
    "qwen3_next": _QWEN_3_NEXT,
    "qwen3_vl_moe_text": _PLAIN,
    "qwen3_vl_text": _PLAIN,
    "seed_oss": _PLAIN,
    "smollm3": {**_TIED, "use_sliding_window": False},
    "starcoder2": {**_TIED, **_UNGATED},
}

# Other names for a family: a multimodal model's, for a config whose text part gives no name, and other engines'.
ALIASES = {
    "deepseek_ref": "deepseek_v4",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "llama4": "llama4_text",
    "minimax_m3_text": "minimax_m3",
    "minimax_m3_vl": "minimax_m3",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
}


def is_encoder(family: str) -> bool:
    """Whether a family reads its whole input in one step, and so has no cache."""
    return "bert" in family or family in ("mpnet", "gte", "new")
