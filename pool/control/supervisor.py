"""Runs the control plane's background loops, so that a loop that fails takes no other loop down with it."""

import asyncio
import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator

from pool.errors import PoolError

Clock = Callable[[], float]  # Monotonic seconds. It is the event loop's own time, which tests replace.

RETRY_S = 1.0

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, clock: Clock) -> None:
        self.problems: dict[str, str] = {}  # The key is the name of the part that is failing.
        self._clock = clock
        self._loops: list[asyncio.Task[None]] = []

    def every(self, period_s: float, name: str, step: Callable[[float], object]) -> asyncio.Task[None]:
        """Calls `step(now)` again and again, with a pause of `period_s` between calls. The step may be async."""

        async def loop() -> None:
            while True:
                with self.guard(name):
                    if inspect.isawaitable(result := step(self._clock())):
                        await result
                await asyncio.sleep(max(period_s, RETRY_S) if name in self.problems else period_s)

        self._loops.append(task := asyncio.create_task(loop(), name=name))
        return task

    @contextlib.contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Turns a failure of the block into a problem in the status, which lasts until the block next succeeds."""
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, PoolError | OSError)
            problem = f"{name} is failing, and is being tried again: {error if is_expected else repr(error)}"
            if name not in self.problems:
                log.error("ERROR: %s", problem, exc_info=not is_expected)
            self.problems[name] = problem
        else:
            self.problems.pop(name, None)

    async def stop(self) -> None:
        for task in self._loops:
            task.cancel()
        await asyncio.gather(*self._loops, return_exceptions=True)
