"""The messages between the control plane, which owns all state, and the router."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct, field

Task = Literal["generate", "embed", "rerank"]
MAX_COST_NANO = 10**15  # of one request, so that no engine's count can overflow the ledger


class KvTier(Struct, frozen=True):
    """A slower and larger store behind the KV cache."""

    tokens: int
    token_s: float  # to bring one to the next faster store


class Capacity(Struct, frozen=True):
    """What an engine can hold at once, as far as that is known."""

    streams: int | None = None
    kv_tokens: int | None = None
    tiers: tuple[KvTier, ...] = ()  # the fastest first


class ReplicaSpec(Struct, frozen=True):
    """One start of one engine. When it leaves the snapshot, the requests that it still holds are ended."""

    id: str  # a new address or key takes a new id
    label: str  # what callers see in x-pool-replica
    address: str  # a URL, or the path of a Unix socket
    served_name: str  # the engine's own name for the model; empty where it takes the caller's
    api_key: str | None = None
    routable: bool = True  # false: it finishes what it holds and gets nothing new
    capacity: Capacity = Capacity()
    is_vllm: bool = False  # so it can be asked for a witness stream, and will not charge for it
    calibrate: bool = False  # it takes no traffic until the router has timed a few requests of its own on it


class Sla(Struct, frozen=True):
    enforce: bool = True
    ttft_s: float = 2.0
    tokens_per_s: float = 30.0  # 0: no pace is promised
    refuse_long_prompts: bool = False
    flex_wait_s: float = 120.0


class Usage(Struct, gc=False):
    prompt_tokens: int = 0  # the cached ones too
    cached_tokens: int = 0
    completion_tokens: int = 0
    estimated: bool = False  # the engine gave no count


class Price(Struct, frozen=True):
    """Nano-dollars for a million tokens."""

    input: int
    cached_input: int
    output: int

    def cost_nano(self, usage: Usage) -> int:
        cached = min(usage.cached_tokens, usage.prompt_tokens)
        millionths = (usage.prompt_tokens - cached) * self.input + cached * self.cached_input
        return min((millionths + usage.completion_tokens * self.output + 500_000) // 1_000_000, MAX_COST_NANO)


class ModelSpec(Struct, frozen=True):
    name: str
    task: Task = "generate"
    aliases: tuple[str, ...] = ()
    sla: Sla = Sla()
    replicas: tuple[ReplicaSpec, ...] = ()
    listed: bool = True  # whether /v1/models offers it
    context_length: int | None = None
    unavailable_reason: str = "it is loading"  # why, should it have no routable replica
    learned: bytes | None = None  # what an earlier router reported; it is read only when the model is new
    placed: bool = False  # it has a card or urls, so it will be served
    price: Price | None = None
    fallbacks: tuple[str, ...] = ()
    media_domains: tuple[str, ...] = ()
    hub_id: str | None = None
    tools: bool | None = None  # None where the pool cannot know, or the model does not generate


class KeySpec(Struct, frozen=True):
    name: str
    digest: str
    models: tuple[str, ...] = ()  # none: all
    rpm: int | None = None
    tpm: int | None = None
    concurrency: int | None = None
    budget_nano: int | None = None  # for each calendar month
    expires_at: float | None = None
    weight: float = 1
    flex: bool = False
    always_usage: bool = False


class Access(Struct, frozen=True):
    keys: tuple[KeySpec, ...] | None = None  # None: no key is asked for
    month_ends_at: float = 0
    spent_nano: dict[str, int] = {}  # in this month, by the keys that have a budget
    public_catalog: bool = False
    cors_origins: tuple[str, ...] = ()


class Snapshot(Struct, frozen=True, tag=True):
    models: tuple[ModelSpec, ...]
    catch_all: dict[Task, str] = {}  # the model that takes any unknown name; only `pool stub` has these
    access: Access = Access()
    sampled_share: float | None = None  # of the traces that start here; None where the pool makes none


class Sync(Struct, frozen=True, tag=True):
    """Asks for a report at once. Its answer also proves that every earlier message is in force."""

    serial: int


class Stop(Struct, frozen=True, tag=True):
    """Refuse new requests, let the others finish for up to `grace_s`, then exit."""

    grace_s: float


class BilledCosts(Struct, frozen=True, tag=True):
    serial: int  # of the question
    nano: dict[str, int] | None  # by request id; None if the ledger cannot be read


Command = Snapshot | Sync | Stop | BilledCosts


class Outcome(StrEnum):
    COMPLETED = "completed"
    ABANDONED = "abandoned"  # the client left, or stopped reading
    INVALID = "invalid"  # 4xx
    UNAUTHORIZED = "unauthorized"  # it had no valid key
    LIMITED = "limited"  # by its key's quota
    REFUSED = "refused"  # any other 429, or a prompt too long for the promise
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
    """One ended request. These fields are also the JSON of its line in the request log."""

    id: str = field(name="request_id")
    outcome: Outcome = Outcome.FAILED
    model: str | None = None
    replica: str | None = None  # set once admitted
    flex: bool = False
    ttft_s: float | None = None
    ttft_estimated: bool = False  # the answer was not streamed, and the engine did not say
    usage: Usage | None = None  # only if it is billed
    cost_nano: int = 0
    key: str = ""
    route: str = ""
    code: str | None = None  # of its error
    reason: str | None = None  # in the router's own words, which repeat nothing of the request
    fell_back_from: str | None = None  # the model that was asked for
    lost_replica: str | None = None  # the one that failed its first try

    ended_at: float = 0.0  # Unix time
    duration_s: float = 0.0
    upload_s: float = 0.0
    queue_s: float | None = None
    token_s: float | None = None
    in_time: bool | None = None  # None where nothing was promised, or could be seen
    on_pace: bool | None = None

    flex_because: FlexReason | None = None
    choice: Choice | None = None
    work_s: float = 0.0  # the replica time that it took
    refused_work_s: float = 0.0  # that it would have taken of the model that was asked for
    beside: int = 0  # requests on its replica
    predicted_ttft_s: float | None = None
    predicted_cached_tokens: int = 0
    traceparent: str | None = None  # as its engine got it
    parent_span_id: str | None = None


class CostsWanted(Struct, frozen=True):
    serial: int
    key: str
    request_ids: list[str]


class ReplicaLoad(Struct, frozen=True):
    in_flight: int
    silent_s: float  # since its last output; requests that wait on a silent replica make it suspect
    calibrating: bool = False
    routable: bool = True  # once this is false, `in_flight` can only fall


class ModelLoad(Struct, frozen=True):
    in_flight: int = 0
    flex_in_flight: int = 0
    waiting: int = 0
    pace_dropped: bool = False  # one stream alone cannot keep the pace
    learned: bytes | None = None  # only now and then


class RouterReport(Struct, frozen=True):
    serial: int  # of the last Sync
    records: list[Record]  # ended since the last report
    lost_records: int  # dropped since the last report, because the control plane was not reading
    models: dict[str, ModelLoad]
    replicas: dict[str, ReplicaLoad]
    costs_wanted: CostsWanted | None = None
