"""Counts the work that one replica does and the time that it takes, and teaches both to the model's costs."""

import math
from typing import NamedTuple

from router.admission.estimate.cost import CostModel, Work

WINDOW_S = 0.5  # an engine may send several steps' tokens at once, which would drown a shorter one
SHORTEST_WINDOW_S = 0.05
SPEED_MEMORY_S = 3.0  # of busy time
OUTLIER_RATIO = 2.5
TYPICAL_WEIGHT = 50.0  # of the belief that a replica is like the others: a fifth of one window's


class Mark(NamedTuple):
    busy_s: float
    estimated_steps: float
    work: Work
    uncertain_s: float  # of prefill that was under way, and so is counted on the wrong side of the mark


class Meter:
    def __init__(self, costs: CostModel) -> None:
        self.slowdown = 1.0  # its recent times over what the model's costs predict
        self.typical_slowdown = 1.0  # of the model's replicas
        self.busy_s = 0.0
        self._costs = costs
        self._work = [0.0] * len(Work._fields)
        self._estimated_steps = 0.0
        self._window_start: Mark | None = None
        self._window_end: Mark | None = None
        self._recent = [0.0] * len(Work._fields)  # weighted sums of work and of its time
        self._recent_s = self._recent_at = 0.0
        self._is_outlier = False

    def mark(self, uncertain_s: float = 0) -> Mark:
        return Mark(self.busy_s, self._estimated_steps, Work(*self._work), uncertain_s)

    def count_steps(self, steps: float, streams: int, context: float, seen: bool) -> None:
        work = self._work
        work[0] += steps
        work[1] += steps * streams
        work[2] += steps * context
        if not seen:
            self._estimated_steps += steps
            self.discard_window()

    def count_prefill(self, tokens: float, pairs: float, in_counted_step: bool) -> None:
        work = self._work
        work[0] -= in_counted_step  # its cost covers the step that it ran in
        work[3] += 1
        work[4] += tokens
        work[5] += pairs

    def checkpoint(self, uncertain_s: float) -> None:
        """All work up to now has been counted, so a window may end or begin here."""
        self._window_end = self.mark(uncertain_s)
        self._window_start = self._window_start or self._window_end

    def discard_window(self) -> None:
        """Since it last settled, the replica has spent time on work that was not seen."""
        if self._window_start:
            self.read(SHORTEST_WINDOW_S)
            self._window_start = self._window_end = None

    def read(self, at_least_s: float) -> None:
        start, end = self._window_start, self._window_end
        if not start or not end or end is start:
            return
        work, seconds = end.work.since(start.work), end.busy_s - start.busy_s
        # More prompt than was ever timed is read however quick it was, or its like would go on being feared. With
        # known costs, the same surprise is more likely a cache hit.
        is_informative = (
            work.prompt_tokens > self._costs.timed_tokens and self._costs.seconds(work) >= OUTLIER_RATIO * WINDOW_S
        )
        if seconds >= at_least_s or is_informative:
            self.observe(work, seconds, start.uncertain_s + min(end.uncertain_s, seconds))
            self._window_start = end

    def observe(self, work: Work, seconds: float, uncertain_s: float) -> None:
        expected_s = self.slowdown * self._costs.seconds(work)
        if expected_s <= 0:  # a pause with no work to blame it on
            return
        was_outlier, self._is_outlier = (
            self._is_outlier,
            self._costs.trusted and seconds > OUTLIER_RATIO * expected_s + uncertain_s + WINDOW_S,
        )
        if self._is_outlier and not was_outlier:  # one is a hiccup; it takes two in a row to mean anything
            return
        noise_s = self._costs.noise_s(work, seconds) + uncertain_s / 2
        weight = seconds / noise_s**2
        kept = math.exp((self._recent_at - self.busy_s) / SPEED_MEMORY_S)
        self._recent = [kept * before + weight * count for before, count in zip(self._recent, work, strict=True)]
        self._recent_s, self._recent_at = kept * self._recent_s + weight * seconds, self.busy_s
        self.update()
        scale = self.typical_slowdown / self.slowdown
        self._costs.observe(work, seconds * scale, noise_s * scale)

    def forget(self) -> None:
        self._recent, self._recent_s = [0.0] * len(Work._fields), 0.0
        self.update()

    def update(self) -> None:
        """Works from the raw sums, so that an error is not corrected twice when the costs have learned it too."""
        predicted_s = max(self._costs.seconds(self._recent), 0)
        self.slowdown = (self._recent_s + TYPICAL_WEIGHT) / (predicted_s + TYPICAL_WEIGHT)
