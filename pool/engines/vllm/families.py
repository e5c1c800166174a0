"""Finds a model's family in families.toml, which gives its parsers and what else vLLM needs to serve it."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from pool.domain.traits import Traits


class Tuning(Struct, frozen=True, forbid_unknown_fields=True):
    """The flags and variables that a family needs on one type of GPU."""

    flags: dict[str, str] = {}
    env: dict[str, str] = {}


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    """A row of families.toml, which explains the fields."""

    config: str = ""
    template: str = ""
    template_lacks: str = ""
    token: str = ""
    name: str = ""
    needs_name: bool = False

    tool_parser: str | None = None
    reasoning_parser: str | None = None
    chat_template: str | None = None
    min_batch_tokens: int = 0
    gpus: dict[str, Tuning] = {}

    def includes(self, traits: Traits, names: Sequence[str]) -> bool:
        """The files decide. A name counts only where a file is missing or the row needs it, and never against them."""
        findings = set(self._findings(traits))
        if False in findings:
            return False
        if None in findings or self.needs_name:
            return bool(self.name) and any(re.search(self.name, name.lower()) for name in names)
        return True

    def _findings(self, traits: Traits) -> Iterator[bool | None]:
        """Yields whether each condition holds, or None if the file that would tell is missing."""
        if self.config:
            yield bool(re.search(self.config, traits.config_json)) if traits.config else None
        if self.template:
            yield bool(re.search(self.template, traits.template, re.DOTALL)) if traits.template else None
        if self.template_lacks:
            yield not re.search(self.template_lacks, traits.template, re.DOTALL) if traits.template else None
        if self.token:
            yield None if traits.special_tokens is None else self.token in traits.special_tokens


_TABLE = Path(__file__).with_name("families.toml")
FAMILIES = msgspec.convert(tomllib.loads(_TABLE.read_text("utf-8"))["family"], list[Family])


def family_of(traits: Traits, *names: str) -> Family | None:
    return next((family for family in FAMILIES if family.includes(traits, names)), None)
