"""A replica and the table of its states. Managed engines and engines at a URL follow the same table."""

import math
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from pool.domain.adapter import AdapterReport
from pool.domain.deployment import Deployment, Exit, Health, HealthReport, Instance
from pool.domain.desired import DesiredReplica
from router.protocol import Circuit, ReplicaLoad

STABLE_S = 120.0  # An engine that has served for this long has started well, and its earlier failures are forgotten.
FIRST_BACKOFF_S, FIRST_BACKOFF_AFTER_KILL_S, MAX_BACKOFF_S = 5.0, 1.0, 300.0
# A kill before the engine is ready is a failure. A kill within QUICK_KILL_S of becoming ready is forgiven
# FORGIVEN_KILLS times in a row, and a later kill is always forgiven.
QUICK_KILL_S, FORGIVEN_KILLS = 10.0, 3


class State(StrEnum):
    PENDING = auto()  # The replica waits for its weights, its GPUs or a load slot.
    LOADING = auto()  # This lasts until the engine has passed the answer check.
    CALIBRATING = auto()  # The router times a few requests on the engine before it sends traffic.
    READY = auto()
    UNRESPONSIVE = auto()
    BACKOFF = auto()  # The engine failed, and the replica waits before it tries again.
    DRAINING = auto()
    STOPPING = auto()
    STOPPED = auto()


class Event(Enum):
    LAUNCHED = auto()
    ANSWERED = auto()
    CALIBRATED = auto()
    WENT_SILENT = auto()
    EXITED = auto()  # The engine exited with no sign of a lasting fault, so Ray Serve restarts it at once.
    FAILED = auto()
    RETRY_DUE = auto()
    UNWANTED = auto()
    WANTED_AGAIN = auto()
    DRAINED = auto()
    GONE = auto()


_WHILE_RUNNING = {Event.EXITED: State.LOADING, Event.FAILED: State.BACKOFF, Event.UNWANTED: State.DRAINING}
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.PENDING: {Event.LAUNCHED: State.LOADING, Event.FAILED: State.BACKOFF, Event.UNWANTED: State.STOPPED},
    State.LOADING: {Event.ANSWERED: State.CALIBRATING, Event.FAILED: State.BACKOFF, Event.UNWANTED: State.STOPPING},
    State.CALIBRATING: {Event.CALIBRATED: State.READY, **_WHILE_RUNNING},
    State.READY: {Event.WENT_SILENT: State.UNRESPONSIVE, **_WHILE_RUNNING},
    State.UNRESPONSIVE: {Event.ANSWERED: State.READY, **_WHILE_RUNNING},
    State.BACKOFF: {Event.RETRY_DUE: State.PENDING, Event.UNWANTED: State.STOPPING},
    State.DRAINING: {Event.DRAINED: State.STOPPING, Event.WANTED_AGAIN: State.CALIBRATING},
    State.STOPPING: {Event.GONE: State.STOPPED},
    State.STOPPED: {},
}


@dataclass
class Backoff:
    """Remembers an engine's failures in a row, and decides when it may start again."""

    failed_launches: list[float] = field(default_factory=list)  # When each of the failed engines was launched.
    retry_at: float = 0.0
    delay_s: float = 0.0
    had_served: bool = False  # The last failure was a crash after a good start.
    error_lines: str = ""
    quick_kills: int = 0
    is_doubtful: bool = False  # See Exit.

    def record(self, ended: Exit, launched_at: float, ready_at: float | None, now: float) -> Event:
        """Returns FAILED if the exit calls for a backoff, and EXITED if the engine may restart at once."""
        first_delay_s = FIRST_BACKOFF_S
        if ready_at is not None and not ended.is_final:
            if now >= ready_at + (QUICK_KILL_S if ended.was_killed else STABLE_S):
                self.failed_launches, self.quick_kills = [], 0
                return Event.EXITED
            if ended.was_killed:
                self.quick_kills, first_delay_s = self.quick_kills + 1, FIRST_BACKOFF_AFTER_KILL_S
                if self.quick_kills <= FORGIVEN_KILLS:
                    return Event.EXITED
        self.delay_s = min(first_delay_s * 2 ** min(len(self.failed_launches), 16), MAX_BACKOFF_S)
        self.failed_launches.append(launched_at)
        self.retry_at, self.had_served, self.error_lines = now + self.delay_s, ready_at is not None, ended.error_lines
        self.is_doubtful = ended.is_doubtful
        return Event.FAILED


@dataclass(eq=False)
class Replica:
    """The live side of a DesiredReplica. Only the reconciler changes it."""

    desired: DesiredReplica
    created_at: float
    state: State = State.PENDING
    deployment: Deployment | None = None
    instance: Instance | None = None
    monitor: HealthReport | None = None
    adapters: AdapterReport = field(default_factory=AdapterReport)
    load: ReplicaLoad | None = None  # As the router last reported it.
    backoff: Backoff = field(default_factory=Backoff)
    is_failing: bool = False  # The last engine failed, and no engine has become ready since.
    crash: Exit | None = None  # How the last engine ended, until the one that restarts in its place is ready.
    is_held: bool = False  # The replica is unwanted, but is kept running until another replica of its model is ready.
    has_load_slot: bool = False
    waiting_for: str = ""  # What keeps a pending replica from starting.
    launched_at: float = 0.0
    ready_at: float | None = None
    drain_until: float = math.inf

    def apply(self, event: Event) -> None:
        if event not in TRANSITIONS[self.state]:
            raise ValueError(f"{self.desired.id} is {self.state}, and that state has no transition for {event.name}")
        self.state = TRANSITIONS[self.state][event]

    def satisfies(self, desired: DesiredReplica | None) -> bool:
        return desired is not None and desired.id == self.desired.id and self.created_at >= desired.restarted_at

    @property
    def model(self) -> str:
        return self.desired.model

    @property
    def vllm_version(self) -> str:
        return (self.monitor and self.monitor.served.vllm_version) or self.desired.spec.vllm_version

    @property
    def is_ready(self) -> bool:
        return self.state is State.READY

    @property
    def is_leaving(self) -> bool:
        return self.state in (State.DRAINING, State.STOPPING)

    @property
    def health(self) -> Health:
        health = self.monitor.health if self.monitor else Health.LOADING
        is_frozen = self.deployment is not None and self.deployment.is_frozen
        return Health.UNRESPONSIVE if health is Health.READY and is_frozen else health

    @property
    def has_been_checked(self) -> bool:
        """Whether the first health check is over, and the replica's state shows its result."""
        return self.is_ready or self.is_failing or bool(self.monitor and self.monitor.problem)

    @property
    def in_flight(self) -> int:
        return self.load.in_flight if self.load else 0

    @property
    def circuit(self) -> Circuit:
        """The router's circuit breaker, which also counts as open while the engine fails its test requests."""
        if self.monitor and self.monitor.bad_answer:
            return Circuit.OPEN
        return self.load.circuit if self.load else Circuit.CLOSED

    @property
    def conversations(self) -> int:
        return self.load.conversations if self.load else 0

    @property
    def is_drained(self) -> bool:
        """Whether stopping the engine loses no request: it is loading or hung, or is reported unroutable and idle."""
        if self.health in (Health.LOADING, Health.HUNG):
            return True
        return self.load is not None and not self.load.routable and not self.load.in_flight
