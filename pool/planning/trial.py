"""Runs a trial: one model's jobs on a number of GPUs, through the real admission code in virtual time.

A trial is bounded by work and not by a clock, so a plan is the same on every machine. If simulating all GPUs costs too
much, a few run their share of the load. That errs towards more GPUs, because a large pool evens out bursts.
"""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from pool.bench.results import Summary, summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import WARM_UP_SHARE, Load, RequestSpec, poisson
from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import Timing
from pool.planning.jobs import Job
from pool.planning.steady import SteadyState
from router.protocol import Sla

# The effort to simulate a step, a request and a second. The unit is the effort to simulate one generated token.
EFFORT_OF_STEP, EFFORT_OF_REQUEST, EFFORT_OF_SECOND = 25, 500, 700
ENOUGH_REQUESTS = 2000  # enough to measure a share of 1%
SHORTEST_S = 8.0
ANSWER_SPREAD = 0.25  # with equal answer lengths, users would take turns and their prompts would never collide
ANSWERS, WARM_UP_ANSWERS = 6, 2  # a trial and its warm-up last this many of the longest answers


@dataclass(frozen=True)
class JobOutcome:
    job: Job
    summary: Summary  # covers only the simulated share of the load
    scale: float  # the factor from that share to the whole load

    @property
    def is_carried(self) -> bool:
        """Whether the job was served within the SLA. A job with so low a rate that it sent nothing passes."""
        return not self.summary.sent or self.summary.is_carried

    @property
    def requests_per_s(self) -> float:
        if self.job.rate:  # use the configured rate, not the random number of arrivals
            return self.job.rate * (self.summary.served / self.summary.sent if self.summary.sent else 1)
        return self.scale * self.summary.output_tokens_per_s / self.job.answer_tokens


@dataclass(frozen=True)
class Trial:
    gpus: int
    simulated_gpus: int
    outcomes: list[JobOutcome]

    @property
    def is_carried(self) -> bool:
        return all(each.is_carried for each in self.outcomes)


@dataclass(frozen=True)
class Experiment:
    jobs: Sequence[Job]
    timing: Timing
    limits: Limits
    sla: Sla
    effort: float

    def trial(self, gpus: int) -> Trial:
        steady = SteadyState.of(self.jobs, gpus, self.timing)
        # Admission keeps an overloaded replica's steps near the TPOT target.
        step_s = min(steady.step_s, 2 / (self.sla.tokens_per_s or 1 / steady.step_s))
        answer_s = max(job.answer_tokens + 1 for job in self.jobs) * step_s
        steps = min(steady.streams, 1) * EFFORT_OF_STEP + min(steady.streams, self.limits.sequences)
        gpu_seconds = self.effort / (steps / step_s + EFFORT_OF_REQUEST * steady.requests_per_s + EFFORT_OF_SECOND)
        least_s = max(ANSWERS * answer_s, SHORTEST_S)
        simulated = min(max(int(gpu_seconds / least_s), 1), gpus)
        seconds = max(least_s, min(gpu_seconds, ENOUGH_REQUESTS / steady.requests_per_s) / simulated)

        rng = random.Random(0)
        loads = [_load(job, simulated / gpus, seconds, answer_s, rng) for job in self.jobs]
        simulation = Simulation([Engine(self.timing, self.limits) for _ in range(simulated)], self.sla)
        start = max(WARM_UP_ANSWERS * answer_s, WARM_UP_SHARE * seconds)
        outcomes = [
            JobOutcome(job, summarize("", samples, self.sla, start, seconds), (job.users or 1) / (load.users or 1))
            for job, load, samples in zip(self.jobs, loads, simulation.run_together(loads), strict=True)
        ]
        return Trial(gpus, simulated, outcomes)


def _load(job: Job, share: float, seconds: float, answer_s: float, rng: random.Random) -> Load:
    if job.rate:
        return Load(poisson([RequestSpec(job.prompt_tokens, job.answer_tokens)], job.rate * share, rng), seconds)
    spread = int(ANSWER_SPREAD * job.answer_tokens)
    lengths = (job.answer_tokens + rng.randint(-spread, spread) for _ in itertools.count())
    requests = (RequestSpec(job.prompt_tokens, length) for length in lengths)
    return Load(requests, seconds, math.ceil(round((job.users or 1) * share, 6)), ramp_s=answer_s)
