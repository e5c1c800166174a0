"""One start of an engine on one card. The control plane writes its launch, and a Serve replica carries it out.

The two meet in files of the pool's private folder, so tokens such as HF_TOKEN never pass through Ray.
"""

import contextlib
import os
import secrets
import shlex
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from pool.node import logs
from pool.node.child import Child, describe_exit, is_running
from pool.store.folder import try_lock, write_whole

LOCK_WAIT_S = 15.0  # for the card's last engine to give its memory back
STOP_WAIT_S = 5.0

T = TypeVar("T")


class Launch(msgspec.Struct, frozen=True):
    command: list[str]  # without --uds
    env: dict[str, str]
    cwd: str
    cpus: tuple[int, ...]
    lock: str
    log: str
    tiers_name: str = ""  # of what its KV tiers keep on the host


class Instance(msgspec.Struct, frozen=True):
    id: str
    socket: str
    replica_pid: int
    engine_pid: int | None  # None: it could not be started

    def is_running(self) -> bool:
        return self.engine_pid is not None and is_running(self.engine_pid)

    def is_frozen(self, or_its_children: bool) -> bool:
        """Stopped by a signal. Finding its children, such as vLLM's core, costs a scan of all processes."""
        try:
            engine = psutil.Process(self.engine_pid)
            family = [engine, *(engine.children(recursive=True) if or_its_children else ())]
            return any(each.status() == psutil.STATUS_STOPPED for each in family)
        except psutil.Error:
            return False


@dataclass(frozen=True)
class ReplicaFiles:
    """A launch's place in the private folder."""

    run: Path
    name: str

    def launch(self) -> Launch | None:
        return self._read("launch", Launch)

    def instance(self) -> Instance | None:
        return self._read("instance", Instance)

    def put(self, value: Launch | Instance) -> None:
        write_whole(self._path(type(value).__name__.lower()), msgspec.msgpack.encode(value))

    def withdraw_launch(self) -> None:
        self._path("launch").unlink(missing_ok=True)

    def clear(self) -> None:
        if instance := self.instance():
            Path(instance.socket).unlink(missing_ok=True)
        self._path("instance").unlink(missing_ok=True)

    def _read(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.msgpack.decode(self._path(name).read_bytes(), type=kind)
        except FileNotFoundError:
            return None

    def _path(self, name: str) -> Path:
        return self.run / f"{self.name}.{name}"


class EngineProcess:
    """Never raises for an engine that cannot start: the reconciler sees that in the berth, and decides what follows."""

    def __init__(self, berth: ReplicaFiles) -> None:
        self._child: Child | None = None
        if (launch := berth.launch()) is None:
            return
        berth.clear()
        instance_id = secrets.token_hex(6)
        socket = str(berth.run / f"{instance_id}.sock")
        command, log = [*launch.command, "--uds", socket], Path(launch.log)
        logs.append(log, f"starting {shlex.join(command)}")
        try:
            with _locked(Path(launch.lock)) as lock, _on_cpus(launch.cpus):
                self._child = Child(command, log, launch.env, launch.cwd, pass_fds=[lock])
            self._child.exited.add_done_callback(
                lambda it: logs.append(log, f"the engine {describe_exit(it.result())}")
            )
        except OSError as error:
            logs.append(log, f"error: {error}")
        berth.put(Instance(instance_id, socket, os.getpid(), self._child.pid if self._child else None))

    def is_running(self) -> bool:
        return self._child is not None and not self._child.exited.done()

    def stop(self) -> None:
        if self._child:
            self._child.signal(signal.SIGTERM)
            with contextlib.suppress(TimeoutError):
                self._child.exited.result(STOP_WAIT_S)
            self._child.signal(signal.SIGKILL)


@contextlib.contextmanager
def _locked(card: Path) -> Iterator[int]:
    """The engine inherits the lock, so the card is held for exactly as long as the engine lives."""
    deadline = time.monotonic() + LOCK_WAIT_S
    while (lock := try_lock(card)) is None:
        if time.monotonic() > deadline:
            raise OSError("another pool's engine holds this card; stop that pool")
        time.sleep(0.1)
    try:
        yield lock
    finally:
        os.close(lock)


@contextlib.contextmanager
def _on_cpus(cpus: tuple[int, ...]) -> Iterator[None]:
    """A child inherits the calling thread's CPUs, and Linux then gives it memory from their NUMA node."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, before & set(cpus) or before)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
