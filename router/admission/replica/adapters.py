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
        self._running: Counter[str] = Counter()  # the open requests of each adapter that has a slot
        self._yielding = ""  # this adapter gets no newcomers here, so that its slot comes free
        self._freed_at = -math.inf

    def serves(self, adapter: str) -> bool:
        """Returns whether the engine has the adapter. "" stands for the base model, which needs no slot."""
        return not adapter or adapter in self.loaded

    def is_running(self, adapter: str) -> bool:
        return adapter in self._running

    @property
    def is_crowded(self) -> bool:
        """Whether the free slots are so few that they are kept for adapters that run on no other replica."""
        return len(self._running) >= tuning.ADAPTER_SLOT_FILL * self._slots

    def has_slot(self, adapter: str, is_protected: bool) -> bool:
        if adapter in self._running:
            return is_protected or adapter != self._yielding
        return len(self._running) < self._slots

    def take(self, adapter: str) -> None:
        self._running[adapter] += 1

    def release(self, adapter: str, now: float) -> None:
        self._running[adapter] -= 1
        if not self._running[adapter]:
            del self._running[adapter]
            self._yielding, self._freed_at = "", now

    def make_room(self, now: float) -> None:
        """Drains the least busy adapter, if none has left lately. Busy adapters could otherwise keep every slot."""
        is_full = len(self._running) >= self._slots > 0
        if is_full and not self._yielding and now >= self._freed_at + tuning.ADAPTER_TURN_S:
            self._yielding = min(self._running, key=self._running.__getitem__)
