"""Feeds a running pool's figures to the rebalancing policy, and finds the GPUs for the moves that it advises."""

import math
from collections.abc import Iterator

from pool.domain.advice import Advice, Gain, ModelUtilization
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.scheduling import rebalance
from pool.scheduling.rebalance import Cooldown, ModelDemand
from pool.telemetry.traffic import SPAN_S, Traffic, share

UNKNOWN_LOAD_S = 180.0
DAY_S = 86_400

Trade = tuple[ModelDemand, ModelDemand]  # The donor and the recipient.


class Adviser:
    def __init__(self, state: PoolState, traffic: Traffic) -> None:
        self.load_s: dict[str, float] = {}  # How long each model's last load took.
        self.capacities: dict[str, float | None] = {}
        self._state = state
        self._traffic = traffic
        self._cooldown = Cooldown()

    def observe(self, now: float) -> None:
        self._window_s(now)
        self.load_s |= {it.model: (it.ready_at or 0) - it.launched_at for it in self._state.serving()}

    def advise(self, now: float) -> Advice:
        state, demands = self._state, self.demands(now)
        models = [
            ModelUtilization(
                it.name,
                it.gpus,
                round(it.busy, 3),
                share(it.refused, it.served + it.refused) or 0,
                self.load_s.get(it.name),
                self._late_share(it.name, now),
            )
            for it in demands
        ]
        waiting = next(iter(state.desired.shortfalls()), None)
        with_room = [demand for demand in demands if not state.budget_problems_for(demand.name)]
        neediest = next((demand for demand in with_room if demand.name == waiting), None) or rebalance.best_recipient(
            with_room
        )
        moves = (_gain(recipient, donor, gpu.id) for donor, recipient, gpu in self._with_gpus(self._trades(demands)))
        next_gpu = _gain(neediest) if neediest else None
        return Advice(round(self._window_s(now)), state.config.pool.rebalance, models, next(moves, None), next_gpu)

    def confirmed_moves(self, now: float) -> Iterator[tuple[ModelDemand, ModelDemand, Gpu]]:
        trades = self._trades(self.demands(now)) if self._window_s(now) >= Cooldown.LEAST_S else []
        return self._with_gpus(self._cooldown.confirmed(trades, now))

    def donor_gpus(self, donor: str, recipient: str) -> list[Gpu]:
        """Returns the donor's ready GPUs that could hold the recipient, the quickest to drain first."""
        state = self._state
        replicas = sorted(
            (it for it in state.serving() if it.model == donor and not it.is_held), key=lambda it: it.in_flight
        )
        gpus = (state.gpus[gpu] for replica in replicas for gpu in replica.desired.gpus)
        return [gpu for gpu in gpus if gpu in state.available_gpus() and state.may_take(recipient, gpu)]

    def demands(self, now: float) -> list[ModelDemand]:
        ready, window_s, demands = self._state.serving_counts(), max(self._window_s(now), SPAN_S), []
        for name, model in self._state.config.managed.items():
            recent = self._traffic.models[name].recent(now, window_s)
            demand = ModelDemand(
                name,
                ready[name],
                model.min_gpus,
                model.max_gpus or math.inf,
                served=recent.work_s / window_s,
                refused=recent.refused_work_s / window_s,
                tokens=recent.output_tokens / window_s,
                usd=recent.cost_nano / 1e9 / window_s if model.price else None,
                load_s=self.load_s.get(name, UNKNOWN_LOAD_S),
                capacity=self.capacities.get(name),
            )
            demands.append(demand)
            if window_s >= Cooldown.LEAST_S:
                self.capacities[name] = demand.seen_capacity
        return demands

    def _late_share(self, name: str, now: float) -> float:
        recent = self._traffic.models[name].recent(now, max(self._window_s(now), SPAN_S))
        return share(recent.late, recent.judged) or 0

    def _window_s(self, now: float) -> float:
        """Returns how far back the traffic figures count: only since the last change of replicas."""
        return self._cooldown.window_s(
            {(it.desired.id, it.ready_at) for it in self._state.serving() if it.desired.gpus}, now
        )

    def _trades(self, demands: list[ModelDemand]) -> list[Trade]:
        counts = self._state.desired.gpu_counts()
        return rebalance.best_moves([demand for demand in demands if demand.gpus == counts[demand.name]])

    def _with_gpus(self, trades: list[Trade]) -> Iterator[tuple[ModelDemand, ModelDemand, Gpu]]:
        return ((donor, to, gpu) for donor, to in trades for gpu in self.donor_gpus(donor.name, to.name))


def _gain(recipient: ModelDemand, donor: ModelDemand | None = None, gpu: str | None = None) -> Gain:
    sides = [(recipient, recipient.gain), *([(donor, -donor.loss)] if donor else [])]
    is_priced = all(side.usd is not None for side, _ in sides)
    usd_per_day = round(DAY_S * sum(side.yields(work, side.usd) for side, work in sides), 2) if is_priced else None
    tokens = [round(side.yields(abs(work), side.tokens), 1) for side, work in sides]
    return Gain(recipient.name, tokens[0], usd_per_day, gpu, donor.name if donor else None, sum(tokens[1:]))
