"""The streams that one replica is decoding.

An engine gives every stream a token in each step, so one step counter stands for them all: a stream has had
`steps - first_step` steps. A few streamed answers, the witnesses, show the count for the unstreamed ones too.
"""

import math
from itertools import islice

from router.admission.ticket import Ticket

WITNESSES = 2  # one alone may be holding back a tool call


class Batch:
    def __init__(self) -> None:
        self.steps = 0.0
        self.streams = 0
        self.tickets: dict[Ticket, None] = {}
        self._witnesses: dict[Ticket, None] = {}
        self._prompt_tokens = self._first_steps = 0.0  # summed over the streams
        self._neediest: Ticket | None = None  # the standard stream that is least ahead of its pace
        self._pace_s = 0.0

    @property
    def age(self) -> float:
        """In steps, summed over the streams."""
        return self.streams * self.steps - self._first_steps

    @property
    def witnesses(self) -> int:
        return len(self._witnesses)

    def context(self, tokens_per_step: float) -> float:
        return self._prompt_tokens + self.age * tokens_per_step

    def peak_context(self, coming: list[Ticket], tokens_per_step: float) -> float:
        """The most context that these and the coming will hold together, if each answer has its expected length."""
        futures = [(it.length, it.tokens, it.demand.streams) for it in coming]
        for it in self.tickets:
            age = (self.steps - it.first_step) * tokens_per_step
            futures.append((it.length - age if it.length > age else it.length, it.tokens + age, it.demand.streams))
        peak = context = 0.0
        streams = 0
        for tokens_left, tokens, count in sorted(futures, reverse=True):  # a peak comes just before some answer ends
            streams += count
            context += count * tokens
            peak = max(peak, context + streams * tokens_left)
        return peak

    def join(self, ticket: Ticket, now: float) -> None:
        ticket.first_at, ticket.first_step = now, self.steps
        self.tickets[ticket] = None
        self._add(ticket, ticket.demand.streams)
        if self._neediest and ticket.is_paced and self._lag_s(ticket) > self._lag_s(self._neediest):
            self._neediest = ticket

    def watch(self, ticket: Ticket) -> None:
        if ticket.demand.streams == 1:  # the answers of a larger n end at different steps
            self._witnesses[ticket] = None

    def leave(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self._witnesses.pop(ticket, None)
        self._add(ticket, -ticket.demand.streams)
        if ticket is self._neediest:
            self._neediest = None
        if not self.tickets:
            self._prompt_tokens = self._first_steps = 0.0  # or rounding errors would pile up

    def dismiss_witnesses(self) -> None:
        for ticket in list(islice(self._witnesses, WITNESSES)):
            del self._witnesses[ticket]

    def witnessed_steps(self) -> float | None:
        """Since the last count; None with no witness."""
        if not self._witnesses:
            return None
        furthest = -math.inf
        for ticket in list(islice(self._witnesses, WITNESSES)):
            if (chunks := ticket.chunks and ticket.chunks()) is None:
                del self._witnesses[ticket]
            else:
                furthest = max(furthest, ticket.first_step + chunks - 1)
        return self.witnessed_steps() if furthest == -math.inf else max(furthest - self.steps, 0)

    def lead_s(self, pace_s: float, now: float) -> float:
        """How far ahead of one step every `pace_s` the neediest standard stream is."""
        if self._neediest is None or abs(pace_s - self._pace_s) > 0.01 * pace_s:
            self._pace_s = pace_s
            self._neediest = max([each for each in self.tickets if each.is_paced], key=self._lag_s, default=None)
        if self._neediest is None:
            return math.inf
        return (self.steps - self._neediest.first_step) * pace_s - (now - self._neediest.first_at)

    def _lag_s(self, ticket: Ticket) -> float:
        return ticket.first_step * self._pace_s - ticket.first_at

    def _add(self, ticket: Ticket, streams: int) -> None:
        self.streams += streams
        self._prompt_tokens += streams * ticket.tokens
        self._first_steps += streams * ticket.first_step
