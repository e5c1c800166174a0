"""The messages between the control plane, which owns all state, and the router's processes.

After an upgrade the new control plane talks to the old processes until they have left, so a message may only gain
fields that have defaults. See PROTOCOL in messages.py.
"""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

from router.questions import Ask, Keep, Reply

Task = Literal["generate", "embed", "rerank"]
MAX_COST_NANO = 10**15  # the cap on one request's cost, so that a wild count from an engine cannot overflow the ledger


class KvTier(Struct, frozen=True):
    """A slower, larger store behind the GPU's KV cache."""

    tokens: int
    token_s: float  # the time to move one token to the next faster store


class Capacity(Struct, frozen=True):
    """What an engine can hold at once, as far as that is known."""

    streams: int | None = None
    kv_tokens: int | None = None
    tiers: tuple[KvTier, ...] = ()  # the fastest first
    # The most prompt tokens in one step. Set only if the engine keeps the finished steps of a prefill that is cut off.
    step_tokens: int | None = None
    adapter_slots: int = 0  # the most LoRA adapters in one step


class Software(StrEnum):
    """The program behind an engine's address. Most values are what its /v1/models gives as `owned_by`."""

    VLLM = "vllm"
    SGLANG = "sglang"
    LLAMA_CPP = "llamacpp"
    OLLAMA = "library"
    GPU_POOL = "gpu-pool"
    SCRIPTED_STUB = "scripted"  # the engine of `pool stub`, whose errors are meant for the caller
    UNKNOWN = "unknown"


class ReplicaSpec(Struct, frozen=True):
    """One run of one engine. When it is removed from the snapshot, its unfinished requests move or end."""

    id: str  # a new address or API key needs a new id
    label: str  # what callers see in x-pool-replica
    address: str  # a URL, or the path of a Unix socket
    served_name: str  # the engine's own name for the model; if empty, the caller's name is sent
    api_key: str | None = None
    routable: bool = True  # if false, the replica finishes its requests and gets no new ones
    capacity: Capacity = Capacity()
    is_vllm: bool = False  # a recent vLLM, which returns token ids and does not bill for a sentinel stream
    calibrate: bool = False  # the replica takes no traffic until the router has timed a few probes on it
    kind: str = ""  # replicas of one kind have the same engine spec and GPU type, and so the same costs
    software: Software = Software.UNKNOWN
    vocabulary: str = ""  # token ids mean the same on replicas that have the same vocabulary
    omitted_fields: tuple[str, ...] = ()  # request fields that the engine rejects, and so is never sent
    takes_thinking_budget: bool = True
    continues_chats: bool = True  # false if its software could continue a final assistant message, but is set not to
    context_length: int | None = None
    is_stuck: bool = False  # the control plane sees no sign that the engine makes progress
    shared_gpu: str = ""  # names the GPU, if other replicas may take turns on it
    adapters: frozenset[str] = frozenset()  # the engine's names for the LoRA adapters that it has loaded


class Sla(Struct, frozen=True):
    """A model's targets for time to first token and for output speed, and how admission applies them."""

    enforce: bool = True
    ttft_s: float = 2.0
    tokens_per_s: float = 30.0  # 0 means that there is no TPOT target
    refuse_long_prompts: bool = False
    flex_wait_s: float = 120.0


class Usage(Struct, gc=False):
    prompt_tokens: int = 0  # includes the cached tokens
    cached_tokens: int = 0
    completion_tokens: int = 0
    estimated: bool = False  # true if the engine gave no count


class Price(Struct, frozen=True):
    """Prices in nano-dollars per million tokens."""

    input: int
    cached_input: int
    output: int
    flex_discount: float = 0.0  # the share that is taken off for a batch, or for flex that was asked for

    def cost_nano(self, usage: Usage, is_discounted: bool = False) -> int:
        cached = min(usage.cached_tokens, usage.prompt_tokens)
        millionths = (usage.prompt_tokens - cached) * self.input + cached * self.cached_input
        millionths += usage.completion_tokens * self.output
        if is_discounted:
            millionths -= round(millionths * self.flex_discount)
        return min((millionths + 500_000) // 1_000_000, MAX_COST_NANO)


class ModelSpec(Struct, frozen=True):
    name: str
    task: Task = "generate"
    aliases: tuple[str, ...] = ()
    sla: Sla = Sla()
    replicas: tuple[ReplicaSpec, ...] = ()
    listed: bool = True  # whether /v1/models lists the model
    context_length: int | None = None
    unavailable_reason: str = "it is loading"  # what callers are told while the model has no routable replica
    learned: dict[str, bytes] = {}  # by an earlier router, for each kind of replica; read when the model is first added
    placed: bool = False  # the model has a GPU or urls, so it will be served
    price: Price | None = None
    fallbacks: tuple[str, ...] = ()
    media_domains: tuple[str, ...] = ()
    hub_id: str | None = None
    tools: bool | None = None  # whether it supports tool calls; None if unknown, or if the model does not generate
    # These are set for a LoRA adapter. It runs on its base's replicas, and is admitted together with its base.
    base: str = ""
    adapter: str = ""  # the engines' name for it, which changes with its weights


class Secret(Struct, frozen=True):
    digest: str
    expires_at: float | None = None  # set once a rotation has replaced it


class KeySpec(Struct, frozen=True):
    name: str
    digest: str  # of its first secret; this identifies the key through every rotation
    models: tuple[str, ...] = ()  # empty allows every model
    rpm: int | None = None
    tpm: int | None = None
    concurrency: int | None = None
    budget_nano: int | None = None  # for each calendar month
    expires_at: float | None = None
    weight: float = 1
    flex: bool = False
    always_usage: bool = False
    rotated: tuple[Secret, ...] = ()  # if not empty, these are accepted in place of the first secret
    falls_back: bool = True

    @property
    def secrets(self) -> tuple[Secret, ...]:
        return self.rotated or (Secret(self.digest),)

    def has_expired(self, date: float) -> bool:
        return self.expires_at is not None and date >= self.expires_at

    def may_use(self, model: ModelSpec) -> bool:
        return not self.models or model.name in self.models or any(alias in self.models for alias in model.aliases)


ANYONE = KeySpec("", "")  # the key of requests that need none


class Credit(Struct, frozen=True):
    """A prepaid key's account. Both sums run from its first request on, so neither ever falls."""

    limit_nano: int
    spent_nano: int


class Access(Struct, frozen=True):
    keys: tuple[KeySpec, ...] | None = None  # None means that no key is required
    month_ends_at: float = 0
    spent_nano: dict[str, int] = {}  # this month's spending, for each key that has a budget
    public_catalog: bool = False
    cors_origins: tuple[str, ...] = ()
    list_aliases: bool = False
    keep_alive_after_s: float | None = None
    own_key: KeySpec | None = None  # the key of `pool selftest`, which is known even if no key is required
    credit: dict[str, Credit] = {}  # for each prepaid key

    @property
    def known_keys(self) -> tuple[KeySpec, ...]:
        return *(self.keys or ()), *filter(None, [self.own_key])


class Storage(Struct, frozen=True):
    """Where files and batches are kept."""

    folder: str
    key_bytes: int  # the most that one key's files may take


class Snapshot(Struct, frozen=True, tag=True):
    """The router's whole configuration. Each snapshot replaces the previous one."""

    models: tuple[ModelSpec, ...]
    catch_all: dict[Task, str] = {}  # for each task, the model that takes unknown names; only `pool stub` sets this
    access: Access = Access()
    sampled_share: float | None = None  # the share of new traces to sample; None if tracing is off
    created: int = 0  # the Unix time that the model list gives for every model
    storage: Storage | None = None


class Expect(Struct, frozen=True, tag=True):
    """Precedes a new authority's first snapshot, and names the workers that may hold running requests."""

    worker_pids: list[int]
    memory: bytes = b""  # what the last authority left for this one


class Sync(Struct, frozen=True, tag=True):
    """Asks for a report at once. That report also proves that every earlier command has taken effect."""

    serial: int


class Stop(Struct, frozen=True, tag=True):
    """Tells a worker to take no new requests, let running ones finish for up to `grace_s`, and exit.

    The authority exits at once. If it has a successor, its last report holds what that one should remember.
    """

    grace_s: float
    has_successor: bool = False  # a worker then passes its connections to the others, and refuses nothing


AuthorityCommand = Expect | Snapshot | Sync | Stop
WorkerCommand = Sync | Stop | Reply


class Outcome(StrEnum):
    COMPLETED = "completed"
    ABANDONED = "abandoned"  # the client left, or stopped reading
    INVALID = "invalid"  # 4xx
    UNAUTHORIZED = "unauthorized"  # no valid key
    LIMITED = "limited"  # over the key's quota
    REFUSED = "refused"  # any other 429, or a prompt too long for the SLA
    UNAVAILABLE = "unavailable"  # 503
    FAILED = "failed"  # any other 5xx, or a broken answer


class Choice(StrEnum):
    """Why a request went to its replica."""

    ONLY = "only"
    PREFIX = "prefix"
    LOAD = "load"
    LOAD_OVER_PREFIX = "load over prefix"


class FlexReason(StrEnum):
    ASKED = "asked"
    LONG = "long"


class Record(Struct, gc=False):
    """The record of one ended request. These fields are also the JSON of its line in the request log."""

    id: str = field(name="request_id")
    outcome: Outcome = Outcome.FAILED
    model: str | None = None
    replica: str | None = None  # set once admitted
    flex: bool = False
    ttft_s: float | None = None
    ttft_estimated: bool = False  # the answer was not streamed, and the engine reported no TTFT
    never_started: bool = False  # it ended late with no first token, and `ttft_s` is the time that it waited
    usage: Usage | None = None  # set only if the request is billed
    cost_nano: int = 0
    key: str = ""
    route: str = ""
    code: str | None = None  # the error code
    reason: str | None = None  # the cause of the error; it never quotes the request
    fell_back_from: str | None = None  # the requested model, if a fallback served the request
    stayed_on_fallback: bool = False  # its conversation was there, so the requested model was never tried
    lost_replica: str | None = None  # the replica that failed the first attempt
    retries: int = 0  # the further attempts that were made before the client had any output
    moves: int = 0  # how often its stream went on from another replica

    ended_at: float = 0.0  # Unix time
    duration_s: float = 0.0
    upload_s: float = 0.0
    queue_s: float | None = None
    token_s: float | None = None  # the mean TPOT
    # Whether the TTFT target was met; None if no target applied or it could not be observed.
    in_time: bool | None = None
    on_pace: bool | None = None  # the same for the TPOT target

    flex_because: FlexReason | None = None
    choice: Choice | None = None
    work_s: float = 0.0  # the replica time that the request took
    refused_work_s: float = 0.0  # the replica time that it would have taken on the requested model, if refused there
    beside: int = 0  # the other requests on its replica when it was placed
    predicted_ttft_s: float | None = None
    predicted_cached_tokens: int = 0
    conversation: str | None = None  # the pool's own id for the conversation, never the id that the caller sent
    turn: int = 0  # its place in that conversation, from 1
    protected: bool = False  # it was a later turn of a live conversation, so admission could not refuse it
    slices: int = 0  # the slices in which its prompt was prefilled before it was sent; 0 if it was sent whole
    traceparent: str | None = None  # the trace context sent to the engine
    parent_span_id: str | None = None
    batch: str | None = None  # the batch of which it is a line
    client_request_id: str | None = None  # the caller's own id for the request
    shed: bool = False  # it waited too long for the router itself, before any replica was tried
    # The model's targets. They are set only if the request missed one of them.
    ttft_target_s: float | None = None
    pace_target: float | None = None  # in tokens/s

    @property
    def tier(self) -> str:
        return "batch" if self.batch else "flex" if self.flex else "standard"


class Circuit(StrEnum):
    """The state of a replica's circuit breaker."""

    CLOSED = "closed"
    OPEN = "open"  # it gets no requests while another replica can take them
    HALF_OPEN = "half_open"  # it gets a trial request now and then


class ReplicaLoad(Struct, frozen=True):
    in_flight: int
    silent_s: float  # the time since its last output; a replica that is silent with requests open may have hung
    calibrating: bool = False
    routable: bool = True  # once this is false, `in_flight` can only fall
    conversations: int = 0  # the live conversations for which it holds room
    circuit: Circuit = Circuit.CLOSED
    faults: int = 0  # all the attempts that it has failed, even if the requests were to blame
    last_fault: str = ""
    failing_s: float = 0.0  # the time for which it has failed every request that another replica then served
    runs_only_lines: bool = False  # it works for batches, and has no live request


class ModelLoad(Struct, frozen=True):
    in_flight: int = 0
    flex_in_flight: int = 0
    waiting: int = 0
    pace_dropped: bool = False  # even a lone stream misses the TPOT target, so admission ignores that target
    learned: dict[str, bytes] = {}  # about each kind of replica; only some reports carry it
    conversations: int = 0  # the live conversations for which its replicas hold room
    lines: int = 0  # the lines of batches that are running, which the other counts leave out
    stalled: int = 0  # the open standard requests whose first or next token is overdue


class AuthorityReport(Struct, frozen=True):
    serial: int  # the serial of the last Sync received
    records: list[Record]  # the requests that were lost with a worker
    models: dict[str, ModelLoad]
    replicas: dict[str, ReplicaLoad]
    busy: float = 0.0  # the share of a core that the process has used lately
    memory: bytes | None = None  # set in the last report


class WorkerLoad(Struct, frozen=True):
    busy: float = 0.0
    lag_s: float = 0.0  # the time that the router now adds to a first token
    token_delay_s: float = 0.0  # the time for which a later token waits to be relayed
    shed: int = 0  # the requests that have waited too long for this worker, since its start
    connections: int = 0


class WorkerReport(Struct, frozen=True):
    serial: int  # the serial of the last Sync received
    records: list[Record]  # the requests that ended since the last report
    lost_records: int  # records dropped since the last report, because the control plane was not reading
    load: WorkerLoad = WorkerLoad()
    ask: Ask | None = None
    keep: Keep | None = None
