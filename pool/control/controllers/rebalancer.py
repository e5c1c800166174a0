"""The pool's own moves: to a model that is called, back when it is idle, and to where a card earns more."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from pool.control.controllers.adviser import Adviser
from pool.control.operations.messages import Done, Failed
from pool.control.operations.queue import CALLED_OFF, Desk
from pool.control.operations.transaction import Change
from pool.control.reconciler import Card
from pool.control.state import Fleet
from pool.domain.engine_spec import EngineSpec
from pool.errors import PoolError
from pool.scheduling.placement import by_need
from pool.scheduling.rebalance import cheapest_donors
from pool.scheduling.rollout import Step
from pool.telemetry.traffic import Traffic

LOOK_S = 0.5
MEASURE_EVERY = 60  # looks
CALLED_S = 15.0  # for which a call keeps asking for a card
LEAST_HOLD_S = 5.0
FIRST_PAUSE_S, MAX_PAUSE_S = 60.0, 3600.0

log = logging.getLogger(__name__)


class _Move(NamedTuple):
    card: Card
    model: str
    why: str


class Balancer:
    def __init__(self, fleet: Fleet, desk: Desk, traffic: Traffic) -> None:
        self.adviser = Adviser(fleet, traffic)
        self._fleet = fleet
        self._desk = desk
        self._traffic = traffic
        self._used_at: dict[str, float] = {}
        self._failures: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}
        self._downloads: dict[str, asyncio.Task[None]] = {}
        self._lineup = fleet.lineup

    async def run(self) -> None:
        for looks in itertools.count():
            await asyncio.sleep(LOOK_S)
            if not (looks % MEASURE_EVERY or self._desk.turn.locked()):
                await self._fleet.measure_room()
            self._observe(now := time.monotonic())
            if not self._desk.turn.locked() and (move := next(self._moves(now), None)):
                await self._make(move)

    def _observe(self, now: float) -> None:
        fleet = self._fleet
        if self._lineup is not fleet.lineup:  # `pool apply` may have changed any model
            self._lineup, self._paused_until, self._failures = fleet.lineup, {}, Counter()
            self.adviser.forget()
        self.adviser.observe(now)
        fleet.on_hold = {name: why for name, why in fleet.on_hold.items() if now < self._paused_until.get(name, 0)}
        busy = {card.model for card in fleet.cards.values() if card.in_flight}
        self._used_at = {
            name: now if name in busy else max(self._used_at.get(name, now), self._called_at(name))
            for name in filter(None, fleet.ready_replicas())
        }

    def _moves(self, now: float) -> Iterator[_Move]:
        moves = [*self._on_call(now), *self._when_idle(now), *self._for_profit(now)]
        return (move for move in moves if move.model not in self._fleet.on_hold and move.model not in self._downloads)

    def _on_call(self, now: float) -> Iterator[_Move]:
        fleet, counts = self._fleet, self._fleet.card_counts()
        for name in fleet.catalog.on_demand:
            if not counts[name] and now < self._called_at(name) + CALLED_S:
                yield from (_Move(card, name, "it was called") for card in self._to_spare(name, now))

    def _to_spare(self, recipient: str, now: float) -> Iterator[Card]:
        """An idle model keeps its card for as long as its load took, or two of them would do nothing but load."""
        fleet, adviser = self._fleet, self.adviser
        yield from (card for card in fleet.members() if card.is_free and fleet.may_take(recipient, card))
        for name, idle_s in sorted(self._idle_s(now).items(), key=lambda each: -each[1]):
            if idle_s >= min(max(adviser.load_s.get(name, 0), LEAST_HOLD_S), fleet.catalog.pool.idle_s):
                yield from adviser.cards_of(name, recipient)
        for donor in cheapest_donors(adviser.positions(now)):
            yield from adviser.cards_of(donor.name, recipient)

    def _when_idle(self, now: float) -> Iterator[_Move]:
        """A card that no other model can use stays as it is, ready for the next call."""
        fleet = self._fleet
        for name in [name for name, idle_s in self._idle_s(now).items() if idle_s >= fleet.catalog.pool.idle_s]:
            steady = {each: it for each, it in fleet.catalog.managed.items() if it.min_gpus}
            refusals = {each: self._traffic.models[each].recent(now).refused for each in steady}
            for recipient in by_need(steady, fleet.card_counts(), refusals):
                if recipient not in fleet.lineup.refusals:
                    yield from (
                        _Move(card, recipient, f"{name} is idle") for card in self.adviser.cards_of(name, recipient)
                    )

    def _for_profit(self, now: float) -> Iterator[_Move]:
        if self._fleet.catalog.pool.rebalance:
            for donor, recipient, card in self.adviser.confirmed_moves(now):
                yield _Move(card, recipient.name, f"it refuses requests, and {donor.name} is {donor.busy:.0%} busy")

    def _called_at(self, name: str) -> float:
        return self._traffic.models[name].called_at

    def _idle_s(self, now: float) -> dict[str, float]:
        return {name: now - self._used_at[name] for name in self._fleet.catalog.on_demand if name in self._used_at}

    async def _make(self, move: _Move) -> None:
        name, gpu_id = move.model, move.card.gpu.id
        try:
            recipe = await asyncio.to_thread(self._lineup.recipe, name, move.card.gpu)
        except PoolError as error:
            return self._hold(name, str(error))
        if self._fleet.downloader.path(recipe.weights) is None:  # the choice is made afresh once it is here
            self._downloads[name] = asyncio.create_task(self._download(recipe))
            return
        log.info("%s goes to %s, because %s.", gpu_id, name, move.why)
        reply = await self._desk.run_own(f"the move of {gpu_id} to {name}", partial(self._hand_over, move, recipe))
        if not isinstance(reply, Failed):
            del self._failures[name]
        elif reply.message.startswith(CALLED_OFF):
            log.info("The move of %s to %s gave way to another change.", gpu_id, name)
        else:
            self._hold(name, reply.message.splitlines()[0])

    async def _download(self, recipe: EngineSpec) -> None:
        log.info("Downloading %s.", recipe.source)
        if not await self._fleet.downloader.fetch(recipe.weights):
            self._hold(recipe.model, f"Its download failed: {self._fleet.downloader.failure(recipe.weights)}")
        del self._downloads[recipe.model]

    async def _hand_over(self, move: _Move, recipe: EngineSpec, change: Change) -> Done:
        fleet = self._fleet
        if fleet.lineup.is_current(recipe) and move.card in fleet.members():  # a command may have come first
            change.needed -= set(fleet.catalog.on_demand)
            await change.take([Step(move.card, recipe)])
        return Done("")

    def _hold(self, name: str, cause: str) -> None:
        pause_s = min(FIRST_PAUSE_S * 2 ** min(self._failures[name], 10), MAX_PAUSE_S)
        self._failures[name] += 1
        self._paused_until[name] = time.monotonic() + pause_s
        self._fleet.on_hold[name] = f"it got no card, and may try again after {pause_s:.0f} s: {cause.rstrip('.')}"
        log.warning("%s: %s.", name, self._fleet.on_hold[name])
