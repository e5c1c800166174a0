"""Sums a model's layers into its shape, and says when config.json does not give a cache layout that can be trusted."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from pool.sizing.families import FAMILIES
from pool.sizing.feed_forward import feed_forward_of
from pool.sizing.mixers import KINDS, RECURRENT, Matrix, Mixer, kind_of, mixers_of
from pool.sizing.model_config import ModelConfig
from pool.sizing.quantization import quantization_of
from pool.sizing.shape import Shape

_VOCABULARY_STEP = 64  # vLLM pads the vocabulary to a multiple of this


class Architecture:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = keys = ModelConfig(config)
        self.has_dimensions = bool(keys.layers and keys.heads and keys.head_size)
        self._mixers = mixers_of(keys)
        self._feed_forwards = [feed_forward_of(keys, layer) for layer in range(keys.layers)]
        self._bytes_each = quantization_of(keys)

    def shape(self, file_bytes: float | None) -> Shape:
        """Returns the model's shape. If `file_bytes` is None, the weights' size comes from the parameter count."""
        config, each = self._config, self._bytes_each
        embeddings = self._embeddings()
        attention = sum(_size(mixer.matrices) for mixer in self._mixers)
        common = sum(_size(part.common) for part in self._feed_forwards)
        experts = sum(part.experts * _size(part.expert) for part in self._feed_forwards)
        active = sum(part.active_experts * _size(part.expert) for part in self._feed_forwards)
        total = embeddings + attention + common + experts
        counted_bytes = embeddings * max(each.rest, 2) + attention * each.attention + common * each.rest
        counted_bytes += experts * each.experts
        stored_bytes = counted_bytes if file_bytes is None else file_bytes
        scale = stored_bytes / max(counted_bytes, 1)  # the files may also hold a vision tower or draft layers

        full = [mixer for mixer in self._mixers if mixer.kv_values and not mixer.window]
        windowed = [mixer for mixer in self._mixers if mixer.kv_values and mixer.window]
        return Shape(
            parameters=total * scale or stored_bytes / each.rest,
            weight_bytes=stored_bytes / 2 if each.rest == 4 else stored_bytes,  # vLLM loads 32-bit files as 16-bit
            layers=config.layers,
            width=config.heads * config.head_size,
            kv_values=_mean_values(full or windowed),
            max_context=config.number("max_position_embeddings", "n_positions") or Shape.max_context,
            kv_value_bytes=each.cache,
            window_layers=0 if config.is_encoder else config.layers - len(full),
            window=config.window if windowed else 0,
            active_share=1 - (experts - active) / max(total, 1),
            heads=config.heads,
            kv_heads=_fewest_heads(full or windowed),
            hidden_size=config.hidden,
            embeddings=int(embeddings * scale),
            adapter_values=self._adapter_values(),
            divided=self._divided(),
            uncached_layers=0 if config.is_encoder else config.layers - len(full) - len(windowed),
            window_kv_values=_mean_values(windowed),
            window_kv_heads=_fewest_heads(windowed),
            packed_bytes=math.ceil(sum(mixer.packed_bytes for mixer in self._mixers)),
            state_bytes=sum(mixer.state_bytes for mixer in self._mixers),
            unknown_layout=self._doubt(),
        )

    def _embeddings(self) -> int:
        config, number = self._config, self._config.number
        tables = 1 if config["tie_word_embeddings"] else 2
        per_layer = number("vocab_size_per_layer_input") * number("hidden_size_per_layer_input")
        positions = number("n_positions", "max_position_embeddings") if config["pool_position_table"] else 0
        return (tables * number("vocab_size") + positions) * config.hidden + config.layers * per_layer

    def _adapter_values(self) -> int:
        mixers = sum(sum(map(sum, mixer.matrices)) for mixer in self._mixers)
        parts = self._feed_forwards
        return mixers + sum(sum(map(sum, part.common)) + part.experts * sum(map(sum, part.expert)) for part in parts)

    def _divided(self) -> tuple[tuple[str, int], ...]:
        counts = [count for mixer in self._mixers for count in mixer.divided]
        block = self._bytes_each.block
        for part in self._feed_forwards:
            if part.expert:  # vLLM refines the experts' blocks to suit the split
                counts.append(("channels in each expert", part.expert[0].outputs))
            elif part.common and block:
                counts.append(("FP8 blocks across each MLP", part.common[0].outputs // block))
            elif part.common:
                counts.append(("channels in each MLP", part.common[0].outputs))
        rows = _VOCABULARY_STEP * math.ceil(self._config.number("vocab_size") / _VOCABULARY_STEP)
        return tuple(dict.fromkeys(each for each in [*counts, ("embedding rows", rows)] if each[1]))

    def _doubt(self) -> str:
        """Returns why the cache's figures are only a guess, or "" if they can be trusted."""
        config = self._config
        if config.is_encoder:
            return ""
        if config.family and config.family not in FAMILIES:
            return f"its model_type, {config.family!r:.60}, is not one that the pool knows"
        if not self.has_dimensions:
            return "its config lacks the number of layers, the number of heads or their size"
        if config.layer_names and len(config.layer_names) != config.layers:
            return f"its config names {len(config.layer_names)} layers but counts {config.layers}"
        for layer, mixer in enumerate(self._mixers):
            if (kind := kind_of(config, layer)) not in KINDS:
                return f"it has layers of the kind {kind!r:.60}, which the pool does not know"
            if kind in RECURRENT and not mixer.state_bytes:
                return f"its config does not give the state of its {kind!r} layers"
        if not any(mixer.kv_values or mixer.state_bytes for mixer in self._mixers):
            return "none of its layers seems to have a cache"
        return ""


def _size(matrices: Iterable[Matrix]) -> int:
    return sum(inputs * outputs for inputs, outputs in matrices)


def _mean_values(mixers: list[Mixer]) -> int:
    return math.ceil(sum(mixer.kv_values for mixer in mixers) / max(len(mixers), 1))


def _fewest_heads(mixers: list[Mixer]) -> int:
    return min((mixer.kv_heads for mixer in mixers), default=0)
