"""The lines of batches that one replica runs. They are counted apart, because live traffic may take all they hold."""

import math
from bisect import bisect
from collections import Counter, deque

from router.admission import tuning
from router.admission.replica.flight import Flight
from router.admission.replica.slots import Slots
from router.admission.ticket import Ticket


class Lines:
    def __init__(self, slots: Slots) -> None:
        self.tickets: dict[Flight, Ticket] = {}  # oldest first
        self.slots = slots  # what lines suggest about an unknown engine's limit must not limit live traffic
        self.streams = 0
        self.peak_context = 0.0
        self.adapters: Counter[str] = Counter()
        self.paused_until = -math.inf  # no line starts before then
        self._left_tokens = 0.0
        self._left: deque[tuple[float, float]] = deque()  # when each recent line ended, and `_left_tokens` before it

    def add(self, flight: Flight, ticket: Ticket) -> None:
        self.tickets[flight] = ticket
        self.streams += flight.streams
        self.peak_context += flight.planned_context
        if flight.demand.adapter:
            self.adapters[flight.demand.adapter] += 1

    def remove(self, flight: Flight, output_tokens: float, now: float) -> None:
        del self.tickets[flight]
        self.streams -= flight.streams
        if not self.tickets:
            self.peak_context = 0.0
        if flight.demand.adapter:
            self.adapters -= Counter([flight.demand.adapter])
        self._left.append((now, self._left_tokens))
        self._left_tokens += flight.tokens - flight.cached + output_tokens
        while self._left[0][0] < now - tuning.LONGEST_HOLD_S:
            self._left.popleft()

    def left_in_cache(self, since: float) -> float:
        """Returns the tokens of the lines that ended after `since`. The engine evicts older contexts first."""
        index = bisect(self._left, (since,))
        return self._left_tokens - self._left[index][1] if index < len(self._left) else 0
