"""What a model's small files say about it, whatever the model is called."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class Traits:
    """The default value describes a model whose files have not been read."""

    config: Mapping[str, Any] = field(default_factory=dict)  # config.json, or Mistral's params.json
    template: str = ""  # The chat template. Several templates are joined.
    special_tokens: frozenset[str] | None = None  # None if the model has no tokenizer files.
    modules: frozenset[str] = frozenset()  # The steps of a Sentence Transformers model, such as "Pooling".
    has_custom_tokenizer: bool = False  # Whether only the repository's own code can read its tokenizer.

    @cached_property
    def config_json(self) -> str:
        return json.dumps(self.config)

    @property
    def architecture(self) -> str:
        """The class that config.json names, such as "Qwen3ForCausalLM", or "" if it names none."""
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else ""
