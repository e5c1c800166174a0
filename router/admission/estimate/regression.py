"""Non-negative least squares that starts from a prior and gradually forgets old samples."""

from collections.abc import Sequence

import numpy as np

MAX_UNFITTED = 64


class Regression:
    """A linear fit in which each coefficient's prior has a standard deviation of `prior_spread` times its value.

    The prior is never forgotten. It decides whatever the samples cannot, such as the cost of a second stream when only
    one has ever run. Otherwise admission could refuse the very requests that it needs to learn from.
    """

    def __init__(self, prior: Sequence[float], prior_spread: float, memory: float) -> None:
        self.coefficients = list(prior)
        self._unit = np.array(prior, float)  # solving in these units keeps the matrix well conditioned
        self._prior_weight = 1 / prior_spread**2
        self._memory = memory
        self._moments = np.zeros((len(prior) + 1,) * 2)  # the columns are the features, then the outcome
        self._gram = self._prior_weight * np.eye(len(prior))
        self._unfitted: list[tuple[float, ...]] = []

    @property
    def is_full(self) -> bool:
        """Whether new samples are dropped until the next fit."""
        return len(self._unfitted) >= MAX_UNFITTED

    def add(self, features: Sequence[float], outcome: float, noise: float) -> None:
        if not self.is_full:
            self._unfitted.append((*features, outcome, noise))

    def fit(self) -> bool:
        """Refits the coefficients, and returns whether there were any new samples."""
        if not self._unfitted:
            return False
        samples = np.array(self._unfitted)
        rows = samples[:, :-1] * [*self._unit, 1] / samples[:, -1:]
        self._moments = self._memory ** len(rows) * self._moments + rows.T @ rows
        self._unfitted.clear()
        self._solve()
        return True

    def covariance(self) -> list[list[float]]:
        """Returns the covariance matrix of the coefficients' errors."""
        covariance: list[list[float]] = (np.linalg.inv(self._gram) * np.outer(self._unit, self._unit)).tolist()
        return covariance

    def save(self) -> list[list[float]]:
        moments: list[list[float]] = self._moments.tolist()
        return moments

    def restore(self, moments: list[list[float]]) -> None:
        self._moments = np.array(moments)
        self._solve()

    def _solve(self) -> None:
        size = len(self._unit)
        gram = self._gram = self._moments[:-1, :-1] + self._prior_weight * np.eye(size)
        target = self._moments[:-1, -1] + self._prior_weight
        free = np.ones(size, bool)
        while True:
            solution = np.zeros(size)
            solution[free] = np.linalg.solve(gram[free][:, free], target[free])
            if solution.min() >= 0:
                break
            free[solution.argmin()] = False
        self.coefficients = (solution * self._unit).tolist()
