"""Measures the time that the router itself adds to a first token, and how busy its processes are.

A passing stall says nothing about the next request, so each figure is the least of its last few samples.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

SAMPLES = 3
BUSY_WINDOW_S = 1.0


class BusyMeter:
    """The share of a core that this process has used lately."""

    def __init__(self) -> None:
        self._at, self._cpu_s, self._share = time.monotonic(), time.process_time(), 0.0

    def read(self) -> float:
        if (now := time.monotonic()) >= self._at + BUSY_WINDOW_S:
            cpu_s = time.process_time()
            self._at, self._cpu_s, self._share = now, cpu_s, round((cpu_s - self._cpu_s) / (now - self._at), 3)
        return self._share


class LagMeter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.unseen_s = 0.0  # how long a request has waited by the time that the event loop reads it
        self.lag_s = 0.0  # what it loses after admission's decision, which is about one pulse's round trip
        self._clock = clock
        self._turns, self._round_trips = (deque([0.0] * SAMPLES, SAMPLES) for _ in range(2))
        self._sent_at: float | None = None

    async def sleep(self, seconds: float) -> None:
        """Sleeps, and takes the time by which it wakes late as a sample of the event loop's turn."""
        due_at = self._clock() + seconds
        await asyncio.sleep(seconds)
        self._turns.append(max(self._clock() - due_at, 0))
        self.unseen_s = min(self._turns)

    def begin_round_trip(self) -> bool:
        """Returns True if a pulse should be sent, as none is on its way."""
        if self._sent_at is not None:
            return False
        self._sent_at = self._clock()
        return True

    def end_round_trip(self) -> None:
        if self._sent_at is not None:
            self._round_trips.append(self._clock() - self._sent_at)
            self._sent_at, self.lag_s = None, min(self._round_trips)

    def forget_round_trip(self) -> None:
        self._sent_at = None
