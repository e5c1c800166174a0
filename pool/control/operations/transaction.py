"""One command's work on the fleet. Each step leaves a way back, and nothing is stored until all have gone well."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from pool.control.operations.messages import Care
from pool.control.preflight import Inspector
from pool.control.reconciler import Card, Standing
from pool.control.state import STEP_S, Fleet
from pool.domain.engine_spec import EngineSpec
from pool.errors import PoolError
from pool.scheduling.rollout import Planner, Step

OnProgress = Callable[[str, str], None]  # the subject, and what is new of it


class Change:
    def __init__(self, fleet: Fleet, inspector: Inspector, care: Care, say: OnProgress) -> None:
        self.fleet = fleet
        self.inspector = inspector
        self.care = care
        self.say = say
        self.needed = set(fleet.catalog.managed)  # the models that must stay up
        self._failed_check = False
        self._checked: set[Card] = set()
        self._touched: set[Card] = set()
        self._ways_back: list[Callable[[], Awaitable[None] | None]] = []
        self._lost: set[str] = set()  # models with a replica that undoing could not bring back

    def planner(self) -> Planner:
        return Planner(self.fleet.cards.values(), self.needed, self.fleet.lack_of_room)

    def require_consent(self, steps: Iterable[Step], others: Iterable[str] = ()) -> None:
        if not self.care.force and (outages := [*(describe_outage(step) for step in steps if step.outage), *others]):
            cure = "Give the model a second card first (`pool add-gpu --model NAME`), or accept that with --force."
            raise PoolError("\n".join([*outages, cure]))

    def require_room(self, steps: list[Step]) -> None:
        """For the KV tiers, at the end and after each step."""
        for count in range(len(steps), 0, -1):
            if problems := self.fleet.lack_of_room({step.card: step.recipe for step in steps[:count]}):
                meanwhile = ["That is only while the change is under way. Make it in parts, or with the pool down."]
                raise PoolError("\n".join(problems + meanwhile * (count < len(steps))))

    async def take(self, steps: list[Step]) -> None:
        self.require_consent(steps)
        self.require_room(steps)
        for step in steps:
            if step.recipe:
                await self.fetch(step.recipe)  # before any card is drained for it
        for step in steps:
            await self._take(step)

    async def check(self, card: Card) -> None:
        try:
            await self.inspector.admit(card, partial(self.say, card.gpu.id))
        finally:
            self._failed_check = bool(card.quarantine)
        self._checked.add(card)
        if cause := card.quarantine:
            card.quarantine, self._failed_check = "", False
            self.on_undo(lambda: setattr(card, "quarantine", card.quarantine or cause))

    async def fetch(self, recipe: EngineSpec) -> None:
        downloader = self.fleet.downloader
        if not await downloader.fetch_with_progress(recipe.weights, partial(self.say, recipe.model)):
            raise PoolError(f"The download of {recipe.source} failed: {downloader.failure(recipe.weights)}")

    def set_standing(self, card: Card, standing: Standing) -> None:
        self._touched.add(card)
        self.on_undo(partial(setattr, card, "standing", card.standing))
        card.standing = standing

    def on_undo(self, way_back: Callable[[], Awaitable[None] | None]) -> None:
        self._ways_back.append(way_back)

    def commit(self) -> None:
        if self._touched:
            self.fleet.store(self._touched)
        self._touched, self._ways_back = set(), []

    async def undo(self) -> str:
        """Backwards, so the stand-ins that kept a model up on the way out keep it up on the way back."""
        if not self._ways_back:
            return ""
        self.say("", "Undoing the steps so far.")
        while self._ways_back:
            if waiting := self._ways_back.pop()():
                await waiting
        if self._lost:
            return f"A replica of {', '.join(sorted(self._lost))} did not come back. `pool status` says why."
        return "The other cards are as they were." if self._failed_check else "The pool is as it was."

    async def _take(self, step: Step) -> None:
        card, recipe, before = step.card, step.recipe, step.card.recipe
        if recipe and card.standing is not Standing.MEMBER and card not in self._checked:
            await self.check(card)
        is_last = card.is_ready and self.fleet.ready_replicas()[card.model] == 1
        if is_last and card.model in self.needed and not (step.outage or self.care.force):
            raise PoolError(f"{card.gpu.id} has become the only ready replica of {card.model}. See `pool status`.")
        self._touched.add(card)
        self.on_undo(partial(self._restore, card, before, wait=card.is_ready or before is None))
        await self._put(card, recipe, afresh=True)

    async def _put(self, card: Card, recipe: EngineSpec | None, afresh: bool = False) -> None:
        gpu_id = card.gpu.id
        if recipe and card.quarantine:
            raise PoolError(f"{gpu_id} is quarantined: {card.quarantine}.")
        card.assign(recipe, time.monotonic() + self.care.drain_s, afresh)
        while not (card.is_ready if recipe else card.is_empty):
            if card.recipe is not recipe:
                raise PoolError(f"{gpu_id} dropped out: {card.quarantine or 'it has left the host'}.")
            if card.failure:
                raise PoolError(f"{card.model} failed to start on {gpu_id} (`pool logs {gpu_id}`): {card.cause}")
            self.say(f"{gpu_id}  {card.model}", card.detail)
            await asyncio.sleep(STEP_S / 2)
        await self.fleet.published()
        self.say(f"{gpu_id}  {recipe.model}" if recipe else gpu_id, card.state)

    async def _restore(self, card: Card, recipe: EngineSpec | None, wait: bool) -> None:
        if card.is_ready and card.model in self._lost and self.fleet.ready_replicas()[card.model] == 1:
            self.say(card.gpu.id, f"keeps serving {card.model}, since no other card does")
        elif wait:
            try:
                await self._put(card, recipe)
            except PoolError as error:
                self._lost.update([recipe.model] if recipe else [])
                self.say("", str(error))
        elif not card.quarantine:
            card.assign(recipe, time.monotonic() + self.care.drain_s)


def describe_outage(step: Step) -> str:
    model = step.card.model
    how_long = "while it loads again" if step.recipe and step.recipe.model == model else "until it gets another card"
    why = "no free card can stand in"
    if step.card.recipe and step.card.recipe.tiers:
        why += ", or the host has no room for its KV tiers"
    return (
        f"{step.card.gpu.id} is the only ready replica of {model}, and {why}, so {model} would answer 503 {how_long}."
    )
