"""What `pool plan` and `pool fit` expect of a model's engines, from their size and their GPU's data sheet alone."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

from pool.admin.selftest_setup import Engine
from pool.config.schema import Config
from pool.engines.stub.timing import Work
from pool.planning import planner, speed
from pool.planning.hosts import detected_type
from pool.planning.jobs import Job, JobsFile
from pool.planning.report import ModelPlan
from pool.planning.subject import Origin, Subject
from pool.selftest.tested_model import TestedModel
from pool.sizing.engine_memory import fit_of
from pool.sizing.fit import Fit
from pool.sizing.gpu_types import GpuType

EFFORT = planner.EFFORT / 20  # A search takes several plans, and need only be as fine as the runs beside it.
USERS = sorted({round(2 ** (step / 6)) for step in range(49)})  # for one replica: 1 to 256, each 12% above the last


@dataclass(frozen=True)
class Projection:
    """The highest load that all of a model's replicas carry within the SLA. It is 0 if even one user is too much."""

    users: int
    requests_per_s: float
    output_tokens_per_s: float


def card_of(engine: Engine) -> GpuType:
    return detected_type(engine.gpu_name, engine.memory_bytes or 0)


def fit_for(engine: Engine, config: Config) -> Fit:
    return fit_of(engine.shape, engine.memory_bytes or 0, engine.arguments, config.models[engine.model].gpu_share)


def lone_step_s(engine: Engine, config: Config) -> float | None:
    """Returns the time for one token of a stream that has the engine to itself, or None if the GPU is unknown."""
    if not _has_data_sheet(card := card_of(engine)):
        return None
    return speed.timing_of(engine.model, fit_for(engine, config), card, None).step_s(Work(1, 1, streams=1))


def highest_load(tested: TestedModel, config: Config) -> Projection | None:
    """Returns None if the speed of the GPU is unknown, or if someone else runs the engines."""
    request, replicas = tested.request, len(tested.engines)
    if not (request and replicas and _has_data_sheet(card := card_of(tested.engines[0]))):
        return None
    subject = Subject(tested.name, config, tested.engines[0].shape, Origin.FILES).changed(task=tested.task)

    @cache
    def plan(users: int) -> ModelPlan:
        job = Job(
            model=subject.name,
            gpus=subject.entry.gpus_per_replica,
            users=users,
            prompt_tokens=request.prompt_tokens,
            output_tokens=request.output_tokens,
        )
        return planner.plan_model(JobsFile(job=[job]), planner.Group(subject, [job], {}), card, EFFORT)

    tried = [users for users in USERS if users * replicas <= tested.most_users] or [1]
    if not (count := bisect_left(tried, True, key=lambda users: bool(plan(users).problem))):
        return Projection(0, 0, 0)
    (job,) = plan(users := tried[count - 1]).jobs
    return Projection(replicas * users, replicas * job.requests_per_s, replicas * job.output_tokens_per_s)


def _has_data_sheet(card: GpuType) -> bool:
    return bool(card.bytes_per_s and card.memory_bytes)
