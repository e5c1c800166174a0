"""Simulates several API keys that contend for one model."""

import heapq
import random
from dataclasses import dataclass, replace
from pathlib import Path

from scenarios import SCENARIOS, engine_of, shapes_of

from pool.bench import workload
from pool.bench.results import Sample, SampleStatus, Summary, summarize
from pool.bench.simulation import Simulation
from pool.bench.workload import WARM_UP_SHARE, Load
from pool.engines.stub.timing import Timing, Work
from router.admission.ticket import Caller
from router.protocol import Sla


@dataclass(frozen=True)
class Contest:
    scenario: str
    replicas: int
    rates: dict[Caller, float]  # requests a second for each replica

    def outcome(self, folder: Path) -> list[tuple[Summary, float]]:
        """Returns each caller's summary and work. All send the same trace's requests, shuffled, at Poisson times."""
        shapes, seconds = shapes_of(self.scenario, folder), SCENARIOS[self.scenario].seconds[self.replicas == 1]
        streams = []
        for caller, rate in self.rates.items():
            rng = random.Random(caller.name)
            own = [replace(request, caller=caller, parts=()) for request in rng.sample(shapes, len(shapes))]
            streams.append(workload.poisson(own, rate * self.replicas, rng))
        engines = [engine_of(self.scenario, own_flags=True) for _ in range(self.replicas)]
        samples = Simulation(engines, Sla()).run(Load(heapq.merge(*streams, key=lambda request: request.at), seconds))
        by_caller = ([each for each in samples if each.request.caller == caller] for caller in self.rates)
        start, timing = WARM_UP_SHARE * seconds, engines[0].timing
        return [
            (
                summarize("", own, Sla(), start, seconds),
                sum(work_s(it, timing) for it in own if it.sent_at > start),
            )
            for own in by_caller
        ]


def work_s(sample: Sample, timing: Timing) -> float:
    """Returns a request's work by the engine's true timing: its prefill, plus what its stream adds to each step."""
    if sample.status is not SampleStatus.SERVED:
        return 0
    tokens, empty_s = sample.prompt_tokens, timing.step_s(Work(tokens=1))
    new = tokens - sample.cached_tokens
    prefill_s = timing.step_s(Work(1, new, attended_pairs=new * (tokens - new // 2)))
    stream_s = timing.step_s(Work(1, 1, timing.shape.kv_bytes(tokens))) - empty_s
    return prefill_s + sample.output_tokens * stream_s
