"""Estimates a prompt's token count. The router has no tokenizer, so it learns from the usage that engines report."""

import operator
from collections.abc import Hashable

from router.admission import tuning
from router.admission.estimate.regression import Regression
from router.admission.estimate.text import Text

PRIOR = Text(8, 0.2, 0.4, 0.6, 0.6, 1, 1000, 1)


class TokenCounter:
    def __init__(self) -> None:
        self.regression = Regression(PRIOR, prior_spread=1, memory=0.998)
        self._factors: dict[Hashable, float] = {}  # each caller's correction to the shared estimate

    def estimate(self, text: Text, caller: Hashable = None) -> float:
        return 1 + self._factors.get(caller, 1) * sum(map(operator.mul, text, self.regression.coefficients), 0.0)

    def observe(self, text: Text, tokens: int, caller: Hashable = None) -> None:
        if caller and max(usual := self.estimate(text), tokens) > tuning.MIN_INFORMATIVE_TOKENS:
            # The factor rises quickly and falls slowly, because an underestimate hurts the other callers.
            factor, seen = self._factors.get(caller, 1), min(tokens / usual, 4)
            self._factors[caller] = factor + (seen - factor) * (0.5 if seen > factor else 0.1)
            if tokens < tuning.LEAST_PLAUSIBLE * sum(map(operator.mul, text, PRIOR)):
                return
        if not self.regression.is_full:
            # The noise scales with the larger of count and estimate, so that one odd prompt cannot move the fit far.
            self.regression.add(text, tokens, 0.1 * max(tokens, self.estimate(text)) + 10)
