"""The control plane's end of the router."""

import asyncio
import contextlib
import logging
import socket
import time

from msgspec.structs import replace

from pool.domain.status import PACE_DROPPED
from pool.interpreter import python_module
from pool.node.helper_process import HelperProcess
from pool.store.folder import StateFolder
from pool.store.ledger_writer import LedgerWriter
from pool.telemetry.recorder import Recorder
from router.protocol import Command, CostsWanted, ModelLoad, ReplicaLoad, RouterReport, Stop, Sync

SYNC_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class RouterProcess(HelperProcess[Command, RouterReport]):
    def __init__(
        self, state: StateFolder, listening: socket.socket, ledger_writer: LedgerWriter, telemetry: Recorder
    ) -> None:
        command = [*python_module("router"), str(listening.fileno())]
        super().__init__("router", command, RouterReport, state, pass_fds=[listening.fileno()])
        self.report = RouterReport(0, [], 0, {}, {})
        self.learned: dict[str, bytes] = {}  # by model, for the next router
        self._ledger_writer = ledger_writer
        self._telemetry = telemetry
        self._answering: set[asyncio.Task[None]] = set()
        self._reported_at = 0.0
        self._serial = 0
        self._reported = asyncio.Event()

    def on_message(self, message: RouterReport) -> None:
        for name, load in message.models.items():
            if load.learned:
                self.learned[name] = load.learned
            if load.pace_dropped and not self.model_load(name).pace_dropped:
                log.warning("%s: %s.", name, PACE_DROPPED)
        self.report, self._reported_at = message, time.monotonic()
        self._telemetry.note(message.records, message.lost_records)
        self._ledger_writer.note(message.records)
        if message.costs_wanted:
            self._answering.add(task := asyncio.create_task(self._answer(message.costs_wanted)))
            task.add_done_callback(self._answering.discard)
        self._reported.set()

    def load(self, replica: str, now: float) -> ReplicaLoad | None:
        load = self.report.replicas.get(replica)
        return load and replace(load, silent_s=load.silent_s + now - self._reported_at)

    def model_load(self, name: str) -> ModelLoad:
        return self.report.models.get(name) or ModelLoad()

    async def sync(self) -> bool:
        """True once the router has applied all that was published, and has reported all that it has done."""
        serial = self._serial = self._serial + 1
        self.send(Sync(serial))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SYNC_TIMEOUT_S):
                while self.report.serial < serial:
                    self._reported.clear()
                    await self._reported.wait()
        return self.report.serial >= serial

    def stop(self, grace_s: float) -> None:
        self.stopping = True
        self.send(Stop(grace_s))

    async def _answer(self, wanted: CostsWanted) -> None:
        asker, costs = self.pid, await self._ledger_writer.costs(wanted)
        if self.pid == asker:  # a new router counts its questions afresh
            self.send(costs)
