"""Counts the bytes that requests hold in the router, so that each kind of memory can be limited."""


class Budget:
    """The bytes of one kind that all requests hold."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.elsewhere_bytes = 0  # what the other workers held at their last pulses


class Claim:
    """One holder's part of a budget."""

    def __init__(self, budget: Budget) -> None:
        self.size = 0
        self._budget = budget

    def add(self, count: int) -> int:
        """Claims more bytes, and returns how many all holders now have."""
        self.size += count
        self._budget.held_bytes += count
        return self._budget.held_bytes + self._budget.elsewhere_bytes

    def release(self) -> None:
        self._budget.held_bytes -= self.size
        self.size = 0
