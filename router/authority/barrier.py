"""Waits until every worker has reported the requests that have ended by now.

A client may send its next request to one worker as soon as another worker has finished its last. Without this wait, a
key with a concurrency of 1 would sometimes be refused for a request that is already over.
"""

import math
from collections.abc import Callable, Collection
from typing import Protocol

from router.messages import Ping, ToWorker

MAX_WAIT_S = 0.5  # a worker that takes longer may have hung


class Peer(Protocol):
    @property
    def send(self) -> Callable[[ToWorker], None]: ...


class Barrier:
    def __init__(self, workers: Collection[Peer]) -> None:
        self._workers = workers
        self._owing: set[Peer] = set()
        self._waiting: list[Callable[[], None]] = []
        self._later: list[Callable[[], None]] = []  # these came after the pings, and need the next round
        self._until = math.inf

    def wait(self, then: Callable[[], None]) -> None:
        self._later.append(then)

    def note_answer(self, worker: Peer) -> None:
        self._owing.discard(worker)

    def step(self, now: float) -> None:
        if self._waiting and (not self._owing or now >= self._until):
            due, self._waiting = self._waiting, []
            for then in due:
                then()
        if self._later and not self._waiting:
            self._waiting, self._later, self._until = self._later, [], now + MAX_WAIT_S
            self._owing = set(self._workers)
            for worker in self._workers:
                worker.send(Ping())
