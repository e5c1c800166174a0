"""Non-negative least squares that starts from a guess and forgets old samples."""

from collections.abc import Sequence

import numpy as np

MAX_UNFITTED = 64


class Regression:
    """Each coefficient is believed to be its guess, give or take `doubt` times that.

    The guess is never forgotten. It decides whatever the samples cannot, such as the cost of a second stream when only
    one has ever run, so that the learner does not lock itself out.
    """

    def __init__(self, guess: Sequence[float], doubt: float, memory: float) -> None:
        self.coefficients = list(guess)
        self._unit = np.array(guess, float)  # solving in these units keeps the matrix well conditioned
        self._belief = 1 / doubt**2
        self._memory = memory
        self._moments = np.zeros((len(guess) + 1,) * 2)  # of the features and, last, the outcome
        self._gram = self._belief * np.eye(len(guess))
        self._unfitted: list[tuple[float, ...]] = []

    @property
    def is_full(self) -> bool:
        """It takes no more samples until the next fit."""
        return len(self._unfitted) >= MAX_UNFITTED

    def add(self, features: Sequence[float], outcome: float, noise: float) -> None:
        if not self.is_full:
            self._unfitted.append((*features, outcome, noise))

    def fit(self) -> bool:
        """Whether there was anything new."""
        if not self._unfitted:
            return False
        samples = np.array(self._unfitted)
        rows = samples[:, :-1] * [*self._unit, 1] / samples[:, -1:]
        self._moments = self._memory ** len(rows) * self._moments + rows.T @ rows
        self._unfitted.clear()
        self._solve()
        return True

    def covariance(self) -> list[list[float]]:
        """Of the coefficients' errors."""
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
        gram = self._gram = self._moments[:-1, :-1] + self._belief * np.eye(size)
        target = self._moments[:-1, -1] + self._belief
        free = np.ones(size, bool)
        while True:
            solution = np.zeros(size)
            solution[free] = np.linalg.solve(gram[free][:, free], target[free])
            if solution.min() >= 0:
                break
            free[solution.argmin()] = False
        self.coefficients = (solution * self._unit).tolist()
