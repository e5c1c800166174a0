"""Child processes that cannot outlive their parent, however it dies."""

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

import psutil

# The child leads a process group of its own, beside a shell that waits on a pipe from the parent. The pipe closes
# when the parent dies, even by SIGKILL, and the shell then kills the group. Unlike Linux's parent-death signal, this
# is portable and reaches grandchildren, such as vLLM's engine core.
_LIFELINE = """{ (trap '' HUP INT TERM; read -r _ <&9; kill -s KILL 0) & } 9<&0; exec "$@" </dev/null"""


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def signal_group(leader: int, signum: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signum)


class Child:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | str | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _LIFELINE, "lifeline", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=env,
                cwd=cwd,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.exited: Future[int] = Future()
        self.exited.set_running_or_notify_cancel()  # so that a cancelled waiter cannot cancel it
        threading.Thread(target=self._reap, daemon=True).start()

    async def wait(self) -> int:
        """Cancelling this kills the child."""
        try:
            return await asyncio.wrap_future(self.exited)
        finally:
            self.signal(signal.SIGKILL)

    def signal(self, signum: int) -> None:
        if not self.exited.done():
            signal_group(self.pid, signum)

    def _reap(self) -> None:
        status = self._process.wait()
        signal_group(self.pid, signal.SIGKILL)  # whatever it left behind
        assert self._process.stdin
        self._process.stdin.close()
        self.exited.set_result(status)


def describe_exit(status: int) -> str:
    return f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
