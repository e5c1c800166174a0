"""The streams that one replica is decoding.

An engine advances every stream in each step, so one counter serves them all: a stream has had `steps - first_step`
steps. The chunks of a few streamed answers, the sentinels, give that count for the unstreamed answers too.
"""

import math
from itertools import islice

from router.admission import tuning
from router.admission.replica.flight import Flight


class Decoding:
    def __init__(self) -> None:
        self.steps = 0.0
        self.streams = 0
        self.flights: dict[Flight, None] = {}
        self._sentinels: dict[Flight, None] = {}
        self._prompt_tokens = self._first_steps = 0.0  # both are summed over the streams
        self._most_behind: Flight | None = None  # the standard stream with the least lead over the TPOT target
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

    def peak_context(self, coming: list[Flight], tokens_per_step: float, of_lines: bool = False) -> float:
        """Returns the most context tokens that the running and `coming` requests will hold at once.

        Each answer is assumed to reach its expected length. The lines of batches are summed apart from the rest.
        """
        futures = [(it.length, it.tokens, it.streams) for it in coming if it.demand.is_batch is of_lines]
        for flight in self.flights:
            if flight.demand.is_batch is not of_lines:
                continue
            age = (self.steps - flight.first_step) * tokens_per_step
            futures.append(
                (
                    flight.length - age if flight.length > age else flight.length,
                    flight.tokens + age,
                    flight.streams,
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

    def join(self, flight: Flight) -> None:
        self.flights[flight] = None
        self._add(flight, flight.streams)
        if self._most_behind and flight.is_paced and self._lag_s(flight) > self._lag_s(self._most_behind):
            self._most_behind = flight

    def watch(self, flight: Flight) -> None:
        if flight.streams == 1:  # with n > 1 the answers end at different steps, so chunks do not count steps
            self._sentinels[flight] = None
            if flight.chunks and len(self._sentinels) <= tuning.SENTINELS:
                flight.chunks()  # a count is kept current only from its first reading on

    def leave(self, flight: Flight) -> None:
        del self.flights[flight]
        self._sentinels.pop(flight, None)
        self._add(flight, -flight.streams)
        if flight is self._most_behind:
            self._most_behind = None
        if not self.flights:
            self._prompt_tokens = self._first_steps = 0.0  # reset, so that rounding errors do not accumulate

    def drop_sentinels(self) -> None:
        for flight in list(islice(self._sentinels, tuning.SENTINELS)):
            del self._sentinels[flight]

    def observed_steps(self) -> float | None:
        """Returns the steps that the sentinels show since the last count, or None if there is no sentinel."""
        if not self._sentinels:
            return None
        furthest = -math.inf
        for flight in list(islice(self._sentinels, tuning.SENTINELS)):
            if (chunks := flight.chunks and flight.chunks()) is None:
                del self._sentinels[flight]
            else:
                furthest = max(furthest, flight.first_step + chunks - 1)
        return self.observed_steps() if furthest == -math.inf else max(furthest - self.steps, 0)

    def lead_s(self, tpot_target_s: float, now: float) -> float:
        """Returns the smallest lead, in seconds, that any standard stream has over the TPOT target."""
        if self._most_behind is None or abs(tpot_target_s - self._tpot_target_s) > 0.01 * tpot_target_s:
            self._tpot_target_s = tpot_target_s
            self._most_behind = max(
                [flight for flight in self.flights if flight.is_paced], key=self._lag_s, default=None
            )
        if self._most_behind is None:
            return math.inf
        return (self.steps - self._most_behind.first_step) * tpot_target_s - (now - self._most_behind.first_at)

    def _lag_s(self, flight: Flight) -> float:
        return flight.first_step * self._tpot_target_s - flight.first_at

    def _add(self, flight: Flight, streams: int) -> None:
        self.streams += streams
        self._prompt_tokens += streams * flight.tokens
        self._first_steps += streams * flight.first_step
