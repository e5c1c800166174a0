"""What `pool status` reports. These fields are its JSON, and programs rely on them."""

from enum import StrEnum

from msgspec import Struct

from pool.domain.gpu import Sensors
from pool.domain.machine import Machine

PACE_DROPPED = "one stream alone is slower than tokens_per_s, so only TTFT is promised"


class GpuState(StrEnum):
    FREE = "free"
    CHECKING = "checking"
    STARTING = "starting"
    READY = "ready"
    DRAINING = "draining"
    QUARANTINED = "quarantined"


class GpuStatus(Struct, frozen=True):
    index: int
    id: str
    pci_address: str | None
    model: str | None
    state: GpuState
    detail: str
    engine_pid: int | None
    replica_pid: int | None
    in_flight: int = 0  # the router's own probes too
    warnings: tuple[str, ...] = ()  # from its preflight
    name: str = ""
    numa_node: int | None = None
    memory_bytes: int | None = None
    sensors: Sensors = Sensors()


class UrlStatus(Struct, frozen=True):
    url: str
    model: str
    ready: bool
    detail: str


class SlaVerdict(StrEnum):
    """From worst to best."""

    DOWN = "down"
    BROKEN = "broken"
    FAILING = "failing"
    REFUSING = "refusing"
    KEPT = "kept"
    IDLE = "idle"
    WAITING = "waiting"  # for a card, or for its first load


class Recent(Struct, frozen=True):
    """The last 5 minutes."""

    verdict: SlaVerdict = SlaVerdict.IDLE
    why: str = ""
    requests: int = 0  # admitted or refused
    refused_share: float | None = None
    flex_share: float | None = None
    on_pace_share: float | None = None
    cached_share: float | None = None
    output_tokens_per_s: float = 0


class ModelStatus(Struct, frozen=True):
    name: str
    task: str
    aliases: tuple[str, ...]
    ttft_target_s: float
    tokens_per_s: float
    ready_replicas: int
    in_flight: int
    admitted: int
    refused: int
    flex: int
    ttft_p99_s: float | None
    ttft_p99_all_s: float | None
    ttft_estimated_share: float  # of those times: unstreamed answers from an engine that gives none
    waiting: int
    pace_dropped: bool
    tools: bool | None  # None where the pool cannot know, or the model does not generate
    detail: str  # why it has no ready replica
    priced: bool = False
    on_demand: bool = False  # a call would load it
    recent: Recent = Recent()


class Status(Struct, frozen=True):
    ready: bool  # every assigned GPU and every `urls` engine serves
    backend: str
    url: str
    ops_url: str
    pid: int
    router_pid: int | None
    lost_records: int
    gpus: list[GpuStatus]
    urls: list[UrlStatus]
    models: list[ModelStatus]
    keys: int | None = None  # the live ones; None if no key is asked for
    problems: list[str] = []  # with the ledger or the keys
    power_w: float | None = None  # of all cards
    tokens_per_joule: float | None = None
    machine: Machine | None = None
    bmc_problem: str = ""

    @property
    def readiness(self) -> str:
        return (
            "ready" if self.ready else "partly ready" if any(it.ready_replicas for it in self.models) else "not ready"
        )
