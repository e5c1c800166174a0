"""Moves a card toward its recipe: observe, compare, act. Repeating a step is harmless.

Serve restarts an engine that exits. What it cannot judge is left to us: an engine that is no longer wanted is drained
and ended, and one that fails to start, or soon after, is backed off.
"""

import math
from collections.abc import Container
from enum import Enum, auto

from pool.control.health import Health
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.status import GpuState
from pool.node import logs
from pool.node.weights.downloader import Downloader
from pool.serve.deployment import Deployment, Exit, Loads
from pool.store.folder import StateFolder

FIRST_BACKOFF_S = 5.0
MAX_BACKOFF_S = 300.0


class Standing(Enum):
    MEMBER = auto()
    NEW = auto()  # it appeared while the pool ran
    REMOVED = auto()


class Card:
    """Others set what it should do. Only `step` starts and ends its engines."""

    def __init__(self, gpu: Gpu, downloader: Downloader, state: StateFolder) -> None:
        self.gpu = gpu
        self.recipe: EngineSpec | None = None
        self.standing = Standing.MEMBER
        self.seen_at = 0.0  # by a scan of the host
        self.quarantine = ""  # the cause
        self.checking = False  # a probe has it; its engine stays, and gets no requests
        self.warnings: tuple[str, ...] = ()

        self.deployment: Deployment | None = None
        self.failure = ""  # of its last start, if none has gone well since
        self.cause = ""  # the telling lines of that start's log
        self.failed_starts: list[float] = []  # when each of those in a row was launched
        self._downloader = downloader
        self._state = state
        self._log = state.log(gpu.id)
        self._restarting = self._crashed = self._queued = self._has_turn = False
        self._failures = 0
        self._launched_at = self._retry_at = self._drain_until = 0.0

    @property
    def model(self) -> str | None:
        """That of its engine, while it has one."""
        recipe = self.deployment.recipe if self.deployment else self.recipe
        return recipe.model if recipe else None

    @property
    def is_leaving(self) -> bool:
        """Whether its engine is no longer wanted."""
        return self.deployment is not None and (self._restarting or self.deployment.recipe != self.recipe)

    @property
    def is_ready(self) -> bool:
        return self.state is GpuState.READY

    @property
    def is_free(self) -> bool:
        return self.state is GpuState.FREE

    @property
    def load_s(self) -> float:
        """How long its ready engine took to become so."""
        return max(((self.deployment and self.deployment.ready_at) or 0) - self._launched_at, 0)

    @property
    def is_empty(self) -> bool:
        return self.deployment is None

    @property
    def in_flight(self) -> int:
        return self.deployment.load.in_flight if self.deployment and self.deployment.load else 0

    @property
    def state(self) -> GpuState:
        if self.is_leaving:
            return GpuState.DRAINING
        if self.checking:
            return GpuState.CHECKING
        if self.recipe is None:
            return GpuState.QUARANTINED if self.quarantine or self.gpu.problems else GpuState.FREE
        if self.deployment and self.deployment.health is Health.UNRESPONSIVE:
            return GpuState.CHECKING
        return GpuState.READY if self.deployment and self.deployment.is_ready else GpuState.STARTING

    @property
    def detail(self) -> str:
        deployment = self.deployment
        if deployment and self.is_leaving:
            return "stopping" if deployment.ended_at is not None else f"draining: {self.in_flight} in flight"
        if self.checking:
            return "being tested"
        if self.recipe is None:
            standing = {Standing.NEW: "it is new", Standing.REMOVED: "it was removed"}.get(self.standing)
            free = f"{standing}; `pool add-gpu {self.gpu.id}` puts it to work" if standing else ""
            return "; ".join(self.gpu.problems) or self.quarantine or free
        if deployment is None and self._downloader.path(self.recipe.weights) is None:
            return self._downloader.progress(self.recipe.weights)
        if self._queued:
            return "; ".join(filter(None, ("waiting for its turn to read weights", self.failure)))
        if deployment is None or deployment.instance is None:
            return self.failure or "waiting for Ray"
        match deployment.health:
            case Health.LOADING:
                stage = logs.loading_stage(self._log)
                return self.failure if self.failure and stage == "loading" else stage  # the failure says more
            case Health.READY:
                return "" if deployment.is_ready else "calibrating"
        return "the engine does not answer, and gets no new requests"

    def started_since(self, then: float) -> bool:
        return self.is_ready and self.deployment is not None and (self.deployment.ready_at or 0) >= then

    def wants_turn(self, now: float) -> bool:
        """The stub reads no weights, and the restart of a crashed engine is too urgent to wait."""
        is_stub = self.recipe is not None and isinstance(self.recipe.weights.location, str)
        return self._startable(now) is not None and not (is_stub or self._crashed)

    def turn_s(self, now: float) -> float | None:
        """How long it has held a turn, while it holds one."""
        return now - self._launched_at if self._has_turn else None

    def assign(self, recipe: EngineSpec | None, drain_until: float = math.inf, afresh: bool = False) -> None:
        """Until its engine is ended, assigning the old recipe again calls off a drain."""
        self.recipe, self._drain_until = recipe, drain_until
        self._restarting = self.deployment is not None and (afresh or self.deployment.ended_at is not None)
        self.failure, self.failed_starts, self._failures, self._retry_at = "", [], 0, 0.0
        self._crashed = False

    async def step(self, now: float, loads: Loads, its_turn: bool, secrets: Container[str] = ()) -> None:
        self._queued = self.wants_turn(now) and not its_turn
        if deployment := self.deployment:
            exited = await deployment.observe(now, loads)
            self._has_turn = self._has_turn and not (exited or self.is_leaving or deployment.has_read_weights())
            if self.is_leaving:
                if deployment.is_drained or now >= self._drain_until:
                    await deployment.end(now)
            elif exited is Exit.OTHER:
                self._failures, self._launched_at = 0, now
            elif exited:
                self._back_off(exited, now)
                await deployment.end(now)
            elif deployment.is_ready:
                self.failure, self.failed_starts = "", []
            if deployment.is_over:
                deployment.berth.clear()
                self.deployment, self._restarting = None, False
        elif self.recipe and not self._queued and (path := self._startable(now)):
            launch, self._launched_at = self.recipe.launch(self.gpu, path, self._state, secrets), now
            self.deployment = Deployment(self.recipe, launch, self._state.run, self.gpu.id)
            self._has_turn = its_turn

    def _startable(self, now: float) -> str | None:
        """The path of its weights, if an engine is due and they are here."""
        if self.recipe and self.deployment is None and now >= self._retry_at:
            return self._downloader.path(self.recipe.weights)
        return None

    def _back_off(self, exited: Exit, now: float) -> None:
        delay_s = min(FIRST_BACKOFF_S * 2 ** min(self._failures, 16), MAX_BACKOFF_S)
        self._failures, self._retry_at = self._failures + 1, now + delay_s
        self._crashed = exited is Exit.EARLY_CRASH
        if exited is Exit.FAILED_START:
            self.failed_starts.append(self._launched_at)
        what = "failed to start" if exited is Exit.FAILED_START else "crashed soon after its start"
        self.cause = " | ".join(logs.error_lines(self._log))
        self.failure = f"{what}, next try after {delay_s:.0f} s (`pool logs {self.gpu.id}`): {self.cause}"
