"""A day in which demand moves between four models on eight GPUs, with and without rebalancing."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from contests import Contest
from scenarios import engine_of, shapes_of

from pool.bench.results import Sample, SampleStatus
from pool.bench.simulation import Simulation
from pool.bench.workload import RequestSpec
from pool.scheduling.rebalance import Cooldown, ModelDemand, best_moves
from pool.telemetry.traffic import ModelTraffic
from router.admission.ticket import Caller, Lane
from router.protocol import Sla

MODELS = {"a": "72B-conv", "b": "72B-code", "c": "72B-conv", "d": "72B-code"}
RATE_PER_GPU = {"72B-conv": 1.1, "72B-code": 0.7}  # requests a second that one GPU serves with few refusals
GPUS, LOAD_S, HOUR_S, LOOK_S = 8, 180, 3600, 10
PEAK = (2.5, 6, 6, 6, 6, 2.5) + (0.5,) * 18  # In GPUs, by the hour
MOVING = {name: PEAK[-6 * turn :] + PEAK[: -6 * turn] for turn, name in enumerate(MODELS)}
STEADY = {name: (gpus,) * 3 for name, gpus in zip(MODELS, (1.8, 2, 2.4, 2.8), strict=True)}
LOPSIDED = {name: (gpus,) * 3 for name, gpus in zip(MODELS, (1.2, 1.8, 2.2, 3), strict=True)}
SLA = Sla()


@dataclass
class Tally:
    sent: int = 0
    refused: int = 0
    standard: int = 0
    late: int = 0
    off_pace: int = 0
    good_tokens: int = 0
    moves: list[tuple[float, str, str]] = field(default_factory=list)

    def add(self, sample: Sample) -> None:
        self.sent += 1
        self.refused += sample.status is SampleStatus.REFUSED
        if sample.status is SampleStatus.SERVED and not sample.flex:
            self.standard += 1
            self.late += sample.ttft_s > SLA.ttft_s
            self.off_pace += not sample.is_on_pace(SLA)
            self.good_tokens += sample.is_good(SLA) * (sample.prompt_tokens + sample.output_tokens)


class Model(Simulation):
    """One model's replicas, which come and go."""

    def __init__(self, scenario: str, asks: Iterator[RequestSpec], tally: Tally) -> None:
        super().__init__([engine_of(scenario, own_flags=True) for _ in range(GPUS // len(MODELS))], SLA)
        self.traffic = ModelTraffic()
        self.leaving: str | None = None
        self._scenario, self._asks, self._next = scenario, asks, next(asks)
        self._names = (f"new-{number}" for number in itertools.count())
        self._began_at, self._tally = self.now, tally

    @property
    def gpus(self) -> int:
        return len(self._engines) - bool(self.leaving)

    def advance(self, to_s: float) -> None:
        while self._next.at < to_s:
            self._at(
                max(self._began_at + self._next.at, self.now), partial(self._submit, Sample(self._next, self._next.at))
            )
            self._next = next(self._asks)
        self._timeline.run_until(self._began_at + to_s)

    def drain_one(self) -> None:
        self.leaving = min(self._engines, key=lambda name: self.admission.fleet.candidates[name].replica.in_flight)
        self._publish()

    def let_go(self) -> bool:
        if is_drained := not self.admission.fleet.candidates[self.leaving].replica.in_flight:
            del self._engines[self.leaving]
            self.leaving = None
            self._publish()
        return is_drained

    def add_one(self) -> None:
        self._engines[next(self._names)] = engine_of(self._scenario, own_flags=True)
        self._publish()

    def _publish(self) -> None:
        self.admission.configure(SLA, self.replica_specs(draining=self.leaving))

    def _end(self, sample, ticket, result) -> None:
        super()._end(sample, ticket, result)
        if ticket.terms.lane is not Lane.NONE:
            self._tally.add(sample)
            span = self.traffic.current(self.now - self._began_at)
            span.work_s += ticket.work_s * bool(result)
            span.refused_work_s += ticket.work_s * (not result)


def rebalanced(demand: dict[str, Sequence[float]], folder: Path) -> Tally:
    """The real admission code and the real advice, from an even split. One GPU moves at a time."""
    tally, cooldown, capacities = Tally(), Cooldown(), defaultdict(lambda: None)
    models = {name: Model(scenario, _arrivals(name, demand[name], folder), tally) for name, scenario in MODELS.items()}
    donor = recipient = None
    loaded_at = math.inf
    for now in range(LOOK_S, HOUR_S * len(demand["a"]) + 1, LOOK_S):
        for model in models.values():
            model.advance(now)
        window_s = cooldown.window_s([model.gpus for model in models.values()], now)
        if donor and donor.let_go():
            donor, loaded_at = None, now + LOAD_S
        elif now >= loaded_at:
            recipient.add_one()
            recipient, loaded_at = None, math.inf
        elif not recipient and window_s >= Cooldown.LEAST_S:
            demands = []
            for name, model in models.items():
                recent = model.traffic.recent(now, window_s)
                rates = recent.work_s / window_s, recent.refused_work_s / window_s
                demands.append(ModelDemand(name, model.gpus, 1, math.inf, *rates, 0, None, LOAD_S, capacities[name]))
                capacities[name] = demands[-1].seen_capacity
            for away, to in cooldown.confirmed(best_moves(demands), now)[:1]:
                donor, recipient = models[away.name], models[to.name]
                donor.drain_one()
                tally.moves.append((now / HOUR_S, away.name, to.name))
    return tally


def held(scenario: str, gpus: int, demand: float, folder: Path) -> float:
    """Good tokens a second of a fixed number of GPUs, under one hour's demand."""
    rates = {Caller("all"): demand * RATE_PER_GPU[scenario] / gpus}
    return Contest(scenario, gpus, rates).outcome(folder)[0][0].good_tokens_per_s


def best_fixed(rates: dict[tuple[str, int, float], float]) -> tuple[float, tuple[int, ...]]:
    def good_tokens(split: tuple[int, ...]) -> float:
        return HOUR_S * sum(
            rates[MODELS[name], gpus, it] for name, gpus in zip(MODELS, split, strict=True) for it in MOVING[name]
        )

    splits = (each for each in itertools.product(range(1, 6), repeat=len(MODELS)) if sum(each) == GPUS)
    return max((good_tokens(split), split) for split in splits)


def _arrivals(name: str, demand: Sequence[float], folder: Path) -> Iterator[RequestSpec]:
    rng, at, scenario = random.Random(name), 0.0, MODELS[name]
    shapes = shapes_of(scenario, folder)
    for ask in itertools.cycle(rng.sample(shapes, len(shapes))):
        at += rng.expovariate(demand[int(at // HOUR_S) % len(demand)] * RATE_PER_GPU[scenario])
        yield replace(ask, at=at)
