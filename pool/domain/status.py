"""What `pool status` reports. These fields are its JSON, and programs rely on them."""

from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple

from pool.domain.gpu import Sensors
from pool.domain.machine import Machine
from pool.domain.verdict import NO_VERDICT, Condition, Verdict
from router.protocol import Circuit, WorkerLoad

PACE_DROPPED = "one stream alone is slower than tokens_per_s, so the SLA covers only TTFT"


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
    in_flight: int = 0  # This includes the router's own probe requests.
    warnings: tuple[str, ...] = ()  # The warnings from the GPU's preflight checks.
    name: str = ""
    numa_node: int | None = None
    memory_bytes: int | None = None
    sensors: Sensors = Sensors()
    conversations: int = 0
    # All the models on it. On a shared GPU, `model` and the process ids are those of the first.
    models: tuple[str, ...] = ()
    group: tuple[int, ...] = ()  # The indices of the GPUs of its replica, if that spans several.

    @property
    def use(self) -> str:
        """What the GPU serves, in words for a table."""
        others = ", ".join(f"#{index}" for index in self.group if index != self.index)
        return " + ".join(self.models or filter(None, [self.model])) + f" (with {others})" * bool(others)


class UrlStatus(Struct, frozen=True):
    url: str
    model: str
    ready: bool
    detail: str
    conversations: int = 0
    circuit: Circuit = Circuit.CLOSED


class ReplicaStatus(Struct, frozen=True):
    id: str
    model: str
    gpus: tuple[str, ...]
    state: str
    engine_pid: int | None
    conversations: int = 0  # The live conversations for which it holds room.
    label: str = ""  # What callers see in x-pool-replica.
    circuit: Circuit = Circuit.CLOSED
    faults: int = 0  # The attempts that its present engine has failed.
    gpu_share: float = 1.0
    adapters: tuple[str, ...] = ()  # The adapters that it can serve now.
    log: str = ""  # Its log's name, for `pool logs`.
    vllm_version: str = ""
    in_flight: int = 0  # This includes the router's own probe requests.
    detail: str = ""  # What it is doing, unless it simply serves.


class SlaVerdict(StrEnum):
    """Whether a model meets its SLA, from worst to best. It is a model's verdict in fewer words."""

    DOWN = "down"
    BROKEN = "broken"
    FAILING = "failing"
    REFUSING = "refusing"
    KEPT = "kept"
    IDLE = "idle"
    WAITING = "waiting"  # The model waits for a GPU, or for its first load.


class Recent(Struct, frozen=True):
    """A model's traffic in the last 5 minutes."""

    verdict: SlaVerdict = SlaVerdict.IDLE
    why: str = ""
    requests: int = 0  # Admitted and refused requests together.
    refused_share: float | None = None
    flex_share: float | None = None
    on_pace_share: float | None = None
    cached_share: float | None = None
    output_tokens_per_s: float = 0
    late: int = 0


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
    ttft_estimated_share: float  # The share of TTFTs that are estimates, as for some unstreamed answers.
    waiting: int
    pace_dropped: bool
    tools: bool | None  # None if the pool cannot know, or if the model does not generate.
    detail: str  # Why the model has no ready replica.
    priced: bool = False
    on_demand: bool = False  # A request would load the model.
    recent: Recent = Recent()
    late: int = 0  # Standard requests that had no first token within the target, however they ended.
    conversations: int = 0  # Live conversations. Those of an adapter count as its base's.
    base: str | None = None  # Set for an adapter. Its replicas, and the two fields below, are its base's.
    gpus_per_replica: int = 1
    gpu_share: float = 1.0
    warnings: tuple[str, ...] = ()  # What it does without, because its vLLM is an older one.
    batch_lines: int = 0  # The lines of batches that are on its engines. No other figure here counts batches.
    verdict: Verdict = NO_VERDICT

    @property
    def footprint(self) -> str:
        """What a replica takes, or "" if that is one whole GPU."""
        if self.base:
            return f"an adapter of {self.base}"
        if self.gpus_per_replica > 1:
            return f"{self.gpus_per_replica} GPUs in each replica"
        return f"{self.gpu_share:.0%} of a GPU" * (self.gpu_share < 1)


class WorkerStatus(Struct, frozen=True):
    """One router worker. WorkerLoad explains the figures."""

    pid: int
    retiring: bool  # It takes no new requests, and exits when its streams have ended.
    busy: float
    lag_s: float
    token_delay_s: float
    shed: int
    connections: int

    @classmethod
    def of(cls, pid: int, retiring: bool, load: WorkerLoad) -> Self:
        return cls(pid, retiring, *astuple(load))


class RouterStatus(Struct, frozen=True):
    authority_busy: float = 0.0  # The share of a core that the authority has used lately.
    workers: list[WorkerStatus] = []
    shed: int = 0  # The sum over all the workers that the pool has had.


class BatchesStatus(Struct, frozen=True):
    unfinished: int = 0
    lines_left: int = 0  # Of those batches that have been validated.


class Status(Struct, frozen=True):
    ready: bool  # Every assigned GPU and every `urls` engine serves.
    backend: str
    url: str
    ops_url: str
    pid: int
    router_pid: int | None  # The authority's.
    lost_records: int
    gpus: list[GpuStatus]
    urls: list[UrlStatus]
    models: list[ModelStatus]
    keys: int | None = None  # The number of live keys, or None if the pool asks for no key.
    problems: list[str] = []  # What is wrong with the pool's own parts, such as the ledger or Ray.
    power_w: float | None = None  # The sum over all GPUs.
    tokens_per_joule: float | None = None
    machine: Machine | None = None
    bmc_problem: str = ""
    replicas: list[ReplicaStatus] = []
    router_pids: list[int] = []
    router: RouterStatus = RouterStatus()
    version: str = ""  # The version that runs, which after `pip install` is not the installed one until `pool upgrade`.
    batches: BatchesStatus = BatchesStatus()
    verdict: Verdict = NO_VERDICT

    @property
    def recent_requests(self) -> int:
        """The requests that are open now, or that ended in the last 5 minutes."""
        return sum(model.in_flight + model.waiting + model.recent.requests for model in self.models)

    @property
    def model_warnings(self) -> list[str]:
        """Each warning about models once, with the models that it concerns."""
        warnings = dict.fromkeys(warning for model in self.models for warning in model.warnings)
        names = {each: ", ".join(it.name for it in self.models if each in it.warnings) for each in warnings}
        return [f"Warning for {names[each]}: {each}." for each in warnings]

    @property
    def readiness(self) -> str:
        if self.verdict.condition is Condition.STOPPING:
            return "stopping"
        serves = self.verdict.condition is not Condition.ROUTER_DOWN and any(it.ready_replicas for it in self.models)
        return "ready" if self.ready else "partly ready" if serves else "not ready"
