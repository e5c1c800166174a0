"""The study's workloads and engines, and one run of them."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pool.bench import traces, workload
from pool.bench.results import Sample
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import WARM_UP_SHARE, Load, RequestSpec
from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import MI350P, Timing, Work
from pool.engines.vllm.command import batch_budget
from pool.sizing.fit import Fit
from pool.sizing.shape import from_name
from router.admission.controller import Admission
from router.protocol import Sla

CONV, CODE, MOONCAKE = (
    "AzureLLMInferenceTrace_conv.csv",
    "AzureLLMInferenceTrace_code.csv",
    "mooncake_conversation_trace.jsonl",
)
REQUESTS = 4000  # the requests in a run, unless the scenario's limits on duration say otherwise


@dataclass(frozen=True)
class Scenario:
    model: str
    trace: str | None  # None: 200 tokens in, 3,000 to 5,000 out, Poisson
    seconds: tuple[float, float]
    users: tuple[int, ...]  # the concurrencies tried when measuring capacity
    caps: tuple[int, ...]  # the limits tried when tuning the Cap baseline
    longest_prompt: int  # the longest prompt that a baseline admits


SCENARIOS = {
    "72B-conv": Scenario("72b-fp8", CONV, (400, 2000), (4, 5, 6, 7, 8), (6, 7, 8, 9, 10, 12), 11_000),
    "72B-code": Scenario("72b-fp8", CODE, (200, 3000), (1, 2, 3), (1, 2, 3, 4, 6), 11_000),
    "7B-conv": Scenario("7b-fp4", CONV, (60, 120), (112, 128, 144, 160), (128, 160, 192, 224), 50_000),
    "7B-code": Scenario("7b-fp4", CODE, (50, 160), (8, 12, 16, 24), (8, 12, 16, 24, 32, 48), 50_000),
    "7B-moon": Scenario("7b-fp4", MOONCAKE, (150, 600), (8, 12, 16, 24), (16, 24, 32, 48), 50_000),
    "72B-long": Scenario("72b-fp8", None, (1000, 1200), (24, 28, 32, 36), (), 11_000),
}
# Only the study of batches uses the last of these.
_ALL = SCENARIOS | {"70B4-conv": Scenario("70b-fp4", CONV, (400, 600), (12, 14, 16, 18, 20), (), 11_000)}


@dataclass(frozen=True)
class Jumpy(Timing):
    """An engine timing whose step takes a quarter longer at each doubling of the batch, from 8 streams on."""

    def step_s(self, work: Work) -> float:
        return super().step_s(work) * 1.25 ** max(work.sequences.bit_length() - 3, 0)


@dataclass(frozen=True)
class Run:
    scenario: str
    rate: float  # requests a second for each replica
    replicas: int = 4
    cold: bool = False  # no calibration, and the summary includes the warm-up
    slow_from: float | None = None  # the share of the run after which one replica has half its speed
    urls: bool = False  # external engines that are not vLLM: no calibration, no sentinel probe, no known stream limit
    unstreamed: float = 0
    poisson: bool = False
    engine: str = "stub"  # or "jumpy", "speculative"
    long_share: float = 0  # the share of prompts that are made 30,000 tokens long
    flood: int = 0  # the prompt length of a flex flood, at ten times the standard rate
    extras: bool = True  # false leaves out the long prompts and the flood, for comparison
    seed: int = 0

    @property
    def seconds(self) -> float:
        shortest, longest = SCENARIOS[self.scenario].seconds
        return min(max(REQUESTS / self.rate / self.replicas, shortest), longest) * (4 if self.long_share else 1)

    @property
    def window(self) -> tuple[float, float]:
        return 0 if self.cold else WARM_UP_SHARE * self.seconds, self.seconds

    def engines(self, own_flags: bool = True) -> list[Engine]:
        engines = [engine_of(self.scenario, self.engine, own_flags) for _ in range(self.replicas)]
        if self.slow_from is not None:
            engines[0].slowdown = lambda now: 2 if now >= self.slow_from * self.seconds else 1
        return engines

    def requests(self, folder: Path) -> Iterator[RequestSpec]:
        rng, shapes, rate = random.Random(self.seed), shapes_of(self.scenario, folder), self.rate * self.replicas
        if self.poisson or not SCENARIOS[self.scenario].trace:
            requests = workload.poisson(shapes, rate, rng)
        else:
            requests = workload.replayed(shapes, rate)
        for request in workload.mixed(requests, self.unstreamed, 0, rng):
            if rng.random() >= self.long_share:
                yield request
            elif self.extras:
                yield replace(request, prompt_tokens=30_000)
            if self.flood and self.extras:
                yield from [RequestSpec(self.flood, 200, request.at, flex=True)] * 10

    def samples(self, folder: Path, baseline: Admission | None = None) -> list[Sample]:
        managed = not (self.urls or baseline)
        options = {"managed": managed, "calibrate": managed and not self.cold, "admission": baseline, "seed": self.seed}
        simulation = Simulation(self.engines(own_flags=managed), Sla(), **options)
        return simulation.run(Load(self.requests(folder), self.seconds))


def engine_of(scenario: str, kind: str = "stub", own_flags: bool = False) -> Engine:
    """Returns a scenario's engine. `own_flags` uses the pool's batch budget instead of vLLM's default."""
    shape = from_name(_ALL[scenario].model)
    limits = Limits(int(Fit(shape, MI350P.memory_bytes).cache_bytes / shape.kv_bytes_per_token), sequences=256)
    if own_flags and (budget := batch_budget(shape)):
        limits = replace(limits, batched_tokens=budget)
    if kind == "speculative":
        return Engine(Timing(shape), limits, slowdown=lambda now: 2, tokens_per_step=(2.1, 2.9))
    return Engine((Jumpy if kind == "jumpy" else Timing)(shape), limits)


@functools.cache
def shapes_of(scenario: str, folder: Path) -> list[RequestSpec]:
    if trace := _ALL[scenario].trace:
        return traces.load(folder / trace)
    rng = random.Random(0)
    return [RequestSpec(200, rng.randint(3000, 5000)) for _ in range(5000)]


@functools.cache
def capacity_of(scenario: str, folder: Path) -> float:
    return max(good_rate(scenario, users, folder) for users in _ALL[scenario].users)


def good_rate(scenario: str, users: int, folder: Path) -> float:
    """Returns the good requests a second of one replica, in a closed loop with no admission.

    As in the study that defined capacity, the TPOT target has no grace here.
    """
    seconds, shapes = _ALL[scenario].seconds[1], shapes_of(scenario, folder)
    shuffled = random.Random(0).sample(shapes, len(shapes))  # unshuffled, only the start of the trace would be used
    simulation = Simulation([engine_of(scenario)], Sla(enforce=False))
    samples = simulation.run(Load(workload.looped(shuffled), seconds, users))
    warm = [each for each in samples if each.sent_at > WARM_UP_SHARE * seconds]
    good = sum(each.ttft_s <= 2 and each.decode_s <= (each.output_tokens - 1) / 30 + 1e-9 for each in warm)
    return good / (1 - WARM_UP_SHARE) / seconds
