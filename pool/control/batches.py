"""The control plane's part in batches: it bills their lines, says when the runner is needed, and deletes old files."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pool.control.shared_call import SharedCall
from pool.domain.status import BatchesStatus
from pool.errors import PoolError
from pool.store.ledger_writer import LedgerWriter
from router.batches.store import FAILURES, BatchStore

CHARGES_AT_ONCE = 2000
LINGER_S = 30.0  # The runner waits this long for another batch.

T = TypeVar("T")


class Batches:
    def __init__(self, folder: Path, ledger_writer: LedgerWriter, run: Callable[[bool], None]) -> None:
        """`run` starts or stops the batch runner."""
        self.status = BatchesStatus()
        self._store = BatchStore(folder)
        self._ledger_writer = ledger_writer
        self._run = run
        self._bill = SharedCall(self._bill_all)
        self._needed_at = -math.inf

    async def step(self, now: float) -> None:
        """No line runs while the results could not be stored or billed."""
        try:
            await self._bill()
            counts = [batch.request_counts for _, batch in await self._call(self._store.unfinished) or ()]
            self.status = BatchesStatus(len(counts), sum(it.total - it.completed - it.failed for it in counts))
            self._needed_at = now if counts else self._needed_at
        except PoolError:
            self._needed_at = -math.inf
            raise
        finally:
            self._run(now < self._needed_at + LINGER_S)
        await self._call(self._store.require_space)

    async def bill(self) -> None:
        """Brings the ledger up to date with the stored results, if it can. `step` reports a failure."""
        with suppress(PoolError):
            await self._bill()

    async def sweep(self, date: float) -> None:
        await self._call(lambda: self._store.sweep(date))

    async def _bill_all(self) -> None:
        while (charges := await self._call(lambda: self._store.charges(CHARGES_AT_ONCE))) and charges[0]:
            await self._ledger_writer.charge_once(charges[0])
            await self._call(lambda: self._store.forget_charges(charges[1]))

    async def _call(self, step: Callable[[], T]) -> T | None:
        """Returns None if no caller has ever used files or batches."""
        try:
            return await asyncio.to_thread(lambda: step() if self._store.database.exists() else None)
        except FAILURES as error:
            raise PoolError(f"{self._store.folder} cannot be used: {error}. Make space, or restore a backup.") from None
