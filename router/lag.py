"""Measures the delays that the router itself adds, and decides which share of new requests a worker must shed.

A worker has two delays. Its lag is what a new request loses on its way through the event loop and the authority. Its
token delay is how long a later token waits for the pump. A passing stall is no overload, so each delay counts only as
the least of its last few samples.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from router.admission.ticket import Shed
from router.protocol import WorkerLoad

# Shedding begins at either delay, and is complete at two and a half times as much.
SHED_LAG_S, SHED_TOKEN_DELAY_S = 0.2, 0.35
MODEST_KEYS_MARGIN = 0.5  # keys under their fair share are shed only this much further on
SAMPLES = 3
ROUND_TRIPS = 2  # a request crosses the event loop about twice as often as a pulse does
BUSY_WINDOW_S = 1.0
_GOLDEN = 0.6180339887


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
        self.unseen_s = 0.0  # how long a request has usually waited by the time that the event loop reads it
        self.lag_s = self.token_delay_s = 0.0
        self._clock = clock
        self._busy = BusyMeter()
        self._turns, self._round_trips, self._delays = (deque([0.0] * SAMPLES, SAMPLES) for _ in range(3))
        self._sent_at: float | None = None
        self._excess = self._draw = 0.0

    async def sleep(self, seconds: float) -> None:
        """Sleeps, and takes the time by which it wakes late as a sample of the event loop's turn."""
        due_at = self._clock() + seconds
        await asyncio.sleep(seconds)
        self._turns.append(max(self._clock() - due_at, 0))
        self.unseen_s = min(self._turns)

    def begin_round_trip(self, token_delay_s: float) -> bool:
        """Takes a sample of the token delay. Returns True if a pulse should be sent, as none is on its way."""
        self._delays.append(token_delay_s)
        self._update()
        is_due, self._sent_at = self._sent_at is None, self._sent_at or self._clock()
        return is_due

    def end_round_trip(self) -> None:
        if self._sent_at is not None:
            self._round_trips.append(self._clock() - self._sent_at)
            self._sent_at = None
            self._update()

    def forget_round_trip(self) -> None:
        self._sent_at = None

    def draw(self) -> Shed:
        """Returns whether to shed the next request. Multiples of the golden ratio spread the shed requests evenly."""
        if self._excess <= 0:
            return Shed.NO
        self._draw = (self._draw + _GOLDEN) % 1
        if self._draw < self._excess - MODEST_KEYS_MARGIN:
            return Shed.ANY_KEY
        return Shed.HEAVY_KEY if self._draw < self._excess else Shed.NO

    def load(self, connections: int) -> WorkerLoad:
        delays = round(self.lag_s, 4), round(self.token_delay_s, 4)
        return WorkerLoad(self._busy.read(), *delays, round(min(max(self._excess, 0), 1), 2), connections)

    def _update(self) -> None:
        self.lag_s, self.token_delay_s = ROUND_TRIPS * min(self._round_trips), min(self._delays)
        self._excess = max(self.lag_s / SHED_LAG_S, self.token_delay_s / SHED_TOKEN_DELAY_S) - 1
