"""Runs a trial: one model's jobs on a number of replicas, through the real admission code in virtual time.

A trial is bounded by work and not by a clock, so a plan is the same on every machine. If simulating all replicas costs
too much, a few run their share of the load. That errs towards more GPUs, because a large pool evens out bursts.
"""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from pool.bench.agent_results import AgentSummary, summarize_runs
from pool.bench.agents import AgentRun
from pool.bench.results import Sample, SampleStatus, Summary, summarize
from pool.bench.sessions import MEAN_TURNS
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import WARM_UP_SHARE, Load, RequestSpec, poisson
from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import Timing
from pool.planning.jobs import Job
from pool.planning.steady import SteadyState
from router.protocol import Sla, Usage

# The effort to simulate a step, a request and a second. The unit is the effort to simulate one generated token.
EFFORT_OF_STEP, EFFORT_OF_REQUEST, EFFORT_OF_SECOND = 25, 500, 700
ENOUGH_REQUESTS = 2000  # enough to measure a share of 1%
SHORTEST_S = 8.0
ANSWER_SPREAD = 0.25  # with equal answer lengths, users would take turns and their prompts would never collide
ANSWERS, WARM_UP_ANSWERS = 6, 2  # a trial and its warm-up last this many of the longest answers
AGENT_EFFORT = 6  # a trial with agents gets this many times the effort, because one run is thousands of steps
EFFORT_OF_AGENT_SECOND = 100  # less than EFFORT_OF_SECOND, because few requests are open or waiting
RUNS = 3  # runs arrive for as long as this many of them last; the first of these periods is warm-up
# Agents that need this many times the KV cache would take long to simulate, and one burst of them shows the shortfall.
HOPELESS, BURST_RUNS = 10, 500


@dataclass(frozen=True)
class JobOutcome:
    job: Job
    summary: Summary  # covers only the simulated share of the load
    requests_per_s: float  # the served requests of the whole load
    usage: Usage  # of the mean request
    agents: AgentSummary | None = None

    @property
    def is_carried(self) -> bool:
        """Whether the job was served within the SLA. A job with so low a rate that it sent nothing passes."""
        return self.agents.is_carried if self.agents else not self.summary.sent or self.summary.is_carried


@dataclass(frozen=True)
class Trial:
    replicas: int
    simulated_replicas: int
    outcomes: list[JobOutcome]

    @property
    def is_carried(self) -> bool:
        return all(each.is_carried for each in self.outcomes)


@dataclass(frozen=True)
class _Window:
    """The part of a trial that is judged, and its targets."""

    start: float
    end: float
    sla: Sla
    is_burst: bool = False  # if so, the turns that follow the last arrival are judged too


@dataclass(frozen=True)
class Experiment:
    jobs: Sequence[Job]
    timing: Timing
    limits: Limits
    sla: Sla
    effort: float

    def trial(self, replicas: int) -> Trial:
        steady = SteadyState.of(self.jobs, replicas, self.timing)
        # Admission keeps an overloaded replica's steps near the TPOT target.
        step_s = min(steady.step_s, 2 / (self.sla.tokens_per_s or 1 / steady.step_s))
        answer_s = max(job.answer_tokens + 1 for job in self.jobs) * step_s
        steps = min(steady.streams, 1) * EFFORT_OF_STEP + min(steady.streams, self.limits.sequences)
        turn_s = max((it.request.pause_s + it.answer_tokens * step_s for it in self.jobs if it.agents), default=0)
        run_s = MEAN_TURNS * turn_s
        busy = steps / step_s + EFFORT_OF_REQUEST * steady.requests_per_s
        replica_seconds = self.effort / (busy + EFFORT_OF_SECOND)
        if run_s:
            replica_seconds = AGENT_EFFORT * self.effort / (busy + EFFORT_OF_AGENT_SECOND)
        least_s = max(ANSWERS * answer_s, RUNS * run_s, SHORTEST_S)
        simulated = min(max(int(replica_seconds / least_s), 1), replicas)
        seconds = max(least_s, min(replica_seconds, ENOUGH_REQUESTS / steady.requests_per_s) / simulated)
        window = _Window(max(WARM_UP_ANSWERS * answer_s, WARM_UP_SHARE * seconds, run_s), seconds, self.sla)
        if run_s and steady.context_tokens > HOPELESS * self.limits.kv_tokens:
            runs_per_s = sum(job.runs_per_minute or 0 for job in self.jobs) / 60 * simulated / replicas
            window = _Window(0, min(seconds, BURST_RUNS / runs_per_s), self.sla, is_burst=True)
        return Trial(replicas, simulated, self._play(simulated, simulated / replicas, window, answer_s))

    def _play(self, replicas: int, share: float, window: _Window, answer_s: float) -> list[JobOutcome]:
        rng, loads, runs = random.Random(0), dict[int, Load](), dict[int, list[AgentRun]]()
        for index, job in enumerate(self.jobs):
            if job.agents and job.runs_per_minute:
                runs[index] = job.agents.runs(share * job.runs_per_minute, window.end, rng)
            else:
                loads[index] = _load(job, share, window.end, answer_s, rng)
        simulation = Simulation([Engine(self.timing, self.limits) for _ in range(replicas)], self.sla)
        samples = dict(
            zip(loads, simulation.run_agents(itertools.chain(*runs.values()), [*loads.values()]), strict=True)
        )
        return [
            _of_runs(job, runs[index], window) if job.agents else _of_load(job, loads[index], samples[index], window)
            for index, job in enumerate(self.jobs)
        ]


def _of_load(job: Job, load: Load, samples: list[Sample], window: _Window) -> JobOutcome:
    summary = summarize("", samples, window.sla, window.start, window.end)
    if job.rate:  # use the configured rate, not the random number of arrivals
        rate = job.rate * (summary.served / summary.sent if summary.sent else 1)
    else:
        rate = (job.users or 1) / (load.users or 1) * summary.output_tokens_per_s / job.answer_tokens
    return JobOutcome(job, summary, rate, Usage(job.request.prompt_tokens, 0, job.output_tokens or 0))


def _of_runs(job: Job, runs: list[AgentRun], window: _Window) -> JobOutcome:
    samples = [sample for run in runs for sample in run.samples]
    summary = summarize("", samples, window.sla, window.start, window.end)
    end = math.inf if window.is_burst else window.end
    agents = summarize_runs(str(job.name), runs, job.runs_per_minute or 0, window.sla, window.start, end)
    turns = sum(len(run.turns) for run in runs)
    served_share = sum(each.status is SampleStatus.SERVED for each in samples) / turns if turns else 1
    mean = job.request
    usage = Usage(mean.prompt_tokens, round(agents.cached_share * mean.prompt_tokens), mean.output_tokens)
    return JobOutcome(job, summary, job.requests_per_s * served_share, usage, agents)


def _load(job: Job, share: float, seconds: float, answer_s: float, rng: random.Random) -> Load:
    prompt_tokens = job.request.prompt_tokens
    if job.rate:
        return Load(poisson([RequestSpec(prompt_tokens, job.answer_tokens)], job.rate * share, rng), seconds)
    spread = int(ANSWER_SPREAD * job.answer_tokens)
    lengths = (job.answer_tokens + rng.randint(-spread, spread) for _ in itertools.count())
    requests = (RequestSpec(prompt_tokens, length) for length in lengths)
    return Load(requests, seconds, math.ceil(round((job.users or 1) * share, 6)), ramp_s=answer_s)
