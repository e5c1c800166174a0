"""Lets many callers share one run of a slow step."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedCall(Generic[T]):
    """Each caller gets the result of a run that began after its call. One run goes on at a time."""

    def __init__(self, step: Callable[[], Awaitable[T]]) -> None:
        self._step = step
        self._lock = asyncio.Lock()
        self._next: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        self._next = self._next or asyncio.create_task(self._run())
        return await asyncio.shield(self._next)

    async def _run(self) -> T:
        async with self._lock:
            self._next = None
            return await self._step()
