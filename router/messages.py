"""The messages between a worker and the authority. Each side sends a list of them once in a turn of its event loop.

    worker                                          authority
    Open, Submit    ─────────────────────────────►  checks the key's quota, and admits
                    ◄─────────────────────────────  Placed or Refused
    FirstOutput     ─────────────────────────────►
    Close           ─────────────────────────────►  releases the reservation and settles the quota

No message holds a prompt or a token. Times are from the host's monotonic clock, which all processes share.

After an upgrade, old workers finish their streams under the new authority. So a message may only gain fields at its
end, with defaults. Any other change needs a new PROTOCOL, and that release cannot be taken up in place.
"""

from typing import Self

from msgspec import Struct

from router.admission.ticket import Demand, Result
from router.errors import ApiError, Fault, Headers
from router.protocol import Choice, FlexReason, Outcome, Snapshot, Task, Usage
from router.tenants.headers import Levels

PROTOCOL = 2
SILENT_S = 5.0
MAX_SLOTS = 64

Fingerprint = tuple[int, bytes]  # a request's size and hash


class _Compact(Struct, array_like=True, gc=False):
    pass


class _Message(_Compact, tag=True):
    pass


class RequestMessage(_Message):
    request: int  # the worker's number for the request; the authority numbers its probes below zero


class AttemptMessage(RequestMessage):
    attempt: int  # lets a worker ignore news of an attempt that it has already given up


class Error(_Compact):
    status: int
    body: bytes
    headers: Headers
    code: str
    reason: str | None

    @classmethod
    def of(cls, error: ApiError) -> Self:
        return cls(error.status, error.body, error.headers, error.code, error.reason)

    def exception(self) -> ApiError:
        return ApiError(self.status, self.body, self.headers, self.code).because(self.reason or "")


class Standing(_Compact):
    """What admission made of a request, for its record."""

    flex_because: FlexReason | None  # None for the standard tier
    protected: bool
    conversation: str | None
    turn: int
    work_s: float
    slices: int

    @property
    def is_flex(self) -> bool:
        return self.flex_because is not None


class Load(Struct, array_like=True, frozen=True):
    """What one worker holds, or what all the others hold together."""

    connections: int = 0
    body_bytes: int = 0
    answer_bytes: int = 0
    transcript_bytes: int = 0


# From a worker to the authority


class Hello(_Message):
    """A link's first message. Those that are sent with it restore the requests that an earlier authority admitted."""

    pid: int


class Open(RequestMessage):
    """Asks for a share of the key's limits."""

    id: str
    digest: str
    route: str
    needs_answer: bool = False  # otherwise only a refusal is answered
    was_granted: bool = False  # by an earlier authority
    batch: str | None = None  # the batch of which the request is a line


class FindHome(RequestMessage):
    """Asks which of the models has the request's conversation."""

    models: list[str]
    demand: Demand


class Submit(AttemptMessage):
    model: str
    demand: Demand
    arrived_at: float
    fingerprint: Fingerprint | None = None  # only for a request of a size that `Pool.poison_sizes` lists
    is_shed: bool = False  # it has waited too long at the worker's gate


class Resume(RequestMessage):
    """Tells a new authority of an attempt that is already running."""

    submit: Submit
    replica: str
    flex: bool
    due_at: float
    chunks: int | None  # None if there is no output yet
    can_move: bool


class SliceDone(AttemptMessage):
    number: int
    result: Result | None


class FirstOutput(RequestMessage):
    can_move: bool  # another replica could continue the stream
    is_all: bool = False  # this was the whole answer, as with an embedding


class Silent(RequestMessage):
    """Reports, once a second, a stream that has had no token for SILENT_S."""

    heard_at: float
    may_be_buffering: bool


class Fail(AttemptMessage):
    """Reports that an engine failed the request, and asks for the next attempt."""

    replica: str
    fault: Fault
    cause: str
    for_caller: Error
    down_at: float | None  # when the engine last refused a connection
    fingerprint: Fingerprint | None
    can_retry: bool  # false if the client has output that cannot be continued
    rest: Demand | None  # what remains of a stream that has output


class Abandon(RequestMessage):
    """Reports that the client left before it had any output, and asks what work was done."""


class Close(RequestMessage):
    result: Result | None = None
    chunks: int | None = None  # None if a slow client delayed them
    outcome: Outcome = Outcome.COMPLETED
    cost_nano: int = 0
    used_tokens: int | None = 0  # None if the estimate stays charged


class Progress(_Message):
    """The chunk counts of watched streams, by request. A count is None once a slow client has delayed the stream."""

    chunks: dict[int, int | None]


class Pulse(_Message):
    """A worker's regular report, which the authority answers with `Pool`. The round trip shows the router's lag."""

    load: Load
    is_retiring: bool


class Heard(_Message):
    """Reports, once a second, when replicas last sent this worker a token."""

    heard_at: dict[str, float]


class Pong(_Message):
    pass


# From the authority to a worker


class Configure(_Message):
    snapshot: Snapshot


class Pool(_Message):
    """What a worker needs to know of the rest of the pool."""

    others: Load = Load()
    other_workers: int = 0  # those that take connections
    is_ready: bool = False
    poison_sizes: frozenset[int] = frozenset()
    answers_pulse: bool = False
    slots: int = MAX_SLOTS  # how many requests may be on their way from this worker's gate to the authority


class Ping(_Message):
    """Asks for a `Pong` after the ends of all the requests that clients already know to be over."""


class Opened(RequestMessage):
    levels: Levels
    refusal: Error | None = None


class Noted(RequestMessage):
    """Says that the authority has read the request, which has to wait for its answer."""

    is_granted: bool  # it has its share of the key's limits, and waits for a replica


class Home(RequestMessage):
    model: str


class Placed(AttemptMessage):
    replica: str
    levels: Levels
    standing: Standing
    sent_at: float
    due_at: float  # the forecast for the first token
    tokens: float  # the estimated prompt tokens
    cached_share: float  # the part of the prompt that the replica was expected to have before the request came
    lacks_route: bool = False  # the engine has served other routes, but never this one
    choice: Choice | None = None
    beside: int = 0
    is_metered: bool = True  # false for a token count
    has_pace: bool = False
    solo_token_s: float = 0.0
    tokens_per_step: float = 1.0


class Refused(AttemptMessage):
    error: Error
    levels: Levels
    standing: Standing | None = None


class Slice(AttemptMessage):
    """Cuts off the running slice, if there is one, and begins the next unless `replica` is None."""

    replica: str | None
    number: int


class Watch(AttemptMessage):
    """Asks for a stream's chunk counts from now on."""


class Move(AttemptMessage):
    """Takes a request away from its replica, unless its output could not be continued."""

    fault: Fault
    cause: str
    had_output: bool
    homes: list[str]  # each of these replicas must be sure to continue the stream; if empty, any draft will do


class Abandoned(RequestMessage):
    standing: Standing | None = None
    usage: Usage | None = None


class SendProbe(RequestMessage):
    model: str
    task: Task
    replica: str
    text: str
    max_tokens: int


class DismissProbe(RequestMessage):
    pass


AboutRequest = Open | FindHome | Submit | Resume | SliceDone | FirstOutput | Silent | Fail | Abandon | Close
ToAuthority = Hello | Progress | Pulse | Heard | Pong | AboutRequest
ToSession = Opened | Noted | Home | Placed | Refused | Slice | Watch | Move | Abandoned | DismissProbe
ToWorker = Configure | Pool | Ping | SendProbe | ToSession
