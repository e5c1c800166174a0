"""The desired state: an immutable value that says which replicas should exist, and where.

Every change makes a new value, so a rollback only has to make an earlier value current again.
"""

import math
import secrets
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Self

from pool.domain.adapter import Adapter
from pool.domain.catalog import Catalog
from pool.domain.engine_spec import EngineSpec
from pool.errors import PoolError

DEFAULT_DRAIN_S = 1800.0


def new_replica_id() -> str:
    return f"replica-{secrets.token_hex(4)}"


def shares_fit(total: float, gpus: int = 1) -> bool:
    """Returns whether a sum of shares fits on the GPUs. It is rounded, as a sum of floats can end just above 1."""
    return round(total, 6) <= gpus


@dataclass(frozen=True)
class Placement:
    """Says which model a replica serves, and on which GPUs. This is the part of a replica that is stored."""

    id: str
    model: str
    gpus: tuple[str, ...]
    share: float = 1.0  # The fraction that the replica takes of each of its GPUs.

    def fits_beside(self, others: Collection["Placement"]) -> bool:
        """Returns whether the other replicas leave this replica its share of each of its GPUs."""
        taken = (sum(other.share for other in others if gpu in other.gpus) for gpu in self.gpus)
        return all(shares_fit(share + self.share) for share in taken)


@dataclass(frozen=True)
class Endpoint:
    """The address of an engine that someone else runs."""

    url: str
    api_key: str | None = field(repr=False)
    label: str = field(compare=False)  # Callers see this label, and never the URL.


@dataclass(frozen=True)
class DesiredReplica:
    """An engine spec on some GPUs, on a share of one GPU, or at an endpoint."""

    spec: EngineSpec
    gpus: tuple[str, ...] = ()
    endpoint: Endpoint | None = None
    id: str = field(default_factory=new_replica_id)
    restarted_at: float = -math.inf  # An engine that is older than this time must be restarted.

    @property
    def label(self) -> str:
        """The name by which callers know the replica."""
        return self.endpoint.label if self.endpoint else self.gpus[0]

    @property
    def model(self) -> str:
        return self.spec.model

    @property
    def placement(self) -> Placement:
        return Placement(self.id, self.model, self.gpus, self.spec.share)

    @property
    def location(self) -> str:
        return self.endpoint.url if self.endpoint else ", ".join(self.gpus)

    @property
    def title(self) -> str:
        """How lines of progress name this replica."""
        others = f" and {len(self.gpus) - 1} more" * (len(self.gpus) > 1)
        return f"{self.gpus[0] + others if self.gpus else self.location}  {self.model}"

    @property
    def log_name(self) -> str:
        return self.spec.log_name(self.label)

    @property
    def is_alone(self) -> bool:
        """Whether the replica has one GPU, and has it to itself."""
        return len(self.gpus) == 1 and self.spec.share == 1

    def fits_beside(self, others: Iterable["DesiredReplica"]) -> bool:
        return self.placement.fits_beside([other.placement for other in others])


@dataclass(frozen=True)
class Quarantine:
    cause: str
    must_pass: tuple[str, ...] = ()  # The preflight probes that the GPU failed, and must pass to serve again.


@dataclass(frozen=True)
class Drain:
    """Says how the replicas that are no longer desired leave."""

    timeout_s: float = DEFAULT_DRAIN_S  # Requests that are still running after this time are ended.
    evicted: frozenset[str] = frozenset()  # The replicas with these ids leave even if their model has no other.
    # These models keep their last ready replica even if no other replica of theirs is desired.
    protected: frozenset[str] = frozenset()


class Availability(IntEnum):
    """Whether the pool may use a GPU, from most to least readily."""

    AVAILABLE = auto()
    NEW = auto()  # The GPU appeared while the pool ran, and waits for `pool add-gpu`.
    REMOVED = auto()
    QUARANTINED = auto()


@dataclass(frozen=True)
class DesiredState:
    catalog: Catalog
    replicas: tuple[DesiredReplica, ...] = ()
    # These placements cannot run now, because the GPU is absent or the model is unservable. The next start tries them.
    reserved: tuple[Placement, ...] = ()
    removed: frozenset[str] = frozenset()
    quarantined: Mapping[str, Quarantine] = field(default_factory=dict)
    # The models that a command left below min_gpus, each with that minimum. They take no GPU back at the next start.
    no_preempt: Mapping[str, int] = field(default_factory=dict)
    stub_gpus: tuple[int, int] | None = None  # The N of `--stub N`, and the count that `pool add-gpu` raised it to.

    # The fields below are not stored.
    admitted: frozenset[str] = frozenset()  # The GPUs that were present at the start, or were added since.
    suspended: Mapping[str, str] = field(default_factory=dict)  # Quarantines that last only until the next start.
    drain: Drain = field(default_factory=Drain)
    preloaded: tuple[Adapter, ...] = ()  # `pool apply` loads a catalog's adapters before callers are switched to it.

    @property
    def managed(self) -> list[DesiredReplica]:
        """The replicas whose engines the pool runs itself."""
        return [replica for replica in self.replicas if replica.gpus]

    def adapters_for(self, spec: EngineSpec) -> list[Adapter]:
        """Returns the adapters that an engine should have loaded.

        While `pool apply` changes a base's weights, the router still asks for the old versions of its adapters. So an
        engine with the new weights loads each new version under the old version's name too.
        """
        if not spec.adapter_slots:
            return []
        offered, key = self.catalog.adapters, (spec.model, spec.weights_name)
        current, coming = (
            [it for it in each if (it.base, it.base_weights) == key] for each in (offered.values(), self.preloaded)
        )
        stand_ins = [
            replace(it, version=old.version)
            for it in coming
            if (old := offered.get(it.name)) and old.base == it.base and old.base_weights != it.base_weights
        ]
        return list({it.engine_name: it for it in (*stand_ins, *coming, *current)}.values())

    def on_gpu(self, gpu: str) -> list[DesiredReplica]:
        return [replica for replica in self.replicas if gpu in replica.gpus]

    def gpu_counts(self) -> Counter[str]:
        return Counter(replica.model for replica in self.replicas for _ in replica.gpus)

    def shortfalls(self) -> dict[str, int]:
        """Returns the min_gpus of each servable model that has fewer GPUs than that."""
        counts, models, unservable = self.gpu_counts(), self.catalog.config.managed, self.catalog.unservable
        return {
            name: it.min_gpus for name, it in models.items() if counts[name] < it.min_gpus and name not in unservable
        }

    def quarantine_cause(self, gpu: str) -> str:
        return self.quarantined[gpu].cause if gpu in self.quarantined else self.suspended.get(gpu, "")

    def availability(self, gpu: str) -> Availability:
        if self.quarantine_cause(gpu):
            return Availability.QUARANTINED
        if gpu in self.removed:
            return Availability.REMOVED
        return Availability.AVAILABLE if gpu in self.admitted else Availability.NEW

    def with_replica(self, new: DesiredReplica) -> Self:
        """Adds a replica. Raises rather than use a quarantined GPU, or give a GPU out twice."""
        for gpu in filter(self.quarantine_cause, new.gpus):
            raise PoolError(f"{gpu} is quarantined: {self.quarantine_cause(gpu)}.")
        if not new.fits_beside(self.replicas):
            raise PoolError(f"Another replica already has {new.location}. See `pool status`.")
        return replace(self, replicas=(*self.replicas, new))

    def replacing(self, old: Collection[DesiredReplica], new: DesiredReplica | None) -> Self:
        """Replaces some replicas, and the reservations in their way. A restart keeps the id and the reservations."""
        ids, changed = {replica.id for replica in old}, [it.placement for it in (*old, new) if it]
        is_restart = new is not None and new.id in ids
        reserved = tuple(it for it in self.reserved if is_restart or it.fits_beside(changed))
        rest = replace(self, replicas=tuple(it for it in self.replicas if it.id not in ids), reserved=reserved)
        return rest.with_replica(new) if new else rest

    def cleared(self, gpu: str) -> Self:
        """Drops every replica and reservation that uses the GPU."""
        replicas = tuple(replica for replica in self.replicas if gpu not in replica.gpus)
        return replace(self, replicas=replicas, reserved=tuple(it for it in self.reserved if gpu not in it.gpus))

    def with_quarantine(self, gpu: str, quarantine: Quarantine) -> Self:
        return replace(self.cleared(gpu), quarantined={**self.quarantined, gpu: quarantine})

    def without_quarantine(self, gpu: str) -> Self:
        quarantined = {each: quarantine for each, quarantine in self.quarantined.items() if each != gpu}
        suspended = {each: cause for each, cause in self.suspended.items() if each != gpu}
        return replace(self, quarantined=quarantined, suspended=suspended)

    def with_absent(self, gpu: str) -> Self:
        """Turns the replicas of a GPU that has left the host into reservations."""
        lost = tuple(replica.placement for replica in self.replicas if gpu in replica.gpus)
        return replace(self.cleared(gpu), reserved=(*lost, *self.reserved), admitted=self.admitted - {gpu})
