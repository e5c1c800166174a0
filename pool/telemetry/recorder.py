"""Takes the router's records to all that is made of them."""

import asyncio
import contextlib
import copy
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from pool.config import otel
from pool.domain.status import Status
from pool.errors import UsageError
from pool.telemetry.families import Family
from pool.telemetry.journal import Journal
from pool.telemetry.metrics import Metrics
from pool.telemetry.traffic import Traffic
from router.protocol import Record

if TYPE_CHECKING:
    from pool.telemetry.otlp import Otlp

LOG_S = 0.5
MAX_UNLOGGED_BATCHES = 100
LAST_EXPORT_S = 3.0


class Recorder:
    def __init__(self, request_log: Path, status: Callable[[], Status]) -> None:
        self.traffic = Traffic()
        self.journal = Journal()
        self.metrics = Metrics()
        self.sampled_share = otel.sampled_share()
        self._status = status
        self._request_log = request_log
        self._unlogged: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        self._otlp: Otlp | None = None
        if otel.protocol("TRACES") or otel.protocol("METRICS"):
            from pool.telemetry import otlp  # the SDK takes memory that most pools can spare

            try:
                self._otlp = otlp.Otlp(self._families_for_a_thread)
            except (ValueError, OSError) as error:
                raise UsageError(
                    f"An OTEL_* variable is wrong: {str(error).rstrip('.')}. Correct it, or unset it."
                ) from None

    def note(self, records: list[Record], lost: int) -> None:
        self.traffic.count(records, lost, time.monotonic())
        self.metrics.count(records)
        if records and len(self._unlogged) < MAX_UNLOGGED_BATCHES:
            self._unlogged.append(msgspec.json.Encoder().encode_lines(records))
        if self._otlp:
            self._otlp.trace(records)

    async def run(self) -> None:
        logging.getLogger("pool").addHandler(self.journal)
        try:
            while True:
                await asyncio.sleep(LOG_S)
                await self.write_log()
        finally:
            logging.getLogger("pool").removeHandler(self.journal)

    async def write_log(self) -> None:
        if lines := b"".join(self._unlogged):
            self._unlogged = []
            await asyncio.to_thread(_append, self._request_log, lines)

    async def close(self) -> None:
        await self.write_log()
        if self._otlp:
            (closing := threading.Thread(target=self._otlp.close, daemon=True)).start()
            await asyncio.to_thread(closing.join, LAST_EXPORT_S)

    def _families_for_a_thread(self) -> list[Family]:
        async def collect() -> list[Family]:
            return copy.deepcopy(self.metrics.families(self._status()))

        return asyncio.run_coroutine_threadsafe(collect(), self._loop).result(LAST_EXPORT_S)


def _append(path: Path, lines: bytes) -> None:
    with contextlib.suppress(OSError), path.open("ab") as log:  # the ledger reports a full disk
        log.write(lines)
