"""The dimensions of a model that determine its memory use and its speed."""

import math
import re
from dataclasses import dataclass, replace

# Bytes per parameter. The 4-bit values include the quantization scales.
PRECISIONS: dict[str, float] = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp4": 0.55, "int4": 0.55}
_SPELLINGS = {"fp4": "fp4|int4|awq|gptq|w4a", "fp8": "fp8|int8|w8a", "fp16": "fp16|bf16", "fp32": "fp32"}


@dataclass(frozen=True)
class Shape:
    parameters: float
    weight_bytes: float
    layers: int
    width: int  # the number of attention heads times the head size
    kv_values: int  # the number of key and value elements that one layer caches for one token
    max_context: int = 131072
    kv_value_bytes: int = 2
    window_layers: int = 0  # layers that attend only to the last `window` tokens
    window: int = 0
    active_share: float = 1.0  # the share of parameters that one token uses; below 1 for a mixture of experts

    @property
    def kv_bytes_per_token(self) -> int:
        """The KV cache bytes that each further token adds to a long context."""
        return (self.layers - self.window_layers) * self.kv_values * self.kv_value_bytes

    @property
    def is_16_bit(self) -> bool:
        """Whether the weights have 16 bits or more."""
        return self.weight_bytes > 1.5 * self.parameters

    def kv_bytes(self, context: int) -> int:
        windowed = self.window_layers * min(context, self.window) * self.kv_values * self.kv_value_bytes
        return context * self.kv_bytes_per_token + windowed

    def with_kv_dtype(self, dtype: str | None) -> "Shape":
        return replace(self, kv_value_bytes=1) if dtype and "fp" in dtype else self

    def with_weights(self, bytes_each: float) -> "Shape":
        return replace(self, weight_bytes=self.parameters * bytes_each)


_LLAMA_8B = Shape(8.03e9, 8e9, 32, 4096, 2048)
_KNOWN = {
    "gpt-oss-120b": Shape(117e9, 65e9, 36, 4096, 1024, window_layers=18, window=128, active_share=5.1 / 117),
    "llama-3.3-70b": Shape(70.6e9, 70e9, 80, 8192, 2048),
    "gemma-3-27b": Shape(27.4e9, 54e9, 62, 4096, 4096, window_layers=52, window=1024),
    "mistral-small-3.2": Shape(24e9, 48e9, 40, 4096, 2048),
    "llama-3.1-8b": _LLAMA_8B,
    "qwen3-embedding-0.6b": Shape(0.6e9, 1.2e9, 28, 2048, 2048, max_context=32768),
    "bge-reranker-v2-m3": Shape(0.57e9, 2.3e9, 24, 1024, 2048, max_context=8192),
}
# The repositories that _KNOWN describes. A repository with a similar name may have a different precision.
SHIPPED_SOURCES = {
    "openai/gpt-oss-120b",
    "amd/Llama-3.3-70B-Instruct-FP8-KV",
    "google/gemma-3-27b-it",
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506",
    "amd/Llama-3.1-8B-Instruct-FP8-KV",
    "Qwen/Qwen3-Embedding-0.6B",
    "BAAI/bge-reranker-v2-m3",
}
# Dense models of common sizes, keyed by billions of parameters. An unknown model gets the nearest one's layout.
_TYPICAL = {
    0.5: Shape(0.5e9, 0, 24, 896, 256),
    3: Shape(3.1e9, 0, 36, 2048, 512),
    7: Shape(7.6e9, 0, 28, 3584, 1024),
    8: _LLAMA_8B,
    32: Shape(32.8e9, 0, 64, 5120, 2048),
    72: Shape(72.7e9, 0, 80, 8192, 2048),
    405: Shape(406e9, 0, 126, 16384, 2048),
}
_SIZE = re.compile(r"(?<![a-z\d.])(\d{1,4}(?:\.\d{1,3})?)([bm])(?![a-z])")


def from_name(name: str) -> Shape:
    """Returns a shipped model's shape, or else a guess from a name like "qwen-72b-fp8", or else an 8B model's."""
    name = name.lower().rstrip("/").rpartition("/")[2]
    known = next((shape for key, shape in _KNOWN.items() if key in name), None)
    size = _SIZE.search(name)
    if known or not size or not float(size[1]):
        return known or _LLAMA_8B
    billions = float(size[1]) / (1000 if size[2] == "m" else 1)
    nearest = min(_TYPICAL, key=lambda typical: abs(math.log(typical / billions)))
    parameters = _TYPICAL[nearest].parameters * billions / nearest
    each = precision_in(name) or 2
    return replace(_TYPICAL[nearest], parameters=parameters, kv_value_bytes=1 if each == 1 else 2).with_weights(each)


def guess(name: str) -> Shape | None:
    """Guesses a shape from a name, or returns None. A precision in the name overrides that of a known model."""
    name = name.lower().rstrip("/").rpartition("/")[2]
    if any(key in name for key in _KNOWN):
        return from_name(name).with_weights(each) if (each := precision_in(name)) else from_name(name)
    size = _SIZE.search(name)
    return from_name(name) if size and float(size[1]) else None


def precision_in(description: str) -> float | None:
    """Returns the bytes per parameter of the precision that a text mentions, or None if it mentions none."""
    return next((PRECISIONS[name] for name, words in _SPELLINGS.items() if re.search(words, description)), None)
