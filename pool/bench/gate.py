"""Applies a concurrency cap to live requests, as a proxy in front of the engines would."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from pool.bench.results import Cap


class QueueTimeoutError(Exception):
    pass


class Gate:
    def __init__(self, cap: Cap, urls: Sequence[str]) -> None:
        self._wait_s = cap.wait_s
        self._open = dict.fromkeys(urls, 0)
        self._places = asyncio.Semaphore(cap.requests * len(urls))

    @contextlib.asynccontextmanager
    async def place(self) -> AsyncIterator[str]:
        """Waits for a place, and yields the address of the engine with the fewest open requests."""
        try:
            await asyncio.wait_for(self._places.acquire(), self._wait_s)
        except TimeoutError:
            raise QueueTimeoutError from None
        url = min(self._open, key=self._open.__getitem__)
        self._open[url] += 1
        try:
            yield url
        finally:
            self._open[url] -= 1
            self._places.release()
