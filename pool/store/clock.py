"""The date for budgets and pruning, which a jump of the wall clock does not change."""

import math
from collections.abc import Callable

MAX_STEP_S = 3600  # a smaller change of the wall clock is a correction, and is followed at once
TRUST_AFTER_S = 86_400  # a larger change is followed once it has lasted this long


class SteadyClock:
    """Follows the wall clock, but counts monotonic time instead for the first day after a jump.

    At a start, a jump ahead looks the same as downtime. So `date` follows the wall clock at once, while `earliest`
    counts on from its saved value for a day.
    """

    def __init__(self, wall: Callable[[], float], saved_earliest: float | None) -> None:
        self.earliest = saved_earliest or wall()  # the true date is no earlier than this
        self.date = max(wall(), self.earliest)
        self._wall = wall
        self._ticked_at: float | None = None
        self._offset_s = self._jumped_at = math.inf  # the offset is wall time minus monotonic time

    @property
    def is_ignoring_jump(self) -> bool:
        return abs(self._wall() - self.date) > MAX_STEP_S

    def tick(self, now: float) -> None:
        wall, elapsed_s = self._wall(), 0 if self._ticked_at is None else now - self._ticked_at
        if abs(wall - now - self._offset_s) > MAX_STEP_S:
            self._jumped_at = now
        self._ticked_at, self._offset_s = now, wall - now
        self.earliest += elapsed_s
        self.date += elapsed_s
        if abs(wall - self.earliest) <= MAX_STEP_S or now >= self._jumped_at + TRUST_AFTER_S:
            self.date = self.earliest = wall
        elif self.earliest <= wall <= self.date + MAX_STEP_S:
            self.date = wall
