"""Starts one engine on its GPUs. The control plane writes a launch file, and a Ray Serve replica carries it out.

The two sides meet only in files of the private run folder, so secrets such as HF_TOKEN never pass through Ray.
"""

import contextlib
import fcntl
import os
import secrets
import shlex
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from pool.domain.deployment import Instance
from pool.node import logs
from pool.node.child import Child, describe_exit
from pool.store.folder import try_lock

LOCK_WAIT_S = 15.0  # The GPU's previous engine gets this long to give its memory back.
STOP_WAIT_S = 5.0
_STATUS_BYTES = 1024


class Launch(msgspec.Struct, frozen=True):
    command: list[str]  # The command line without --uds, which is different for each instance.
    env: dict[str, str]
    cwd: str
    cpus: tuple[int, ...]
    locks: tuple[str, ...]  # One for each of its GPUs.
    log: str
    shares_gpu: bool = False


class ProcessStatus(msgspec.Struct, frozen=True):
    instance: Instance
    exit_status: int | None = None


@dataclass(frozen=True)
class ReplicaFiles:
    """The launch file and the status file of one deployment.

    The status file has a fixed size and is overwritten in place, so an engine can be restarted on a full disk.
    """

    run: Path
    name: str

    def create(self, launch: Launch) -> None:
        self._path("status").write_bytes(b"null".ljust(_STATUS_BYTES))
        self._path("launch").write_bytes(msgspec.msgpack.encode(launch))

    def launch(self) -> Launch | None:
        with contextlib.suppress(FileNotFoundError):
            return msgspec.msgpack.decode(self._path("launch").read_bytes(), type=Launch)
        return None

    def status(self) -> ProcessStatus | None:
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError), self._path("status").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return msgspec.json.decode(file.read(), type=ProcessStatus)
        return None

    def report(self, status: ProcessStatus) -> None:
        with contextlib.suppress(FileNotFoundError), self._path("status").open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(msgspec.json.encode(status).ljust(_STATUS_BYTES))

    def remove_socket(self) -> None:
        if status := self.status():
            Path(status.instance.address).unlink(missing_ok=True)

    def remove(self, kind: str) -> None:
        self._path(kind).unlink(missing_ok=True)

    def _path(self, kind: str) -> Path:
        return self.run / f"{self.name}.{kind}"


class EngineProcess:
    """Runs the engine of a launch file. A failed start is reported in the status file, for the reconciler to judge."""

    def __init__(self, files: ReplicaFiles) -> None:
        self._child: Child | None = None
        if (launch := files.launch()) is None:
            return
        files.remove_socket()
        instance_id = secrets.token_hex(6)
        socket = str(files.run / f"{instance_id}.sock")
        command, log = [*launch.command, "--uds", socket], Path(launch.log)
        logs.append(log, f"starting {shlex.join(command)}")
        try:
            with contextlib.ExitStack() as held, _on_cpus(launch.cpus):
                locks = [held.enter_context(_locked(Path(lock), launch.shares_gpu)) for lock in launch.locks]
                self._child = Child.start(command, log, launch.env, launch.cwd, pass_fds=locks)
        except OSError as error:
            logs.append(log, f"error: {error}")
            files.report(ProcessStatus(Instance(instance_id, socket, os.getpid()), exit_status=1))
            return
        instance = Instance(instance_id, socket, os.getpid(), self._child.pid)
        files.report(ProcessStatus(instance))

        def report_exit(status: int) -> None:
            logs.append(log, f"the engine {describe_exit(status)}")
            files.report(ProcessStatus(instance, status))

        self._child.exited.add_done_callback(lambda exited: report_exit(exited.result()))

    def is_running(self) -> bool:
        return self._child is not None and not self._child.exited.done()

    def stop(self) -> None:
        if self._child:
            self._child.signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                self._child.exited.result(STOP_WAIT_S)
            self._child.signal(signal.SIGKILL)


def is_frozen(pid: int, or_its_children: bool) -> bool:
    """Returns whether a process is suspended, as by SIGSTOP. Finding its children costs a scan of all processes."""
    try:
        engine = psutil.Process(pid)
        family = [engine, *(engine.children(recursive=True) if or_its_children else ())]
        return any(process.status() == psutil.STATUS_STOPPED for process in family)
    except psutil.Error:
        return False


@contextlib.contextmanager
def _locked(gpu_lock: Path, shared: bool) -> Iterator[int]:
    """Takes a GPU's lock. The engine inherits the lock, so the GPU is held for exactly as long as the engine lives."""
    gpu_lock.parent.mkdir(mode=0o700, exist_ok=True)
    deadline = time.monotonic() + LOCK_WAIT_S
    while (lock := try_lock(gpu_lock, shared)) is None:
        if time.monotonic() > deadline:
            raise OSError("another pool's engine holds this GPU; stop that pool")
        time.sleep(0.1)
    try:
        yield lock
    finally:
        os.close(lock)


@contextlib.contextmanager
def _on_cpus(cpus: tuple[int, ...]) -> Iterator[None]:
    """Binds this thread to some CPUs. A child inherits them, and Linux then gives it memory from their NUMA node."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, before & set(cpus) or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
