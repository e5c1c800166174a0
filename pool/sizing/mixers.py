"""Describes the part of each layer that mixes tokens: attention of some kind, or a recurrence such as Mamba's.

The sizes follow the cache specs of vLLM 0.32. Where a format depends on the GPU, it is the one that ROCm uses.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pool.sizing.model_config import ModelConfig, figure

_SCALE_BYTES = 4  # an indexer's 8-bit key has one 32-bit scale
_COMPRESSED_BYTES = 584  # DeepSeek V4's entry: 448 values of 8 bits, 64 of 16 bits, and 8 bytes of scales
_INDEXED_RATIO = 4  # DeepSeek V4's layers of this ratio have an indexer, and compress overlapping groups


class Matrix(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Mixer:
    matrices: tuple[Matrix, ...] = ()
    kv_heads: int = 0
    kv_values: int = 0  # the elements that it caches for a token
    window: int = 0  # 0 if it caches every token
    packed_bytes: float = 0  # further cache for each token, in a format of its own
    state_bytes: int = 0
    divided: tuple[tuple[str, int], ...] = ()  # what GPUs must divide evenly, besides the attention heads


def mixers_of(config: ModelConfig) -> list[Mixer]:
    cached = config.layers - config.number("num_kv_shared_layers")  # the later layers read the earlier ones' caches
    mixers = [_mixer(config, layer) for layer in range(config.layers)]
    return [
        each if layer < cached and not config.is_encoder else Mixer(each.matrices) for layer, each in enumerate(mixers)
    ]


def kind_of(config: ModelConfig, layer: int) -> str:
    """Returns a layer's name in the config, or the name that the config's repeating pattern implies."""
    if layer < len(config.layer_names):
        return str(config.layer_names[layer])
    if every := config.number("full_attention_interval"):
        return "linear_attention" if (layer + 1) % every else "full_attention"
    if not config.window:
        return "full_attention"
    if pattern := config.listed("no_rope_layers") if config["attention_chunk_size"] else None:
        is_full = not pattern[layer % len(pattern)]
    elif pattern := config.listed("sliding_window_pattern"):  # such as "LLLG"
        is_full = pattern[layer % len(pattern)] == "G"
    elif every := config.number("sliding_window_pattern", "_sliding_window_pattern"):
        is_full = (layer + 1) % every == 0
    else:
        is_full = layer < config.number("max_window_layers")
    return "full_attention" if is_full else "sliding_attention"


def _mixer(config: ModelConfig, layer: int) -> Mixer:
    if config["compress_ratios"]:
        return _compressed_attention(config, layer)
    return KINDS.get(kind_of(config, layer), _full_attention)(config, layer)


def _attention(config: ModelConfig, kv_heads: int, head_size: int) -> Mixer:
    hidden, width, keys = config.hidden, config.heads * head_size, kv_heads * head_size
    queries = Matrix(hidden, width * (2 if config["pool_gated_queries"] else 1))
    matrices = queries, Matrix(hidden, keys), Matrix(hidden, keys), Matrix(width, hidden)
    return Mixer(matrices, kv_heads, 2 * keys, divided=(("KV heads", kv_heads),) if config["pool_no_kv_copies"] else ())


def _kv_heads(config: ModelConfig) -> int:
    if config["multi_query"] and not config["new_decoder_architecture"]:
        return 1
    return config.number("num_key_value_heads", "n_kv_heads", "num_kv_heads") or config.heads


def _sliding_attention(config: ModelConfig, layer: int) -> Mixer:
    return replace(_attention(config, _kv_heads(config), config.head_size), window=config.window)


def _full_attention(config: ModelConfig, layer: int) -> Mixer:
    if config.number("kv_lora_rank"):
        return _latent_attention(config, layer)
    if config["block_configs"]:
        block = config.block(layer, "attention")
        group = 0 if block["no_op"] else block.number("n_heads_in_group")
        return _attention(config, config.heads // group, config.head_size) if group else Mixer()
    global_heads = config.number("num_global_key_value_heads") if config["attention_k_eq_v"] else 0
    mixer = _attention(config, global_heads or _kv_heads(config), config.number("global_head_dim") or config.head_size)
    indexer = config.part("sparse_attention_config")  # MiniMax M3 caches one 16-bit key to rank blocks
    indexed = bool(indexer.item("sparse_attention_freq", layer))
    return replace(mixer, packed_bytes=indexed * 2 * indexer.number("sparse_index_dim"))


def _latent_attention(config: ModelConfig, layer: int) -> Mixer:
    """Latent attention caches one compressed vector and the rotary key, whatever the number of heads."""
    number, hidden, heads = config.number, config.hidden, config.heads
    latent, rotary, plain = number("kv_lora_rank"), number("qk_rope_head_dim"), number("qk_nope_head_dim")
    value, rank, width = number("v_head_dim"), number("q_lora_rank"), heads * (plain + rotary)
    queries = (Matrix(hidden, rank), Matrix(rank, width)) if rank else (Matrix(hidden, width),)
    others = Matrix(hidden, latent + rotary), Matrix(latent, heads * (plain + value)), Matrix(heads * value, hidden)
    mixer = Mixer(queries + others, kv_heads=1, kv_values=latent + rotary)
    if not _has_indexer(config, layer):
        return mixer
    key = number("index_head_dim")
    indexer = Matrix(hidden, key), Matrix(rank, key * number("index_n_heads"))
    return replace(mixer, matrices=mixer.matrices + indexer, packed_bytes=key + _SCALE_BYTES)


def _has_indexer(config: ModelConfig, layer: int) -> bool:
    """Whether a layer of sparse attention chooses its own tokens, and does not reuse an earlier layer's choice."""
    if not config.number("index_topk"):
        return False
    if config["index_topk_pattern"]:
        return bool(config.item("index_topk_pattern", layer) != "S")
    offset = 2 if config["index_skip_topk_offset"] is None else config.number("index_skip_topk_offset")
    return max(layer + 1 - offset, 0) % (config.number("index_topk_freq") or 1) == 0


def _compressed_attention(config: ModelConfig, layer: int) -> Mixer:
    """DeepSeek V4 caches a window of tokens, and one entry for each group of `ratio` tokens. Its values are bytes."""
    number, hidden, width = config.number, config.hidden, config.heads * config.head_size
    rank, groups, output_rank = number("q_lora_rank"), number("o_groups"), number("o_lora_rank")
    matrices = [Matrix(hidden, rank), Matrix(rank, width), Matrix(hidden, config.head_size)]
    matrices += [Matrix(width, output_rank), Matrix(groups * output_rank, hidden)]
    window_bytes, packed_bytes = config.window * _COMPRESSED_BYTES, 0.0
    if (ratio := figure(config.item("compress_ratios", layer))) > 1:
        overlap, key = (2, number("index_head_dim")) if ratio == _INDEXED_RATIO else (1, 0)
        compressor = Matrix(hidden, 2 * overlap * (config.head_size + key))
        matrices += [compressor, Matrix(rank, key * number("index_n_heads"))]
        packed_bytes = (_COMPRESSED_BYTES + (key and key + _SCALE_BYTES)) / ratio
        window_bytes += overlap * ratio * compressor.outputs * 4  # the unfinished group's tokens, in 32 bits
    values = window_bytes // max(config.window, 1)
    return Mixer(tuple(matrices), 1, values, config.window, packed_bytes, divided=(("output groups", groups),))


def _delta_net(config: ModelConfig, layer: int) -> Mixer:
    number = config.number
    key_heads, value_heads = number("linear_num_key_heads"), number("linear_num_value_heads")
    key_size, width = number("linear_key_head_dim"), value_heads * number("linear_value_head_dim")
    mixer = _recurrence(config, width, key_heads, key_size, number("linear_conv_kernel_dim"))
    return replace(mixer, divided=(("linear-attention key heads", key_heads), ("linear-attention heads", value_heads)))


def _mamba(config: ModelConfig, layer: int) -> Mixer:
    number = config.number
    heads, groups = number("mamba_num_heads", "mamba_n_heads"), number("n_groups", "mamba_n_groups")
    width, key_size = heads * number("mamba_head_dim", "mamba_d_head"), number("ssm_state_size", "mamba_d_state")
    mixer = _recurrence(config, width, groups, key_size, number("conv_kernel", "mamba_d_conv"))
    return replace(mixer, divided=(("Mamba heads", heads), ("Mamba groups", groups if groups > 1 else 0)))


def _recurrence(config: ModelConfig, width: int, key_heads: int, key_size: int, kernel: int) -> Mixer:
    """A recurrent layer keeps a matrix of `width` by `key_size`, and the last inputs of its convolution."""
    channels = width + 2 * key_heads * key_size
    each = 4 if "float32" in (config["mamba_ssm_dtype"], config["mamba_ssm_cache_dtype"]) else 2
    matrices = Matrix(config.hidden, channels + width), Matrix(width, config.hidden)
    return Mixer(matrices, state_bytes=width * key_size * each + channels * max(kernel - 1, 0) * 2)


def _no_mixer(config: ModelConfig, layer: int) -> Mixer:
    return Mixer()


# The names that a config gives its layers. The single characters are those of Nemotron-H's pattern.
FEED_FORWARD_KINDS = ("mlp", "moe", "-", "E")
RECURRENT = {"linear_attention": _delta_net, "mamba": _mamba, "M": _mamba}
KINDS = {
    **dict.fromkeys(("full_attention", "attention", "deepseek_sparse_attention", "*"), _full_attention),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), _sliding_attention),
    **dict.fromkeys(FEED_FORWARD_KINDS, _no_mixer),
    **RECURRENT,
}
