"""Admission's data: what a request needs, and the ticket that follows the request from its arrival to its end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from router.admission.estimate.tokens import Text
from router.protocol import Choice

if TYPE_CHECKING:
    from router.admission.estimate.meter import Mark
    from router.admission.probes import Probe
    from router.admission.replica.state import ReplicaState


class Caller(NamedTuple):
    name: str
    weight: float = 1


@dataclass(slots=True)
class Demand:
    """What admission knows about a request before it runs."""

    text: Text
    blocks: Sequence[int] = ()  # the hashes of the prompt's blocks; see replica/prefixes.py
    streams: int = 1  # the answers to decode: n for each prompt, and none for an embedding or a score
    max_tokens: int | None = None
    shows_first_token: bool = True  # false for unstreamed generation
    schema: int | None = None  # a hash of the output schema, which a replica compiles on first use
    truncates: bool = False  # the engine truncates a prompt that is too long instead of rejecting it
    flex: bool = False
    caller: Caller | None = None
    can_fall_back: bool = False  # a refusal must then come early enough to try a fallback model
    is_retry: bool = False  # the request was admitted once already, and its replica failed


@dataclass(frozen=True, slots=True)
class Result:
    """The engine's counts for a request that it completed."""

    prompt_tokens: int  # 0 if the engine gave no count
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
    tokens: float  # the estimated prompt tokens
    flex: bool
    length: float = 0.0  # the most tokens that the answer is expected to have
    probe: "Probe | None" = None  # set if the router sent this request itself
    is_unmetered: bool = False  # it needs an engine but no GPU time, as a token count does
    stage: Stage = Stage.WAITING
    on_decision: Callable[[], object] | None = None  # called when the request stops waiting
    # Returns how many chunks the stream has delivered, or None once that count no longer keeps up with the engine.
    chunks: Callable[[], int | None] | None = None

    counted_from: float = 0.0  # when a standard request's deadline began: at its arrival, or at its retry
    start_by: float = math.inf  # the deadline for the first token
    give_up_at: float = math.inf  # when the request is refused if it is still waiting
    least_prefill_s: float = 0.0  # the prefill time on the replica that has most of the prompt cached
    retry_after_s: float = 0.0
    reject_reason: str = ""  # why the request was refused, for the operator
    choice: Choice | None = None
    spare_s: float = 0.0  # the room that the request must leave on a busy replica
    work_s: float = 0.0  # the replica time that the request takes, or would have taken

    replica: "ReplicaState | None" = None
    # It waits for something unrelated to the replica's speed, such as a schema compile.
    exclude_from_timing: bool = False
    overtaken: bool = False  # a later request got its first token first
    cached_blocks: int = 0
    may_hit_more: bool = False  # more may be cached than expected, so its time says nothing about prefill cost
    cached: float = 0.0  # the prompt tokens expected to be cached
    load_s: float = 0.0  # the time to load its prefix from slower KV tiers
    load_tier: int = 0  # the slowest tier in that load
    prefill_s: float = 0.0
    sent_at: float = 0.0
    sent_step: float = 0.0
    streams_at_send: int = 0  # the streams already on the replica
    due_at: float = 0.0  # when the prefill should end
    forecast_at: float = 0.0  # the same, counting later prefills that may have shared its step
    first_at: float = math.nan  # the time of the first token; estimated for an unstreamed request
    first_step: float = 0.0
    sent_mark: "Mark | None" = None

    @property
    def is_timed(self) -> bool:
        """Whether the request's first token shows when its prefill ended."""
        return self.demand.shows_first_token and not self.exclude_from_timing

    @property
    def has_tpot_target(self) -> bool:
        return not self.flex and self.demand.streams > 0

    def notify(self) -> None:
        if self.on_decision:
            self.on_decision()

    def prefill_work(self, cached: float) -> tuple[float, float]:
        """Returns the tokens to compute and the token pairs to attend to. A batch's inputs do not see each other."""
        uncached = self.tokens - cached
        return uncached, uncached * (cached + uncached / 2) / self.demand.text.inputs
