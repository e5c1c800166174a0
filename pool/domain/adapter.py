"""A LoRA adapter, and what one engine has loaded."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pool.domain.weights import Download


@dataclass(frozen=True)
class Adapter:
    name: str
    base: str
    version: str  # It changes with the weights.
    location: Path | Download | str = field(compare=False)  # The stub needs no files, so it may get a bare name.
    weight_bytes: int = field(default=0, compare=False)
    base_weights: str = ""  # The base's EngineSpec.weights_name. No engine with other weights may load the adapter.

    @cached_property
    def engine_name(self) -> str:
        """The name that engines know it by. New weights get a new name, so both can be loaded and share no cache."""
        return f"{self.name}@{self.version}"


def catalog_name(engine_name: str) -> str:
    """Returns the name that an adapter has in the catalog, which is its engine name without the version."""
    return engine_name.rpartition("@")[0]


@dataclass
class AdapterReport:
    """The adapters of one instance of an engine, by their engine names."""

    loaded: frozenset[str] = frozenset()
    failures: dict[str, str] = field(default_factory=dict)  # Why the last try to load an adapter failed.
    pending: int = 0  # How many wanted adapters have not been tried yet.
    pending_s: float = 0.0  # How long some have been pending without a break.
