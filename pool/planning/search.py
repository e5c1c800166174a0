"""Searches for the fewest replicas that serve a model's jobs within the SLA."""

from bisect import bisect_left

from pool.engines.stub.scheduler import Scheduler, Sequence
from pool.planning.jobs import MAX_GPUS, Job
from pool.planning.steady import SteadyState
from pool.planning.trial import Experiment, Trial
from router.admission.estimate.statistics import GRACE_S

MOST_OVER_STEADY = 16  # the search stops at this many times the steady estimate; beyond that, load is not the problem


def infeasible_reason(experiment: Experiment, job: Job) -> str | None:
    """Returns why one request of the job would miss the SLA even on an idle GPU, or None if it would not."""
    scheduler, sla = Scheduler(experiment.timing, experiment.limits), experiment.sla
    scheduler.add(sequence := Sequence(job.request.prompt_tokens, job.answer_tokens))
    ttft_s = decode_s = 0.0
    while not sequence.generated:
        ttft_s += scheduler.step().duration_s
    while scheduler.busy:
        decode_s += scheduler.step().duration_s
    if ttft_s > sla.ttft_s and not job.agents:  # an agent's later turns find most of their prompt cached
        return (
            f"a prompt of {job.prompt_tokens:,} tokens takes {ttft_s:.2f} s on an idle GPU, over the target of "
            f"{sla.ttft_s:g} s, so it would be served as flex; raise ttft_s under [sla], or shorten the prompt"
        )
    if (decode_s - GRACE_S) * sla.tokens_per_s > job.answer_tokens - 1:
        return (
            f"one stream alone makes {(job.answer_tokens - 1) / decode_s:.1f} tokens/s, under the target of "
            f"{sla.tokens_per_s:g}; lower tokens_per_s under [sla], or use a lower precision"
        )
    return None


def fewest_replicas(experiment: Experiment) -> Trial:
    """Returns the passing trial with the fewest replicas, or else the largest trial."""
    replicas = _steady_estimate(experiment)
    most, stride = min(MOST_OVER_STEADY * replicas, MAX_GPUS), max(replicas // 10, 1)
    too_few, enough = 0, None
    while True:
        trial = experiment.trial(replicas)
        too_few, enough = (too_few, trial) if trial.is_carried else (replicas, enough)
        if enough is None and replicas == most:
            return trial
        if enough is None:
            replicas = min(replicas + stride, most)
        elif enough.replicas - too_few <= max(enough.replicas // 50, 1):  # a finer result would be lost in noise
            return enough
        else:
            replicas = max(enough.replicas - stride, (too_few + enough.replicas) // 2)
        stride *= 2


def _steady_estimate(experiment: Experiment) -> int:
    sla, longest = experiment.sla, max(job.answer_tokens for job in experiment.jobs)
    step_s = sla.ttft_s / 2
    if sla.tokens_per_s:
        step_s = min(step_s, 1 / sla.tokens_per_s + GRACE_S / 2 / longest)

    def holds(replicas: int) -> bool:
        steady = SteadyState.of(experiment.jobs, replicas, experiment.timing)
        return (steady.streams <= 1 and steady.context_tokens <= experiment.limits.kv_tokens) or steady.is_within(
            experiment.limits, step_s
        )

    return 1 + bisect_left(range(1, MAX_GPUS), True, key=holds)
