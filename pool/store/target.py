"""The stored target: which model each card should serve, and which cards should serve none."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from pool.config.schema import Model
from pool.store import versioned

VERSION = 2


class Target(versioned.Versioned):
    assignments: dict[str, str]  # a model's name by GPU id, also for cards that are absent today
    # Format 1 had none of these.
    removed: set[str] = msgspec.field(default_factory=set)
    quarantined: dict[str, str] = {}  # the cause
    must_pass: dict[str, list[str]] = {}  # the probes that a card in quarantine failed
    left_short: dict[str, int] = {}  # models that a command left below this min_gpus; a restart does not undo that
    plugged: tuple[int, int] | None = None  # `--stub` gave this many simulated cards, and add-gpu made it that many

    def content(self, models: Mapping[str, Model]) -> list[str]:
        """The models that take no other's card."""
        return [name for name, model in models.items() if self.left_short.get(name) == model.min_gpus]


def load(path: Path) -> Target:
    cure = "Restore it, or delete it to place the models afresh"
    return versioned.load(path, Target, VERSION, cure) or Target(VERSION, {})
