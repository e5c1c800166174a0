"""A model's weights: their shape, their traits, and where they are or where they come from."""

from dataclasses import dataclass, field
from pathlib import Path

from pool.domain.traits import Traits
from pool.sizing.shape import Shape


@dataclass(frozen=True)
class Download:
    """The files to fetch from one repository of the Hub."""

    repository: str
    revision: str
    names: tuple[str, ...]
    blobs: frozenset[str]  # The files' ids in the cache, which may also hold other revisions.
    total_bytes: int


@dataclass(frozen=True)
class Weights:
    shape: Shape
    location: Path | Download | str  # The stub needs no files, so it gets a bare name.
    traits: Traits = field(default_factory=Traits)
