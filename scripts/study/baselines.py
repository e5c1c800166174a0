"""The admission rules of other routers, as baselines. Each has a limit that its operator must guess."""

from collections import Counter
from collections.abc import Callable

from pool.bench.cap import CappedAdmission
from pool.bench.results import Cap
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand, Lane, OnChange, Result, Stage, Terms, Ticket


class OpenRequests(CappedAdmission):
    """A concurrency cap, which also refuses prompts that are too long to start in time."""

    def __init__(self, limit: int, wait_s: float, longest_prompt: float) -> None:
        super().__init__(Cap(limit, wait_s))
        self._longest_prompt = longest_prompt

    def submit(
        self, demand: Demand, now: float, arrived_at: float | None = None, on_change: OnChange | None = None
    ) -> Ticket:
        if (tokens := self.profile.tokens.estimate(demand.text)) > self._longest_prompt:
            return Ticket(demand, now, tokens, Terms(Lane.STANDARD), stage=Stage.TOO_LONG)
        return super().submit(demand, now, arrived_at, on_change)

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        if result:
            self.profile.tokens.observe(ticket.demand.text, result.prompt_tokens)
        if self.profile.tokens.regression.is_full:
            self.profile.fit()
        super().end(ticket, result, now)


class QueuedTokens(OpenRequests):
    """vLLM's --max-num-queued-tokens: a limit on the prompt tokens that await their first token."""

    def __init__(self, limit: int, wait_s: float, longest_prompt: float) -> None:
        super().__init__(limit, wait_s, longest_prompt)
        self._queued = Counter[ReplicaState | None]()

    def load(self, replica: ReplicaState) -> float:
        return self._queued[replica]

    def place(self, ticket: Ticket, replica: ReplicaState) -> None:
        self._queued[replica] += ticket.tokens
        super().place(ticket, replica)

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        self._queued[ticket.replica] -= ticket.tokens
        self.tick(now)
