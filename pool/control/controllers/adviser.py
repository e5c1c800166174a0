"""Feeds a running pool's figures to the rebalancing policy, and finds the replicas for the moves that it advises."""

from collections.abc import Iterator, Mapping
from itertools import chain

from msgspec.structs import replace

from pool.domain.advice import Advice, Gain, ModelUtilization
from pool.domain.pool_state import PoolState
from pool.scheduling import rebalance
from pool.scheduling.layout import Layout, Need
from pool.scheduling.moves import ProposedMove, donors_with, propose, quickest_to_drain, to_minimum
from pool.scheduling.placement import missing_gpus
from pool.scheduling.rebalance import Cooldown, ModelDemand
from pool.telemetry.traffic import SPAN_S, Span, Traffic, share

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
        waiting = next(iter(state.desired.shortfalls()), None)
        with_room = [demand for demand in demands if not state.budget_problems_for(demand.name)]
        neediest = next((it for it in with_room if it.name == waiting), None) or rebalance.best_recipient(with_room)
        by_name = {demand.name: demand for demand in demands}
        moves = chain((move for move in self._to_minimums() if move.old), self._as_moves(self._trades(demands)))
        return Advice(
            round(self._window_s(now)),
            state.config.pool.rebalance,
            [self._utilization(demand, now) for demand in demands],
            next((_gain_of(move, by_name) for move in moves), None),
            self._next_gpus(neediest) if neediest else None,
        )

    def paying_moves(self, now: float) -> Iterator[ProposedMove]:
        """Yields the moves that would pay by the figures so far, best first."""
        return self._as_moves(self._trades(self.demands(now)))

    def confirmed_moves(self, now: float) -> Iterator[ProposedMove]:
        trades = self._trades(self.demands(now)) if self._window_s(now) >= Cooldown.LEAST_S else []
        return chain(self._to_minimums(), self._as_moves(self._cooldown.confirmed(trades, now)))

    def demands(self, now: float) -> list[ModelDemand]:
        ready, window_s, demands = self._state.serving_counts(), max(self._window_s(now), SPAN_S), []
        for name, model in self._state.config.managed.items():
            recent, family = self._recent(name, now), self._state.config.family(name)
            demand = ModelDemand(
                name,
                ready[name],
                model.min_replicas,
                model.max_replicas,
                served=recent.work_s / window_s,
                refused=recent.refused_work_s / window_s,
                tokens=recent.output_tokens / window_s,
                usd=recent.cost_nano / 1e9 / window_s if any(it.price for it in family.values()) else None,
                load_s=self.load_s.get(name, UNKNOWN_LOAD_S),
                capacity=self.capacities.get(name),
                size=model.gpus_per_replica,
            )
            demands.append(demand)
            if window_s >= Cooldown.LEAST_S:
                self.capacities[name] = demand.seen_capacity
        return demands

    def _to_minimums(self) -> Iterator[ProposedMove]:
        """Yields the moves for the models that are below their min_gpus, as they are after the loss of a GPU."""
        state = self._state
        if state.is_reconciled:
            yield from filter(None, (to_minimum(state, name) for name in state.desired.shortfalls()))

    def _next_gpus(self, recipient: ModelDemand) -> Gain:
        state, name = self._state, recipient.name
        gain = _gain(recipient, 1, {})
        if name in state.desired.shortfalls() and (move := propose(state, name, ())):
            return replace(gain, gpu=move.gpu, gpus=0)
        return replace(gain, gpus=missing_gpus(Layout.of(state), Need(name, recipient.size)))

    def _utilization(self, it: ModelDemand, now: float) -> ModelUtilization:
        config, recent = self._state.config, self._recent(it.name, now)
        return ModelUtilization(
            it.name,
            it.replicas * it.size,
            round(it.busy, 3),
            share(it.refused, it.served + it.refused) or 0,
            self.load_s.get(it.name),
            share(recent.late, recent.judged) or 0,
            it.size,
            config.models[it.name].gpu_share,
            len(config.family(it.name)) - 1,
        )

    def _recent(self, name: str, now: float) -> Span:
        return self._traffic.recent(self._state.config.family(name), now, max(self._window_s(now), SPAN_S))

    def _window_s(self, now: float) -> float:
        """Returns how far back the traffic figures count: only since the last change of replicas."""
        return self._cooldown.window_s(
            {(it.desired.id, it.ready_at) for it in self._state.serving() if it.desired.gpus}, now
        )

    def _trades(self, demands: list[ModelDemand]) -> list[Trade]:
        counts = self._state.desired.gpu_counts()
        return rebalance.best_moves([it for it in demands if it.replicas * it.size == counts[it.name]])

    def _as_moves(self, trades: list[Trade]) -> Iterator[ProposedMove]:
        state = self._state
        for donor, recipient in trades:
            why = f"it refuses requests, and {donor.name} is {donor.busy:.0%} busy"
            for gpu in (replica.gpus[0] for replica in quickest_to_drain(state, donor.name)):
                donors = [replica for replica in donors_with(state, gpu) if replica.model == donor.name]
                if move := propose(state, recipient.name, donors, why, including=gpu):
                    yield move


def _gain_of(move: ProposedMove, demands: Mapping[str, ModelDemand]) -> Gain:
    gain = _gain(demands[move.model], len(move.new), {demands[name]: count for name, count in move.donors.items()})
    return replace(gain, gpu=move.gpu, from_model=next(it.model for it in move.old if move.gpu in it.gpus))


def _gain(recipient: ModelDemand, replicas: int, given_up: Mapping[ModelDemand, int]) -> Gain:
    """Returns what more replicas would gain a model, and what the donors would lose with the replicas they give up."""
    sides = [(recipient, recipient.gain(replicas)), *((donor, -donor.loss(count)) for donor, count in given_up.items())]
    is_priced = all(side.usd is not None for side, _ in sides)
    usd_per_day = round(DAY_S * sum(side.yields(work, side.usd) for side, work in sides), 2) if is_priced else None
    gained, *lost = (round(side.yields(abs(work), side.tokens), 1) for side, work in sides)
    donors = [donor.name for donor in given_up]
    return Gain(recipient.name, gained, usd_per_day, None, None, sum(lost), replicas * recipient.size, replicas, donors)
