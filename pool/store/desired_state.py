"""target.json: the part of the desired state that outlasts a restart. Formats 1 and 2 are migrated as they are read."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import field

from pool.domain.catalog import Catalog
from pool.domain.desired import DesiredReplica, DesiredState, Placement, Quarantine, new_replica_id
from pool.store import versioned

VERSION = 3
_FIX = "Restore it, or delete it to place the models afresh"


class StoredState(versioned.Versioned, omit_defaults=True):
    """DesiredState explains most of these fields."""

    replicas: tuple[Placement, ...]
    reserved: tuple[Placement, ...] = ()
    removed: frozenset[str] = frozenset()
    quarantined: dict[str, Quarantine] = field(default_factory=dict)
    no_preempt: dict[str, int] = field(default_factory=dict)
    stub_gpus: tuple[int, int] | None = None
    # The state that a running operation has reached. A start ignores it, and so rolls that operation back.
    pending: "StoredState | None" = None

    @classmethod
    def of(cls, it: DesiredState) -> "StoredState":
        replicas = tuple(sorted((replica.placement for replica in it.managed), key=lambda it: (it.gpus, it.model)))
        return cls(VERSION, replicas, it.reserved, it.removed, dict(it.quarantined), dict(it.no_preempt), it.stub_gpus)

    def restored(self, catalog: Catalog, replicas: tuple[DesiredReplica, ...]) -> DesiredState:
        """Returns the desired state with these replicas. A stored replica has no engine spec, so it cannot be used."""
        kept = self.reserved, self.removed, self.quarantined, self.no_preempt, self.stub_gpus
        return DesiredState(catalog, replicas, *kept)


class _Format2(versioned.Versioned):
    """Format 1 has only `assignments`, so it reads as format 2."""

    assignments: dict[str, str]
    removed: frozenset[str] = frozenset()
    quarantined: dict[str, str] = field(default_factory=dict)
    must_pass: dict[str, tuple[str, ...]] = field(default_factory=dict)
    left_short: dict[str, int] = field(default_factory=dict)
    plugged: tuple[int, int] | None = None

    def migrated(self) -> StoredState:
        replicas = tuple(Placement(new_replica_id(), model, (gpu,)) for gpu, model in self.assignments.items())
        quarantined = {gpu: Quarantine(cause, self.must_pass.get(gpu, ())) for gpu, cause in self.quarantined.items()}
        return StoredState(VERSION, replicas, (), self.removed, quarantined, self.left_short, self.plugged)


class StateFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1)  # With one thread, a slow save can never overwrite a later one.

    def load(self) -> StoredState:
        if (version := versioned.version_of(self._path, _FIX)) and version < VERSION:
            older = versioned.load(self._path, _Format2, version, _FIX)
            return older.migrated() if older else StoredState(VERSION, ())
        return versioned.load(self._path, StoredState, VERSION, _FIX) or StoredState(VERSION, ())

    async def save(self, state: StoredState) -> None:
        await asyncio.get_running_loop().run_in_executor(self._thread, versioned.save, self._path, state)
