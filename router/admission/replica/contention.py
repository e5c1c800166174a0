"""How much a replica is slowed by the other replicas on its GPU.

Engines on one GPU take turns, so while n of them have work, each runs at 1/n of its speed. A flood on one model can
therefore never cost another more than its equal part. The router sees the requests of them all, so it knows n at each
moment. It divides the measured times by n, which keeps the neighbours' load out of the learned costs.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Protocol

from router.admission import tuning


class Sharer(Protocol):
    """A replica, as the others on its GPU see it."""

    shared_gpu: str
    contention: "Contention"

    @property
    def is_busy(self) -> bool: ...
    @property
    def runs_only_lines(self) -> bool: ...
    def advance(self, now: float) -> None: ...


class Contention:
    """Each factor says how many times as long the replica's work takes. All are 1 if it has the GPU to itself."""

    def __init__(self) -> None:
        self.sharers: Sequence[Sharer] = ()  # all the replicas on the GPU, if it is shared
        self.current = 1
        self.likely = 1.0  # also counts an idle neighbour, by the share of the time that it has been busy lately
        self.planned = 1.0  # also allows for a neighbour that is about to wake
        self.yields_until = -math.inf  # until then, the replica runs no lines of batches
        self._busy_share = 0.0
        self._was_busy = False
        self._at = -math.inf

    def update(self, now: float) -> None:
        """Renews the factors of all the replicas on the GPU. Call this when one of them starts or stops working."""
        loads = [each.contention._note(each, now) for each in self.sharers]
        busy, total = sum(each.is_busy for each in self.sharers), sum(loads)
        for replica, load in zip(self.sharers, loads, strict=True):
            own, current = replica.contention, 1 + busy - replica.is_busy
            if current != own.current:
                replica.advance(now)  # the time so far passed at the old speed
            own.current, own.likely = current, 1 + total - load
            own.planned = min(own.likely + 1, len(loads))

    def claim_gpu(self, now: float) -> None:
        """Stops the batches of the other replicas on the GPU, because live requests are waiting for this one."""
        for each in self.sharers:
            if each.contention is not self:
                each.contention.yields_until = now + tuning.NEIGHBOUR_MEMORY_S

    def _note(self, replica: Sharer, now: float) -> float:
        """Returns how much of an engine's turns the replica is likely to use, from 0 to 1."""
        kept = math.exp(min(self._at - now, 0) / tuning.NEIGHBOUR_MEMORY_S)
        self._busy_share = kept * self._busy_share + (1 - kept) * self._was_busy
        self._was_busy, self._at = replica.is_busy and not replica.runs_only_lines, now  # preempted lines stay away
        return max(self._busy_share, replica.is_busy)


def link(replicas: Iterable[Sharer], now: float) -> None:
    """Tells the replicas of all models which others share their GPU."""
    by_gpu: defaultdict[str, list[Sharer]] = defaultdict(list)
    for replica in replicas:
        if replica.shared_gpu:
            by_gpu[replica.shared_gpu].append(replica)
    for sharers in by_gpu.values():
        for replica in sharers:
            replica.contention.sharers = sharers
        sharers[0].contention.update(now)
