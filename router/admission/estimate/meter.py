"""Counts the work that one replica does and the time that it takes, and teaches both to the model's costs."""

import math
from typing import NamedTuple

from router.admission.estimate.cost import Costs, Work

WINDOW_S = 0.5  # an engine may send several steps' tokens at once, which would drown a shorter one
SHORTEST_WINDOW_S = 0.05
SPEED_MEMORY_S = 3.0  # of busy time
ODD_TIMES = 2.5
TYPICAL_WEIGHT = 50.0  # of the belief that a replica is like the others: a fifth of one window's


class Mark(NamedTuple):
    busy_s: float
    reckoned_steps: float
    work: Work
    unsure_s: float  # of prefill that was under way, and so is counted on the wrong side of the mark


class Meter:
    def __init__(self, costs: Costs) -> None:
        self.slowness = 1.0  # its recent times over what the model's costs predict
        self.typical_slowness = 1.0  # of the model's replicas
        self.busy_s = 0.0
        self._costs = costs
        self._work = [0.0] * len(Work._fields)
        self._reckoned_steps = 0.0
        self._opened: Mark | None = None
        self._settled: Mark | None = None
        self._recent = [0.0] * len(Work._fields)  # weighted sums of work and of its time
        self._recent_s = self._recent_at = 0.0
        self._is_odd = False

    def mark(self, unsure_s: float = 0) -> Mark:
        return Mark(self.busy_s, self._reckoned_steps, Work(*self._work), unsure_s)

    def count_steps(self, steps: float, streams: int, context: float, seen: bool) -> None:
        work = self._work
        work[0] += steps
        work[1] += steps * streams
        work[2] += steps * context
        if not seen:
            self._reckoned_steps += steps
            self.spoil()

    def count_prefill(self, tokens: float, pairs: float, in_counted_step: bool) -> None:
        work = self._work
        work[0] -= in_counted_step  # its cost covers the step that it ran in
        work[3] += 1
        work[4] += tokens
        work[5] += pairs

    def settle(self, unsure_s: float) -> None:
        """All work up to now has been counted, so a window may end or begin here."""
        self._settled = self.mark(unsure_s)
        self._opened = self._opened or self._settled

    def spoil(self) -> None:
        """Since it last settled, the replica has spent time on work that was not seen."""
        if self._opened:
            self.read(SHORTEST_WINDOW_S)
            self._opened = self._settled = None

    def read(self, at_least_s: float) -> None:
        opened, settled = self._opened, self._settled
        if not opened or not settled or settled is opened:
            return
        work, seconds = settled.work.since(opened.work), settled.busy_s - opened.busy_s
        # More prompt than was ever timed is read however quick it was, or its like would go on being feared. With
        # known costs, the same surprise is more likely a cache hit.
        is_news = work.prompt_tokens > self._costs.timed_tokens and self._costs.seconds(work) >= ODD_TIMES * WINDOW_S
        if seconds >= at_least_s or is_news:
            self.observe(work, seconds, opened.unsure_s + min(settled.unsure_s, seconds))
            self._opened = settled

    def observe(self, work: Work, seconds: float, unsure_s: float) -> None:
        expected_s = self.slowness * self._costs.seconds(work)
        if expected_s <= 0:  # a pause with no work to blame it on
            return
        was_odd, self._is_odd = (
            self._is_odd,
            self._costs.trusted and seconds > ODD_TIMES * expected_s + unsure_s + WINDOW_S,
        )
        if self._is_odd and not was_odd:  # one is a hiccup; it takes two in a row to mean anything
            return
        noise_s = self._costs.noise_s(work, seconds) + unsure_s / 2
        weight = seconds / noise_s**2
        kept = math.exp((self._recent_at - self.busy_s) / SPEED_MEMORY_S)
        self._recent = [kept * before + weight * count for before, count in zip(self._recent, work, strict=True)]
        self._recent_s, self._recent_at = kept * self._recent_s + weight * seconds, self.busy_s
        self.update()
        scale = self.typical_slowness / self.slowness
        self._costs.observe(work, seconds * scale, noise_s * scale)

    def forget(self) -> None:
        self._recent, self._recent_s = [0.0] * len(Work._fields), 0.0
        self.update()

    def update(self) -> None:
        """Works from the raw sums, so that an error is not corrected twice when the costs have learned it too."""
        predicted_s = max(self._costs.seconds(self._recent), 0)
        self.slowness = (self._recent_s + TYPICAL_WEIGHT) / (predicted_s + TYPICAL_WEIGHT)
