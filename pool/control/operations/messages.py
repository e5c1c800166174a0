"""The requests that start an operation, and the JSON that describes one. The admin API and the commands share them."""

from enum import StrEnum, auto
from typing import Annotated, Any, Literal

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, Field

from pool.domain.desired import DEFAULT_DRAIN_S
from pool.node.preflight.report import Report

DAY_S = 86_400.0


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    force: bool = False  # A model may lose its last replica.
    drain_s: Annotated[float, Field(ge=0, le=DAY_S)] = DEFAULT_DRAIN_S
    deadline_s: Annotated[float, Field(gt=0, le=7 * DAY_S)] = 2 * DAY_S  # It includes the time spent in the queue.

    @property
    def overrides_others(self) -> bool:
        """Whether the operation cancels the pool's own operations, and cuts a slow rollback short."""
        return self.force


class AddGpu(Options):
    kind: Literal["add-gpu"] = "add-gpu"
    gpu: str | None = None  # With `attach`, this is the chassis's name for the GPU.
    model: str | None = None
    attach: bool = False
    dry_run: bool = False

    @property
    def overrides_others(self) -> bool:
        return self.force and not self.dry_run


class RemoveGpu(Options):
    kind: Literal["remove-gpu"] = "remove-gpu"
    gpu: str


class Move(Options):
    kind: Literal["move"] = "move"
    gpu: str
    model: str


class Restart(Options):
    kind: Literal["restart"] = "restart"
    gpu: str | None = None
    model: str | None = None


class Apply(Options):
    kind: Literal["apply"] = "apply"
    dry_run: bool = False

    @property
    def overrides_others(self) -> bool:
        return self.force and not self.dry_run


class Check(Options):
    kind: Literal["check"] = "check"


class Upgrade(Options):
    kind: Literal["upgrade"] = "upgrade"
    rehearse: bool = True  # A rehearsal turns this off for the upgrade of its own temporary pool.


Request = Annotated[AddGpu | RemoveGpu | Move | Restart | Apply | Check | Upgrade, Field(discriminator="kind")]


def given_fields(request: Request) -> dict[str, Any]:
    """Returns the request's kind, and the fields that differ from their defaults."""
    return {"kind": request.kind} | request.model_dump(exclude_defaults=True)


class Result(Struct, frozen=True):
    """These fields are the JSON of the commands that change a pool."""

    message: str
    id: str | None = None  # The GPU's id, if the command concerns one GPU.
    model: str | None = None
    changed: bool = True
    differences: list[str] = []


class Progress(Struct, frozen=True):
    number: int  # It counts from 1 within an operation.
    subject: str
    text: str


class Phase(StrEnum):
    QUEUED = auto()
    RUNNING = auto()
    ROLLING_BACK = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


class OperationStatus(Struct, frozen=True):
    id: str
    name: str
    phase: Phase
    seconds_left: float | None  # The time until the deadline, or None once the operation has ended.
    progress: list[Progress]
    result: Result | None = None
    report: Report | None = None  # Only `check` has a report.
    error: str | None = None
    exit_status: int | None = None  # The status with which a command exits, once the operation has ended.
    actor: str = ""  # Who started it.
