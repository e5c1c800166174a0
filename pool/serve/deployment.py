"""One launch of an engine as a Ray Serve application. A task of its own watches it, and does its I/O on a thread."""

import asyncio
import contextlib
import signal
import time
from pathlib import Path

from pool.domain.deployment import Deployment, Exit, Instance
from pool.node import logs
from pool.node.child import is_running, signal_group, wait_until_gone
from pool.node.engine_process import STOP_WAIT_S, Launch, ReplicaFiles, is_frozen

WATCH_S = 0.2
FROZEN_S = 1.0  # A profiler stops a process for less time than this.
EXIT_STATUS_S = 1.5  # The Serve replica gets this long to report how its engine ended.


class ServeDeployment(Deployment):
    def __init__(self, files: ReplicaFiles, log: Path, kv_name: str, launch: Launch | None) -> None:
        """With no launch, it stands for an application that an earlier version of the pool launched."""
        super().__init__(kv_name=kv_name)
        self.files, self.is_launched = files, launch is None
        self._launch, self._log = launch, log
        self._ended_id: str | None = None
        self._frozen_at: float | None = None
        self._has_hung = self._is_stopped = self._has_loaded = False

    def kill(self) -> None:
        self._has_hung = True

    def stop(self) -> None:
        self._is_stopped = True

    async def run(self) -> None:
        """Returns once the deployment is stopped and its engine has exited."""
        try:
            if self._launch:
                await asyncio.to_thread(self.files.create, self._launch)
            self.is_launched = True
            while not self._is_stopped:
                with contextlib.suppress(OSError):  # A file that cannot be read now says nothing about the engine.
                    await asyncio.to_thread(self._observe)
                await asyncio.sleep(WATCH_S)
        except Exception as error:
            self.exit = Exit(False, f"the pool could not launch or watch the engine: {error}", is_final=True)
        try:
            await asyncio.to_thread(self._end)
        finally:
            self.instance, self.is_gone = None, True

    def _observe(self) -> None:
        status = self.files.status()
        instance = self.instance or (status.instance if status and status.instance.id != self._ended_id else None)
        if instance is None:
            return
        if status and status.instance == instance and instance.engine_pid and is_running(instance.engine_pid):
            self._watch(instance.engine_pid)
            self.instance = instance
        else:
            self.instance, self._ended_id = None, instance.id
            self.exit = Exit(self._was_killed(instance), " | ".join(logs.error_lines(self._log)))
            self.stage, self.has_read_weights, self.is_frozen = "loading", False, False
            self._frozen_at, self._has_hung, self._has_loaded, self.is_loading = None, False, False, True

    def _watch(self, pid: int) -> None:
        if self.is_loading:
            self.stage, self.has_read_weights = logs.loading_stage(self._log), logs.has_read_weights(self._log)
        elif not self._has_loaded:
            self._has_loaded = True
            logs.append(self._log, logs.LOADED)
        self.is_frozen = is_frozen(pid, or_its_children=self.is_stalled)
        self._frozen_at = (self._frozen_at or time.monotonic()) if self.is_frozen else None
        if self._has_hung or (self._frozen_at and time.monotonic() >= self._frozen_at + FROZEN_S):
            logs.append(self._log, "error: the engine hung or kept failing requests, so it is killed")
            signal_group(pid, signal.SIGKILL)

    def _was_killed(self, instance: Instance) -> bool:
        """An engine that we killed because it hung counts as having crashed."""
        deadline = time.monotonic() + EXIT_STATUS_S
        while (status := self.files.status()) and status.instance == instance and time.monotonic() < deadline:
            if status.exit_status is not None:
                return status.exit_status == -signal.SIGKILL and not self._has_hung
            if not (instance.replica_pid and is_running(instance.replica_pid)):
                break
            time.sleep(0.02)
        return True

    def _end(self) -> None:
        self.files.remove("launch")
        if self.stopped_for:
            logs.append(self._log, f"error: {self.stopped_for}")
        if (status := self.files.status()) and status.exit_status is None and (pid := status.instance.engine_pid):
            for signum in (signal.SIGTERM, signal.SIGKILL):
                if is_running(pid):
                    signal_group(pid, signum)
                    wait_until_gone([pid], STOP_WAIT_S)
        self.files.remove_socket()
        self.files.remove("status")
