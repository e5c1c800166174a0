"""A small config.json for each family whose layout is known, and for each variant that changes a family's cache.

scripts/record_vllm_sizes.py builds each one in vLLM, and test_vllm_sizes.py compares the results with ours.
"""

COMMON = {"num_hidden_layers": 12, "hidden_size": 1536, "num_attention_heads": 24, "vocab_size": 3072}
COMMON |= {"max_position_embeddings": 32768, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
DENSE = COMMON | {"intermediate_size": 6144}
GROUPED = DENSE | {"num_key_value_heads": 4}
WIDE = GROUPED | {"head_dim": 128}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 384}
MIXTRAL = GROUPED | {"num_local_experts": 8, "num_experts_per_tok": 2}
QWEN_MOE = WIDE | ROUTED | {"num_experts": 16, "norm_topk_prob": True}
DEEPSEEK_MOE = ROUTED | {"n_routed_experts": 16, "n_shared_experts": 1, "first_k_dense_replace": 2, "n_group": 1}
DEEPSEEK_MOE |= {"topk_group": 1}
LATENT = DENSE | DEEPSEEK_MOE | {"kv_lora_rank": 512, "q_lora_rank": 768, "num_key_value_heads": 24}
LATENT |= {"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
INDEXER = {"index_head_dim": 128, "index_n_heads": 8, "index_topk": 512}
COMPRESSED = COMMON | DEEPSEEK_MOE | INDEXER | {"num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64}
COMPRESSED |= {"q_lora_rank": 512, "o_lora_rank": 512, "o_groups": 8, "sliding_window": 128, "num_hash_layers": 0}
COMPRESSED |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "compress_ratios": [0, 0, *[4, 128] * 5]}
COMPRESSED |= {"first_k_dense_replace": 0, "swiglu_limit": 10.0, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
COMPRESSED |= {"norm_topk_prob": True, "compress_rope_theta": 160000, "rope_theta": 10000}
COMPRESSED |= {"rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 2048}}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}
WINDOW = {"sliding_window": 512}
LOCAL_GLOBAL = WINDOW | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 4}
GEMMA_4 = WIDE | LOCAL_GLOBAL | {"global_head_dim": 256, "hidden_size_per_layer_input": 0}
DELTA = {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_key_head_dim": 64, "linear_value_head_dim": 128, "full_attention_interval": 4}
SHARED_EXPERT = {"shared_expert_intermediate_size": 768}
MAMBA = {"mamba_num_heads": 48, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
GRANITE_MAMBA = {"mamba_n_heads": 48, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4}
GRANITE_MAMBA |= {"layer_types": ["mamba", "mamba", "attention"] * 4, "shared_intermediate_size": 768}
BLOCKS = [
    {"attention": {"no_op": not group, "n_heads_in_group": group}, "ffn": {"no_op": False, "ffn_mult": width}}
    for group, width in [(6, 2.625), (None, 1.0), (6, 5.25)] * 4
]
MINIMAX_INDEXER = {"sparse_attention_freq": [0, 0, *[1] * 10], "sparse_index_dim": 128, "sparse_num_index_heads": 4}
MINIMAX_INDEXER |= {"sparse_block_size": 128, "sparse_topk_blocks": 16, "use_sparse_attention": True}
MINIMAX_3 = WIDE | {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_layer_freq": [0, 0, *[1] * 10]}
MINIMAX_3 |= {"n_shared_experts": 1, "dense_intermediate_size": 3072, "sparse_attention_config": MINIMAX_INDEXER}
GPT = {"n_layer": 12, "n_embd": 1536, "n_head": 24, "n_positions": 32768, "vocab_size": 3072}

# A key is a model_type, and after a space the name of a variant.
_KEYS = {
    "cohere": GROUPED,
    "cohere2": GROUPED | WINDOW,
    "deepseek_v2": LATENT | {"q_lora_rank": None},
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | INDEXER,
    "deepseek_v4": COMPRESSED,
    "exaone4": WIDE | WINDOW | {"sliding_window_pattern": "LLLG", "layer_types": LOCAL_GLOBAL["layer_types"]},
    "falcon": COMMON | {"multi_query": True},
    "falcon grouped": COMMON | {"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 8},
    "gemma": WIDE,
    "gemma2": WIDE | WINDOW,
    "gemma3_text": DENSE | WINDOW,
    "gemma4_text": GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 2},
    "gemma4_text shared": GEMMA_4 | {"num_kv_shared_layers": 3, "hidden_size_per_layer_input": 256},
    "gemma4_text experts": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 16, "top_k_experts": 2, "moe_intermediate_size": 384},
    "glm4": WIDE,
    "glm4_moe": WIDE | DEEPSEEK_MOE,
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": LATENT | INDEXER | {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "glm_moe_dsa pattern": LATENT | INDEXER | {"index_topk_pattern": "FSS" * 4},
    "gpt2": GPT,
    "gpt_neox": DENSE,
    "gpt_oss": MIXTRAL | WINDOW | {"head_dim": 64, "num_key_value_heads": 8},
    "gptj": GPT,
    "granite": GROUPED,
    "granitemoe": MIXTRAL,
    "granitemoehybrid": MIXTRAL | GRANITE_MAMBA,
    "kimi_k2": LATENT | {"architectures": ["DeepseekV3ForCausalLM"]},
    "llama": GROUPED,
    "llama4_text": MIXTRAL | {"head_dim": 128, "intermediate_size_mlp": 3072, "interleave_moe_layer_step": 2},
    "minimax_m2": MIXTRAL | {"head_dim": 128, "rotary_dim": 64, "scoring_func": "sigmoid"},
    "minimax_m3": MINIMAX_3,
    "ministral3": WIDE,
    "mistral": GROUPED | {"sliding_window": None},
    "mistral window": GROUPED | WINDOW,
    "mixtral": MIXTRAL,
    "nemotron": GROUPED,
    "nemotron-nas": COMMON | ROPE | {"block_configs": BLOCKS, "architectures": ["DeciLMForCausalLM"]},
    "nemotron_h": WIDE | MAMBA | {"hybrid_override_pattern": "M-M*M-" * 2},
    "olmo2": GROUPED,
    "olmo3": GROUPED | LOCAL_GLOBAL,
    "olmoe": GROUPED | {"num_experts": 8, "num_experts_per_tok": 2},
    "opt": COMMON | {"ffn_dim": 6144},
    "phi": DENSE,
    "phi3": GROUPED,
    "phi3 window": GROUPED | WINDOW,
    "qwen2": GROUPED | WINDOW | {"use_sliding_window": False, "max_window_layers": 8},
    "qwen2_moe": GROUPED | ROUTED | SHARED_EXPERT | {"num_experts": 16},
    "qwen3": WIDE,
    "qwen3_5_moe_text": QWEN_MOE | DELTA | SHARED_EXPERT | {"mamba_ssm_dtype": "float32"},
    "qwen3_5_text": WIDE | DELTA | {"mamba_ssm_dtype": "float32"},
    "qwen3_moe": QWEN_MOE | {"mlp_only_layers": [0, 1]},
    "qwen3_next": QWEN_MOE | DELTA | SHARED_EXPERT,
    "seed_oss": WIDE,
    "smollm3": GROUPED,
    "starcoder2": GROUPED | WINDOW,
}
SMALL_CONFIGS = {name: keys | {"model_type": name.split()[0]} for name, keys in _KEYS.items()}

_TOWER = {"vision_config": {"depth": 2, "intermediate_size": 3456}}
_VISION = {"qwen2_vl": GROUPED, "qwen2_5_vl": GROUPED, "qwen3_vl": WIDE, "qwen3_vl_moe": QWEN_MOE}
SMALL_CONFIGS |= {
    f"{name}_text": {"model_type": name, "text_config": keys | {"model_type": f"{name}_text"}} | _TOWER
    for name, keys in _VISION.items()
}
