"""`pool plan`: shows how many GPUs a set of jobs needs."""

import sys
from collections.abc import Iterator
from pathlib import Path

import typer

from pool.bench.agent_results import AgentSummary
from pool.cli.output import gpus_cell, say, say_json, say_table
from pool.config import models_file
from pool.config.locations import Locations
from pool.errors import PoolError
from pool.planning import jobs, planner
from pool.planning.report import ModelPlan, Plan
from pool.planning.subject import Finder
from pool.store import costs
from pool.store.folder import StateFolder

HOURS_IN_A_MONTH = 730


def show_plan(locations: Locations, path: Path, as_json: bool) -> None:
    file, notes = jobs.load(path), []
    try:
        learned = costs.load(StateFolder(locations.state_dir).costs)
    except PoolError as error:
        learned, notes = [], [f"No measured costs were used. {error}"]
    groups = planner.grouped(file, path, Finder(models_file.locate(locations), path.absolute().parent), learned)
    plan = planner.plan(file, groups, planner.choose_card(file.card, groups, locations.sysfs), _say_progress)
    plan.notes += notes
    (say_json if as_json else _say_text)(plan)
    raise typer.Exit(0 if plan.promise_kept else 1)


def _say_progress(model: str) -> None:
    if sys.stderr.isatty():
        say(f"Simulating {model}", aside=True)


def _say_text(plan: Plan) -> None:
    models = [
        (
            it.model,
            it.gpus and gpus_cell(it.gpus, it.gpus_per_replica, it.gpu_share),
            it.costs.basis,
            f"{it.ttft_target_s:g} s, {it.tokens_per_s:g} tokens/s",
        )
        for it in plan.models
    ]
    say_table(("MODEL", "GPUS (PROJECTED)", "FROM COSTS", "TARGETS"), models)
    if rows := [row for model in plan.models for row in _job_rows(model)]:
        say()
        header = "JOB (PROJECTED)", "MODEL", "REQUESTS/S", "TOKENS/S", "TTFT P99", "WITH FLEX", "ON PACE", "REFUSED"
        say_table((*header, "FLEX", "USD/HOUR"), rows)
        if agent_rows := [_agent_row(job.agents) for model in plan.models for job in model.jobs if job.agents]:
            say()
            counts = "AGENT JOB (PROJECTED)", "RUNS SIMULATED", "FINISHED", "REFUSED", "DIED"
            say_table((*counts, "SHORT TURNS IN TIME", "ON PACE", "LONG TURNS IN TIME"), agent_rows)
        say("\n".join(["", *_totals(plan)]))
    if remarks := [*(f"{it.model}: {remark}" for it in plan.models for remark in _remarks(it)), *plan.notes]:
        say("\n".join(["", *remarks]))


def _job_rows(model: ModelPlan) -> Iterator[list[str | None]]:
    for job in model.jobs:
        figures = [
            ("{:,.2f}", job.requests_per_s),
            ("{:,.0f}", job.output_tokens_per_s),
            *(("{:.2f} s", each) for each in (job.ttft_p99_s, job.ttft_p99_all_s)),
            *(("{:.1%}", each) for each in (job.on_pace, job.refused_share, job.flex_share)),
            ("{:,.2f}", job.revenue_usd_per_hour),
        ]
        yield [job.name, model.model, *(None if value is None else form.format(value) for form, value in figures)]


def _agent_row(runs: AgentSummary) -> list[object]:
    short, long = runs.short_turns, runs.long_turns
    shares = [short.in_time if short else None, short.on_pace if short else None, long.in_time if long else None]
    counts = runs.offered, runs.finished, runs.refused, runs.died
    return [runs.label, *counts, *(None if each is None else f"{each:.1%}" for each in shares)]


def _totals(plan: Plan) -> Iterator[str]:
    hosts = f" in {plan.hosts} hosts" * (plan.hosts > 1)
    partly = ", not counting the models that no number can serve" * any(each.gpus is None for each in plan.models)
    yield f"GPUs     {plan.gpus} x {plan.card}{hosts}{partly} (projected)"
    yield f"Output   {plan.output_tokens_per_s:,.0f} tokens/s (projected)"
    if plan.power_kw is None:
        yield "Power    unknown; set card_watts under [power]"
    else:
        yield f"Power    {plan.power_kw:,.1f} kW with every GPU at its limit (projected)"
    if (usd := plan.revenue_usd_per_hour) is not None:
        yield f"Revenue  ${usd:,.2f} an hour, ${usd * HOURS_IN_A_MONTH:,.0f} a month at this load (projected)"


def _remarks(model: ModelPlan) -> Iterator[str]:
    if model.problem:
        yield f"The SLA is not kept: {model.problem}."
    if seconds := model.costs.seconds:
        yield (
            f"A step takes {seconds.step_s * 1e3:.1f} ms and a prompt token {seconds.prompt_token_s * 1e6:,.0f} µs "
            f"(measured on {model.costs.day}, over {model.costs.timed_prompt_tokens:,} prompt tokens)."
        )
    if model.simulated_gpus != model.gpus:
        yield f"{model.simulated_gpus} of its {model.gpus} GPUs were simulated, with their share of the load."
    yield from model.notes
