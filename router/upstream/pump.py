"""Reads the streams that are past their first token in rounds, using only a share of the event loop's time.

The loop reads everything else immediately, so new requests and first tokens never queue behind running streams. Under
load the pump falls a little behind. Each read then holds several tokens, which lowers the cost per token.
"""

import asyncio
import select
from collections.abc import Callable
from time import perf_counter

READS_AT_ONCE = 16
BURST_S, LONGEST_BURST_S = 0.001, 0.05  # how long the pump occupies the loop
REST_S = 0.001
BURSTS_IN_A_ROW = 4  # while tokens are waiting, the pump rests only after this many bursts
SWEEP_S = 0.18  # the pump skips its rests while it cannot read every stream once in this time


class Pump:
    available = hasattr(select, "epoll")  # without epoll, the event loop reads every stream

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._readers: dict[int, Callable[[], None]] = {}
        self._running = False
        self._due_at = 0.0  # when the next round must be read to finish a sweep within SWEEP_S
        self._swept_at = self._sweep_s = self._left_at = 0.0
        self._reads = self._bursts = 0  # the reads of the present sweep, and the bursts since the last rest
        if self.available:
            self._epoll = select.epoll()

    @property
    def delay_s(self) -> float:
        """The time for which a token waits to be read, which is the time that one sweep over the streams takes."""
        return max(self._sweep_s, perf_counter() - self._swept_at) if self._running else 0

    def add_reader(self, fd: int, read: Callable[[], None]) -> None:
        self._readers[fd] = read
        self._epoll.register(fd, select.EPOLLIN)
        if not self._running:
            self._running, self._swept_at = True, perf_counter()
            self._loop.call_soon(self._burst)

    def remove_reader(self, fd: int) -> None:
        del self._readers[fd]
        self._epoll.unregister(fd)

    def _burst(self) -> None:
        self._running = bool(self._readers)
        if not self._running:
            return
        now = perf_counter()
        # A pump that is behind takes as long as the rest of the loop did, so that new requests cannot starve it.
        until = now + (
            min(max(now - self._left_at, BURST_S), LONGEST_BURST_S) if self._due_at < now - REST_S else BURST_S
        )
        try:
            while now < until:
                ready = self._epoll.poll(0, READS_AT_ONCE)  # epoll takes turns among ready sockets, so none starves
                for fd, _ in ready:
                    if read := self._readers.get(fd):
                        read()
                now = perf_counter()
                self._reads += READS_AT_ONCE
                if len(ready) < READS_AT_ONCE or self._reads >= len(self._readers):
                    self._sweep_s, self._swept_at, self._reads = now - self._swept_at, now, 0
                if len(ready) < READS_AT_ONCE:
                    self._due_at, self._bursts = now + REST_S, BURSTS_IN_A_ROW  # nothing is left to read
                    break
                round_s = SWEEP_S * READS_AT_ONCE / max(len(self._readers), READS_AT_ONCE)
                self._due_at = min(max(self._due_at + round_s, now - SWEEP_S), now + REST_S)
        finally:
            self._bursts, self._left_at = self._bursts + 1, now
            if self._due_at > now and self._bursts >= BURSTS_IN_A_ROW:
                self._bursts = 0
                self._loop.call_later(REST_S, self._burst)
            else:
                self._loop.call_soon(self._burst)
