"""What admission is asked, and the ticket that follows a request from its arrival to its end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from router.admission.estimate.tokens import Text
from router.protocol import Choice

if TYPE_CHECKING:
    from router.admission.estimate.meter import Mark
    from router.admission.estimate.probes import Probe
    from router.admission.replica.state import ReplicaState


class Caller(NamedTuple):
    name: str
    weight: float = 1


@dataclass(slots=True)
class Demand:
    text: Text
    blocks: Sequence[int] = ()  # of its prefix; see prefixes.py
    streams: int = 1  # the answers that it decodes: n for each prompt, and none for an embedding or a score
    max_tokens: int | None = None
    shows_first_token: bool = True  # false for unstreamed generation
    schema: int | None = None  # a hash of its output schema, which a replica compiles when it first sees it
    truncates: bool = False  # a prompt that is too long for the model is cut, not rejected
    flex: bool = False
    caller: Caller | None = None
    can_fall_back: bool = False  # so a refusal must come while there is time to try another model


@dataclass(frozen=True, slots=True)
class Result:
    """What the engine said of a request that it completed."""

    prompt_tokens: int  # 0 where it gave no count
    completion_tokens: int
    cached_tokens: int | None = None
    ttft_s: float | None = None  # by the engine's own clock


class Stage(Enum):
    WAITING = auto()
    PREFILLING = auto()
    DECODING = auto()
    ENDED = auto()
    REFUSED = auto()
    TOO_LONG = auto()


@dataclass(eq=False, slots=True)
class Ticket:
    demand: Demand
    arrived_at: float
    tokens: float  # of its prompt, estimated
    flex: bool
    length: float = 0.0  # the most tokens that its answer is expected to have
    probe: "Probe | None" = None  # if it is the router's own
    is_unmetered: bool = False  # it needs an engine, but no time of its card
    stage: Stage = Stage.WAITING
    on_decision: Callable[[], object] | None = None  # called when it stops waiting
    # The chunks that its stream has brought; None once that no longer keeps up with the engine.
    chunks: Callable[[], int | None] | None = None

    start_by: float = math.inf  # its first token is promised by then
    give_up_at: float = math.inf
    least_prefill_s: float = 0.0  # on the replica that holds most of it
    retry_after_s: float = 0.0
    reject_reason: str = ""  # why it was refused
    choice: Choice | None = None
    spare_s: float = 0.0  # the room that it must leave on a busy replica
    work_s: float = 0.0  # the replica time that it takes, or would have taken

    replica: "ReplicaState | None" = None
    exclude_from_timing: bool = False  # it waits for something that says nothing of the replica, such as a compile
    overtaken: bool = False  # by the first token of a later request
    cached_blocks: int = 0
    may_hit_more: bool = False  # so its time says nothing of what a prompt costs
    cached: float = 0.0  # tokens
    load_s: float = 0.0  # until its prefix has come from a slower tier
    load_tier: int = 0  # the slowest of those
    prefill_s: float = 0.0
    sent_at: float = 0.0
    sent_step: float = 0.0
    streams_at_send: int = 0  # streams
    due_at: float = 0.0  # when its prefill should be over
    forecast_at: float = 0.0  # the same, counting those sent after it, which may have shared its step
    first_at: float = math.nan  # seen, or reckoned if it shows no first token
    first_step: float = 0.0
    sent_mark: "Mark | None" = None

    @property
    def is_timed(self) -> bool:
        """Whether its first token shows when its prefill ended."""
        return self.demand.shows_first_token and not self.exclude_from_timing

    @property
    def has_tpot_target(self) -> bool:
        return not self.flex and self.demand.streams > 0

    def notify(self) -> None:
        if self.on_decision:
            self.on_decision()

    def prefill_work(self, cached: float) -> tuple[float, float]:
        """Tokens to compute, and pairs of them to attend to. The inputs of a batch do not see each other."""
        uncached = self.tokens - cached
        return uncached, uncached * (cached + uncached / 2) / self.demand.text.inputs
