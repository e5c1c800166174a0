"""Takes bad cards out of a running pool, and puts a spare one in their place."""

import asyncio
import logging
import time
from collections import deque
from functools import partial

from pool.control.operations.messages import Done, Failed
from pool.control.operations.queue import CALLED_OFF, Desk
from pool.control.operations.transaction import Change
from pool.control.reconciler import Card
from pool.control.state import Fleet
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Errors
from pool.node.preflight.passive import ECC_CURE, MANY_CORRECTED
from pool.scheduling.rollout import Step

WATCH_S = 3.0
ECC_WINDOW_S = 3600.0
MAX_FAILED_STARTS = 3

log = logging.getLogger(__name__)


class EccTrend:
    """One card's counts over the last hour."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Errors]] = deque()

    def alarm(self, errors: Errors, now: float) -> str | None:
        samples = self._samples
        if samples and any(new < old for new, old in zip(errors, samples[-1][1], strict=True)):
            samples.clear()  # the card was reset
        samples.append((now, errors))
        while samples[0][0] < now - ECC_WINDOW_S:
            samples.popleft()
        if errors.uncorrected:
            return f"it has had {errors.uncorrected:,} uncorrectable ECC errors"
        rise = errors.corrected - samples[0][1].corrected
        return f"its corrected ECC errors rose by {rise:,} within an hour" if rise >= MANY_CORRECTED else None


class Healer:
    def __init__(self, fleet: Fleet, desk: Desk) -> None:
        self._fleet = fleet
        self._desk = desk
        self._trends: dict[Card, EccTrend] = {}
        self._retried_elsewhere: set[Card] = set()
        self._wanting: asyncio.Queue[tuple[Card, EngineSpec]] = asyncio.Queue()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_covering())
            while True:
                await self._fleet.rescan()
                await self._watch_ecc()
                self._watch_starts()
                await asyncio.sleep(WATCH_S)

    async def _watch_ecc(self) -> None:
        fleet = self._fleet
        cards = [] if "ecc" in fleet.catalog.pool.skip_checks else [it for it in fleet.cards.values() if it.recipe]
        self._trends = {card: self._trends.get(card) or EccTrend() for card in cards}
        counts = await asyncio.to_thread(lambda: [fleet.host.ecc(card.gpu) for card in cards])
        for card, errors in zip(cards, counts, strict=True):
            recipe = card.recipe
            if recipe and errors and (cause := self._trends[card].alarm(errors, time.monotonic())):
                fleet.quarantine(card, f"{cause}; {ECC_CURE}")
                self._wanting.put_nowait((card, recipe))

    def _watch_starts(self) -> None:
        """Only a start made since the failures began acquits the model: the weights or vLLM may have changed."""
        cards = self._fleet.cards.values()
        failing = {card: card.recipe for card in cards if card.recipe and len(card.failed_starts) >= MAX_FAILED_STARTS}
        self._retried_elsewhere &= failing.keys()
        for card, recipe in failing.items():
            if witness := next(
                (it for it in cards if it.recipe == recipe and it.started_since(card.failed_starts[0])), None
            ):
                cause = f"{recipe.model} fails to start on it, but starts on {witness.gpu.id} ({card.cause})"
                self._fleet.quarantine(card, f"{cause}; see `pool logs {card.gpu.id}`, then reset or replace the card")
            if card not in self._retried_elsewhere:
                self._retried_elsewhere.add(card)
                self._wanting.put_nowait((card, recipe))

    async def _keep_covering(self) -> None:
        while True:
            card, recipe = await self._wanting.get()
            if self._spare_for(recipe) is None:
                continue
            self._desk.interrupt_own_work()
            reply = await self._desk.run_own(f"the replacement of {card.gpu.id}", partial(self._cover, card, recipe))
            if isinstance(reply, Failed) and reply.message.startswith(CALLED_OFF):
                self._wanting.put_nowait((card, recipe))
            elif isinstance(reply, Failed):
                log.warning("No card took the place of %s: %s", card.gpu.id, reply.message)

    def _spare_for(self, recipe: EngineSpec) -> Card | None:
        return next((it for it in self._fleet.members() if it.is_free and not recipe.fit_error(it.gpu)), None)

    async def _cover(self, card: Card, recipe: EngineSpec, change: Change) -> Done:
        """A spare takes the model of a card in quarantine. For one that keeps failing, that is also the test."""
        fleet, spare = self._fleet, self._spare_for(recipe)
        if spare and (card.quarantine or card.failed_starts) and fleet.lineup.is_current(recipe):
            log.info("%s takes the place of %s.", spare.gpu.id, card.gpu.id)
            await change.take([Step(spare, recipe)])
            if card.is_ready:  # it recovered meanwhile
                await change.take([Step(spare, None)])
        return Done("")
