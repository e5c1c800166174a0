"""Keeps one key's batches within its budget and its credit.

Each try of a line reserves the most that the line can cost. The real cost then stays reserved until the result
is stored.
"""

from router.batches.objects import Line
from router.funds import Funds
from router.protocol import KeySpec, Price, Usage
from router.state import WorkerState


def most_cost_nano(line: Line, price: Price | None) -> int:
    usage = Usage(line.most_prompt_tokens, 0, line.most_output_tokens)
    return price.cost_nano(usage, is_discounted=True) if price else 0


class Purse:
    def __init__(self) -> None:
        self.reserved_nano = 0
        self.stored_nano = 0  # the cost of all the results that have been stored from this purse
        self._limit_nano: float = 0  # on that sum

    def allows(self, cost_nano: int, is_only_line: bool) -> bool:
        """Whether a line may reserve this cost. A batch with no open line may start one while any money is left."""
        left_nano = self._limit_nano - self.stored_nano
        return left_nano > 0 and (is_only_line or self.reserved_nano + cost_nano <= left_nano)

    async def count(self, state: WorkerState, key: KeySpec) -> Funds:
        """Asks the control plane, which first bills every stored result. Raises ApiError if it does not answer."""
        billed_nano, funds = self.stored_nano, await Funds.of(state, key)
        self._limit_nano = billed_nano + funds.left_nano
        return funds
