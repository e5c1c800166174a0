"""The order of a change's steps, with a stand-in wherever a model would lose its only replica."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from pool.control.reconciler import Card, Standing
from pool.domain.engine_spec import EngineSpec

Planned = Mapping[Card, EngineSpec | None]


class Step(NamedTuple):
    card: Card
    recipe: EngineSpec | None  # the one that it has already: a restart
    outage: bool = False  # its model has no replica meanwhile, or from then on


class Planner:
    """Follows which cards would be ready, and which free, after the steps so far."""

    def __init__(
        self, cards: Iterable[Card], needed: Collection[str], lack_of_room: Callable[[Planned], object]
    ) -> None:
        cards = list(cards)
        self._needed = needed  # the models that must stay up
        self._lack_of_room = lack_of_room
        self._planned: dict[Card, EngineSpec | None] = {}
        self._ready = {card: card.recipe for card in cards if card.is_ready and card.recipe}
        self._free = sorted((card for card in cards if card.is_free), key=lambda card: card.standing.value)

    def plan(self, card: Card, recipe: EngineSpec | None) -> list[Step]:
        self._free = [each for each in self._free if each is not card]
        old = self._ready.get(card)
        counts = Counter(each.model for each in self._ready.values())
        if old is None or old.model not in self._needed or counts[old.model] > 1:
            return [self._step(card, recipe)]
        step = Step(card, recipe)
        if recipe and recipe.model == old.model:
            # The card keeps its model, so even a removed card can be borrowed. It also tries the new recipe first.
            if spare := next((each for each in self._free if self._can_hold(each, recipe, step)), None):
                return [Step(spare, recipe), self._step(card, recipe), Step(spare, None)]
        else:
            spares = (each for each in self._free if each.standing is not Standing.REMOVED)
            if spare := next((each for each in spares if self._can_hold(each, old, step)), None):
                return [*self.plan(spare, old), self._step(card, recipe)]
        return [self._step(card, recipe)._replace(outage=True)]

    def _can_hold(self, spare: Card, recipe: EngineSpec, step: Step) -> bool:
        """Both before the step and after it."""
        before = self._planned | {spare: recipe}
        after = before | {step.card: step.recipe}
        return not (recipe.fit_error(spare.gpu) or self._lack_of_room(before) or self._lack_of_room(after))

    def _step(self, card: Card, recipe: EngineSpec | None) -> Step:
        self._planned[card] = recipe
        self._ready.pop(card, None)
        if recipe:
            self._ready[card] = recipe
        return Step(card, recipe)
