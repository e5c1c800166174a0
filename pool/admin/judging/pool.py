"""Judges the whole pool, from the verdicts on its models, its GPUs, and the health of its own parts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pool.admin.judging import cures
from pool.admin.judging.models import ModelJudge, rejections
from pool.control.plane import ControlPlane
from pool.domain.descriptions import describe_gpu, describe_replica
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica
from pool.domain.status import GpuState
from pool.domain.verdict import Concern, Condition, Cure, Verdict
from pool.telemetry.traffic import LATEST_S, Traffic

MAX_NAMED = 3


@dataclass(frozen=True)
class Parts:
    """The health of the pool's own parts. Each text is empty if all is well."""

    is_stopping: bool = False
    router_outage: str = ""
    router_restart: str = ""
    problems: Sequence[str] = ()
    bmc_problem: str = ""


def judge(plane: ControlPlane, models: Sequence[ModelJudge], parts: Parts, now: float) -> Verdict:
    if parts.is_stopping:  # Engines and the router end now by design, so nothing else is a concern.
        text = f"The pool takes no new requests. Running ones get {plane.state.config.pool.drain_s:g} s to finish"
        return Verdict.of([Concern(Condition.STOPPING, text)], Condition.IDLE)
    down = {model.spec.name for model in models if model.verdict.condition is Condition.DOWN}
    speaking = (model for model in models if model.spec.base not in down)  # A base that is down covers its adapters.
    concerns = [it for model in speaking for it in model.verdict.concerns if it.condition is not Condition.WAITING]
    concerns += _readiness(plane.state, models, concerns)
    concerns += [*_quarantines(plane.state), *_of_parts(parts), *_of_traffic(plane.traffic, models, now)]
    return Verdict.of(concerns, Condition.KEPT if any(model.recent.served for model in models) else Condition.IDLE)


def _readiness(state: PoolState, models: Sequence[ModelJudge], known: Sequence[Concern]) -> list[Concern]:
    """Reports the replicas that are still starting. One that has failed is among the known concerns already."""
    if not state.started:
        return [Concern(Condition.STARTING, "The pool is checking its GPUs")]
    down, failed = {it.spec.name for it in models if it.has_failed}, {(it.model, it.replica) for it in known}
    wanted, serving = state.desired.replicas, {replica.desired.id for replica in state.serving()}
    late = [it for it in wanted if not (it.id in serving or it.model in down or (it.model, it.label) in failed)]
    if late:
        first, *others = dict.fromkeys(f"{it.model} ({_doing(state.live(it))})" for it in late)
        named = ", ".join([first, *others[: MAX_NAMED - 1], *["and more"] * (len(others) >= MAX_NAMED)])
        text = f"{sum(it.id in serving for it in wanted)} of {len(wanted)} replicas are ready. Not yet: {named}"
        return [Concern(Condition.PARTLY_READY if state.has_served else Condition.STARTING, text)]
    if not (wanted or any(model.on_demand or model.verdict.condition is Condition.DOWN for model in models)):
        return [Concern(Condition.DOWN, "No model has a GPU", Cure("This says what each one lacks.", "pool status"))]
    return []


def _doing(replica: Replica | None) -> str:
    if replica and replica.is_ready:  # It serves again once the test is over.
        return "its GPU is being tested"
    return (replica and describe_replica(replica)) or "starting"


def _quarantines(state: PoolState) -> Iterator[Concern]:
    for index, gpu in enumerate(state.gpus.values()):
        word, cause = describe_gpu(state, gpu)
        if word is GpuState.QUARANTINED and gpu.id not in state.desired.removed:
            text = f"GPU #{index} is quarantined: {cause}"
            yield Concern(Condition.QUARANTINED, text, cures.for_quarantine(gpu.id), gpu=gpu.id)


def _of_parts(parts: Parts) -> Iterator[Concern]:
    if parts.router_outage:
        yield Concern(Condition.ROUTER_DOWN, parts.router_outage, cures.FOR_ROUTER)
    elif parts.router_restart:
        yield Concern(Condition.ROUTER_RESTARTED, parts.router_restart, cures.FOR_ROUTER)
    yield from (Concern(Condition.PROBLEM, problem) for problem in parts.problems if problem != parts.router_outage)
    if parts.bmc_problem:
        yield Concern(Condition.NOTE, parts.bmc_problem)


def _of_traffic(traffic: Traffic, models: Sequence[ModelJudge], now: float) -> Iterator[Concern]:
    if lost := traffic.unrouted.recent(now).lost:
        text = f"The records of {lost:,} requests were lost in the last 5 minutes, so no figure or bill counts them"
        yield Concern(Condition.PROBLEM, text, cures.FOR_ROUTER)
    is_serving = any(model.is_answering for model in models)
    if not is_serving and (found := rejections(traffic.unrouted, traffic.unrouted.recent(now, LATEST_S))):
        yield Concern(Condition.REJECTING, found[0].capitalize(), found[1])
