"""The study of batches: an endless batch beside live traffic, against each of the two alone."""

import functools
import random
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import catalog
import scenarios
from runs import SECONDS, WARM_UP_S, Agents, engine_of, tally
from scenarios import shapes_of

from pool.bench import workload
from pool.bench.results import Sample, SampleStatus, Summary, summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import PART_TOKENS, Load, RequestSpec
from router.protocol import Sla

SLA = Sla()
EMBED = "embed"
# The length of each scenario's runs. The first fifth is left out, while the replicas fill with lines.
RUN_S = {"72B-conv": 900, "70B4-conv": 500, "7B-conv": 80, "72B-code": 600, EMBED: 30}


class Outcome(NamedTuple):
    live: Summary
    without: Summary  # the same live load with no batch
    work: float
    preempted: float  # the share of the lines' tries that were preempted


@dataclass(frozen=True)
class Beside:
    scenario: str
    replicas: int
    load: float = 0.3
    is_burst: bool = False  # the live traffic is off and on in turn, for a tenth of the run each
    line_tokens: int = 0  # if set, every line has a prompt of this length
    unstreamed: float = 0
    urls: bool = False  # external engines that are not vLLM, as in scenarios.py
    engine: str = "stub"
    seed: int = 0

    def outcome(self, folder: Path) -> Outcome:
        live, lines = self._simulation().run_together([self._live(folder), self._batch(folder)])
        ours, without = (
            summarize("", it, SLA, *self._window) for it in (live, self._simulation().run(self._live(folder)))
        )
        preempted = sum(it.status is SampleStatus.REFUSED and it.waited_s < SLA.flex_wait_s for it in lines)
        return Outcome(ours, without, work(live + lines, *self._window), preempted / len(lines))

    def alone(self, folder: Path) -> tuple[float, float]:
        """Returns the work of the batch alone, and that of its lines in a closed loop with no admission."""
        engine, batch = self._engine(), self._batch(folder)
        users = min(engine.limits.sequences, engine.limits.kv_tokens // (self.line_tokens or 1))
        simulation = Simulation([engine], Sla(enforce=False), generates=self.scenario != EMBED)
        flat_out = work(simulation.run(Load(batch.requests, batch.seconds, users)), *self._window)
        return work(self._simulation().run(self._batch(folder)), *self._window), self.replicas * flat_out

    @property
    def _window(self) -> tuple[float, float]:
        return RUN_S[self.scenario] / 5, RUN_S[self.scenario]

    def _engine(self) -> Engine:
        if self.scenario == EMBED:
            return catalog.engine_of(EMBED)
        return scenarios.engine_of(self.scenario, self.engine, own_flags=not self.urls)

    def _simulation(self) -> Simulation:
        engines, is_own = [self._engine() for _ in range(self.replicas)], not self.urls
        return Simulation(
            engines, SLA, managed=is_own, calibrate=is_own, seed=self.seed, generates=self.scenario != EMBED
        )

    def _shapes(self, folder: Path) -> list[RequestSpec]:
        return (catalog.shapes if self.scenario == EMBED else shapes_of)(self.scenario, folder)

    def _live(self, folder: Path) -> Load:
        shapes, seconds, rng = self._shapes(folder), RUN_S[self.scenario], random.Random(self.seed + 1)
        rate = self.load * self.replicas * capacity(self.scenario, folder)
        requests = workload.mixed(workload.poisson(rng.sample(shapes, len(shapes)), rate, rng), self.unstreamed, 0, rng)
        return Load((it for it in requests if not self.is_burst or int(10 * it.at / seconds) % 2), seconds)

    def _batch(self, folder: Path) -> Load:
        return endless(self._shapes(folder), RUN_S[self.scenario], self.line_tokens)


TARGETED = [Beside(name, replicas) for name in ("72B-conv", "70B4-conv", "7B-conv") for replicas in (1, 4, 8)]
OTHERS = {
    "Prompts of code": [Beside("72B-code", 4)],
    "Bursts from 0 to 1x": [
        Beside(name, count, 1, is_burst=True) for name in ("72B-conv", "7B-conv") for count in (1, 4)
    ],
    "Lines of 30,000 tokens": [
        Beside(name, count, line_tokens=30_000) for name in ("72B-conv", "7B-conv") for count in (1, 4)
    ],
    "Embeddings": [Beside(EMBED, 1)],
    "Live traffic unstreamed": [Beside("72B-conv", 4, unstreamed=1)],
    "Steps jump with batch size": [Beside("72B-conv", 4, engine="jumpy")],
    "`urls` engines, not vLLM": [Beside("72B-conv", 4, urls=True)],
}
AGENTS = [Agents("llama-3.3-70b", 1, 0.1), Agents("llama-3.3-70b", 4, 0.4), Agents("gpt-oss-120b", 2, 2)]


def capacity(scenario: str, folder: Path) -> float:
    return (catalog.capacity if scenario == EMBED else scenarios.capacity_of)(scenario, folder)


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
