"""A child process with a two-way channel. It stores nothing, so after a crash it is started again and told again."""

import asyncio
import logging
import socket
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from pool.errors import PoolError
from pool.node import logs
from pool.node.child import Child, describe_exit
from pool.store.folder import StateFolder
from router.channel import Channel, Received, Sent

RESTART_DELAY_S = 0.2
MAX_CRASHES = 5

log = logging.getLogger(__name__)


class HelperProcess(Generic[Sent, Received]):
    def __init__(
        self,
        name: str,
        command: Sequence[str],
        receives: Any,
        state: StateFolder,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.pid: int | None = None
        self.stopping = False  # its next exit is expected
        self._name = name
        self._log = state.log(name)
        self._receives = receives
        self._command, self._env, self._cwd, self._pass_fds = command, env, cwd, pass_fds
        self._channel: Channel[Sent, Received] | None = None
        self._published: Sent | None = None

    def publish(self, message: Sent) -> None:
        """The child's whole target. It is sent when it changes, and to each new child."""
        if message != self._published:
            self._published = message
            self.send(message)

    def send(self, message: Sent) -> None:
        if self._channel:
            self._channel.send(message)

    def on_message(self, message: Received) -> None:
        pass

    async def run(self) -> None:
        crashes = 0
        while not self.stopping:
            started_at = time.monotonic()
            status = await self._run_once()
            if self.stopping:
                break
            # A kill comes from outside. A quick exit of its own, time after time, will not mend itself.
            crashes = crashes + 1 if status >= 0 and time.monotonic() - started_at < 60 else 0
            if crashes == MAX_CRASHES:
                cause = "\n".join(logs.error_lines(self._log))
                raise PoolError(f"The {self._name} process keeps failing. See `pool logs {self._name}`.\n{cause}")
            log.warning("The %s process %s. Starting it again.", self._name, describe_exit(status))
            await asyncio.sleep(RESTART_DELAY_S)

    async def _run_once(self) -> int:
        ours, theirs = socket.socketpair()
        channel: Channel[Sent, Received] = await Channel.over(ours, self._receives)
        logs.append(self._log, f"starting {self._name}")
        with theirs:
            fd = theirs.fileno()
            child = Child([*self._command, str(fd)], self._log, self._env, self._cwd, [*self._pass_fds, fd])
        self.pid, self._channel = child.pid, channel
        if self._published is not None:
            channel.send(self._published)
        try:
            status, _ = await asyncio.gather(child.wait(), self._listen(channel))
            return status
        finally:
            self.pid = self._channel = None
            channel.close()

    async def _listen(self, channel: Channel[Sent, Received]) -> None:
        async for message in channel:
            self.on_message(message)
