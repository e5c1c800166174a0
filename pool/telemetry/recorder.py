"""Passes each request's record to the traffic figures, the metrics, the request log and the traces."""

import asyncio
import copy
import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from pool.config import otel
from pool.domain.status import Status
from pool.errors import UsageError
from pool.node import logs
from pool.telemetry.families import Family
from pool.telemetry.journal import Journal
from pool.telemetry.metrics import Metrics
from pool.telemetry.traffic import Traffic
from router.protocol import Record

if TYPE_CHECKING:
    from pool.telemetry.otlp import Otlp

MAX_UNLOGGED_BATCHES = 100
LAST_EXPORT_S = 3.0


class Recorder:
    def __init__(self, request_log: Path) -> None:
        self.traffic = Traffic()
        self.journal = Journal()
        self.metrics = Metrics()
        self.sampled_share = otel.sampled_share()
        self._request_log = request_log
        self._unlogged: list[bytes] = []
        self._otlp: Otlp | None = None
        logging.getLogger("pool").addHandler(self.journal)

    def start_exporting(self, status: Callable[[], Status]) -> None:
        """Starts sending traces and metrics over OTLP, if the OTEL_* variables ask for that."""
        if not (otel.protocol("TRACES") or otel.protocol("METRICS")):
            return
        from pool.telemetry import otlp  # The SDK takes memory, so a pool that exports nothing does not import it.

        async def collect() -> list[Family]:
            return copy.deepcopy(self.metrics.families(status()))

        loop = asyncio.get_running_loop()
        try:
            self._otlp = otlp.Otlp(lambda: asyncio.run_coroutine_threadsafe(collect(), loop).result(LAST_EXPORT_S))
        except (ValueError, OSError) as error:
            raise UsageError(
                f"An OTEL_* variable is wrong: {str(error).rstrip('.')}. Correct it, or unset it."
            ) from None

    def note(self, records: list[Record], lost: int, now: float) -> None:
        self.traffic.count(records, lost, now)
        self.metrics.count(records)
        if records and len(self._unlogged) < MAX_UNLOGGED_BATCHES:
            self._unlogged.append(msgspec.json.Encoder().encode_lines(records))
        if self._otlp:
            self._otlp.trace(records)

    async def write_log(self) -> None:
        if lines := b"".join(self._unlogged):
            self._unlogged = []
            await asyncio.to_thread(logs.write, self._request_log, lines)

    async def close(self) -> None:
        logging.getLogger("pool").removeHandler(self.journal)
        await self.write_log()
        if self._otlp:
            (closing := threading.Thread(target=self._otlp.close, daemon=True)).start()
            await asyncio.to_thread(closing.join, LAST_EXPORT_S)
