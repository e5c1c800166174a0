"""The verdict on a pool. The dashboard, `pool status`, the metrics and the alerts all show this one value."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Self

from msgspec import Struct


class Severity(StrEnum):
    """From best to worst. Only `good` is shown in green."""

    GOOD = auto()
    NEUTRAL = auto()
    WARNING = auto()
    CRITICAL = auto()


class Condition(StrEnum):
    """What a pool or a model is in. Of those that apply, the first gives the verdict its headline."""

    STOPPING = auto()
    ROUTER_DOWN = auto()
    STARTING = auto()
    DOWN = auto()
    STALLED = auto()
    BROKEN = auto()
    FAILING = auto()
    REFUSING = auto()
    ENGINE_DOWN = auto()
    CIRCUIT_OPEN = auto()
    REJECTING = auto()
    PARTLY_READY = auto()
    QUARANTINED = auto()
    PROBLEM = auto()
    ROUTER_RESTARTED = auto()
    KEPT = auto()
    IDLE = auto()
    WAITING = auto()  # A model has no replica yet, and no caller misses it.
    NOTE = auto()  # This is worth knowing, but harms no caller.

    @property
    def severity(self) -> Severity:
        return _MEANINGS[self][0]

    def headline(self, count: int = 1) -> str:
        """`count` is the number of concerns with this condition."""
        _, one, *several = _MEANINGS[self]
        return several[0].format(count) if several and count > 1 else one


_MEANINGS: dict[Condition, tuple[Severity, str] | tuple[Severity, str, str]] = {
    Condition.STOPPING: (Severity.NEUTRAL, "Stopping"),
    Condition.ROUTER_DOWN: (Severity.CRITICAL, "The router does not answer"),
    Condition.STARTING: (Severity.NEUTRAL, "Starting"),
    Condition.DOWN: (Severity.CRITICAL, "A model is down", "{} models are down"),
    Condition.STALLED: (Severity.CRITICAL, "Requests are stalled"),
    Condition.BROKEN: (Severity.CRITICAL, "The SLA is broken"),
    Condition.FAILING: (Severity.CRITICAL, "Requests are failing"),
    Condition.REFUSING: (Severity.WARNING, "Requests are being refused"),
    Condition.ENGINE_DOWN: (Severity.WARNING, "An engine is down", "{} engines are down"),
    Condition.CIRCUIT_OPEN: (Severity.WARNING, "An engine fails requests", "{} engines fail requests"),
    Condition.REJECTING: (Severity.WARNING, "Callers get no answers"),
    Condition.PARTLY_READY: (Severity.WARNING, "Partly ready"),
    Condition.QUARANTINED: (Severity.WARNING, "A GPU is quarantined", "{} GPUs are quarantined"),
    Condition.PROBLEM: (Severity.WARNING, "The pool has a problem"),
    Condition.ROUTER_RESTARTED: (Severity.WARNING, "The router has just restarted"),
    Condition.KEPT: (Severity.GOOD, "The SLA holds"),
    Condition.IDLE: (Severity.NEUTRAL, "Ready, with no recent live answers"),
    Condition.WAITING: (Severity.NEUTRAL, "Waiting"),
    Condition.NOTE: (Severity.NEUTRAL, "Note"),
}


class Cure(Struct, frozen=True):
    advice: str  # One or more whole sentences.
    command: str = ""  # It can be pasted into a shell as it is.

    def __str__(self) -> str:
        return f"{self.advice.removesuffix('.')}: `{self.command}`" if self.command else self.advice


class Concern(Struct, frozen=True):
    """One reason for the verdict."""

    condition: Condition
    text: str
    cure: Cure | None = None
    model: str | None = None
    replica: str | None = None  # As in x-pool-replica.
    gpu: str | None = None
    requests: int = 0  # How many requests it concerns, where that is known.

    def __str__(self) -> str:
        subject = f"{self.model}: " if self.model else ""
        return f"{subject}{self.text.removesuffix('.')}. {self.cure or ''}".rstrip()


class Verdict(Struct, frozen=True):
    condition: Condition
    severity: Severity
    headline: str
    concerns: list[Concern] = []  # The most important comes first.

    @classmethod
    def of(cls, concerns: Iterable[Concern], otherwise: Condition) -> Self:
        """Returns the verdict that follows from the concerns. `otherwise` applies if none of them comes before it."""
        ranked = sorted(concerns, key=lambda concern: _RANKS[concern.condition])
        conditions = [each.condition for each in ranked if _RANKS[each.condition] < _RANKS[otherwise]] or [otherwise]
        severity = max((condition.severity for condition in conditions), key=list(Severity).index)
        return cls(conditions[0], severity, conditions[0].headline(conditions.count(conditions[0])), ranked)


_RANKS = {condition: rank for rank, condition in enumerate(Condition)}

# A command that meets a running pool of an earlier version shows this.
NO_VERDICT = Verdict(Condition.NOTE, Severity.NEUTRAL, "The running version gives no verdict")
