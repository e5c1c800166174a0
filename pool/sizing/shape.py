"""The dimensions of a model that determine its memory use and its speed, and a guess at them from its name."""

import math
import re
from dataclasses import dataclass, replace

# Bytes per parameter. The 4-bit values include the quantization scales.
PRECISIONS: dict[str, float] = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp4": 0.55, "int4": 0.55}
_SPELLINGS = {"fp4": "fp4|int4|awq|gptq|w4a", "fp8": "fp8|int8|w8a", "fp16": "fp16|bf16", "fp32": "fp32"}
_STATES_PER_SESSION = 3  # vLLM reserves the current state and up to two checkpoints for its prefix cache


@dataclass(frozen=True)
class Shape:
    """A shape crosses an upgrade, so a new field goes at the end and has a default."""

    parameters: float
    weight_bytes: float
    layers: int
    width: int  # the number of attention heads times the head size
    kv_values: int  # the number of key and value elements that one layer caches for one token
    max_context: int = 131072
    kv_value_bytes: int = 2
    window_layers: int = 0  # layers that cache at most the last `window` tokens
    window: int = 0
    active_share: float = 1.0  # the share of parameters that one token uses; below 1 for a mixture of experts
    heads: int = 0  # 0 if unknown
    kv_heads: int = 0  # 0 if unknown, and 1 for latent attention, whose one vector every GPU needs
    hidden_size: int = 0  # 0 means the same as `width`
    embeddings: int = 0  # the parameters in embedding tables, which quantization leaves at 16 bits
    adapter_values: int = 0  # the elements in a LoRA adapter of rank 1 on every matrix, or 0 if unknown
    divided: tuple[tuple[str, int], ...] = ()  # what else GPUs must divide evenly, as a plural noun and its count
    uncached_layers: int = 0  # those of `window_layers` that cache no tokens, such as Mamba layers
    window_kv_values: int = 0  # 0 means the same as `kv_values`
    window_kv_heads: int = 0  # 0 means the same as `kv_heads`
    packed_bytes: int = 0  # further cache for each token, in a format of its own, which every GPU holds whole
    state_bytes: int = 0  # what linear-attention and Mamba layers keep for each sequence, whatever its length
    unknown_layout: str = ""  # why the cache's figures are only a guess, or "" if they can be trusted

    @property
    def hidden(self) -> int:
        return self.hidden_size or self.width

    @property
    def has_cache(self) -> bool:
        """Whether the model keeps anything between steps. An encoder such as BERT does not."""
        return bool(self.unknown_layout or self.session_bytes(1))

    @property
    def kv_bytes_per_token(self) -> int:
        """The KV cache bytes that each further token adds to a long context."""
        return (self.layers - self.window_layers) * self.kv_values * self.kv_value_bytes + self.packed_bytes

    @property
    def is_16_bit(self) -> bool:
        """Whether the weights have 16 bits or more."""
        return self.weight_bytes - 2 * self.embeddings > 1.5 * (self.parameters - self.embeddings)

    def kv_bytes(self, context: int) -> int:
        windowed = (self.window_layers - self.uncached_layers) * (self.window_kv_values or self.kv_values)
        return context * self.kv_bytes_per_token + min(context, self.window) * windowed * self.kv_value_bytes

    def session_bytes(self, context: int) -> int:
        return self.kv_bytes(context) + _STATES_PER_SESSION * self.state_bytes

    def adapter_bytes(self, rank: int) -> int:
        """Returns the size of one 16-bit LoRA slot. The fallback has the proportions of a Llama layer."""
        return 2 * rank * (self.adapter_values or 20 * self.hidden * self.layers)

    def with_kv_dtype(self, dtype: str | None) -> "Shape":
        """Applies a value of --kv-cache-dtype. None and "auto" keep the type that the checkpoint asks for."""
        if dtype in ("bfloat16", "float16"):
            return self.with_kv_bytes(2)
        return self.with_kv_bytes(1) if dtype and "fp" in dtype else self

    def with_kv_bytes(self, bytes_each: int) -> "Shape":
        """Changes the cache's precision, unless all of a long context is packed in the model's own format."""
        is_fixed = self.packed_bytes and self.window_layers == self.layers
        return self if is_fixed else replace(self, kv_value_bytes=bytes_each)

    def with_weights(self, bytes_each: float) -> "Shape":
        return replace(self, weight_bytes=self.parameters * bytes_each + self.embeddings * max(2 - bytes_each, 0))

    def split_problem(self, gpus: int) -> str | None:
        """Returns why tensor parallelism cannot split the model over this many GPUs, or None if it can."""
        if self.heads % gpus:
            return f"{gpus} GPUs cannot divide its {self.heads} attention heads evenly"
        if self.unknown_layout:  # the other counts may have been misread
            return None
        for kv_heads in (self.kv_heads, self.window_kv_heads):
            if kv_heads % gpus and gpus % kv_heads:
                return f"{gpus} GPUs can neither divide nor copy its {kv_heads} KV heads evenly"
        uneven = (
            f"{gpus} GPUs cannot divide its {count:,} {noun} evenly" for noun, count in self.divided if count % gpus
        )
        return next(uneven, None)

    def on_each_of(self, gpus: int) -> "Shape":
        """Returns one GPU's part of the model. A KV head is never split, so GPUs beyond their number hold copies."""
        kv_parts = min(gpus, self.kv_heads or gpus)
        window_parts = min(gpus, self.window_kv_heads or kv_parts)
        return replace(
            self,
            parameters=self.parameters / gpus,
            weight_bytes=self.weight_bytes / gpus,
            embeddings=self.embeddings // gpus,
            hidden_size=self.hidden if gpus > 1 else self.hidden_size,
            width=self.width // gpus,
            heads=self.heads // gpus,
            kv_heads=self.kv_heads // kv_parts,
            kv_values=self.kv_values // kv_parts,
            window_kv_heads=self.window_kv_heads // window_parts,
            window_kv_values=self.window_kv_values // window_parts,
            state_bytes=math.ceil(self.state_bytes / gpus),
        )


def _mixture(
    billions: float, active: float, layers: int, heads: int, kv_heads: int, hidden: int, experts: int, expert: int
) -> Shape:
    """Returns a 16-bit mixture of experts of Qwen3's design. `expert` is the width of one of a layer's `experts`."""
    width, kv_values = 128 * heads, 2 * 128 * kv_heads
    return Shape(
        billions * 1e9,
        billions * 2e9,
        layers,
        width,
        kv_values,
        max_context=262144,
        active_share=active / billions,
        heads=heads,
        kv_heads=kv_heads,
        hidden_size=hidden,
        embeddings=2 * 151936 * hidden,
        adapter_values=layers * (4 * hidden + 2 * width + kv_values + 3 * experts * (hidden + expert)),
        divided=(("channels in each expert", expert),),
    )


_LLAMA_8B = Shape(8.03e9, 8e9, 32, 4096, 2048, heads=32, kv_heads=8)
_EMBEDDER = Shape(0.6e9, 1.2e9, 28, 2048, 2048, max_context=32768, heads=16, kv_heads=8, hidden_size=1024)
_ENCODER = Shape(0.57e9, 2.3e9, 24, 1024, 0, max_context=8192, heads=16)
# Models of common sizes, keyed by billions of parameters. An unknown model gets the nearest one's layout.
_DENSE: dict[float, Shape] = {
    0.5: Shape(0.5e9, 0, 24, 896, 256),
    3: Shape(3.1e9, 0, 36, 2048, 512, heads=16, kv_heads=2),
    7: Shape(7.6e9, 0, 28, 3584, 1024, heads=28, kv_heads=4),
    8: _LLAMA_8B,
    32: Shape(32.8e9, 0, 64, 5120, 2048, heads=40, kv_heads=8),
    72: Shape(72.7e9, 0, 80, 8192, 2048, heads=64, kv_heads=8),
    405: Shape(406e9, 0, 126, 16384, 2048, heads=128, kv_heads=8),
}
_MIXTURES: dict[float, Shape] = {
    30: _mixture(30.5, 3.3, layers=48, heads=32, kv_heads=4, hidden=2048, experts=128, expert=768),
    235: _mixture(235.1, 22.2, layers=94, heads=64, kv_heads=4, hidden=4096, experts=128, expert=1536),
    480: _mixture(480.2, 35.5, layers=62, heads=96, kv_heads=8, hidden=6144, experts=160, expert=2560),
}
# Each key is a part of a name.
_KNOWN = {
    "gpt-oss-120b": Shape(
        117e9,
        65e9,
        36,
        4096,
        1024,
        window_layers=18,
        window=128,
        active_share=5.1 / 117,
        heads=64,
        kv_heads=8,
        hidden_size=2880,
        adapter_values=80_700_000,
        divided=(("KV heads", 8),),
    ),
    "llama-3.3-70b": Shape(70.6e9, 70e9, 80, 8192, 2048, heads=64, kv_heads=8),
    "gemma-3-27b": Shape(
        27.4e9, 54e9, 62, 4096, 4096, window_layers=52, window=1024, heads=32, kv_heads=16, hidden_size=5376
    ),
    "mistral-small-3.2": Shape(
        24e9, 48e9, 40, 4096, 2048, heads=32, kv_heads=8, hidden_size=5120, adapter_values=5_780_000
    ),
    "llama-3.1-8b": _LLAMA_8B,
    "qwen3-embedding-0.6b": _EMBEDDER,
    "bge-reranker-v2-m3": _ENCODER,
    "qwen3-30b": _MIXTURES[30],
    "qwen3-coder-30b": _MIXTURES[30],
    "qwen3-235b": _MIXTURES[235],
    "qwen3-coder-480b": _MIXTURES[480],
}
# The repositories whose own precision _KNOWN gives. A repository with a similar name may have a different one.
SHIPPED_SOURCES = {
    "openai/gpt-oss-120b",
    "amd/Llama-3.3-70B-Instruct-FP8-KV",
    "google/gemma-3-27b-it",
    "mistralai/Mistral-Small-3.2-24B-Instruct-2506",
    "amd/Llama-3.1-8B-Instruct-FP8-KV",
    "Qwen/Qwen3-Embedding-0.6B",
    "BAAI/bge-reranker-v2-m3",
}
# Kinds of model that are small, for a name that gives no size.
_SMALL = {r"\b(bge|e5|gte)\b|bert|minilm|mpnet": _ENCODER, "embed|rerank": _EMBEDDER}
# A size is 72b, 135m or 8x7b. "1m" is left out, because it gives a context length.
_SIZE = re.compile(r"(?<![a-z\d.])(?:([1-9]\d?)x)?(\d{1,4}(?:\.\d{1,3})?)(b|(?<=\d\d)m)(?![a-z])")
_ACTIVE = re.compile(r"[-_]a(\d{1,4}(?:\.\d{1,3})?)([bm])(?![a-z])")


def from_name(name: str) -> Shape:
    """Returns `guess(name)`, or else a small model's shape if the name suggests one, or else an 8B model's."""
    small = (shape for words, shape in _SMALL.items() if re.search(words, repository_name(name)))
    return guess(name) or next(small, _LLAMA_8B)


def guess(name: str) -> Shape | None:
    """Returns a known model's shape, or a guess from a name like "qwen-72b-fp8" or "235b-a22b", or else None."""
    name = repository_name(name)
    each = precision_in(name)
    if known := next((shape for key, shape in _KNOWN.items() if key in name), None):
        differs = each and not math.isclose(each, known.weight_bytes / known.parameters, rel_tol=0.1)
        return known.with_weights(each) if each and differs else known
    if shape := _of_size_in(name):
        return replace(shape, kv_value_bytes=1 if each == 1 else 2).with_weights(each or 2)
    return None


def precision_in(description: str) -> float | None:
    """Returns the bytes per parameter of the precision that a text mentions, or None if it mentions none."""
    return next((PRECISIONS[name] for name, words in _SPELLINGS.items() if re.search(words, description)), None)


def repository_name(name: str) -> str:
    return name.lower().rstrip("/").rpartition("/")[2]


def _of_size_in(name: str) -> Shape | None:
    size, active = _SIZE.search(name), _ACTIVE.search(name)
    if not size or not (billions := _billions(size[2], size[3])):
        return None
    if active and 0 < (share := _billions(active[1], active[2]) / billions) < 1:
        return replace(_nearest(_MIXTURES, billions), active_share=share)
    shape = _nearest(_DENSE, billions)
    if (experts := int(size[1] or 1)) > 1:  # The experts copy the MLP, which is 3/4 of a model. A token uses two.
        growth = 1 / 4 + 3 / 4 * experts
        return replace(shape, parameters=shape.parameters * growth, active_share=(1 / 4 + 3 / 4 * 2) / growth)
    return shape


def _billions(number: str, unit: str) -> float:
    return float(number) / (1000 if unit == "m" else 1)


def _nearest(typical: dict[float, Shape], billions: float) -> Shape:
    size = min(typical, key=lambda each: abs(math.log(each / billions)))
    shape, scale = typical[size], billions / size
    return replace(shape, parameters=shape.parameters * scale, embeddings=int(shape.embeddings * scale))
