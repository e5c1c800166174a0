"""Reads values from a config.json, whose key names vary by family. A missing or malformed value counts as empty."""

from collections.abc import Mapping
from typing import Any

from pool.sizing.families import ALIASES, ENCODER, FAMILIES, is_encoder

MAX_FIGURE = 1 << 31
MAX_LAYERS = 1024


def figure(value: object) -> int:
    """Returns a plausible dimension as it is, and 0 for any other value."""
    return value if isinstance(value, int) and 0 < value < MAX_FIGURE else 0


class Keys:
    """A JSON object whose values may be of any type."""

    def __init__(self, given: object) -> None:
        self.given: Mapping[str, Any] = given if isinstance(given, Mapping) else {}

    def __getitem__(self, key: str) -> Any:
        return self.given.get(key)

    def part(self, key: str) -> "Keys":
        return Keys(self[key])

    def number(self, *keys: str) -> int:
        """Returns the value of the first key that holds a positive number, or else 0."""
        return next(filter(None, (figure(self[key]) for key in keys)), 0)

    def listed(self, *keys: str) -> list[Any] | str:
        """Returns the value of the first key that holds a list, or a pattern with a letter for each item."""
        return next((self[key] for key in keys if self[key] and isinstance(self[key], list | str)), [])

    def item(self, key: str, index: int) -> Any:
        """Returns an item of a list, or None if the list lacks it."""
        items = self.listed(key)
        return items[index] if index < len(items) else None


class ModelConfig(Keys):
    """The language model's keys, with its family's defaults."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        given = {**config, **Keys(config.get("text_config") or config.get("llm_config")).given}
        name = str(given.get("model_type") or "")  # Mistral's params.json has none
        self.family = ALIASES.get(name, name)
        self.is_encoder = is_encoder(self.family)
        super().__init__({**(ENCODER if self.is_encoder else FAMILIES.get(self.family, {})), **given})
        self.layer_names = self.listed("layer_types", "layers_block_type", "hybrid_override_pattern")
        layers = self.number("num_hidden_layers", "n_layers", "n_layer", "num_layers") or len(self.layer_names)
        self.layers = layers if layers <= MAX_LAYERS else 0
        self.hidden = self.number("hidden_size", "dim", "n_embd", "d_model")
        self.heads = self.number("num_attention_heads", "n_heads", "n_head")
        self.head_size = self.number("head_dim") or self.hidden // max(self.heads, 1)
        self.window = self.number("sliding_window", "attention_chunk_size") * (self["use_sliding_window"] is not False)

    def block(self, layer: int, name: str) -> Keys:
        """Returns a part of one layer, in a config that describes each layer separately as Nemotron-NAS does."""
        return Keys(self.item("block_configs", layer)).part(name)
