"""The router's two kinds of process, each with its latest report."""

import os
import secrets
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from pool.interpreter import python_module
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


class Wiring(NamedTuple):
    """What the router's processes share. The control plane holds it, so it outlasts any of them."""

    api: socket.socket
    authority: socket.socket  # Workers connect to this socket.
    taking: socket.socket  # Workers pass clients' connections to each other over this pair.
    passing: socket.socket
    hash_seed: int  # A prompt must have the same hashes in every worker, and callers must not know them.

    @classmethod
    def create(cls, api: socket.socket, run: Path, stack: ExitStack) -> Self:
        authority = socket.create_server(str(run / "router.sock"), family=socket.AF_UNIX, backlog=1024)
        sockets = map(stack.enter_context, (authority, *socket.socketpair(type=socket.SOCK_DGRAM)))
        return cls(api, next(sockets), next(sockets), next(sockets), 1 + secrets.randbelow(2**32 - 1))

    def environment(self, base: Mapping[str, str] = os.environ) -> dict[str, str]:
        # numpy would otherwise start a thread for every core, in every process.
        return {**base, "PYTHONHASHSEED": str(self.hash_seed), "OPENBLAS_NUM_THREADS": "1"}


class AuthorityProcess(HelperProcess[AuthorityCommand, AuthorityReport]):
    max_silence_s = MAX_SILENCE_S

    def __init__(
        self,
        wiring: Wiring,
        log_file: Path,
        learned: Mapping[str, dict[str, bytes]],
        worker_pids: Callable[[], list[int]],
        on_report: Callable[["AuthorityProcess", AuthorityReport], None],
    ) -> None:
        command = [*python_module("router.authority"), str(fd := wiring.authority.fileno())]
        super().__init__("router authority", command, AuthorityReport, log_file, wiring.environment(), pass_fds=[fd])
        self.asked = self.answered = 0  # The serials of the last Sync, and of the last one that was answered.
        self._learned, self._worker_pids, self._on_report = learned, worker_pids, on_report

    def send_first(self, published: AuthorityCommand) -> None:
        assert isinstance(published, Snapshot)
        self.send(Expect(self._worker_pids()))
        models = tuple(replace(model, learned=self._learned.get(model.name, {})) for model in published.models)
        self.send(replace(published, models=models))
        self.send(Sync(self.asked))  # This answers a sync that began while no authority was running.

    def on_message(self, message: AuthorityReport) -> None:
        self.answered = message.serial
        self._on_report(self, message)


class WorkerProcess(HelperProcess[WorkerCommand, WorkerReport]):
    max_silence_s = MAX_SILENCE_S

    def __init__(
        self, wiring: Wiring, log_file: Path, on_report: Callable[["WorkerProcess", WorkerReport], None]
    ) -> None:
        fds = [each.fileno() for each in (wiring.api, wiring.taking, wiring.passing)]
        command = [*python_module("router.worker"), wiring.authority.getsockname(), *map(str, fds)]
        super().__init__("router worker", command, WorkerReport, log_file, wiring.environment(), pass_fds=fds)
        self.report: WorkerReport | None = None  # None until the present process serves.
        self._on_report = on_report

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
