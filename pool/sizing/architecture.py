"""Reads a model's dimensions from config.json, whose key names vary by family. A missing number counts as 0."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pool.sizing.shape import PRECISIONS, Shape, precision_in

MAX_FIGURE = 1 << 31

_GEMMA_3 = {
    "sliding_window_pattern": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262208,
    "tie_word_embeddings": True,
}
# The values that these families omit from config.json, because their code has defaults for them.
_DEFAULTS: dict[str, Mapping[str, object]] = {
    "gemma": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window_pattern": 2, "tie_word_embeddings": True},
    "gemma3": _GEMMA_3,
    "gemma3_text": _GEMMA_3,
    "cohere2": {"sliding_window_pattern": 4, "tie_word_embeddings": True},
    "gpt_oss": {"sliding_window_pattern": 2},
}
_UNGATED = re.compile(r"bert|^(gpt2|gptj|gpt_neox|gpt_bigcode|opt|phi|falcon|starcoder2|nemotron)$")


class Parameters(NamedTuple):
    embeddings: int
    layers: int
    inactive: int  # the part of `layers` in experts that a given token does not use


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        text = config.get("text_config")
        given = {**config, **(text if isinstance(text, dict) else {})}
        self._family = str(given.get("model_type"))
        self._keys = {**_DEFAULTS.get(self._family, {}), **given}
        self.layers = self._number("num_hidden_layers", "n_layers", "n_layer", "num_layers")
        self.hidden = self._number("hidden_size", "dim", "n_embd", "d_model")
        self.heads = self._number("num_attention_heads", "n_heads", "n_head")
        self.head_size = self._number("head_dim") or self.hidden // max(self.heads, 1)

    def shape(self, file_bytes: float | None) -> Shape:
        """Returns the model's shape. If `file_bytes` is None, the weights' size comes from the parameter count."""
        counted, each = self.parameters(), self._bytes_per_parameter()
        total = counted.embeddings + counted.layers
        if file_bytes is None:  # embeddings are never quantized
            parameters, weight_bytes = float(total), 2 * counted.embeddings + min(each, 2) * counted.layers
        else:  # vLLM loads 32-bit files as 16-bit
            parameters, weight_bytes = file_bytes / each, file_bytes / 2 if each == 4 else file_bytes
        window = self._number("sliding_window", "attention_chunk_size")
        window *= self._keys.get("use_sliding_window") is not False
        return Shape(
            parameters,
            weight_bytes,
            self.layers,
            self.heads * self.head_size,
            0 if "bert" in self._family else self._kv_values(),
            self._number("max_position_embeddings", "n_positions") or Shape.max_context,
            window_layers=self.layers - self._full_layers(window),
            window=window,
            active_share=1 - counted.inactive / max(total, 1),
            heads=self.heads,
            kv_heads=1 if self._number("kv_lora_rank") else self._kv_values() // max(2 * self.head_size, 1),
            hidden_size=self.hidden,
        )

    def parameters(self) -> Parameters:
        """Counts the language model's parameters. Norms and biases are too small to matter."""
        number, hidden = self._number, self.hidden
        matrices = 2 if _UNGATED.search(self._family) else 3
        inner = number("intermediate_size", "hidden_dim", "n_inner", "ffn_dim") or 4 * hidden
        experts = number("num_local_experts", "n_routed_experts", "num_experts")
        expert = number("moe_intermediate_size") or inner
        shared = number("shared_expert_intermediate_size") or number("n_shared_experts") * expert
        sparse_step = number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq") or 1
        sparse = max(self.layers - number("first_k_dense_replace"), 0) // sparse_step if experts else 0
        dense = (self.layers - sparse) * (number("intermediate_size_mlp") or inner)
        feed_forward = matrices * hidden * (dense + sparse * (experts * expert + shared))
        idle_experts = max(experts - (number("num_experts_per_tok", "experts_per_token") or experts), 0)
        tables = 1 if self._keys.get("tie_word_embeddings", "bert" in self._family) else 2
        return Parameters(
            embeddings=tables * number("vocab_size") * hidden,
            layers=self.layers * self._attention() + feed_forward,
            inactive=matrices * hidden * sparse * idle_experts * expert,
        )

    def _attention(self) -> int:
        number, hidden, heads = self._number, self.hidden, self.heads
        if not (latent := number("kv_lora_rank")):
            return hidden * (2 * heads * self.head_size + self._kv_values())
        plain, value, rank = number("qk_nope_head_dim"), number("v_head_dim"), number("q_lora_rank")
        query = heads * (plain + number("qk_rope_head_dim"))
        queries = rank * (hidden + query) if rank else hidden * query
        return queries + hidden * self._kv_values() + latent * heads * (plain + value) + heads * value * hidden

    def _kv_values(self) -> int:
        if latent := self._number("kv_lora_rank"):  # latent attention caches one compressed vector and the RoPE key
            return latent + self._number("qk_rope_head_dim")
        one_head = self._keys.get("multi_query") and not self._keys.get("new_decoder_architecture")
        kv_heads = 1 if one_head else self._number("num_key_value_heads", "n_kv_heads", "num_kv_heads") or self.heads
        return 2 * kv_heads * self.head_size

    def _full_layers(self, window: int) -> int:
        """Returns the number of layers that cache the whole context."""
        if isinstance(kinds := self._keys.get("layer_types"), list):
            return min(sum(kind in ("full_attention", "attention") for kind in kinds), self.layers)
        if every := self._number("full_attention_interval"):
            return self.layers // every
        if not window:
            return self.layers
        if isinstance(pattern := self._keys.get("sliding_window_pattern"), str) and pattern:  # such as "LLLG"
            return self.layers * pattern.count("G") // len(pattern)
        if every := self._number("sliding_window_pattern", "_sliding_window_pattern"):
            return self.layers // every
        return min(self._number("max_window_layers"), self.layers)

    def _bytes_per_parameter(self) -> float:
        scheme = str(self._keys.get("quantization_config")).lower()
        # Use the smallest bit width listed, since activations may have more bits than the weights.
        bits = re.findall(r"'(?:num_)?bits': ([1-8])\b", scheme) + re.findall(r"load_in_([48])bit': true", scheme)
        if bits:
            return 1 if min(bits) == "8" else int(min(bits)) / 4 * PRECISIONS["fp4"]
        if (each := precision_in(scheme)) and each < 2:
            return each
        return 4 if (self._keys.get("dtype") or self._keys.get("torch_dtype")) == "float32" else 2

    def _number(self, *keys: str) -> int:
        values = map(self._keys.get, keys)
        return next((value for value in values if isinstance(value, int) and 0 < value < MAX_FIGURE), 0)
