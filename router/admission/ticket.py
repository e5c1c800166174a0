"""Admission's records of a request. A test holds the rules on who may change them.

- `Demand` is what the request asks for. The worker fills it in, and failover changes it between attempts.
- `Ticket` follows the request from its arrival to its end. Only its own methods change it.
- `Flight` (replica/flight.py) is the request's stay on one replica. Only that replica's progress tracker changes it.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from router.admission import tuning
from router.admission.estimate.text import Text

if TYPE_CHECKING:
    from router.admission.conversations.tracker import Turn
    from router.admission.replica.flight import Flight
    from router.admission.replica.state import ReplicaState
    from router.admission.slices import Slicing


class Caller(NamedTuple):
    name: str
    weight: float = 1


class Demand(Struct, array_like=True, gc=False):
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
    is_continuation: bool = False  # it is the rest of a stream that began on another replica
    avoided: frozenset[str] = frozenset()  # the replicas that have failed it
    not_before: float = -math.inf  # when the engines that turned it away may have room
    history: Sequence[int] = ()  # for each of the latest messages, a hash of all the messages up to it
    conversation_id: str | None = None  # as the caller sent it
    has_tools: bool = False
    min_tokens: int = 0  # the length to which the caller forces each answer
    lag_s: float = 0.0  # the time that the router itself will add to the first token
    outage_began_at: float = math.inf  # set if the request had to wait for a new authority
    adapter: str = ""  # the engines' name for the LoRA adapter that must answer, if any
    is_batch: bool = False  # it is a line of a batch, which is also `flex`

    @property
    def is_owed(self) -> bool:
        """Whether the pool must serve it whatever the load, having lost it after it was admitted."""
        return self.is_continuation or (self.is_retry and not (self.can_fall_back or self.flex))

    def unseen_margin(self, uncached: float) -> float:
        """Returns the factor on the forecast of a prefill whose end will not be seen."""
        return tuning.LONG_LINE_MARGIN if self.is_batch and uncached > tuning.LONG_LINE_TOKENS else tuning.UNSEEN_MARGIN

    def with_adapter_hashes(self) -> "Demand":
        """Returns the demand with its adapter's own hashes, because one adapter cannot use what another has cached."""
        if not self.adapter:
            return self
        key = zlib.crc32(self.adapter.encode())
        return replace(self, blocks=[it ^ key for it in self.blocks], history=[it ^ key for it in self.history])

    def prefill_work(self, tokens: float, cached: float) -> tuple[float, float]:
        """Returns the tokens to compute and the token pairs to attend to. No input attends to another one."""
        uncached = tokens - cached
        return uncached, uncached * (cached + uncached / 2) / self.text.inputs


class Result(Struct, frozen=True, array_like=True, gc=False):
    """The engine's counts for a request that it completed."""

    prompt_tokens: int  # 0 if the engine gave no count
    completion_tokens: int
    cached_tokens: int | None = None
    ttft_s: float | None = None  # by the engine's own clock


class Lane(IntEnum):
    """The queues in which a request can wait, in the order in which they are served."""

    TURNS = auto()  # later turns of live conversations and requests that an engine lost, which load never refuses
    STANDARD = auto()
    FLEX = auto()
    BATCH = auto()
    NONE = auto()  # probes and token counts, which never wait


class Terms(Struct, frozen=True, gc=False):
    """What a request is promised. terms.py decides this once, at the request's arrival."""

    lane: Lane
    flex: bool = False  # the SLA does not cover the request
    is_long: bool = False  # no replica that may take the request can start it in time, even when idle
    prefill_s: float = 0.0  # on the replica that has most of the prompt cached
    counted_from: float = 0.0  # the request's arrival, or the start of its retry
    start_by: float = math.inf  # the deadline for the first token
    last_call_at: float = math.inf  # the last moment at which an idle replica could still start it in time
    give_up_at: float = math.inf  # when its wait ends


class Stage(Enum):
    WAITING = auto()
    SLICING = auto()  # it still waits, and a replica is prefilling a slice of its prompt
    PLACED = auto()
    ENDED = auto()
    REFUSED = auto()
    TOO_LONG = auto()


class Refusal(NamedTuple):
    reason: str  # for the operator
    retry_after_s: float
    has_no_home: bool = False  # no replica had room for the conversation that it would have begun
    is_shed: bool = False  # the router was the bottleneck, and no replica was tried


OnChange = Callable[["Ticket"], object]


@dataclass(eq=False, slots=True)
class Ticket:
    demand: Demand
    arrived_at: float
    tokens: float  # the estimated prompt tokens
    terms: Terms
    on_change: OnChange | None = None  # tells the ticket's holder that its stage has changed
    turn: "Turn | None" = None  # its place in a conversation
    slicing: "Slicing | None" = None  # set if its prompt is prefilled in slices

    stage: Stage = Stage.WAITING
    homes: Sequence["ReplicaState"] = ()  # if not empty, the only replicas that may take it
    replica: "ReplicaState | None" = None  # set while it is placed, or a slice is running
    flight: "Flight | None" = None  # its stay on that replica; a token count has none
    refusal: Refusal | None = None
    work_s: float = 0.0  # the replica time that the request takes, or would have taken
    # Some candidates, and the blocks that each holds. This saves a second lookup, and is kept only during the arrival.
    matches: tuple[Sequence[object], list[int]] | None = None

    @property
    def flex(self) -> bool:
        return self.terms.flex

    @property
    def is_held(self) -> bool:
        """Whether the request belongs to a conversation for which room is held."""
        return self.turn is not None and self.turn.is_likely_followed

    def move(self, stage: Stage, replica: "ReplicaState | None" = None, flight: "Flight | None" = None) -> None:
        self.stage, self.replica, self.flight = stage, replica, flight
        if self.on_change:
            self.on_change(self)

    def refuse(self, refusal: Refusal) -> None:
        self.refusal = refusal
        self.move(Stage.REFUSED)

    def listen(self, on_change: OnChange | None) -> None:
        self.on_change = on_change

    def end(self) -> None:
        self.stage, self.replica, self.on_change = Stage.ENDED, None, None

    def note_matches(self, matches: tuple[Sequence[object], list[int]] | None) -> None:
        self.matches = matches

    def confine(self, homes: Sequence["ReplicaState"]) -> None:
        self.homes = homes

    def reckon(self, work_s: float) -> float:
        """Replaces the figure for the request's work, and returns by how much it has grown."""
        more_s, self.work_s = work_s - self.work_s, work_s
        return more_s
