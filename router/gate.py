"""Lets new requests into a worker only as fast as the router can carry them.

A request needs one of a few slots from the reading of its body to the authority's first answer. So neither the event
loop nor the authority ever has a long backlog. No slot is given while running streams are behind, because they were
promised first. Keys take turns for the slots, and a request that has waited too long is shed.
"""

import asyncio
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable

from router.admission.queues.retry_after import SOONEST_S
from router.messages import MAX_SLOTS

MAX_TOKEN_DELAY_S = 0.6  # no request is let in while a token waits longer than this to be relayed
# A burst may wait this long. A queue that lasts longer is an overload, and waiting in it would only delay everyone.
BURST_WAIT_S, OVERLOAD_WAIT_S = 1.0, 0.15
POLL_S = 0.01
LATEST_RETRY_S = 10.0


class Entry:
    """One request's way through the gate. Its holder calls `leave`, once or more."""

    __slots__ = ("_gate", "at", "has_slot", "is_patient", "is_shed", "waiter")

    def __init__(self, gate: "Gate") -> None:
        self.has_slot = self.is_shed = self.is_patient = False
        self.at = 0.0
        self.waiter: asyncio.Future[None] | None = None
        self._gate = gate

    def leave(self) -> None:
        if self.has_slot:
            self.has_slot = False
            self._gate.free_slot()


class Gate:
    def __init__(
        self, clock: Callable[[], float], token_delay_s: Callable[[], float], has_authority: Callable[[], bool]
    ) -> None:
        self.shed = 0  # the requests that have waited too long, ever
        self.slots = MAX_SLOTS
        self._clock = clock
        self._token_delay_s = token_delay_s
        self._has_authority = has_authority
        self._taken = 0
        self._lanes: OrderedDict[Hashable, deque[Entry]] = OrderedDict()  # the lane whose turn is next comes first
        self._waiting: deque[Entry] = deque()  # the oldest first; those that have been let in leave it late
        self._empty_at = self._excused_at = -math.inf
        self._is_polling = False

    def try_to_enter(self, entry: Entry) -> bool:
        if self._lanes or not self._is_open:
            return False
        self._taken, entry.has_slot = self._taken + 1, True
        return True

    async def wait(self, entry: Entry, lane: Hashable, is_patient: bool) -> None:
        """Returns once the entry has a slot, or is shed. A patient entry is marked as shed too, but waits on."""
        now = self._clock()
        if not self._lanes:
            self._empty_at = now
        entry.at, entry.is_patient, entry.waiter = now, is_patient, asyncio.Future()
        self._lanes.setdefault(lane, deque()).append(entry)
        self._waiting.append(entry)
        if not self._is_polling:
            self._poll()
        await entry.waiter

    def retry_after_s(self) -> float:
        """Returns a wait for a shed request. Retries are spread wider as an overload lasts, because 429s cost time."""
        return random.uniform(SOONEST_S, min(SOONEST_S + self._clock() - self._empty_at, LATEST_RETRY_S))

    def free_slot(self) -> None:
        self._taken -= 1
        self._let_in()

    @property
    def _is_open(self) -> bool:
        return self._taken < self.slots and self._token_delay_s() < MAX_TOKEN_DELAY_S

    def _let_in(self) -> None:
        while self._lanes and self._is_open:
            name, lane = next(iter(self._lanes.items()))
            if (waiter := (entry := lane.popleft()).waiter) and not waiter.done():
                self._taken, entry.has_slot = self._taken + 1, True
                waiter.set_result(None)
                self._lanes.move_to_end(name)
            if not lane:
                del self._lanes[name]

    def _poll(self) -> None:
        now, waiting = self._clock(), self._waiting
        if not self._has_authority():  # its restart is no overload
            self._empty_at = self._excused_at = now
        limit_s = OVERLOAD_WAIT_S if now > self._empty_at + BURST_WAIT_S else BURST_WAIT_S
        while waiting and (waiting[0].has_slot or now >= max(waiting[0].at, self._excused_at) + limit_s):
            if (waiter := (entry := waiting.popleft()).waiter) and not waiter.done():
                entry.is_shed, self.shed = True, self.shed + 1
                if not entry.is_patient:
                    waiter.set_result(None)
        self._let_in()
        self._is_polling = bool(self._lanes or waiting)
        if self._is_polling:
            asyncio.get_running_loop().call_later(POLL_S, self._poll)
