"""The router's processes, each with its latest report."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from pool.control.holdings import Holdings
from pool.interpreter import python_module
from pool.node import code
from pool.node.helper_process import HelperProcess
from router.protocol import (
    AuthorityCommand,
    AuthorityReport,
    Expect,
    Snapshot,
    Stop,
    Sync,
    WorkerCommand,
    WorkerReport,
)

MAX_SILENCE_S = 5.0  # A working process reports every second.

OnWorkerReport = Callable[["WorkerProcess", WorkerReport], None]


def _environment(holdings: Holdings) -> dict[str, str]:
    # numpy would otherwise start a thread for every core, in every process.
    return {**code.environment(holdings.run), "PYTHONHASHSEED": str(holdings.hash_seed), "OPENBLAS_NUM_THREADS": "1"}


class AuthorityProcess(HelperProcess[AuthorityCommand, AuthorityReport]):
    max_silence_s = MAX_SILENCE_S

    def __init__(
        self,
        holdings: Holdings,
        log_file: Path,
        learned: Mapping[str, dict[str, bytes]],
        worker_pids: Callable[[], list[int]],
        on_report: Callable[["AuthorityProcess", AuthorityReport], None],
    ) -> None:
        command = [*python_module("router.authority"), str(fd := holdings.authority.fileno())]
        super().__init__("router authority", command, AuthorityReport, log_file, _environment(holdings), pass_fds=[fd])
        self.asked = self.answered = 0  # The serials of the last Sync, and of the last one that was answered.
        self.memory = b""  # What it was left by the last authority, or what it leaves to the next.
        self.has_finished = False
        self._learned, self._worker_pids, self._on_report = learned, worker_pids, on_report

    def send_first(self, published: AuthorityCommand) -> None:
        assert isinstance(published, Snapshot)
        self.send(Expect(self._worker_pids(), self.memory))
        self.memory = b""
        models = tuple(replace(model, learned=self._learned.get(model.name, {})) for model in published.models)
        self.send(replace(published, models=models))
        self.send(Sync(self.asked))  # This answers a sync that began while no authority was running.

    def on_message(self, message: AuthorityReport) -> None:
        self.answered = message.serial
        if message.memory is not None:
            self.memory, self.has_finished = message.memory, True
        self._on_report(self, message)


class WorkerProcess(HelperProcess[WorkerCommand, WorkerReport]):
    max_silence_s = MAX_SILENCE_S

    def __init__(
        self, name: str, module: str, fds: list[int], holdings: Holdings, log_file: Path, on_report: OnWorkerReport
    ) -> None:
        command = [*python_module(module), holdings.authority.getsockname(), *map(str, fds)]
        super().__init__(name, command, WorkerReport, log_file, _environment(holdings), pass_fds=fds)
        self.report: WorkerReport | None = None  # None until the present process serves.
        self.is_outgoing = False  # It runs the version from before an upgrade.
        self._on_report = on_report

    @classmethod
    def for_clients(cls, holdings: Holdings, log_file: Path, on_report: OnWorkerReport) -> Self:
        fds = [each.fileno() for each in (holdings.api, holdings.taking, holdings.passing)]
        return cls("router worker", "router.worker", fds, holdings, log_file, on_report)

    @classmethod
    def for_batches(cls, holdings: Holdings, log_file: Path, on_report: OnWorkerReport) -> Self:
        return cls("batch runner", "router.batches", [], holdings, log_file, on_report)

    def stop(self, command: Stop) -> None:
        self.stopping = True
        self.publish(command)

    def on_message(self, message: WorkerReport) -> None:
        try:
            self._on_report(self, message)
        finally:
            self.report = message

    def on_exit(self) -> None:
        self.report = None
