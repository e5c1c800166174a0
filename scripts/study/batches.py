"""The study of batches: an endless batch beside live traffic, against each of the two alone."""

import functools
import random
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import catalog
from runs import SECONDS, WARM_UP_S, Agents, engine_of, tally
from scenarios import SCENARIOS, shapes_of
from scenarios import engine_of as scenario_engine

from pool.bench import workload
from pool.bench.results import Sample, SampleStatus, Summary, summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import PART_TOKENS, Load, RequestSpec
from router.protocol import Sla

SLA = Sla()
# For each scenario, the length of a run. Its first fifth is left out, while the replicas fill with lines.
RUN_S = {"72B-conv": 900, "72B-code": 600, "7B-conv": 100, "embed": 30}


class Outcome(NamedTuple):
    live: Summary
    goodput: float  # against the same live load with no batch; the worse of requests and tokens
    work: float  # against the batch alone
    flat_out: float  # against engines that are kept full, with no admission
    preempted: float  # the share of the lines' tries


@dataclass(frozen=True)
class Beside:
    scenario: str
    replicas: int
    rate: float  # live requests a second for each replica
    line_tokens: int = 0  # if set, every line has a prompt of this length
    is_burst: bool = False  # the live traffic is off and on in turn, for a tenth of the run each
    seed: int = 0

    def outcome(self, folder: Path) -> Outcome:
        live, lines = self._simulation().run_together([self._live(folder), self._batch(folder)])
        ours, before = (summarize("", it, SLA, *self._window) for it in (live, self._simulation().run(self._live(folder))))
        goodput = min(
            ours.good_requests_per_s / before.good_requests_per_s, ours.good_tokens_per_s / before.good_tokens_per_s
        )
        alone, flat_out = replace(self, rate=0, is_burst=False, seed=0)._alone(folder)
        done = work(live + lines, *self._window)
        preempted = sum(it.status is SampleStatus.REFUSED for it in lines) / len(lines)
        return Outcome(ours, goodput, done / alone, done / flat_out, preempted)

    @functools.cache  # noqa: B019
    def _alone(self, folder: Path) -> tuple[float, float]:
        """Returns the work of the batch alone, and that of the same lines in a closed loop with no admission."""
        engine, batch = self._engine(), self._batch(folder)
        users = min(engine.limits.sequences, engine.limits.kv_tokens // (self.line_tokens or 1))
        simulation = Simulation([engine], Sla(enforce=False), generates=self.scenario != "embed")
        flat_out = work(simulation.run(Load(batch.requests, batch.seconds, users)), *self._window)
        return work(self._simulation().run(self._batch(folder)), *self._window), self.replicas * flat_out

    @property
    def _window(self) -> tuple[float, float]:
        return RUN_S[self.scenario] / 5, RUN_S[self.scenario]

    def _engine(self) -> Engine:
        return scenario_engine(self.scenario, own_flags=True) if self.scenario in SCENARIOS else catalog.engine_of("embed")

    def _simulation(self) -> Simulation:
        engines = [self._engine() for _ in range(self.replicas)]
        return Simulation(engines, SLA, seed=self.seed, generates=self.scenario != "embed")

    def _shapes(self, folder: Path) -> list[RequestSpec]:
        return shapes_of(self.scenario, folder) if self.scenario in SCENARIOS else catalog.shapes("embed", folder)

    def _live(self, folder: Path) -> Load:
        shapes, seconds, rng = self._shapes(folder), RUN_S[self.scenario], random.Random(self.seed + 1)
        requests = workload.poisson(rng.sample(shapes, len(shapes)), self.rate * self.replicas, rng)
        return Load((it for it in requests if not self.is_burst or int(10 * it.at / seconds) % 2), seconds)

    def _batch(self, folder: Path) -> Load:
        return endless(self._shapes(folder), RUN_S[self.scenario], self.line_tokens)


def agents_beside(agents: Agents, folder: Path) -> tuple[Counter[str], Counter[str], float]:
    """Returns the agents' counts beside a batch and alone, and the batch's work against its work alone."""
    counts, done = [], []
    for has_batch in (True, False):
        runs = agents.runs(folder)
        loads = [endless(shapes_of("72B-conv", folder), SECONDS)] * has_batch
        done += [work(lines, WARM_UP_S, SECONDS) for lines in agents.simulation(runs).run_agents(runs, loads)]
        turns = [it for run in runs for tries in run.tries[1:] for it in tries]
        tokens = Counter(cached=sum(it.cached_tokens for it in turns), prompts=sum(it.prompt_tokens for it in turns))
        counts.append(tally(agents.model, runs) + tokens)
    return counts[0], counts[1], done[0] / agents.replicas / _one_replica_alone(agents.model, folder)


@functools.cache
def _one_replica_alone(model: str, folder: Path) -> float:
    lines = Simulation([engine_of(model)], SLA).run(endless(shapes_of("72B-conv", folder), WARM_UP_S))
    return work(lines, WARM_UP_S / 5, WARM_UP_S)


def endless(shapes: list[RequestSpec], seconds: float, line_tokens: int = 0) -> Load:
    """Returns a batch of the shuffled shapes. Only long lines can be cached, so any other loses all if preempted."""
    lines = random.Random(0).sample(shapes, len(shapes))
    if line_tokens:
        parts = line_tokens // PART_TOKENS + 1
        lines = [replace(it, prompt_tokens=line_tokens, parts=(index,) * parts) for index, it in enumerate(lines)]
    return Load(workload.looped(lines), seconds, is_batch=True)


def work(samples: list[Sample], start: float, end: float) -> float:
    """Returns the prompt and output tokens a second of the requests that were completed from `start` to `end`."""
    served = (it for it in samples if it.status is SampleStatus.SERVED and start <= it.ended_at < end)
    return sum(it.prompt_tokens + it.output_tokens for it in served) / (end - start)
