"""One recipe on one card, from its launch to its end. It is one Serve application, whose engine Serve restarts."""

import secrets
import signal
from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

from pool.control.health import MANAGED, Health, Monitor
from pool.domain.engine_spec import EngineSpec
from pool.engines.vllm.client import EngineClient
from pool.node import logs
from pool.node.child import signal_group
from pool.node.engine_process import STOP_WAIT_S, Instance, Launch, ReplicaFiles
from router.protocol import ReplicaLoad

FROZEN_S = 1.0  # a profiler stops a process for less
STABLE_S = 120.0  # an engine that has served for this long has started well

Loads = Callable[[str, float], ReplicaLoad | None]


class Exit(Enum):
    FAILED_START = auto()
    EARLY_CRASH = auto()
    OTHER = auto()  # it was killed, or had served for long


class Deployment:
    def __init__(self, recipe: EngineSpec, launch: Launch, run: Path, gpu_id: str) -> None:
        self.recipe = recipe
        self.tiers_name = launch.tiers_name
        # A name of its own keeps Serve's late removal of the card's last application from ending this one.
        self.berth = ReplicaFiles(run, f"{gpu_id}-{secrets.token_hex(4)}")
        self.instance: Instance | None = None
        self.monitor: Monitor | None = None
        self.load: ReplicaLoad | None = None
        self.ready_at: float | None = None  # when this instance was calibrated
        self.ended_at: float | None = None
        self._log = Path(launch.log)
        self._exited_id: str | None = None
        self._frozen_at: float | None = None
        self.berth.put(launch)

    @property
    def health(self) -> Health:
        health = self.monitor.health if self.monitor else Health.LOADING
        return Health.UNRESPONSIVE if health is Health.READY and self._frozen_at is not None else health

    @property
    def is_ready(self) -> bool:
        return self.health is Health.READY and self.ready_at is not None and self.ended_at is None

    @property
    def is_drained(self) -> bool:
        """Only a report that has it out of the routing proves that no more requests will come."""
        if self.health in (Health.LOADING, Health.HUNG):
            return True
        return self.load is not None and not self.load.routable and not self.load.in_flight

    @property
    def is_over(self) -> bool:
        return self.ended_at is not None and self.instance is None

    def has_read_weights(self) -> bool:
        # Until there is an instance, the end of the log is that of the engine before.
        return self.health is not Health.LOADING or (self.instance is not None and logs.has_read_weights(self._log))

    async def observe(self, now: float, loads: Loads) -> Exit | None:
        seen = self.berth.instance()
        if self.instance and not (seen == self.instance and self.instance.is_running()):
            return await self._on_exit(now)
        if self.ended_at is not None:
            if now >= self.ended_at + STOP_WAIT_S:
                self._signal(signal.SIGKILL)
        elif self.instance and self.monitor:
            self._watch(self.instance, self.monitor, now, loads)
        elif seen and seen.id != self._exited_id:
            self.instance = seen
            self.monitor = Monitor(EngineClient(seen.socket), (self.recipe.model,), self.recipe.task, MANAGED)
        return None

    async def end(self, now: float) -> None:
        if self.ended_at is None:
            self.ended_at = now
            self.berth.withdraw_launch()
            self._signal(signal.SIGTERM)
            if self.monitor:
                await self.monitor.close()

    def _watch(self, instance: Instance, monitor: Monitor, now: float, loads: Loads) -> None:
        load = self.load = loads(instance.id, now)
        if self.ready_at is None and load and not load.calibrating:
            self.ready_at = now
        monitor.watch(now, load)
        if not instance.is_frozen(or_its_children=monitor.stalled):
            self._frozen_at = None
        elif self._frozen_at is None:
            self._frozen_at = now
        if monitor.health is Health.HUNG or (self._frozen_at is not None and now >= self._frozen_at + FROZEN_S):
            logs.append(self._log, "error: the engine hung, so it is killed")
            self._signal(signal.SIGKILL)

    async def _on_exit(self, now: float) -> Exit:
        assert self.instance and self.monitor
        monitor, ready_at, self._exited_id = self.monitor, self.ready_at, self.instance.id
        self.instance = self.monitor = self.load = self.ready_at = self._frozen_at = None
        await monitor.close()
        if ready_at is None:
            return Exit.FAILED_START
        return Exit.EARLY_CRASH if now < ready_at + STABLE_S and logs.exited_by_itself(self._log) else Exit.OTHER

    def _signal(self, signum: int) -> None:
        if self.instance and self.instance.engine_pid and self.instance.is_running():
            signal_group(self.instance.engine_pid, signum)
