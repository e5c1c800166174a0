"""Child processes that cannot outlive their parent, however it dies."""

import asyncio
import contextlib
import io
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import IO, Self

import psutil
from msgspec import Struct

from pool.node import logs

LAST_OUTPUT_S = 1.0  # How long to wait for the end of the output, which a stray grandchild may hold open.

# The child leads a process group of its own, beside a shell that waits on a pipe from the parent. The pipe closes
# when the parent dies, even by SIGKILL, and the shell then kills the group. Unlike Linux's parent-death signal, this
# is portable and reaches grandchildren, such as vLLM's engine core.
_LIFELINE = """{ (trap '' HUP INT TERM; read -r _ <&9; kill -s KILL 0) >/dev/null 2>&1 & } 9<&0; exec "$@" </dev/null"""


def cores() -> int:
    """Returns how many cores a child may run on. macOS does not bind processes to cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def wait_until_gone(pids: Sequence[int], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)


def signal_group(leader: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signum)


class ChildHandle(Struct, frozen=True):
    """What this process needs to adopt its child again after it has executed another program."""

    pid: int
    lifeline: int  # These two are descriptors.
    output: int


class Child:
    """A running child process. Its output reaches the log through a pipe, so a full disk cannot make the child fail."""

    def __init__(
        self, pid: int, wait: Callable[[], int], lifeline: IO[bytes], output: IO[bytes], log: Path, heading: str = ""
    ) -> None:
        self.pid = pid
        self.exited: Future[int] = Future()
        self.exited.set_running_or_notify_cancel()  # A waiter that is cancelled must not cancel this future.
        self._lifeline, self._output = lifeline, output
        self._copier = threading.Thread(target=self._copy_output, args=(log, heading), daemon=True)
        self._copier.start()
        threading.Thread(target=self._reap, args=[wait], daemon=True).start()

    @classmethod
    def start(
        cls,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | str | None = None,
        pass_fds: Sequence[int] = (),
        heading: str = "",
    ) -> Self:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _LIFELINE, "lifeline", *command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=env,
            cwd=cwd,
            pass_fds=pass_fds,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        return cls(process.pid, process.wait, process.stdin, process.stdout, log, heading)

    @classmethod
    def adopt(cls, handle: ChildHandle, log: Path) -> Self:
        def wait() -> int:
            try:
                return os.waitstatus_to_exitcode(os.waitpid(handle.pid, 0)[1])
            except ChildProcessError:  # The earlier program has already reaped it.
                return -signal.SIGKILL

        lifeline, output = (io.FileIO(take_descriptor(it)) for it in (handle.lifeline, handle.output))
        return cls(handle.pid, wait, lifeline, output, log)

    def handle(self, undo: contextlib.ExitStack) -> ChildHandle:
        """Returns a handle that outlasts an exec, even if the child has just exited."""

        def keep(pipe: IO[bytes]) -> int:
            with contextlib.suppress(ValueError, OSError):  # It is closed.
                return keep_descriptor(pipe.fileno(), undo)
            with open(os.devnull, "rb") as nothing:
                return keep_descriptor(nothing.fileno(), undo)

        return ChildHandle(self.pid, keep(self._lifeline), keep(self._output))

    async def wait(self) -> int:
        """Returns the exit status. Cancelling the wait kills the child."""
        try:
            return await asyncio.wrap_future(self.exited)
        finally:
            self.signal(signal.SIGKILL)

    def signal(self, signum: int) -> None:
        if not self.exited.done():
            signal_group(self.pid, signum)

    def _copy_output(self, log: Path, heading: str) -> None:
        if heading:
            logs.append(log, heading)
        with self._output as output:
            while data := output.read(1 << 16):
                logs.write(log, data)

    def _reap(self, wait: Callable[[], int]) -> None:
        status = wait()
        signal_group(self.pid, signal.SIGKILL)  # This ends any process that the child left behind.
        self._lifeline.close()
        self._copier.join(LAST_OUTPUT_S)
        self.exited.set_result(status)


def keep_descriptor(descriptor: int, undo: contextlib.ExitStack) -> int:
    """Returns a copy of a descriptor that stays open through an exec."""
    undo.callback(os.close, copy := os.dup(descriptor))
    os.set_inheritable(copy, True)
    return copy


def take_descriptor(descriptor: int) -> int:
    """Takes over a descriptor that was kept through an exec, so that the next exec closes it."""
    os.set_inheritable(descriptor, False)
    return descriptor


def describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"


def inherited_variables(secrets: Container[str]) -> dict[str, str]:
    """Returns the environment for a program that runs other people's code, without the pool's own secrets."""
    return {name: value for name, value in os.environ.items() if name not in secrets}
