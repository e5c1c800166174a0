"""Buffers usage records and writes them to SQLite off the event loop. A full or damaged disk never stops serving."""

import asyncio
import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from pool.config.schema import PoolTable
from pool.errors import PoolError
from pool.store import ledger, versioned
from pool.store.ledger import DAY_S, Entries, Ledger
from pool.store.spending import Spending
from router.protocol import Outcome, Record

RETRY_S = 3.0
CHECK_S = 5.0
PRUNE_S = 10.0

_FAILURES = (sqlite3.Error, OSError, OverflowError)
_CLOCK_JUMPED = (
    "The system clock has jumped. Budgets and the ledger ignore the jump until it has lasted a day. "
    "If the clock is wrong, set it."
)

log = logging.getLogger(__name__)


class LedgerWriter:
    def __init__(self, path: Path, date: Callable[[], float] = time.time) -> None:
        """Raises PoolError only if a file is from a newer release, or if what the keys have spent cannot be read."""
        self.spending = Spending(path, date)
        self._path = path
        self._ledger: Ledger | None = None
        self._inode = 0
        self._pending = Entries()
        self._is_spending_saved = False
        self._checked_id = ""  # the search for damage resumes after this request
        self._problems = dict.fromkeys(("write", "read", "spending", "clock"), "")
        self._write_at = self._check_at = self._prune_at = -math.inf
        self._lock = asyncio.Lock()
        with contextlib.suppress(*_FAILURES):  # the first write reports the failure
            self._open_ledger()
        self._report("read", self._find_damage())

    @property
    def problem(self) -> str:
        """What is wrong and how to fix it, or "". The files' problems share a cause, so only the first is given."""
        write, read, spending, clock = self._problems.values()
        return f"{write or read or spending} {clock}".strip()

    @property
    def is_behind(self) -> bool:
        """Whether records wait in memory, because the ledger cannot be written."""
        return bool(self._problems["write"])

    def note(self, records: Iterable[Record]) -> None:
        """Counts each record against its key's budget and credit, and buffers it for the next write."""
        # A flood of 401s would get customers' rows pruned.
        kept = [self._dated(it) for it in records if it.outcome is not Outcome.UNAUTHORIZED]
        for record in kept:
            self._pending.add(record)
        self._count(kept)

    async def charge_once(self, records: list[Record]) -> None:
        """Writes and counts the records that the ledger lacks, so a repeat after a crash adds nothing. It may raise."""

        async def charge() -> None:
            async with self._lock:
                dated = list(map(self._dated, records))
                try:
                    self._count(await asyncio.to_thread(lambda: self._open_ledger().write_once(dated)))
                except _FAILURES as error:
                    raise PoolError(f"The ledger {self._path} cannot be written: {error}.") from None

        await asyncio.shield(charge())

    async def step(self, now: float, settings: PoolTable) -> None:
        """Writes, looks for damage and prunes, each if it is due. `now` is monotonic."""
        self.spending.clock.tick(now)
        self._report("clock", _CLOCK_JUMPED if self.spending.clock.is_ignoring_jump else "")
        if now >= self._write_at:
            await self.write()
            self._write_at = now + RETRY_S if self._problems["write"] else now
        if now >= self._check_at:
            self._check_at = now + CHECK_S
            self._report("read", await asyncio.to_thread(self._find_damage))
        if now >= self._prune_at and not await asyncio.shield(self._prune(settings)):
            self._prune_at = now + PRUNE_S

    async def write(self) -> None:
        await asyncio.shield(self._write())  # a thread cannot be cancelled, so the lock is held until the thread ends

    async def pause(self, undo: contextlib.ExitStack) -> None:
        """Writes every record, and lets no other write begin. Raises if a record is only in memory."""
        await self.write()
        await self._lock.acquire()
        undo.callback(self._lock.release)
        if self._pending.requests:
            raise PoolError(f"An upgrade now would lose requests. {self.problem}")

    async def costs(self, key: str, request_ids: list[str]) -> dict[str, int]:
        await self.write()
        async with self._lock:
            with contextlib.suppress(PoolError, *_FAILURES):
                return await asyncio.to_thread(lambda: self._open_ledger().costs(key, request_ids))
        raise PoolError(f"The ledger {self._path} cannot be read.")

    async def close(self) -> None:
        self._is_spending_saved = False  # spending.json also holds the date
        await self.write()
        async with self._lock:
            if lost := self._pending.requests:
                log.error("ERROR: %s requests are missing from the ledger, which could not be written.", f"{lost:,}")
            if self._ledger:
                await asyncio.to_thread(self._ledger.close)

    def _dated(self, record: Record) -> Record:
        clock = self.spending.clock
        return replace(record, ended_at=clock.date) if clock.is_ignoring_jump else record

    def _count(self, records: list[Record]) -> None:
        month, ever = self.spending.sums()
        for record in records:
            if record.key and record.cost_nano:
                month[record.key] += record.cost_nano
                ever[record.key] += record.cost_nano
                self._is_spending_saved = False

    async def _write(self) -> None:
        async with self._lock:
            if not self._is_spending_saved:
                await self._save_spending()
            await self._write_pending()  # also with no entries, to notice a file that was moved or emptied

    async def _save_spending(self) -> None:
        self._is_spending_saved = True  # set first, because `note` may clear it during the save
        try:
            await asyncio.to_thread(versioned.save, self.spending.path, self.spending.snapshot())
        except PoolError as error:
            self._is_spending_saved = False
            return self._report("spending", str(error))
        self._report("spending", "")

    async def _write_pending(self) -> None:
        entries, self._pending = self._pending, Entries()
        try:
            await asyncio.to_thread(lambda: self._open_ledger().write(entries))
        except (PoolError, *_FAILURES) as error:
            entries.extend(self._pending)
            self._pending = entries
            held = f"{entries.requests:,} requests are held in memory, and are lost if the pool stops."
            is_locked = getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
            fix = "Close the program that has locked it." if is_locked else "Make space on that disk."
            fix = ledger.DAMAGE_FIX if ledger.is_damage(error) else fix
            return self._report("write", f"The ledger {self._path} cannot be written: {error}. {held} {fix}")
        if self._problems["write"]:
            log.warning("The ledger is written again. %d requests are only in its daily totals.", entries.dropped)
        self._report("write", "")

    async def _prune(self, settings: PoolTable) -> bool:
        limits = self.spending.clock.earliest - settings.ledger_days * DAY_S, settings.ledger_gb * 1e9
        async with self._lock:
            with contextlib.suppress(*_FAILURES):  # the next write or check reports the failure
                return self._ledger is not None and await asyncio.to_thread(self._ledger.prune, *limits)
        return False

    def _find_damage(self) -> str:
        """Checks the next part of the ledger, and returns its problem or "". A damaged part is checked again."""
        try:
            self._checked_id = ledger.check(self._path, after_id=self._checked_id)
        except PoolError as error:
            return str(error)
        return ""

    def _report(self, kind: str, problem: str) -> None:
        if problem and not self._problems[kind]:
            log.error("ERROR: %s", problem)
        self._problems[kind] = problem

    def _open_ledger(self) -> Ledger:
        """Returns the connection to the file that is now at the path, which an operator may have replaced."""
        if self._ledger and (ledger.is_missing(self._path) or self._path.stat().st_ino != self._inode):
            log.error("ERROR: %s was moved or deleted while in use. The file now there takes its place.", self._path)
            moved, self._ledger = self._ledger, None
            moved.close()
        if not self._ledger:
            self._ledger, self._inode = ledger.for_writing(self._path), self._path.stat().st_ino
        return self._ledger
