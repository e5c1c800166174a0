"""What a key may still spend, by the control plane's own figures. Those are exact, and cost a round trip."""

import math
from typing import NamedTuple, Self

from router import errors
from router.protocol import KeySpec
from router.questions import SpendingOf, Spent
from router.state import WorkerState


class Funds(NamedTuple):
    key: KeySpec
    spent: Spent

    @classmethod
    async def of(cls, state: WorkerState, key: KeySpec) -> Self:
        return cls(key, await state.control.ask(key.digest, SpendingOf(key.name), Spent, "ledger"))

    @property
    def budget_left_nano(self) -> int | None:
        return None if self.key.budget_nano is None else self.key.budget_nano - self.spent.month_nano

    @property
    def left_nano(self) -> float:
        return min(
            (it for it in (self.spent.credit_left_nano, self.budget_left_nano) if it is not None), default=math.inf
        )

    def require_some(self, state: WorkerState) -> None:
        if self.spent.credit_left_nano is not None and self.spent.credit_left_nano <= 0:
            raise errors.out_of_credit()
        if self.left_nano <= 0:
            raise errors.over_budget(self.key.budget_nano or 0, state.auth.access.month_ends_at, state.date())
