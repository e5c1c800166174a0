"""Reads from config.json how many bytes a model's weights and cache take for each value."""

import re
from typing import NamedTuple

from pool.sizing.model_config import Keys, ModelConfig, figure
from pool.sizing.shape import PRECISIONS, precision_in

_EXCLUSIONS = ("ignore", "modules_to_not_convert", "exclude", "exclude_modules", "ignored_layers")
_WHOLE_ATTENTION = re.compile(r"(?!.*(vis|mtp)).*attn([.*]*|\.o(ut)?_proj)")


class Quantization(NamedTuple):
    """Bytes for each value. Embeddings are never quantized."""

    experts: float
    attention: float
    rest: float
    cache: int
    block: int  # the side of a block of weights that shares a scale, which GPUs cannot split; or 0


def quantization_of(config: ModelConfig) -> Quantization:
    scheme = config.part("quantization_config")
    weights = {key: value for key, value in scheme.given.items() if not key.startswith("kv_cache")}
    stored = 4 if (config["dtype"] or config["torch_dtype"]) == "float32" else 2
    least = _least_bytes(str(weights).lower()) or stored
    block = figure(scheme.item("weight_block_size", 0))
    rest = 1 if block else least  # blocks are FP8, even where the experts have fewer bits
    return Quantization(
        experts=PRECISIONS["fp4"] if config["expert_dtype"] == "fp4" else least,
        attention=stored if not block and _spares_attention(scheme, config.layers) else rest,
        rest=rest,
        cache=1 if config["compress_ratios"] or _asks_for_8_bit_cache(scheme) else 2,
        block=block,
    )


def _least_bytes(scheme: str) -> float | None:
    """Returns the smallest width listed, since activations may have more bits than the weights."""
    bits = re.findall(r"'(?:num_)?bits': ([1-8])\b", scheme) + re.findall(r"load_in_([48])bit': true", scheme)
    if bits:
        return 1 if min(bits) == "8" else int(min(bits)) / 4 * PRECISIONS["fp4"]
    each = precision_in(scheme)
    return each if each and each < 2 else None


def _spares_attention(scheme: Keys, layers: int) -> bool:
    """Whether most layers' attention is left unquantized, by one wildcard or by a name for each layer."""
    names = [name for name in map(str, scheme.listed(*_EXCLUSIONS)) if _WHOLE_ATTENTION.fullmatch(name[:200])]
    return len(names) > layers / 2 or any(not re.search(r"\d", name) for name in names)


def _asks_for_8_bit_cache(scheme: Keys) -> bool:
    """Whether the checkpoint makes vLLM choose an FP8 cache when --kv-cache-dtype is auto."""
    cache = scheme["kv_cache_scheme"] or scheme["kv_cache_quant_algo"]
    is_read = str(scheme["quant_method"]).startswith(("modelopt", "compressed-tensors"))
    return is_read and (str(cache).lower() == "fp8" or Keys(cache)["num_bits"] == 8)
