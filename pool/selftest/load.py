"""Measures a model's throughput through the router, and the highest load that it carries within the SLA."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from pool.bench import live, series, workload
from pool.bench.results import Run, summarize
from pool.bench.series import Point
from pool.domain.status import PACE_DROPPED
from pool.node.preflight.report import Level
from pool.planning.published import published_for
from pool.selftest.projection import Projection, card_of
from pool.selftest.results import Check
from pool.selftest.tested_model import TestedModel
from router.protocol import Sla

MOST_RUNS, PRECISION = 6, 0.25
RAMP_SHARE = 0.4  # Users join over this share of a run. By default that is about the time of one answer.
GPUS_AT_ONCE = 4  # One process cannot read the tokens of many more.
USUAL_SHARE = 0.5  # A throughput below this share of the projection gets a warning.
FULL_CORE = 0.85


@dataclass(frozen=True)
class _Measured:
    users: int
    run: Run
    per_s: float  # Output tokens a second once all users have joined. An embedding or a score counts as one.
    was_starved: bool  # This process or the whole host had no CPU time to spare.


def waves(models: Sequence[TestedModel]) -> list[list[TestedModel]]:
    """Groups the models that can be load-tested at the same time. Models that share a GPU take turns."""
    groups: list[list[TestedModel]] = []
    for model in models:
        for group in groups:
            taken = frozenset[str]().union(*(it.gpus for it in group))
            if taken.isdisjoint(model.gpus) and len(taken | model.gpus) <= GPUS_AT_ONCE:
                group.append(model)
                break
        else:
            groups.append([model])
    return groups


async def measure(
    model: TestedModel, projection: Projection | None, target: live.Target, seconds: float, say: Callable[[str], None]
) -> list[Check]:
    status, request, measured = model.status, model.request, list[_Measured]()
    assert request
    sla = Sla(True, status.ttft_target_s, 0 if status.pace_dropped else status.tokens_per_s)

    async def run_at(point: Point) -> Run:
        say(f"sending load at {point}")
        load = workload.Load(workload.looped([request]), seconds, point.users, RAMP_SHARE * seconds)
        cpu = _CpuUse()
        samples = await live.run(target, load, lambda _, share: cpu.read() if share < 1 else None)
        run = Run(samples, 0, summarize(str(point), samples, sla, 0, seconds))
        steady = summarize("", samples, sla, RAMP_SHARE * seconds, seconds)
        measured.append(_Measured(point.users or 0, run, steady.output_tokens_per_s, cpu.is_starved))
        if run.summary.failed:
            raise _RequestsFailedError
        return run

    first = (projection and projection.users) or status.ready_replicas
    try:
        await series.search(run_at, min(first, model.most_users), model.most_users, PRECISION, MOST_RUNS)
    except _RequestsFailedError:
        summary = measured[-1].run.summary
        detail = f"{summary.failed} of {summary.sent} requests failed at {summary.label}: {next(iter(summary.errors))}"
        return [Check(f"{model.name}: throughput", Level.FAILED, detail, "see `pool status` and the engines' logs")]
    return [_throughput(model, projection, measured), _highest_load(model, projection, measured)]


class _RequestsFailedError(Exception):
    pass


class _CpuUse:
    """How busy this process and the host have been, from now until the last reading."""

    def __init__(self) -> None:
        self._first = self._last = self._now()

    def read(self) -> None:
        self._last = self._now()

    @property
    def is_starved(self) -> bool:
        wall_s, own_s, idle_s = (last - first for first, last in zip(self._first, self._last, strict=True))
        return own_s > FULL_CORE * wall_s or idle_s < (1 - FULL_CORE) * wall_s * (psutil.cpu_count() or 1)

    @staticmethod
    def _now() -> tuple[float, float, float]:
        return time.monotonic(), time.process_time(), psutil.cpu_times().idle


def _throughput(model: TestedModel, projection: Projection | None, measured: list[_Measured]) -> Check:
    best, generates = max(measured, key=lambda it: it.per_s), model.task == "generate"
    unit, key = ("output tokens/s", "output_tokens_per_s") if generates else ("requests/s", "requests_per_s")
    projected = projection and (projection.output_tokens_per_s if generates else projection.requests_per_s)
    parts = [f"{best.per_s:,.0f} {unit} at concurrency {best.users}"]
    parts.append(f"`pool plan` projects {projected:,.0f}" if projected else "`pool plan` has no projection")
    figures = {key: best.per_s, "concurrency": best.users, f"projected_{key}": projected or None}
    if model.engines and (published := published_for(model.engines[0].shape, card_of(model.engines[0]).name)):
        gpus, tokens_per_s = published.nearest_to(len(model.gpus))
        parts.append(
            f"LIQID published {tokens_per_s:,} for {published.what} on {gpus} GPUs, and this has {len(model.gpus)}"
        )
        figures |= {"published_output_tokens_per_s": tokens_per_s, "published_gpus": gpus}
    if best.was_starved and projected:
        parts.append("the CPUs that send the load were full, so the GPUs may do more")
    is_low = best.per_s < USUAL_SHARE * (projected or 0)
    cure = "size the pool by the measured figure" * (is_low and not best.was_starved)
    return Check(
        f"{model.name}: throughput", Level.WARNING if is_low else Level.PASSED, "; ".join(parts), cure, figures
    )


def _highest_load(model: TestedModel, projection: Projection | None, measured: list[_Measured]) -> Check:
    name = f"{model.name}: load within the SLA"
    figures: dict[str, float | None] = {"projected_concurrency": projection.users if projection else None}
    beside = f"; `pool plan` projects {projection.users}" if projection else ""
    beside += " or more" * bool(projection and projection.users >= model.most_users)
    carried = max((it for it in measured if it.run.summary.is_carried), key=lambda it: it.users, default=None)
    if not carried:
        level = Level.WARNING if projection and not projection.users else Level.FAILED
        detail = f"even concurrency {min(it.users for it in measured)} misses the SLA or is refused{beside}"
        cure = "test again with no other traffic, or loosen the targets under [sla]"
        return Check(name, level, detail, cure, figures | {"concurrency": 0})
    broken = min((it.users for it in measured if it.users > carried.users), default=None)
    ttft_s = carried.run.summary.ttft_s
    figures |= {"concurrency": carried.users, "per_s": carried.per_s, "ttft_p99_s": ttft_s.p99 if ttft_s else None}
    detail = f"concurrency {carried.users} is carried, " + (
        f"and {broken} is not" if broken else "the most that was tried"
    )
    if model.status.pace_dropped:
        return Check(
            name, Level.WARNING, f"{detail}{beside}; {PACE_DROPPED}", "lower tokens_per_s under [sla]", figures
        )
    return Check(name, Level.PASSED, detail + beside, figures=figures)
