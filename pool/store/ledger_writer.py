"""Keeps the ledger of a running pool, on a thread of its own. A disk that fails it never stops the serving."""

import asyncio
import contextlib
import logging
import math
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path

from pool.config.schema import PoolTable
from pool.errors import PoolError
from pool.store import ledger
from pool.store.ledger import DAY_S, Entries, Ledger
from router.protocol import BilledCosts, CostsWanted, Outcome, Record

WRITE_S = 0.4
RETRY_S = 3.0
PRUNE_S = 10.0
COMPLAIN_S = 60.0

_FAILURES = (sqlite3.Error, OSError, OverflowError)

log = logging.getLogger(__name__)


class LedgerWriter:
    def __init__(self, path: Path, date: Callable[[], float] = time.time) -> None:
        """Raises only for a ledger that is damaged or too new."""
        self.problem = ""
        self.month_ends_at = 0.0
        self._path = path
        self._date = date
        self._ledger: Ledger | None = None
        self._inode = 0
        self._entries = Entries()
        self._spent_nano: Counter[str] = Counter()
        self._spent_before: dict[str, int] | None = None  # as the ledger had it when it was opened
        self._turn = asyncio.Lock()
        self._complained_at = -math.inf
        self._turn_month()
        with contextlib.suppress(*_FAILURES):
            self._opened()

    def note(self, records: Iterable[Record]) -> None:
        self._turn_month()
        for record in records:
            if record.outcome is not Outcome.UNAUTHORIZED:  # or a stranger could push customers' rows out
                self._entries.add(record)
                self._spent_nano[record.key] += record.cost_nano

    def spent_nano(self, keys: Iterable[str]) -> dict[str, int]:
        self._turn_month()
        before = self._spent_before or {}
        return {key: before.get(key, 0) + self._spent_nano[key] for key in keys}

    async def run(self, settings: Callable[[], PoolTable]) -> None:
        prune_at = 0.0
        while True:
            await self.write()
            if time.monotonic() >= prune_at and not await self._prune(settings()):
                prune_at = time.monotonic() + PRUNE_S
            await asyncio.sleep(RETRY_S if self.problem else WRITE_S)

    async def write(self) -> None:
        await asyncio.shield(self._write())  # the thread cannot be cancelled, and its result must be known

    async def costs(self, wanted: CostsWanted) -> BilledCosts:
        await self.write()
        async with self._turn:
            with contextlib.suppress(PoolError, *_FAILURES):
                found = await asyncio.to_thread(lambda: self._opened().costs(wanted.key, wanted.request_ids))
                return BilledCosts(wanted.serial, found)
        return BilledCosts(wanted.serial, None)

    async def close(self) -> None:
        await self.write()
        async with self._turn:
            if self._entries.days:
                lost = len(self._entries.rows) + self._entries.dropped
                log.error("ERROR: %s requests are missing from the ledger, which could not be written.", f"{lost:,}")
            if self._ledger:
                self._ledger.close()

    async def _write(self) -> None:
        async with self._turn:
            if self._ledger and not self._entries.days:
                return
            entries, self._entries = self._entries, Entries()
            try:
                await asyncio.to_thread(lambda: self._opened().write(entries))
            except (PoolError, *_FAILURES) as error:
                entries.absorb(self._entries)
                self._entries = entries
                return self._complain(error)
            if self.problem:
                log.warning("The ledger is written again. %d requests are only in its daily totals.", entries.dropped)
                self.problem, self._complained_at = "", -math.inf

    async def _prune(self, settings: PoolTable) -> bool:
        limits = self._date() - settings.ledger_days * DAY_S, settings.ledger_gb * 1e9
        async with self._turn:
            with contextlib.suppress(*_FAILURES):  # the next write says why
                return self._ledger is not None and await asyncio.to_thread(self._ledger.prune, *limits)
        return False

    def _complain(self, error: Exception) -> None:
        held = len(self._entries.rows) + self._entries.dropped
        self.problem = (
            f"The ledger {self._path} cannot be written: {error}. {held:,} requests are held in memory, and are lost "
            "if the pool stops. Make space on that disk."
        )
        if time.monotonic() >= self._complained_at + COMPLAIN_S:
            self._complained_at = time.monotonic()
            log.error("ERROR: %s", self.problem)

    def _opened(self) -> Ledger:
        if self._ledger and not (self._path.exists() and self._path.stat().st_ino == self._inode):
            log.error("ERROR: %s was moved or deleted while in use. The file now there takes its place.", self._path)
            moved, self._ledger = self._ledger, None
            moved.close()
        if not self._ledger:
            self._ledger, self._inode = ledger.for_writing(self._path), self._path.stat().st_ino
        if self._spent_before is None:
            self._spent_before = self._ledger.spent_nano(self._date())
        return self._ledger

    def _turn_month(self) -> None:
        if (now := self._date()) >= self.month_ends_at:
            if self.month_ends_at:
                self._spent_nano, self._spent_before = Counter(), {}
            today = datetime.fromtimestamp(now, UTC)
            self.month_ends_at = datetime(
                today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC
            ).timestamp()
