"""Finds the GPUs for one more replica: a whole GPU, a share of one, or a group of several."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple, Self

from pool.config.schema import Model
from pool.domain.desired import Availability, Placement
from pool.domain.engine_spec import EngineSpec
from pool.domain.fabric import Fabric
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState

MAX_SEARCH_STEPS = 5000  # This bounds the search for a group on a fabric with many faults.


class Need(NamedTuple):
    """What one replica of a model takes."""

    model: str
    gpus: int = 1
    share: float = 1.0

    @classmethod
    def of(cls, name: str, model: Model) -> Self:
        return cls(name, model.gpus_per_replica, model.gpu_share)

    @classmethod
    def of_spec(cls, spec: EngineSpec) -> Self:
        return cls(spec.model, spec.gpu_count, spec.share)

    def on(self, gpus: Iterable[str]) -> Placement:
        """Returns a proposed placement, which has no id yet."""
        return Placement("", self.model, tuple(gpus), self.share)


@dataclass(frozen=True)
class Layout:
    """The GPUs that may be used, in order of preference, and the replicas that are on them."""

    gpus: Sequence[Gpu]
    fabric: Fabric = field(default_factory=Fabric)
    fits: Callable[[str, Gpu], bool] = lambda model, gpu: True
    placements: tuple[Placement, ...] = ()

    @classmethod
    def of(cls, state: PoolState, at_worst: Availability = Availability.AVAILABLE) -> Self:
        """Returns a running pool's layout. A replica that is leaving takes no room, as a successor waits for it."""
        availability = state.desired.availability
        gpus = [gpu for gpu in state.gpus.values() if gpu.usable and availability(gpu.id) <= at_worst]
        return cls(
            sorted((gpu for gpu in gpus if gpu.id not in state.under_test), key=lambda gpu: availability(gpu.id)),
            state.fabric,
            lambda model, gpu: state.desired.catalog.may_fit(model, gpu),
            tuple(replica.placement for replica in state.staying()),
        )

    @property
    def free(self) -> list[Gpu]:
        return [gpu for gpu in self.gpus if gpu.id not in self._by_gpu]

    def count(self, model: str) -> int:
        return sum(placement.model == model for placement in self.placements)

    def adding(self, placement: Placement) -> Self:
        return replace(self, placements=(*self.placements, placement))

    def without(self, gone: Collection[Placement]) -> Self:
        return replace(self, placements=tuple(it for it in self.placements if it not in gone))

    def allows(self, new: Placement) -> bool:
        """Returns whether a replica may stay where it was placed earlier."""
        need = Need(new.model, len(new.gpus), new.share)
        return set(new.gpus) <= {gpu.id for gpu in self._with_room(need)} and not self.fabric.has_fault(new.gpus)

    def choices(self, need: Need, including: str = "", beside_itself: bool = False) -> Iterator[Placement]:
        """Yields the places for a replica, best first. `including` names a GPU that the replica must have.

        A share goes to the fullest GPU that has room. A group goes to the socket with the fewest free GPUs that can
        hold it, and spans sockets only if none can. `beside_itself` lets two replicas of a model share a GPU.
        """
        gpus = self._with_room(need, beside_itself)
        if need.gpus == 1:
            gpus.sort(key=lambda gpu: -sum(placement.share for placement in self._by_gpu.get(gpu.id, ())))
            return (need.on([gpu.id]) for gpu in gpus if including in ("", gpu.id))
        sockets: defaultdict[int | None, list[Gpu]] = defaultdict(list)
        for gpu in gpus:
            sockets[gpu.numa_node].append(gpu)
        tightest = sorted(sockets.values(), key=len)
        within = (group for socket in tightest for group in self._groups(socket, need.gpus, including))
        across = self._groups(list(chain(*reversed(tightest))), need.gpus, including) if len(sockets) > 1 else ()
        return map(need.on, chain(within, filter(self._spans_sockets, across)))

    def place_for(self, spec: EngineSpec, beside_itself: bool = False) -> Placement | None:
        """Returns the best place for a replica. This spec, not the catalog's, decides which GPUs are large enough."""
        layout = replace(self, fits=lambda _, gpu: not spec.fit_error(gpu))
        return next(layout.choices(Need.of_spec(spec), beside_itself=beside_itself), None)

    def claim(self, need: Need, donors: Sequence[Placement], including: str = "") -> Placement | None:
        """Returns a place for a replica that takes the GPUs of as few of the donors as it can, in their order."""
        across_sockets = None
        for count in range(len(donors) + 1):
            if found := next(self.without(donors[:count]).choices(need, including), None):
                if not (count and self._spans_sockets(found.gpus)):
                    return found
                across_sockets = across_sockets or found
        return across_sockets

    def displaced_by(self, new: Placement, first: Sequence[Placement] = ()) -> list[Placement]:
        """Returns the replicas that must leave for a new one. On a shared GPU, those in `first` leave first."""
        near = list(dict.fromkeys(it for gpu in new.gpus for it in self._by_gpu.get(gpu, ())))
        near.sort(key=lambda it: (it.model != new.model, first.index(it) if it in first else len(first)))
        count = sum(it.model == new.model for it in near)
        while not new.fits_beside(near[count:]):
            count += 1
        return near[:count]

    @cached_property
    def _by_gpu(self) -> dict[str, list[Placement]]:
        by_gpu: dict[str, list[Placement]] = {}
        for placement in self.placements:
            for gpu in placement.gpus:
                by_gpu.setdefault(gpu, []).append(placement)
        return by_gpu

    def _with_room(self, need: Need, beside_itself: bool = False) -> list[Gpu]:
        def has_room(gpu: Gpu) -> bool:
            others = self._by_gpu.get(gpu.id, ())
            is_there = any(other.model == need.model for other in others)
            return need.on([gpu.id]).fits_beside(others) and (beside_itself or not is_there)

        return [gpu for gpu in self.gpus if has_room(gpu) and self.fits(need.model, gpu)]

    def _spans_sockets(self, ids: Collection[str]) -> bool:
        return len({gpu.numa_node for gpu in self.gpus if gpu.id in ids}) > 1

    def _groups(self, gpus: Sequence[Gpu], size: int, including: str) -> Iterator[list[str]]:
        """Yields the sets of `size` GPUs that span no known fault, each in the order of the PCI bus."""

        def extend(group: list[str], rest: list[str]) -> Iterator[list[str]]:
            yield group
            rest = [gpu for gpu in rest if not self.fabric.has_fault([*group, gpu])] if len(group) < size else []
            for index in range(min(len(rest), len(rest) + len(group) + 1 - size)):
                yield from extend([*group, rest[index]], rest[index + 1 :])

        addresses = {gpu.id: gpu.pci_address or gpu.id for gpu in gpus}
        if not including or including in addresses:
            search = extend([including] if including else [], [gpu for gpu in addresses if gpu != including])
            groups = (group for group in islice(search, MAX_SEARCH_STEPS) if len(group) == size)
            yield from (sorted(group, key=addresses.__getitem__) for group in groups)
