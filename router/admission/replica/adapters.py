"""The LoRA adapters of one replica, and its slots for them.

vLLM runs a fixed number of different adapters in one step. It passes over a request for one more, for as long as that
takes, and reports nothing. So such a request waits in the router, where another replica can still take it.
"""

import math
from collections import Counter

from router.admission import tuning


class Adapters:
    def __init__(self, slots: int) -> None:
        self.loaded: frozenset[str] = frozenset()
        self._slots = slots
        self._running: Counter[str] = Counter()  # the open live requests of each adapter that has a slot
        self._draining = ""  # this adapter gets no newcomers here, so that its slot comes free
        self._short_since = self._short_at = -math.inf  # the first and the latest of a series of requests with no slot

    @property
    def is_crowded(self) -> bool:
        """Whether the free slots are so few that they are kept for adapters that run on no other replica."""
        return len(self._running) >= tuning.ADAPTER_SLOT_FILL * self._slots

    def is_running(self, adapter: str) -> bool:
        return adapter in self._running

    def can_run(self, adapter: str) -> bool:
        """Returns whether the engine has the adapter, and a slot for it."""
        has_slot = adapter in self._running or len(self._running) < self._slots
        return not adapter or (has_slot and adapter in self.loaded)

    def has_slots_for(self, adapters: set[str]) -> bool:
        """Returns whether all of these adapters fit beside those of the live requests."""
        return len(self._running.keys() | adapters) <= self._slots

    def is_draining(self, adapter: str, now: float) -> bool:
        return bool(adapter) and adapter == self._draining and now < self._short_at + tuning.ADAPTER_TURN_S

    def take(self, adapter: str) -> None:
        self._running[adapter] += 1

    def release(self, adapter: str) -> None:
        self._running[adapter] -= 1
        if not self._running[adapter]:
            del self._running[adapter]
            self._draining, self._short_at = "", -math.inf

    def note_shortage(self, now: float) -> None:
        """Notes that a request found no slot. While that goes on, the least busy adapter is drained.

        Busy adapters could otherwise keep every slot for ever. One request alone is refused before a drain begins.
        """
        if now > self._short_at + tuning.ADAPTER_TURN_S:
            self._short_since, self._draining = now, ""
        self._short_at = now
        if not self._draining and now >= self._short_since + tuning.ADAPTER_TURN_S:
            self._draining = min(self._running, key=self._running.__getitem__, default="")
