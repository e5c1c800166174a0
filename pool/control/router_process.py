"""The control plane's end of the router process: it sends snapshots, and receives reports."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from pool.control.supervisor import Clock
from pool.domain.status import PACE_DROPPED
from pool.interpreter import python_module
from pool.node.helper_process import HelperProcess
from pool.store.ledger_writer import LedgerWriter
from pool.telemetry.recorder import Recorder
from router.protocol import (
    Access,
    Command,
    CostsWanted,
    ModelLoad,
    ModelSpec,
    ReplicaLoad,
    RouterReport,
    Snapshot,
    Stop,
    Sync,
)

SYNC_TIMEOUT_S = 2.0

log = logging.getLogger(__name__)


class RouterProcess(HelperProcess[Command, RouterReport]):
    max_silence_s = 5.0  # A working router reports every second.

    def __init__(
        self,
        listening: socket.socket,
        log_file: Path,
        access: Callable[[], Access],
        ledger_writer: LedgerWriter,
        recorder: Recorder,
        clock: Clock,
    ) -> None:
        command = [*python_module("router"), str(listening.fileno())]
        super().__init__("router", command, RouterReport, log_file, pass_fds=[listening.fileno()])
        self.learned: dict[str, dict[str, bytes]] = {}  # For the next router: by model, then by kind of replica.
        self._access, self._ledger_writer, self._recorder, self._clock = access, ledger_writer, recorder, clock
        self._report = RouterReport(0, [], 0, {}, {})
        self._answering: set[asyncio.Task[None]] = set()
        self._reported_at = 0.0
        self._serial = 0
        self._reported = asyncio.Event()

    def route(self, models: tuple[ModelSpec, ...]) -> None:
        self.publish(Snapshot(models, access=self._access(), sampled_share=self._recorder.sampled_share))

    def replica_load(self, instance_id: str, now: float) -> ReplicaLoad | None:
        load = self._report.replicas.get(instance_id)
        return load and replace(load, silent_s=load.silent_s + now - self._reported_at)

    def model_load(self, name: str) -> ModelLoad:
        return self._report.models.get(name) or ModelLoad()

    async def sync(self) -> bool:
        """Returns True once the router has applied everything published, and has reported all that it has done."""
        serial = self._serial = self._serial + 1
        self.send(Sync(serial))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SYNC_TIMEOUT_S):
                while self._report.serial < serial:
                    self._reported.clear()
                    await self._reported.wait()
        return self._report.serial >= serial

    def stop(self, grace_s: float) -> None:
        self.stopping = True
        self.send(Stop(grace_s))

    def on_start(self, published: Command) -> None:
        assert isinstance(published, Snapshot)
        models = tuple(replace(model, learned=self.learned.get(model.name, {})) for model in published.models)
        self.send(replace(published, models=models))
        self.send(Sync(self._serial))  # This answers a sync that began while no router was running.

    def on_message(self, message: RouterReport) -> None:
        for name, load in message.models.items():
            if load.learned:
                self.learned[name] = load.learned
            if load.pace_dropped and not self.model_load(name).pace_dropped:
                log.warning("%s: %s.", name, PACE_DROPPED)
        self._report, self._reported_at = message, self._clock()
        self._reported.set()
        self._ledger_writer.note(message.records)
        self._recorder.note(message.records, message.lost_records, self._reported_at)
        if message.costs_wanted:
            self._answering.add(task := asyncio.create_task(self._answer(message.costs_wanted)))
            task.add_done_callback(self._answering.discard)

    async def _answer(self, wanted: CostsWanted) -> None:
        asker, costs = self.pid, await self._ledger_writer.costs(wanted)
        if self.pid == asker:  # A new router numbers its questions from the start again.
            self.send(costs)
