"""The study of a whole catalog: a group of GPUs, three models on one GPU, and fifty adapters on one base."""

import functools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from scenarios import shapes_of

from pool.bench import workload
from pool.bench.results import Sample, Summary, summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.virtual_time import SharedGpu, Timeline
from pool.bench.workload import WARM_UP_SHARE, Load, RequestSpec
from pool.config.schema import Config
from pool.control.resolver import catalog_of, resolve
from pool.domain.backend import Backend
from pool.engines.stub import setup
from pool.node.hardware.simulated import StubHost
from router.protocol import Sla

SLA = Sla()
ADAPTERS = [f"adapter-{rank}" for rank in range(1, 51)]
POPULARITY = [rank**-1.2 for rank in range(1, 51)]  # the first has 30% of the requests, and the last 0.3%
SHARERS = ("embed", "rerank", "chat")

_SMALL = "amd/Llama-3.1-8B-Instruct-FP8-KV"
_MODELS = {
    "group": {"source": "Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8", "gpus_per_replica": 4},
    "embed": {"source": "Qwen/Qwen3-Embedding-0.6B", "task": "embed", "gpu_share": 0.25},
    "rerank": {"source": "BAAI/bge-reranker-v2-m3", "task": "rerank", "gpu_share": 0.25},
    "chat": {"source": _SMALL, "gpu_share": 0.5},
    "32 slots": {"source": _SMALL, "vllm_args": ["--enable-lora", "--max-loras", "32"]},
    "8 slots": {"source": _SMALL, "vllm_args": ["--enable-lora", "--max-loras", "8"]},
}
_USERS = {"group": (8, 12, 16, 24, 32), "embed": (4, 16), "rerank": (4, 16)}
_SMALL_USERS = (48, 64, 96, 128)


def engine_of(name: str, **options: object) -> Engine:
    """Returns the engine that the pool would start for a model."""
    catalog = catalog_of(Config.model_validate({"models": _MODELS}), Backend.STUB, Path("models.toml"), {})
    spec = resolve(catalog, name, gpu := StubHost(1).gpus()[0])
    return Engine(*setup.hardware(setup.parse_flags(["serve", spec.source, *spec.arguments_on(gpu)])), **options)


def generates(name: str) -> bool:
    return "task" not in _MODELS[name]


def shapes(name: str, folder: Path) -> list[RequestSpec]:
    """Returns the conversation trace. An embedder or a reranker gets only its prompts, cut to 8,000 tokens."""
    trace = shapes_of("72B-conv", folder)
    return trace if generates(name) else [RequestSpec(min(it.prompt_tokens, 8000), 1, it.at) for it in trace]


@functools.cache
def capacity(name: str, folder: Path) -> float:
    """Returns the most good requests a second of one replica by itself, in a closed loop with no admission."""
    own, rates = shapes(name, folder), []
    seconds = 600 if name == "group" else 60 if generates(name) else 10
    for users in _USERS.get(name, _SMALL_USERS):
        simulation = Simulation([engine_of(name)], Sla(enforce=False), generates=generates(name))
        samples = simulation.run(Load(workload.looped(random.Random(0).sample(own, len(own))), seconds, users))
        warm = (it for it in samples if it.sent_at > WARM_UP_SHARE * seconds)
        good = sum(it.ttft_s <= 2 and it.decode_s <= (it.output_tokens - 1) / 30 + 1e-9 for it in warm)
        rates.append(good / (1 - WARM_UP_SHARE) / seconds)
    return max(rates)


def _load(name: str, load: float, seconds: float, folder: Path) -> Load:
    return Load(workload.replayed(shapes(name, folder), load * capacity(name, folder)), seconds)


def _summary(name: str, samples: list[Sample], seconds: float) -> Summary:
    return summarize(name, samples, SLA, WARM_UP_SHARE * seconds, seconds)


@dataclass(frozen=True)
class Group:
    load: float

    def outcome(self, folder: Path) -> Summary:
        samples = Simulation([engine_of("group") for _ in range(2)], SLA).run(
            _load("group", 2 * self.load, 900, folder)
        )
        return _summary("group", samples, 900)


@dataclass(frozen=True)
class Flood:
    """One of three models on a GPU gets the load, as a multiple of its capacity with the GPU to itself."""

    flooded: str
    load: float
    beside: float  # the load of each of the other two
    is_aware: bool = True  # false hides from admission that the GPU is shared

    def outcome(self, folder: Path) -> list[Summary]:
        timeline, seconds = Timeline(), 90
        gpu = SharedGpu("gpu" if self.is_aware else "", timeline)
        loads = {
            Simulation([engine_of(name, gpu=gpu)], SLA, generates=generates(name), timeline=timeline): (
                self._bursts(_load(name, self.load, seconds, folder))
                if name == self.flooded
                else _load(name, self.beside, seconds, folder)
            )
            for name in SHARERS
        }
        return [_summary(*each, seconds) for each in zip(SHARERS, Simulation.run_side_by_side(loads), strict=True)]

    def _bursts(self, load: Load) -> Load:
        """The flood begins without warning, stops, and returns."""
        return replace(load, requests=(it for it in load.requests if 20 < it.at < 45 or it.at > 65))


@dataclass(frozen=True)
class Adapters:
    base: str
    load: float
    is_aware: bool = True  # false hides from admission that the slots are limited

    def outcome(self, folder: Path) -> tuple[Summary, Summary, int]:
        """Returns the summaries of all adapters and of the 25 rarest, and how often a request was passed over."""
        engines, seconds = [engine_of(self.base, adapters=frozenset(ADAPTERS)) for _ in range(2)], 120
        limits = engines[0].limits
        for engine in () if self.is_aware else engines:  # its scheduler keeps the true limit
            engine.limits = replace(limits, adapters=len(ADAPTERS))
        simulation = Simulation(engines, SLA)
        load = _load(self.base, 2 * self.load, seconds, folder)
        samples = simulation.run(replace(load, requests=self._with_adapters(load.requests)))
        rare = [it for it in samples if it.request.adapter in ADAPTERS[25:]]
        passed_over = sum(engine.scheduler.passed_over for engine in engines)
        return _summary("all", samples, seconds), _summary("rare", rare, seconds), passed_over

    def _with_adapters(self, requests: Iterator[RequestSpec]) -> Iterator[RequestSpec]:
        rng = random.Random(0)
        return (replace(request, adapter=rng.choices(ADAPTERS, POPULARITY)[0]) for request in requests)
