"""The rebalancing policy: decides when a GPU would earn more if it moved from a donor model to a recipient.

Demand is counted in work, which is the replica time that requests take, as admission estimates it. A second of work
is worth the revenue that the model earns with it. Unless both models have a price, all GPU seconds are worth the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

# Demand is assumed to last this long, or for three load times if that is longer. A move must pay off within that time.
HORIZON_S = 1800.0
MARGIN = 1.5  # A gain must exceed the loss by this factor, so that noise moves nothing.
LEAST_GAIN = 0.1  # A move must gain at least this share of one replica's capacity.
USUAL_CAPACITY = 0.8  # The work that a replica is assumed to do in a second, until it has been seen full.
LEAST_CAPACITY = 0.3  # A replica that refuses requests while doing less work has met a burst, and is not full.
FULL_AT = 0.01  # A model that refuses this share of its work counts as full.
SURELY_FULL_AT = 0.1  # Above this share, the work that the model serves is remembered as its capacity.
SHARPNESS = 6  # How sharply the work served levels off as demand reaches capacity.


@dataclass(frozen=True)
class ModelDemand:
    """One model's recent demand. `served`, `refused`, `tokens` and `usd` are rates per second."""

    name: str
    replicas: int
    min_replicas: int
    max_replicas: float
    served: float
    refused: float
    tokens: float  # Output tokens.
    usd: float | None
    load_s: float
    capacity: float | None = None  # The work of one replica when the model was last seen full.
    size: int = 1  # The GPUs of one replica.

    @property
    def seen_capacity(self) -> float | None:
        is_full = self._refuses(SURELY_FULL_AT) and self.served >= LEAST_CAPACITY * self.replicas
        return self.served / self.replicas if is_full else self.capacity

    @property
    def busy(self) -> float:
        return self.served / (self.replicas * self._capacity) if self.replicas else 0

    @property
    def surplus(self) -> int:
        """The replicas that the model could give up."""
        return self.replicas - max(self.min_replicas, 1)

    def gain(self, more: int = 1) -> float:
        """Returns the work that this model would gain with more replicas, as far as max_gpus allows them."""
        if not 0 < self.replicas < self.max_replicas:
            return 0
        grown = min(self.replicas + more, self.max_replicas)
        return min(self._carried(grown) - self._carried(self.replicas), self.refused)

    def loss(self, fewer: int = 1) -> float:
        """Returns the work that this model would lose if it gave up some replicas."""
        return self._carried(self.replicas) - self._carried(self.replicas - fewer)

    def yields(self, work: float, rate: float | None) -> float:
        """Converts work into tokens or dollars, given the model's present rate of either."""
        return work * rate / self.served if rate and self.served else 0

    @property
    def _capacity(self) -> float:
        now = self.served / self.replicas
        return max(now, LEAST_CAPACITY if self._refuses(FULL_AT) else self.capacity or USUAL_CAPACITY)

    def _refuses(self, share: float) -> bool:
        return bool(self.replicas and self.served) and self.refused > share * (self.served + self.refused)

    def _carried(self, replicas: float) -> float:
        demand = self.served + self.refused
        if not (demand and replicas):
            return 0
        return float(demand / (1 + (demand / (replicas * self._capacity)) ** SHARPNESS) ** (1 / SHARPNESS))


def best_moves(demands: Sequence[ModelDemand]) -> list[tuple[ModelDemand, ModelDemand]]:
    """Returns the pairs of a donor and a recipient for which a move of whole replicas would pay, best first."""
    profits = {}
    for donor, recipient in permutations(demands, 2):
        given, taken = math.ceil(recipient.size / donor.size), max(donor.size // recipient.size, 1)
        if donor.surplus >= given and (work := recipient.gain(taken)) >= LEAST_GAIN * USUAL_CAPACITY:
            loss, gain = donor.loss(given), work * (1 - recipient.load_s / max(HORIZON_S, 3 * recipient.load_s))
            if donor.usd is not None and recipient.usd:
                loss, gain = donor.yields(loss, donor.usd), recipient.yields(gain, recipient.usd)
            else:
                loss, gain = loss * donor.size, gain * recipient.size
            if gain > MARGIN * loss:
                profits[donor, recipient] = work * recipient.size * (1 - loss / gain)
    return sorted(profits, key=lambda pair: (-profits[pair], pair[0].busy))


def best_recipient(demands: Sequence[ModelDemand]) -> ModelDemand | None:
    """Returns the model that would gain most from each further GPU."""
    recipients = [each for each in demands if each.gain()]
    by_usd = all(each.usd for each in recipients)
    return max(recipients, key=lambda it: it.yields(it.gain(), it.usd) / it.size if by_usd else it.gain(), default=None)


def cheapest_donors(demands: Sequence[ModelDemand]) -> list[ModelDemand]:
    return sorted((each for each in demands if each.surplus > 0), key=lambda each: each.loss() * each.size)


class Cooldown:
    """Delays moves: figures from before the last change of replicas do not count, and advice must last a while."""

    LEAST_S, MOST_S = 60.0, 300.0
    CONFIRM_S = 120.0

    def __init__(self) -> None:
        self._gpus: object = None
        self._changed_at = -math.inf
        self._advised_since: dict[tuple[str, str], float] = {}

    def window_s(self, gpus: object, now: float) -> float:
        if gpus != self._gpus:
            self._gpus, self._changed_at, self._advised_since = gpus, now, {}
        return min(now - self._changed_at, self.MOST_S)

    def confirmed(
        self, moves: list[tuple[ModelDemand, ModelDemand]], now: float
    ) -> list[tuple[ModelDemand, ModelDemand]]:
        """Returns the moves that have been advised without a break for CONFIRM_S."""
        pairs = [(donor.name, recipient.name) for donor, recipient in moves]
        since = self._advised_since = {pair: self._advised_since.get(pair, now) for pair in pairs}
        return [move for move, pair in zip(moves, pairs, strict=True) if now >= since[pair] + self.CONFIRM_S]
