"""Turns a jobs file into a plan. Jobs that name the same model share its GPUs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from pool.config import toml_file
from pool.domain.backend import Backend
from pool.engines.stub import setup
from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import Work
from pool.errors import UsageError
from pool.planning import search, sharing, speed
from pool.planning.hosts import card_named
from pool.planning.jobs import Job, JobsFile
from pool.planning.report import Basis, CostsUsed, JobPlan, ModelPlan, Plan
from pool.planning.subject import Finder, Origin, Subject
from pool.planning.trial import ANSWER_SPREAD, Experiment, JobOutcome, Trial
from pool.sizing import gpu_types
from pool.sizing.engine_memory import fit_of
from pool.sizing.gpu_types import GpuType
from pool.store.costs import WELL_TIMED_TOKENS, Learned
from router.protocol import Sla

EFFORT = 2_500_000  # the work allowed for a trial, in simulated tokens; it is divided between the models
GPUS_PER_HOST = 30
MAX_KV_TOKENS = 10**8  # a cap for a model whose KV cache per token is tiny
DEFAULT_TOKENS_PER_S = Sla().tokens_per_s
NEAR_TPOT_SHARE = 0.7  # a lone stream is near the TPOT target if its step takes over this share of it

_GRACE_NOTE = (
    "One stream barely reaches the pace, so this plan relies on each answer's 1 s of grace, and may be optimistic. "
    "For a cautious plan, raise tokens_per_s under [sla]: 34 leaves no grace to an answer of 256 tokens."
)


@dataclass(frozen=True)
class Group:
    subject: Subject
    jobs: list[Job]
    measured: dict[str, Learned]  # the costs that a real pool measured, by GPU type
    notes: list[str] = field(default_factory=list)  # those of the model, and of each adapter that has a job


def grouped(file: JobsFile, path: Path, finder: Finder, learned: Sequence[Learned]) -> list[Group]:
    subjects = {name: finder.find(name) for name in dict.fromkeys(job.model for job in file.job)}
    groups: dict[str, Group] = {}
    mistakes = []
    for index, job in enumerate(file.job):
        subject = subjects[job.model]
        group = groups.setdefault(subject.name.casefold(), Group(subject, [], speed.measurements(subject, learned)))
        group.notes.extend(subject.notes)
        price = job.price or subject.config.models[subject.adapter or subject.name].price
        group.jobs.append(job.model_copy(update={"name": job.name or f"job {index + 1}", "price": price}))
        if job.gpus and job.gpus % (size := subject.entry.gpus_per_replica):
            mistakes.append(
                f"job[{index}]: a replica of {subject.name} has {size} GPUs. Set gpus to a multiple of {size}."
            )
        if subject.entry.task != "generate" and job.agents:
            mistakes.append(f"job[{index}]: {subject.name} generates nothing, so it cannot serve agents. Name another.")
        elif subject.entry.task == "generate" and not (job.output_tokens or job.agents):
            mistakes.append(f"job[{index}].output_tokens is missing. Add it.")
        elif subject.entry.task != "generate" and job.output_tokens:
            mistakes.append(f"job[{index}]: {subject.name} generates nothing. Remove output_tokens.")
        if job.gpus != group.jobs[0].gpus:
            mistakes.append(
                f"job[{index}]: the jobs of {subject.name} share its GPUs. Give all the same gpus, or none."
            )
    if mistakes:
        raise toml_file.mistakes(path, mistakes)
    return list(groups.values())


def choose_card(named: str | None, groups: Sequence[Group], sysfs: Path) -> GpuType:
    """Returns the GPU type to plan for. The default is a type on which every model has been measured, if any."""
    measured = {name.casefold(): speed.card_of(each) for group in groups for name, each in group.measured.items()}
    if named is not None:
        return measured.get(named.strip().casefold()) or card_named(named, sysfs)
    common = [card for card in measured.values() if all(card.name in group.measured for group in groups)]
    return common[-1] if common else gpu_types.DEFAULT


def plan(file: JobsFile, groups: Sequence[Group], card: GpuType, on_model: Callable[[str], object]) -> Plan:
    models, shares = [], {it.subject.name: it.subject.entry.gpu_share for it in groups}
    for group in groups:
        on_model(group.subject.name)
        models.append(
            plan_model(file, group, card, EFFORT / len(groups), sharing.most_engines(group.subject.name, shares))
        )
    gpus = sharing.gpus_for({each.model: each.gpus or 0 for each in models}, shares)
    jobs = [job for each in models for job in each.jobs]
    revenues = [job.revenue_usd_per_hour for job in jobs if job.revenue_usd_per_hour is not None]
    return Plan(
        card=card.name,
        promise_kept=not any(each.problem for each in models),
        gpus=gpus,
        hosts=math.ceil(gpus / GPUS_PER_HOST),
        output_tokens_per_s=round(sum(job.output_tokens_per_s for job in jobs), 1),
        power_kw=power_kw(file, card, gpus),
        revenue_usd_per_hour=round(sum(revenues), 4) if revenues else None,
        models=models,
        notes=[],
    )


def power_kw(file: JobsFile, card: GpuType, gpus: int) -> float | None:
    """Returns the power draw with every GPU at its limit, or None if that limit is unknown."""
    power = file.power
    if (watts := card.watts if power.card_watts is None else power.card_watts) is None:
        return None
    return (gpus * (watts + power.slot_watts) + math.ceil(gpus / GPUS_PER_HOST) * power.host_watts) / 1000


def plan_model(file: JobsFile, group: Group, card: GpuType, effort: float, engines: int = 1) -> ModelPlan:
    """`engines` take turns on each of the model's GPUs."""
    subject, jobs, measured = group.subject, group.jobs, group.measured.get(card.name)
    arguments = subject.arguments(card, Backend(measured.setup.backend) if measured else Backend.GPU)
    fit = fit_of(subject.shape, card.memory_bytes, arguments, subject.entry.gpu_share)
    sla = subject.config.sla_of(subject.name).model_copy(update=file.sla.model_dump(exclude_none=True))
    costs = CostsUsed(Basis.PROJECTED)
    if measured:
        costs = CostsUsed(Basis.MEASURED, measured.day, measured.timed_prompt_tokens, measured.costs)
    result = ModelPlan(subject.name, subject.origin, costs, sla.ttft_s, sla.tokens_per_s, list(_notes(group, card)))
    result.gpus_per_replica, result.gpu_share = fit.gpus, fit.share

    largest = max(jobs, key=lambda job: job.longest_tokens)
    longest = largest.longest_tokens
    fix = f"set context_tokens = {fit.context} in that job" if largest.agents else "shorten the job"
    too_long = f"a job needs {longest:,} tokens, and its context holds {fit.context:,}; {fix}, or see `pool fit`"
    result.problem = fit.problem or (too_long if longest > fit.context else None)
    if result.problem:
        return result
    # The scheduler counts its cache in tokens, so a sliding-window model's tokens are sized at the jobs' longest
    # length.
    kv_tokens = int(fit.cache_bytes * longest / max(fit.part.kv_bytes(longest), 1))
    kv_tokens = max(kv_tokens, int((1 + ANSWER_SPREAD) * longest) + BLOCK_TOKENS)
    limits = _limits(subject.name, arguments, min(kv_tokens, MAX_KV_TOKENS))
    limits = replace(limits, sequences=min(limits.sequences, fit.max_streams or limits.sequences))
    timing = speed.timing_of(subject.name, fit, card, measured)
    if engines > 1:
        timing = speed.SharedTiming(timing.shape, alone=timing, engines=engines)
        result.notes.append(
            f"It is planned at 1/{engines} of its speed, as if the other models on its GPU never rested."
        )
    is_near_tpot = timing.step_s(Work(1, 1, streams=1)) * sla.tokens_per_s > NEAR_TPOT_SHARE
    if is_near_tpot and not measured and sla.tokens_per_s <= DEFAULT_TOKENS_PER_S:
        result.notes.append(_GRACE_NOTE)
    experiment = Experiment(jobs, timing, limits, Sla(True, sla.ttft_s, sla.tokens_per_s), effort)
    result.problem = next(filter(None, (search.infeasible_reason(experiment, job) for job in jobs)), None)
    if result.problem:
        return result

    given = jobs[0].gpus
    trial = experiment.trial(given // fit.gpus) if given else search.fewest_replicas(experiment)
    if given or trial.is_carried:
        result.gpus, result.simulated_gpus = trial.replicas * fit.gpus, trial.simulated_replicas * fit.gpus
        result.jobs = [_job_plan(each) for each in trial.outcomes]
    result.problem = None if trial.is_carried else _shortfall(trial, fit.gpus, searched=not given)
    return result


def _shortfall(trial: Trial, gpus_per_replica: int, searched: bool) -> str:
    failed = [each for each in trial.outcomes if not each.is_carried]
    if long := next((each.job for each in failed if each.summary.flex and not each.agents), None):
        return (
            f"the prompts of {long.name} leave too little margin to the TTFT target, so they would be served as flex; "
            "raise ttft_s under [sla], or shorten them"
        )
    fix = "lower the load, or loosen the targets under [sla]" if searched else "raise or remove gpus"
    return f"gpus = {trial.replicas * gpus_per_replica} is not enough for {', '.join(map(_failure, failed))}; {fix}"


def _failure(outcome: JobOutcome) -> str:
    if not (runs := outcome.agents):
        return str(outcome.job.name)
    fates = f"of {runs.offered} runs, {runs.refused} were refused and {runs.died} died"
    if short := runs.short_turns:
        fates += f", with {short.in_time:.1%} of short turns in time and {short.on_pace:.1%} on pace"
    return f"{outcome.job.name} ({fates})"


def _limits(name: str, arguments: list[str], kv_tokens: int) -> Limits:
    try:
        flags = setup.parse_flags(["serve", "model", *arguments])
    except SystemExit:  # argparse has already printed which flag is wrong
        raise UsageError(f"Correct that flag in the vllm_args of {name}.") from None
    return setup.limits_of(flags, kv_tokens)


def _notes(group: Group, card: GpuType) -> Iterator[str]:
    yield from dict.fromkeys(group.notes)
    measured = group.measured.get(card.name)
    if group.subject.origin is Origin.GUESS:
        yield "Its size is a guess from its name."
    if measured and measured.timed_prompt_tokens < WELL_TIMED_TOKENS:
        yield "Its costs come from little traffic. Run `pool bench` on the pool, and plan again."
    if not measured and (other := next(iter(group.measured), None)):
        yield f'Its costs were measured on another GPU type. To use them, set card = "{other}".'


def _job_plan(outcome: JobOutcome) -> JobPlan:
    job, summary, rate = outcome.job, outcome.summary, outcome.requests_per_s
    price, usage, sent = job.price, outcome.usage, max(summary.sent, 1)
    usd_each = price.in_nano().cost_nano(usage) / 1e9 if price else None
    return JobPlan(
        name=str(job.name),
        requests_per_s=round(rate, 3),
        output_tokens_per_s=round(rate * usage.completion_tokens, 1),
        ttft_p99_s=summary.ttft_s.p99 if summary.ttft_s else None,
        ttft_p99_all_s=summary.ttft_p99_all_s,
        on_pace=summary.on_pace,
        refused_share=summary.refused / sent,
        flex_share=summary.flex / sent,
        revenue_usd_per_hour=None if usd_each is None else round(3600 * rate * usd_each, 4),
        agents=outcome.agents,
    )
