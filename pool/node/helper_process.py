"""Keeps a helper process running: one of the router's, Ray's head or Ray's driver.

A helper stores nothing. When it exits or falls silent, a new one is started and is sent the last published message.
"""

import asyncio
import contextlib
import logging
import math
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

from msgspec import Struct

from pool.errors import PoolError
from pool.node import logs
from pool.node.child import Child, ChildHandle, describe_exit, keep_descriptor, take_descriptor
from router.channel import Channel, Received, Sent

FIRST_DELAY_S, MAX_DELAY_S = 0.2, 15.0
START_S = 60.0  # A helper that must send messages gets at least this long for its first one.
TICK_S = 0.5
RETRYING = " It is being started again"  # In a problem, this follows the cause.
PAUSE_S = 5.0  # A helper gets this long to read what it has been sent.

log = logging.getLogger(__name__)


class HelperHandle(Struct, frozen=True):
    """What the next version needs to adopt a running helper."""

    child: ChildHandle
    channel: int  # A descriptor.
    unread: bytes
    stopping: bool


class HelperProcess(Generic[Sent, Received]):
    max_silence_s = math.inf  # A helper that sends no message for this long is killed.

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        receives: Any,
        log_file: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.child: Child | None = None
        self.problem = ""
        self.failure = ""  # Why the last process exited, until the next one has spoken.
        self.last_exit = -math.inf, ""  # When a process last exited unexpectedly, and how.
        self.stopping = False  # The next exit is expected.
        self._name = name
        self._log = log_file
        self._receives = receives
        self._command, self._env, self._cwd, self._pass_fds = command, env, cwd, pass_fds
        self._channel: Channel[Sent, Received] | None = None
        self.published: Sent | None = None
        self._messages = 0
        self._held: list[Sent] | None = None  # The messages that wait while the helper is paused.

    @property
    def pid(self) -> int | None:
        return self.child.pid if self.child else None

    @property
    def has_spoken(self) -> bool:
        return self.child is not None and self._messages > 0

    def publish(self, message: Sent | None) -> None:
        """Sets the helper's whole configuration, which is sent when it changes, and to each new process."""
        if message is not None and message != self.published:
            (self.send_first if self.published is None else self.send)(message)
        self.published = message

    def send(self, message: Sent) -> None:
        if self._held is not None:
            self._held.append(message)
        elif self._channel:
            self._channel.send(message)

    def kill(self) -> None:
        if self.child:
            self.child.signal(signal.SIGKILL)

    async def pause(self, undo: contextlib.ExitStack) -> None:
        """Brings the channel to rest, so that an exec loses no message. The helper itself goes on working."""
        self._held = []
        undo.callback(self._resume)
        if channel := self._channel:
            channel.transport.pause_reading()
            try:
                await asyncio.wait_for(channel.drained(), PAUSE_S)
            except TimeoutError:
                raise PoolError(f"The {self._name} process does not answer.") from None
            await asyncio.sleep(0)  # `_listen` takes the messages that have already been read.

    def handle(self, undo: contextlib.ExitStack) -> HelperHandle | None:
        """Returns a paused helper's handle, or None if it has no process or has closed its channel."""
        if not (self.child and self._channel) or self._channel.transport.is_closing():
            return None
        channel = keep_descriptor(self._channel.transport.get_extra_info("socket").fileno(), undo)
        return HelperHandle(self.child.handle(undo), channel, self._channel.unread, self.stopping)

    async def adopt(self, handle: HelperHandle) -> None:
        """Takes over an earlier version's process. `run` then keeps that one, instead of starting another."""
        channel: Channel[Sent, Received] = Channel(self._receives)
        channel.data_received(handle.unread)
        await channel.connect(socket.socket(fileno=take_descriptor(handle.channel)))
        self.child, self._channel, self.stopping = Child.adopt(handle.child, self._log), channel, handle.stopping

    def send_first(self, published: Sent) -> None:
        """Sends a process its first configuration."""
        self.send(published)

    def on_message(self, message: Received) -> None:
        pass

    def on_exit(self) -> None:
        pass

    async def run(self) -> None:
        failures = 0
        while self.child or not self.stopping:
            try:
                status = await self._run_once()
            except OSError as error:  # The host is out of processes or descriptors.
                self.failure = f"The {self._name} process could not be started: {error}."
                self.problem = f"{self.failure}{RETRYING}."
                await asyncio.sleep(FIRST_DELAY_S * 5)
                continue
            if self.stopping:
                break
            failures = 0 if self._messages else failures + 1
            delay_s = min(FIRST_DELAY_S * 2 ** min(failures, 16), MAX_DELAY_S)
            cause = f": {' | '.join(await asyncio.to_thread(logs.error_lines, self._log))}" if status > 0 else ""
            self.failure = f"The {self._name} process {describe_exit(status)}{cause.rstrip('.')}."
            self.problem = f"{self.failure}{RETRYING}; see `pool logs {self._log.stem}`."
            self.last_exit = asyncio.get_running_loop().time(), self.failure
            log.warning("%s", self.problem)
            await asyncio.sleep(delay_s)

    def _resume(self) -> None:
        held, self._held = self._held or [], None
        if self._channel:
            self._channel.transport.resume_reading()
        for message in held:
            self.send(message)

    async def _run_once(self) -> int:
        child, channel = (self.child, self._channel) if self.child and self._channel else await self._start()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._listen(channel))
                watchdog = tasks.create_task(self._kill_when_silent(child))
                status = await child.wait()
                watchdog.cancel()
            return status
        finally:
            self.child = self._channel = None
            channel.close()
            self.on_exit()

    async def _start(self) -> tuple[Child, Channel[Sent, Received]]:
        while self._held is not None:  # noqa: ASYNC110 (a process that began now could not be handed over)
            await asyncio.sleep(TICK_S)
        ours, theirs = socket.socketpair()
        with theirs:  # If the start fails, the channel sees its peer go, and closes.
            channel: Channel[Sent, Received] = await Channel.over(ours, self._receives)
            command, fds = [*self._command, str(theirs.fileno())], [*self._pass_fds, theirs.fileno()]
            child = Child.start(command, self._log, self._env, self._cwd, fds, heading=f"starting {self._name}")
        self.child, self._channel, self._messages = child, channel, 0
        if self.published is not None:
            self.send_first(self.published)
        return child, channel

    async def _listen(self, channel: Channel[Sent, Received]) -> None:
        async for message in channel:
            self._messages, earlier, self.problem, self.failure = self._messages + 1, self.problem, "", ""
            try:
                self.on_message(message)
            except Exception as error:  # A fault on our side must not end the helper, or the requests that it serves.
                self.problem = f"A message from the {self._name} process could not be handled: {error!r}"
                if self.problem != earlier:
                    log.exception("ERROR: %s", self.problem)

    async def _kill_when_silent(self, child: Child) -> None:
        """Measures silence in ticks, so that time in which `pool up` itself is suspended does not count."""
        seen, silent_s = 0, 0.0
        while True:
            await asyncio.sleep(TICK_S)
            seen, silent_s = self._messages, silent_s + TICK_S if seen == self._messages and self._held is None else 0
            limit_s = self.max_silence_s if seen else max(self.max_silence_s, START_S)
            if silent_s >= limit_s / 2:
                self.problem = (
                    f"The {self._name} process does not answer, and is replaced after {limit_s:g} s of silence."
                )
            if silent_s >= limit_s:
                child.signal(signal.SIGKILL)
