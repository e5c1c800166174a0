"""What commands ask of a running pool, and what it answers."""

from typing import ClassVar

from msgspec import Struct

from pool.node.preflight.report import Report

DEFAULT_DRAIN_S = 1800.0


class GetStatus(Struct, tag=True):
    pass


class GetView(Struct, tag=True):
    pass


class GetAdvice(Struct, tag=True):
    pass


class Refresh(Struct, tag=True):
    """Read the keys, and write the ledger."""


class Down(Struct, tag=True):
    pass


class Care(Struct, frozen=True):
    """What a change may cost callers."""

    force: bool = False  # a model may be left with no replica
    drain_s: float = DEFAULT_DRAIN_S  # then the requests on a draining engine are ended


class _Task(Struct, tag=True, kw_only=True):
    command: ClassVar[str]
    care: Care = Care()


class AddGpu(_Task):
    command = "add-gpu"
    gpu: str | None
    model: str | None


class RemoveGpu(_Task):
    command = "remove-gpu"
    gpu: str


class Move(_Task):
    command = "move"
    gpu: str
    model: str


class Restart(_Task):
    command = "restart"
    gpu: str | None
    model: str | None


class Apply(_Task):
    command = "apply"
    dry_run: bool


class Check(_Task):
    command = "check"


class CallOff(Struct, tag=True):
    """Sent after a task. Hanging up means the same."""


class News(Struct, tag=True):
    subject: str
    text: str


class Done(Struct, tag=True):
    """These fields are the JSON of the commands that change a pool."""

    message: str
    id: str | None = None  # of the card, where the command concerns one
    model: str | None = None
    changed: bool = True
    differences: list[str] = []


class Checked(Struct, tag=True):
    report: Report


class ModelUtilization(Struct):
    name: str
    cards: int  # that are ready
    busy: float
    refused: float  # the share of the work that was asked for
    load_s: float | None


class Gain(Struct):
    model: str
    tokens_per_s: float
    usd_per_day: float | None  # less what the giver loses
    gpu: str | None
    from_model: str | None
    lost_tokens_per_s: float


class Advice(Struct):
    """These fields are the JSON of `pool advise`."""

    window_s: int
    rebalance: bool
    models: list[ModelUtilization]
    move: Gain | None
    next_card: Gain | None


class Failed(Struct, tag=True):
    message: str
    exit_status: int = 1


Task = AddGpu | RemoveGpu | Move | Restart | Apply | Check  # answered by any News, then one Reply
Reply = Done | Checked | Failed
Question = GetStatus | Refresh | Down  # answered by a Status
Order = Question | GetView | GetAdvice | Task | CallOff
