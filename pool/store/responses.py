"""Keeps the stored responses on a thread of their own: in memory, or with `keep_responses_days` in responses.db."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pool.config.schema import PoolTable
from pool.errors import PoolError
from pool.store.ledger import DAY_S
from pool.store.response_tables import ResponseTables
from router.questions import AboutResponses, DeleteResponse, FindItems, FindResponse, Keep, ListInput

MEMORY_GB, DISK_GB = 0.25, 4.0
MOST_MEMORY_GB = 1.5  # An upgrade hands them over as one image, which SQLite limits to 2 GiB.
MEMORY_DAYS = 30
MAX_WAITING_BYTES = 128 << 20

T = TypeVar("T")

log = logging.getLogger(__name__)


class ResponseStore:
    def __init__(self, path: Path, settings: Callable[[], PoolTable], image: bytes = b"") -> None:
        """`image` is what the version before an upgrade held in memory."""
        self.problem = ""
        self._path = path
        self._settings = settings
        self._image = image
        self._thread = ThreadPoolExecutor(1)  # With one thread, a lookup follows the writes that came before it.
        self._tables: ResponseTables | None = None
        self._is_on_disk = False
        self._waiting_bytes = 0
        if not settings().keep_responses_days and path.exists():
            log.warning("Warning: %s holds prompts, and is unused. Delete it, or set keep_responses_days.", path)

    def keep(self, keep: Keep) -> None:
        size = sum(len(item.json) for item in keep.items)

        def note_end(done: asyncio.Future[None]) -> None:
            self._waiting_bytes -= size
            if not done.cancelled():
                done.exception()  # `problem` has it.

        if self._waiting_bytes > MAX_WAITING_BYTES:
            return self._report("Responses come faster than they can be stored, so some are lost. Use `store: false`.")
        self._waiting_bytes += size
        self._run(lambda it: it.add(keep, time.time(), self._max_bytes), is_write=True).add_done_callback(note_end)

    async def answer(self, question: AboutResponses) -> tuple[object, bool]:
        """Returns the answer, and whether all that was asked for was there. Raises PoolError."""
        match question:
            case FindResponse(owner, response_id, with_input):
                found = await self._run(lambda it: it.find(owner, response_id, with_input))
                return found, found is not None
            case ListInput():
                page = await self._run(lambda it: it.list_input(question))
                return page, page is not None
            case FindItems(owner, ids):
                items = await self._run(lambda it: it.find_items(owner, ids))
                return items, items is None or len(items) == len(set(ids))
            case DeleteResponse(owner, response_id):
                was_there = await self._run(lambda it: it.delete(owner, response_id))
                return was_there, was_there

    async def prune(self, date: float) -> None:
        days = self._settings().keep_responses_days
        before, has_more = date - (days or MEMORY_DAYS) * DAY_S, bool(self._tables or self._image or days)
        with suppress(PoolError):  # `problem` has it.
            while has_more:
                has_more = await self._run(lambda it: it.prune(before, self._max_bytes))
            if self.problem:
                await self._run(ResponseTables.try_writing, is_write=True)

    async def image(self) -> bytes:
        """Returns what is held in memory, once every response has been stored."""

        def take() -> bytes:
            return self._tables.image() if self._tables and not self._is_on_disk else self._image

        return await asyncio.wrap_future(self._thread.submit(take))

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(lambda: self._tables.close() if self._tables else None))

    @property
    def _max_bytes(self) -> float:
        size_gb = self._settings().responses_gb
        usual_gb, most_gb = (DISK_GB, math.inf) if self._is_on_disk else (MEMORY_GB, MOST_MEMORY_GB)
        return 1e9 * min(usual_gb if size_gb is None else size_gb, most_gb)

    def _run(self, work: Callable[[ResponseTables], T], is_write: bool = False) -> asyncio.Future[T]:
        def run() -> T:
            try:
                result = work(self._open())
            except (sqlite3.Error, OSError, PoolError) as error:
                self._report(f"Responses cannot be stored: {error}. Make space, or move {self._path} away and restart.")
                raise PoolError(self.problem) from None
            if is_write:
                self.problem = ""
            return result

        return asyncio.wrap_future(self._thread.submit(run))

    def _open(self) -> ResponseTables:
        """Returns the tables that the settings ask for. If `pool apply` has changed those, the responses move over."""
        is_on_disk, before = bool(self._settings().keep_responses_days), self._tables
        if before and is_on_disk == self._is_on_disk:
            return before
        tables = ResponseTables.in_file(self._path) if is_on_disk else ResponseTables.in_memory(self._image)
        self._tables, self._is_on_disk, self._image = tables, is_on_disk, b""
        if before:
            for keep, created_at in before.everything():
                tables.add(keep, created_at, self._max_bytes)
            before.close()
            if not is_on_disk:
                self._path.unlink(missing_ok=True)
        return tables

    def _report(self, problem: str) -> None:
        if not self.problem:
            log.error("ERROR: %s", problem)
        self.problem = problem
