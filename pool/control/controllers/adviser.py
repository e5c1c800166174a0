"""Puts a running pool's figures to `advice`, and finds the cards for the moves that it gives."""

import math
from collections.abc import Iterator

from pool.control.operations.messages import Advice, Gain, ModelUtilization
from pool.control.reconciler import Card
from pool.control.state import Fleet
from pool.scheduling import rebalance
from pool.scheduling.rebalance import Cooldown, ModelDemand
from pool.telemetry.traffic import SPAN_S, Traffic, share

UNKNOWN_LOAD_S = 180.0
DAY_S = 86_400

Trade = tuple[ModelDemand, ModelDemand]  # the giver and the taker


class Adviser:
    def __init__(self, fleet: Fleet, traffic: Traffic) -> None:
        self.load_s: dict[str, float] = {}
        self._fleet = fleet
        self._traffic = traffic
        self._patience = Cooldown()
        self._capacities: dict[str, float | None] = {}

    def observe(self, now: float) -> None:
        self._window_s(now)
        self.load_s |= {card.model: card.load_s for card in self._fleet.cards.values() if card.model and card.is_ready}

    def forget(self) -> None:
        self._capacities = {}

    def advise(self, now: float) -> Advice:
        positions, waiting = self.positions(now), next(iter(self._fleet.shortfalls()), None)
        models = [
            ModelUtilization(
                it.name,
                it.cards,
                round(it.busy, 3),
                share(it.refused, it.served + it.refused) or 0,
                self.load_s.get(it.name),
            )
            for it in positions
        ]
        recipients = [it for it in positions if not self._fleet.lack_of_room_for(it.name)]
        recipient = next((it for it in recipients if it.name == waiting), None) or rebalance.best_recipient(recipients)
        moves = (_gain(to, away, card.gpu.id) for away, to, card in self._with_cards(self._trades(positions)))
        is_on = self._fleet.catalog.pool.rebalance
        return Advice(
            round(self._window_s(now)), is_on, models, next(moves, None), _gain(recipient) if recipient else None
        )

    def confirmed_moves(self, now: float) -> Iterator[tuple[ModelDemand, ModelDemand, Card]]:
        trades = self._trades(self.positions(now)) if self._window_s(now) >= Cooldown.LEAST_S else []
        return self._with_cards(self._patience.confirmed(trades, now))

    def cards_of(self, donor: str, recipient: str) -> list[Card]:
        """The giver's ready cards that could hold the taker, the quickest to drain first."""
        fleet = self._fleet
        cards = (card for card in fleet.members() if card.model == donor and card.is_ready)
        return sorted((card for card in cards if fleet.may_take(recipient, card)), key=lambda card: card.in_flight)

    def positions(self, now: float) -> list[ModelDemand]:
        ready, window_s, positions = self._fleet.ready_replicas(), max(self._window_s(now), SPAN_S), []
        for name, model in self._fleet.catalog.managed.items():
            recent = self._traffic.models[name].recent(now, window_s)
            it = ModelDemand(
                name,
                ready[name],
                model.min_gpus,
                model.max_gpus or math.inf,
                served=recent.work_s / window_s,
                refused=recent.refused_work_s / window_s,
                tokens=recent.output_tokens / window_s,
                usd=recent.cost_nano / 1e9 / window_s if model.price else None,
                load_s=self.load_s.get(name, UNKNOWN_LOAD_S),
                capacity=self._capacities.get(name),
            )
            positions.append(it)
            if window_s >= Cooldown.LEAST_S:
                self._capacities[name] = it.seen_capacity
        return positions

    def _window_s(self, now: float) -> float:
        ready = {card.deployment.ready_at for card in self._fleet.cards.values() if card.deployment and card.is_ready}
        return self._patience.window_s(ready, now)

    def _trades(self, positions: list[ModelDemand]) -> list[Trade]:
        counts = self._fleet.card_counts()
        return rebalance.best_moves([each for each in positions if each.cards == counts[each.name]])

    def _with_cards(self, trades: list[Trade]) -> Iterator[tuple[ModelDemand, ModelDemand, Card]]:
        return (
            (donor, recipient, card)
            for donor, recipient in trades
            for card in self.cards_of(donor.name, recipient.name)
        )


def _gain(recipient: ModelDemand, donor: ModelDemand | None = None, gpu_id: str | None = None) -> Gain:
    sides = [(recipient, recipient.gain), *([(donor, -donor.loss)] if donor else [])]
    is_priced = all(side.usd is not None for side, _ in sides)
    usd_per_day = round(DAY_S * sum(side.yields(work, side.usd) for side, work in sides), 2) if is_priced else None
    tokens = [round(side.yields(abs(work), side.tokens), 1) for side, work in sides]
    return Gain(recipient.name, tokens[0], usd_per_day, gpu_id, donor.name if donor else None, sum(tokens[1:]))
