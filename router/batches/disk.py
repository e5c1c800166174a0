"""Calls the batch store on threads, so that a slow disk never stalls an event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ParamSpec, TypeVar

from router.batches.store import BatchStore
from router.protocol import Storage
from router.state import WorkerState

P = ParamSpec("P")
T = TypeVar("T")


class Disk:
    def __init__(self, state: WorkerState, threads: int) -> None:
        self._state = state
        self._threads = ThreadPoolExecutor(threads)

    @property
    def store(self) -> BatchStore:
        return BatchStore(Path(self._storage.folder))

    @property
    def key_bytes(self) -> int:
        return self._storage.key_bytes

    async def call(self, step: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The step is made even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self._threads.submit(step, *args, **kwargs)))

    @property
    def _storage(self) -> Storage:
        if self._state.storage is None:
            raise OSError("the router has no folder for files")
        return self._state.storage
