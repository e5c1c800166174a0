"""The cost model: how long work takes on a typical replica of one model, learned from measured times.

The time is linear in the six quantities of `Work`. The first three price decode steps and the last three prefills.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from router.admission import tuning
from router.admission.estimate.regression import Regression


class Work(NamedTuple):
    """An amount of engine work. The router can count every field from the requests and their token streams."""

    steps: float = 0  # steps that only decode
    stream_steps: float = 0  # the number of streams, summed over the steps
    context_read: float = 0  # context tokens, summed over all stream steps
    prompts: float = 0
    prompt_tokens: float = 0  # uncached tokens only
    attended_pairs: float = 0  # pairs of a prompt token and an earlier token

    def with_steps(self, steps: float) -> "Work":
        """Returns this work with the same streams making `steps` steps."""
        scale = steps / self.steps
        return Work(steps, scale * self.stream_steps, scale * self.context_read, *self[3:])


# The seconds per unit of work on a large, slow model, so that a cold start errs towards refusing.
PRIOR = Work(0.02, 1e-4, 1e-7, 0.01, 1.6e-4, 2e-9)
SHORTEST_STEP_S = 1e-4


class _LinearCost:
    """The cost `fixed + per_x * x + per_y * y`, with the uncertainty of its three coefficients."""

    def __init__(self, first: int, coefficients: Sequence[float], covariance: list[list[float]]) -> None:
        own = slice(first, first + 3)
        self._unit_s, self._prior = coefficients[own], list(PRIOR)[own]
        self._covariance = [row[own] for row in covariance[own]]

    def likely_s(self, x: float, y: float) -> float:
        fixed, per_x, per_y = self._unit_s
        return fixed + per_x * x + per_y * y

    def at_most_s(self, x: float, y: float) -> float:
        """Returns a cautious estimate: two standard errors high, but capped at the prior if the fit is below that."""
        (a, b, c), (_, d, e), (_, _, f) = self._covariance
        error_s = math.sqrt(max(a + x * (2 * b + d * x) + y * (2 * c + 2 * e * x + f * y), 0))
        likely_s, (fixed, per_x, per_y) = self.likely_s(x, y), self._prior
        return min(likely_s + 2 * error_s, max(likely_s, fixed + per_x * x + per_y * y))


class CostModel:
    step: _LinearCost  # x is the number of streams, y their total context
    prefill: _LinearCost  # x is the uncached tokens, y the attended pairs

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.regression = Regression(PRIOR, prior_spread=2, memory=0.999)
        self.timed_tokens = 0.0
        self.adopt()

    @property
    def trusted(self) -> bool:
        return self.timed_tokens >= tuning.TRUSTED_AFTER_TOKENS

    def seconds(self, work: Sequence[float]) -> float:
        return sum(map(operator.mul, work, self._unit_s), 0.0)

    def prompt_s(self, tokens: float) -> float:
        """Returns the likely prefill time of a prompt with no cached tokens."""
        return self.prefill.likely_s(tokens, tokens**2 / 2)

    def noise_s(self, work: Work, seconds: float) -> float:
        prefill_s = min(self.seconds((0, 0, 0, *work[3:])), seconds)
        return tuning.NOISE * seconds + tuning.PREFILL_NOISE * prefill_s + tuning.NOISE_S

    def observe(self, work: Work, seconds: float, noise_s: float) -> None:
        self.regression.add(work, seconds, noise_s)
        self.timed_tokens += work.prompt_tokens

    def adopt(self) -> None:
        """Starts predicting from the regression's latest fit."""
        step_s, *others = self.regression.coefficients
        self._unit_s, covariance = (max(step_s, SHORTEST_STEP_S), *others), self.regression.covariance()
        self.step, self.prefill = _LinearCost(0, self._unit_s, covariance), _LinearCost(3, self._unit_s, covariance)
