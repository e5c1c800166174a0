"""The streams that one replica is decoding.

An engine advances every stream in each step, so one counter serves them all: a stream has had `steps - first_step`
steps. The chunks of a few streamed answers, the sentinels, give that count for the unstreamed answers too.
"""

import math
from itertools import islice

from router.admission.ticket import Ticket

SENTINELS = 2  # how many streams are watched; a single one may go quiet while the engine buffers a tool call


class Batch:
    def __init__(self) -> None:
        self.steps = 0.0
        self.streams = 0
        self.tickets: dict[Ticket, None] = {}
        self._sentinels: dict[Ticket, None] = {}
        self._prompt_tokens = self._first_steps = 0.0  # both are summed over the streams
        self._most_behind: Ticket | None = None  # the standard stream with the least lead over the TPOT target
        self._tpot_target_s = 0.0

    @property
    def age(self) -> float:
        """The steps made so far, summed over the streams."""
        return self.streams * self.steps - self._first_steps

    @property
    def sentinels(self) -> int:
        return len(self._sentinels)

    def context(self, tokens_per_step: float) -> float:
        return self._prompt_tokens + self.age * tokens_per_step

    def peak_context(self, coming: list[Ticket], tokens_per_step: float) -> float:
        """Returns the most context tokens that the running and `coming` requests will hold at once.

        Each answer is assumed to reach its expected length.
        """
        futures = [(ticket.length, ticket.tokens, ticket.demand.streams) for ticket in coming]
        for ticket in self.tickets:
            age = (self.steps - ticket.first_step) * tokens_per_step
            futures.append(
                (
                    ticket.length - age if ticket.length > age else ticket.length,
                    ticket.tokens + age,
                    ticket.demand.streams,
                )
            )
        peak = context = 0.0
        streams = 0
        # A peak always comes just before some answer ends.
        for tokens_left, tokens, count in sorted(futures, reverse=True):
            streams += count
            context += count * tokens
            peak = max(peak, context + streams * tokens_left)
        return peak

    def join(self, ticket: Ticket, now: float) -> None:
        ticket.first_at, ticket.first_step = now, self.steps
        self.tickets[ticket] = None
        self._add(ticket, ticket.demand.streams)
        if self._most_behind and ticket.has_tpot_target and self._lag_s(ticket) > self._lag_s(self._most_behind):
            self._most_behind = ticket

    def watch(self, ticket: Ticket) -> None:
        if ticket.demand.streams == 1:  # with n > 1 the answers end at different steps, so chunks do not count steps
            self._sentinels[ticket] = None

    def leave(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        self._sentinels.pop(ticket, None)
        self._add(ticket, -ticket.demand.streams)
        if ticket is self._most_behind:
            self._most_behind = None
        if not self.tickets:
            self._prompt_tokens = self._first_steps = 0.0  # reset, so that rounding errors do not accumulate

    def drop_sentinels(self) -> None:
        for ticket in list(islice(self._sentinels, SENTINELS)):
            del self._sentinels[ticket]

    def observed_steps(self) -> float | None:
        """Returns the steps that the sentinels show since the last count, or None if there is no sentinel."""
        if not self._sentinels:
            return None
        furthest = -math.inf
        for ticket in list(islice(self._sentinels, SENTINELS)):
            if (chunks := ticket.chunks and ticket.chunks()) is None:
                del self._sentinels[ticket]
            else:
                furthest = max(furthest, ticket.first_step + chunks - 1)
        return self.observed_steps() if furthest == -math.inf else max(furthest - self.steps, 0)

    def lead_s(self, tpot_target_s: float, now: float) -> float:
        """Returns the smallest lead, in seconds, that any standard stream has over the TPOT target."""
        if self._most_behind is None or abs(tpot_target_s - self._tpot_target_s) > 0.01 * tpot_target_s:
            self._tpot_target_s = tpot_target_s
            self._most_behind = max(
                [ticket for ticket in self.tickets if ticket.has_tpot_target], key=self._lag_s, default=None
            )
        if self._most_behind is None:
            return math.inf
        return (self.steps - self._most_behind.first_step) * tpot_target_s - (now - self._most_behind.first_at)

    def _lag_s(self, ticket: Ticket) -> float:
        return ticket.first_step * self._tpot_target_s - ticket.first_at

    def _add(self, ticket: Ticket, streams: int) -> None:
        self.streams += streams
        self._prompt_tokens += streams * ticket.tokens
        self._first_steps += streams * ticket.first_step
