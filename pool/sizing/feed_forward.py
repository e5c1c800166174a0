"""Describes the feed-forward part of each layer: an MLP that every token uses, experts that some use, or both."""

import math
from dataclasses import dataclass

from pool.sizing.mixers import FEED_FORWARD_KINDS, Matrix, kind_of
from pool.sizing.model_config import MAX_FIGURE, ModelConfig

_SHARED_WIDTH = ("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size")


@dataclass(frozen=True)
class FeedForward:
    common: tuple[Matrix, ...] = ()
    expert: tuple[Matrix, ...] = ()  # those of one expert
    experts: int = 0
    active_experts: int = 0


def feed_forward_of(config: ModelConfig, layer: int) -> FeedForward:
    number, hidden, kind = config.number, config.hidden, kind_of(config, layer)
    if config.family == "nemotron_h" and kind not in FEED_FORWARD_KINDS:  # each of its layers has one job
        return FeedForward()
    inner = number("intermediate_size", "hidden_dim", "n_inner", "ffn_dim") or 4 * hidden
    experts = number("num_local_experts", "n_routed_experts", "num_experts")
    if not experts or kind in ("mlp", "-") or _is_dense(config, layer):
        return FeedForward(_mlp(config, hidden, _dense_width(config, layer, inner)))
    width = number("moe_intermediate_size", "expert_intermediate_size") or inner
    shared = inner if config["enable_moe_block"] else number(*_SHARED_WIDTH) or number("n_shared_experts") * width
    latent = number("moe_latent_size")  # if set, the experts work on a narrower copy of the hidden vector
    projections = (Matrix(hidden, latent), Matrix(latent, hidden)) if latent else ()
    active = min(number("num_experts_per_tok", "experts_per_token", "top_k_experts") or experts, experts)
    common = _mlp(config, hidden, shared) + projections
    return FeedForward(common, _mlp(config, latent or hidden, width), experts, active)


def _mlp(config: ModelConfig, hidden: int, width: int) -> tuple[Matrix, ...]:
    inputs = 1 if config["pool_mlp_matrices"] == 2 else 2
    return (*[Matrix(hidden, width)] * inputs, Matrix(width, hidden)) if width else ()


def _is_dense(config: ModelConfig, layer: int) -> bool:
    """Whether a layer of a mixture of experts has an ordinary MLP instead."""
    step = config.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq") or 1
    return (
        layer < config.number("first_k_dense_replace")
        or layer in list(config.listed("mlp_only_layers"))
        or config.item("moe_layer_freq", layer) == 0
        or (layer + 1) % step != 0
    )


def _dense_width(config: ModelConfig, layer: int, usual: int) -> int:
    if config["block_configs"]:
        block = config.block(layer, "ffn")
        multiple = block["ffn_mult"]
        if isinstance(multiple, int | float) and 0 < multiple < MAX_FIGURE:  # Llama's rule for a gated MLP's width
            usual = 256 * math.ceil(int(multiple * config.hidden * 2 / 3) / 256)
        return 0 if block["no_op"] else block.number("intermediate_size") or usual
    if config["use_double_wide_mlp"] and layer >= config.layers - config.number("num_kv_shared_layers"):
        return 2 * usual
    return config.number("intermediate_size_mlp", "dense_intermediate_size", "shared_intermediate_size") or usual
