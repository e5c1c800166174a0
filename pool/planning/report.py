"""The output of `pool plan --json`. Programs rely on these fields."""

from enum import StrEnum

from msgspec import Struct

from pool.bench.agent_results import AgentSummary
from pool.planning.subject import Origin
from pool.store.costs import UnitCosts


class Basis(StrEnum):
    MEASURED = "measured"
    PROJECTED = "projected"


class JobPlan(Struct):
    name: str
    requests_per_s: float
    output_tokens_per_s: float
    ttft_p99_s: float | None
    ttft_p99_all_s: float | None
    on_pace: float | None
    refused_share: float
    flex_share: float
    revenue_usd_per_hour: float | None
    basis: Basis = Basis.PROJECTED
    agents: AgentSummary | None = None  # the runs that were simulated, for a job of agent runs


class CostsUsed(Struct):
    basis: Basis
    day: str | None = None
    timed_prompt_tokens: int | None = None
    seconds: UnitCosts | None = None


class ModelPlan(Struct):
    model: str
    origin: Origin
    costs: CostsUsed
    ttft_target_s: float
    tokens_per_s: float
    notes: list[str]
    problem: str | None = None
    gpus: int | None = None
    simulated_gpus: int | None = None
    jobs: list[JobPlan] = []
    basis: Basis = Basis.PROJECTED
    gpus_per_replica: int = 1
    gpu_share: float = 1.0  # if under 1, `gpus` counts GPUs that other models may also be on


class Plan(Struct):
    card: str
    promise_kept: bool
    gpus: int  # this and the totals below leave out any model that no number of GPUs can serve
    hosts: int
    output_tokens_per_s: float
    power_kw: float | None
    revenue_usd_per_hour: float | None  # counts only the jobs that have a price
    models: list[ModelPlan]
    notes: list[str]
    basis: Basis = Basis.PROJECTED
