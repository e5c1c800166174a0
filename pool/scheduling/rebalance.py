"""Which card would earn more with which model.

Demand is counted in work: the seconds of a replica's time that requests take, as admission reckons them. A second is
worth the model's takings for it. Unless both models have a price, all seconds are worth the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

HORIZON_S = 1800.0  # for which demand is taken to last, so a move must pay for its load within it
MARGIN = 1.5  # by which a gain must exceed the loss, so that noise moves nothing
LEAST_GAIN = 0.1  # of a card
USUAL_CAPACITY = 0.8  # the work that a card does in a second, until it has been seen full
LEAST_CAPACITY = 0.3  # a card that refuses while it does less has met a burst, and is not full
FULL_AT, SURELY_FULL_AT = 0.01, 0.1  # the share of work refused
SHARPNESS = 6  # of the bend from serving all to serving a capacity's worth


@dataclass(frozen=True)
class ModelDemand:
    """One model's recent business. All rates are per second."""

    name: str
    cards: int
    min_cards: int
    max_cards: float
    served: float
    refused: float
    tokens: float  # output
    usd: float | None
    load_s: float
    capacity: float | None = None  # as last seen

    @property
    def seen_capacity(self) -> float | None:
        is_full = self._refuses(SURELY_FULL_AT) and self.served >= LEAST_CAPACITY * self.cards
        return self.served / self.cards if is_full else self.capacity

    @property
    def busy(self) -> float:
        return self.served / (self.cards * self._capacity) if self.cards else 0

    @property
    def gain(self) -> float:
        """The work that one more card would serve."""
        if not 0 < self.cards < self.max_cards:
            return 0
        return min(self._carried(self.cards + 1) - self._carried(self.cards), self.refused)

    @property
    def loss(self) -> float:
        """The same, of one card fewer."""
        return self._carried(self.cards) - self._carried(self.cards - 1)

    @property
    def can_give(self) -> bool:
        return self.cards > max(self.min_cards, 1)

    def yields(self, work: float, rate: float | None) -> float:
        """What that much work brings of tokens or of dollars."""
        return work * rate / self.served if rate and self.served else 0

    @property
    def _capacity(self) -> float:
        now = self.served / self.cards
        return max(now, LEAST_CAPACITY if self._refuses(FULL_AT) else self.capacity or USUAL_CAPACITY)

    def _refuses(self, share: float) -> bool:
        return bool(self.cards and self.served) and self.refused > share * (self.served + self.refused)

    def _carried(self, cards: int) -> float:
        demand = self.served + self.refused
        if not (demand and cards):
            return 0
        return float(demand / (1 + (demand / (cards * self._capacity)) ** SHARPNESS) ** (1 / SHARPNESS))


def best_moves(positions: Sequence[ModelDemand]) -> list[tuple[ModelDemand, ModelDemand]]:
    """The pairs of a giver and a taker that would pay, best first."""
    profits = {}
    for donor, recipient in permutations(positions, 2):
        if donor.can_give and recipient.gain >= LEAST_GAIN * USUAL_CAPACITY:
            loss, gain = donor.loss, recipient.gain * (1 - recipient.load_s / max(HORIZON_S, 3 * recipient.load_s))
            if donor.usd is not None and recipient.usd:
                loss, gain = donor.yields(loss, donor.usd), recipient.yields(gain, recipient.usd)
            if gain > MARGIN * loss:
                profits[donor, recipient] = recipient.gain * (1 - loss / gain)
    return sorted(profits, key=lambda pair: (-profits[pair], pair[0].busy))


def best_recipient(positions: Sequence[ModelDemand]) -> ModelDemand | None:
    """Of the next card."""
    recipients = [each for each in positions if each.gain]
    by_usd = all(each.usd for each in recipients)
    return max(recipients, key=lambda it: it.yields(it.gain, it.usd) if by_usd else it.gain, default=None)


def cheapest_donors(positions: Sequence[ModelDemand]) -> list[ModelDemand]:
    return sorted((each for each in positions if each.can_give), key=lambda each: each.loss)


class Cooldown:
    """When to act: never on figures from before the last change of cards, nor on a moment's advice."""

    LEAST_S, MOST_S = 60.0, 300.0
    CONFIRM_S = 120.0

    def __init__(self) -> None:
        self._cards: object = None
        self._changed_at = -math.inf
        self._advised_since: dict[tuple[str, str], float] = {}

    def window_s(self, cards: object, now: float) -> float:
        if cards != self._cards:
            self._cards, self._changed_at, self._advised_since = cards, now, {}
        return min(now - self._changed_at, self.MOST_S)

    def confirmed(
        self, moves: list[tuple[ModelDemand, ModelDemand]], now: float
    ) -> list[tuple[ModelDemand, ModelDemand]]:
        """Of the moves advised now, those that have been for long enough."""
        pairs = [(donor.name, recipient.name) for donor, recipient in moves]
        since = self._advised_since = {pair: self._advised_since.get(pair, now) for pair in pairs}
        return [move for move, pair in zip(moves, pairs, strict=True) if now >= since[pair] + self.CONFIRM_S]
