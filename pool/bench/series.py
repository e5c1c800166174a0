"""Chooses a benchmark's runs: a sweep, or a search for the highest load that is carried within the SLA."""

import math
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from pool.bench import workload
from pool.bench.results import Run
from pool.bench.workload import Load, RequestSpec

MAX_USERS = 4096


@dataclass(frozen=True)
class Point:
    """The load of one run: a number of users or a request rate. With neither, a trace is replayed at its own rate."""

    users: int | None = None
    rate: float | None = None

    def __str__(self) -> str:
        if self.users:
            return f"concurrency {self.users}"
        return f"{self.rate:g} requests/s" if self.rate else "as recorded"


@dataclass(frozen=True)
class Traffic:
    shapes: Sequence[RequestSpec]
    is_trace: bool
    seconds: float
    unstreamed: float
    flex: float
    seed: int

    def rate_at(self, point: Point) -> float:
        """Returns the requests a second of an open loop, or 0 for a closed loop."""
        return 0 if point.users else point.rate or len(self.shapes) / self.shapes[-1].at

    def scaled(self, point: Point, share: float) -> Point:
        return Point(math.ceil(point.users * share)) if point.users else Point(rate=self.rate_at(point) * share)

    def load(self, point: Point) -> Load:
        rng = random.Random(self.seed)
        if point.users:
            requests = workload.looped(self.shapes)
        elif point.rate and not self.is_trace:
            requests = workload.poisson(self.shapes, point.rate, rng)
        else:
            requests = workload.replayed(self.shapes, point.rate)
        return Load(workload.mixed(requests, self.unstreamed, self.flex, rng), self.seconds, point.users)


async def search(
    run_at: Callable[[Point], Awaitable[Run]],
    first: int = 1,
    most: int = MAX_USERS,
    precision: float = 0.1,
    most_runs: float = math.inf,
) -> list[Run]:
    """Doubles the concurrency until a run is not carried, and then bisects. Returns the runs in order of their load."""
    runs: dict[int, Run] = {}
    carried, broken, users = 0, None, first
    while users not in runs and len(runs) < most_runs:
        runs[users] = await run_at(Point(users))
        carried, broken = (users, broken) if runs[users].summary.is_carried else (carried, users)
        if broken is None:
            users = min(2 * users, most)
        elif not carried and len(runs) == most_runs - 1:
            users = 1  # The last run shows whether any load is carried at all.
        elif broken - carried > max(carried * precision, 1):
            users = (carried + broken) // 2
    return [runs[users] for users in sorted(runs)]
