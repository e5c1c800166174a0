"""Measures one replica's work and the time that it takes, to train the cost model and find the replica's slowdown.

A checkpoint is a moment at which all work so far has been counted. A window runs from one checkpoint to a later one,
and gives the cost model one sample. A window that contains unobserved work is discarded.
"""

import math

from msgspec import Struct

from router.admission import tuning
from router.admission.estimate.cost import CostModel, Work


class Mark(Struct, frozen=True, gc=False):
    """The meter's totals at one moment."""

    busy_s: float
    estimated_steps: float
    totals: tuple[float, ...]  # the fields of a Work, which would take longer to make
    uncertain_s: float  # the prefill that was under way, part of which is counted on the wrong side of the mark

    def work_since(self, before: "Mark") -> Work:
        return Work(*[now - then for now, then in zip(self.totals, before.totals, strict=True)])


class Meter:
    def __init__(self, costs: CostModel) -> None:
        self.slowdown = 1.0  # this replica's recent times divided by the cost model's predictions
        self.typical_slowdown = 1.0  # the median slowdown of the model's replicas
        self.fitted_slowdown = 0.0  # the slowdown when the replicas were last compared
        self.busy_s = 0.0
        self._costs = costs
        self._work = [0.0] * len(Work._fields)
        self._estimated_steps = 0.0
        self._window_start: Mark | None = None
        self._window_end: Mark | None = None
        self._recent = [0.0] * len(Work._fields)  # with `_recent_s`, weighted sums of recent work and its time
        self._recent_s = self._recent_at = 0.0
        self._is_outlier = False

    def mark(self, uncertain_s: float = 0) -> Mark:
        return Mark(self.busy_s, self._estimated_steps, tuple(self._work), uncertain_s)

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
        work[0] -= in_counted_step  # a prefill's cost includes the step that it ran in
        work[3] += 1
        work[4] += tokens
        work[5] += pairs

    def checkpoint(self, uncertain_s: float) -> None:
        """Records that all work up to now has been counted, so a window may start or end here."""
        self._window_end = self.mark(uncertain_s)
        self._window_start = self._window_start or self._window_end

    def discard_window(self, keep_sample: bool = True) -> None:
        """Drops the time since the last checkpoint, because the replica spent some of it on unobserved work."""
        if self._window_start and keep_sample:
            self.read(tuning.SHORTEST_WINDOW_S)
        self._window_start = self._window_end = None

    def read(self, at_least_s: float) -> None:
        """Turns the current window into a sample, if the window is at least `at_least_s` long."""
        start, end = self._window_start, self._window_end
        if not start or not end or end is start:
            return
        work, seconds = end.work_since(start), end.busy_s - start.busy_s
        # A short window still counts if it was predicted to be long and has more prompt tokens than were ever timed.
        # Otherwise an overestimate of such prompts would never be corrected. A smaller one may be a cache hit.
        is_informative = (
            work.prompt_tokens > self._costs.timed_tokens
            and self._costs.seconds(work) >= tuning.OUTLIER_RATIO * tuning.WINDOW_S
        )
        if seconds >= at_least_s or is_informative:
            self.observe(work, seconds, start.uncertain_s + min(end.uncertain_s, seconds))
            self._window_start = end

    def observe(self, work: Work, seconds: float, uncertain_s: float) -> None:
        expected_s = self.slowdown * self._costs.seconds(work)
        if expected_s <= 0:  # time passed, but no work was counted
            return
        was_outlier = self._is_outlier
        self._is_outlier = (
            self._costs.trusted and seconds > tuning.OUTLIER_RATIO * expected_s + uncertain_s + tuning.WINDOW_S
        )
        if self._is_outlier and not was_outlier:  # one outlier may be a hiccup, so only two in a row count
            return
        noise_s = self._costs.noise_s(work, seconds) + uncertain_s / 2
        weight = seconds / noise_s**2
        kept = math.exp((self._recent_at - self.busy_s) / tuning.SPEED_MEMORY_S)
        self._recent = [kept * before + weight * count for before, count in zip(self._recent, work, strict=True)]
        self._recent_s, self._recent_at = kept * self._recent_s + weight * seconds, self.busy_s
        self.update()
        scale = self.typical_slowdown / self.slowdown
        self._costs.observe(work, seconds * scale, noise_s * scale)

    def compare(self, typical_slowdown: float) -> None:
        self.typical_slowdown, self.fitted_slowdown = typical_slowdown, self.slowdown

    def forget(self) -> None:
        self._recent, self._recent_s, self.fitted_slowdown = [0.0] * len(Work._fields), 0.0, 0.0
        self.update()

    def update(self) -> None:
        """Recomputes the slowdown from raw sums, so an error that the cost model has learned is not counted twice."""
        predicted_s = max(self._costs.seconds(self._recent), 0)
        self.slowdown = (self._recent_s + tuning.TYPICAL_WEIGHT) / (predicted_s + tuning.TYPICAL_WEIGHT)
