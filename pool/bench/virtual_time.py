"""The clock of a simulation, and a GPU on which several engines take turns."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial

Action = Callable[[], object]


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def at(self, moment: float, action: Action) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action))

    def run_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self.now, _, action = heapq.heappop(self._events)
            action()

    def run_until(self, moment: float) -> None:
        self.run_while(lambda: bool(self._events) and self._events[0][0] < moment)


class SharedGpu:
    """While n engines have a step under way, each of those steps runs at 1/n of its speed."""

    def __init__(self, name: str, timeline: Timeline) -> None:
        self.name = name
        self._timeline = timeline
        self._left_s: dict[Action, float] = {}  # the work left of each step, by the action that follows the step
        self._at = 0.0
        self._changes = 0

    def run(self, work_s: float, then: Action) -> None:
        self._catch_up()
        self._left_s[then] = work_s
        self._plan()

    def _catch_up(self) -> None:
        elapsed_s, self._at = self._timeline.now - self._at, self._timeline.now
        self._left_s = {then: left_s - elapsed_s / len(self._left_s) for then, left_s in self._left_s.items()}

    def _plan(self) -> None:
        self._changes += 1
        if self._left_s:
            then = min(self._left_s, key=self._left_s.__getitem__)
            ends_at = self._at + max(self._left_s[then], 0) * len(self._left_s)
            self._timeline.at(ends_at, partial(self._end, then, self._changes))

    def _end(self, then: Action, changes: int) -> None:
        if changes == self._changes:  # otherwise another step has begun since, and this one ends later
            self._catch_up()
            del self._left_s[then]
            self._plan()
            then()
