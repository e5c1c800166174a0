"""Reads a model's traits from its small files. A file other than the config counts as absent if it is malformed."""

from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from pool.domain.traits import Traits
from pool.sizing import model_files

T = TypeVar("T")
Fetch = Callable[[str], Path]

# Mistral's own tokenizers do not list their special tokens. Every version from 2 on has the one for tool calls.
_MISTRAL_TOKENIZERS = ("tekken.json", "tokenizer.model.v[2-9]*")
_STANDARD_TOKENIZERS = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*", "s*piece*.model")


class _Token(Struct):
    content: str


class _Tokenizer(Struct):
    added_tokens: list[_Token] = []


class _NamedTemplate(Struct):
    template: str


class _TokenizerConfig(Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    added_tokens_decoder: dict[str, _Token] = {}
    auto_map: Any = None


class _Module(Struct):
    type: str


def in_folder(folder: Path) -> Traits:
    return read([path.name for path in folder.iterdir() if path.is_file()], folder.joinpath)


def read(names: Collection[str], fetch: Fetch) -> Traits:
    """Returns the traits of the model that has these files. `fetch` returns a file's path, and may download it."""
    files = _Files(names, fetch)
    config = next((name for name in model_files.CONFIGS if name in names), None)
    if model_files.QUANTIZATION in names:
        fetch(model_files.QUANTIZATION)  # The config is read together with this file.
    tokenizer = files.decode("tokenizer_config.json", _TokenizerConfig)
    return Traits(
        model_files.read_config(fetch(config)) if config else {},
        _template(files, tokenizer),
        _special_tokens(files, tokenizer) if files.has("tokenizer_config.json", *_STANDARD_TOKENIZERS) else None,
        frozenset(module.type.rpartition(".")[2] for module in files.decode("modules.json", list[_Module])),
        has_custom_tokenizer=bool(tokenizer.auto_map) and not files.has(*_STANDARD_TOKENIZERS),
    )


class _Files:
    def __init__(self, names: Collection[str], fetch: Fetch) -> None:
        self._names, self._fetch = names, fetch

    def has(self, *patterns: str) -> bool:
        return any(fnmatch(name, pattern) for name in self._names for pattern in patterns)

    def text(self, name: str) -> str:
        return self._fetch(name).read_text("utf-8-sig", errors="replace") if name in self._names else ""

    def decode(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text(name), type=kind)
        except (msgspec.DecodeError, RecursionError):
            return kind()


def _template(files: _Files, tokenizer: _TokenizerConfig) -> str:
    found = (
        files.text("chat_template.jinja")
        or tokenizer.chat_template
        or files.decode("chat_template.json", _TokenizerConfig).chat_template
    )
    return "\n".join(each.template for each in found) if isinstance(found, list) else found or ""


def _special_tokens(files: _Files, tokenizer: _TokenizerConfig) -> frozenset[str]:
    """tokenizer.json is large, so it is read only if tokenizer_config.json lists no tokens."""
    listed = tokenizer.added_tokens_decoder.values() or files.decode("tokenizer.json", _Tokenizer).added_tokens
    implied = ["[TOOL_CALLS]"] if files.has(*_MISTRAL_TOKENIZERS) else []
    return frozenset([*implied, *(token.content for token in listed)])
