"""The admission rules of other routers, as baselines. Each has a limit that its operator must guess."""

from collections import Counter
from collections.abc import Callable

from router.admission.controller import Admission
from router.admission.probes import Probe
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand, Result, Stage, Ticket


class Cap(Admission):
    """Allows `limit` open requests on each replica, picks the least loaded, and queues a request for up to `wait_s`."""

    def __init__(self, limit: float, wait_s: float, longest_prompt: float) -> None:
        super().__init__()
        self.queued: Counter[ReplicaState] = Counter()  # prompt tokens that await their first token
        self._limit, self._wait_s, self._longest_prompt = limit, wait_s, longest_prompt

    def submit(self, demand: Demand, now: float, arrived_at: float | None = None) -> Ticket:
        ticket = Ticket(demand, now, self.learning.tokens.estimate(demand.text), flex=False)
        if ticket.tokens > self._longest_prompt:
            ticket.stage = Stage.TOO_LONG
        else:
            self.standard.waiting.add(ticket)
            self.tick(now)
        return ticket

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        self.queued[ticket.replica] -= ticket.tokens
        self.tick(now)

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        if result:
            self.learning.tokens.observe(ticket.demand.text, result.prompt_tokens)
            ticket.replica.in_flight -= 1
            self.tick(now)

    def tick(self, now: float) -> list[tuple[ReplicaState, Probe]]:
        if self.learning.tokens.regression.is_full:
            self.learning.fit()
        while self.standard.waiting:
            ticket = next(iter(self.standard.waiting))
            if replicas := [
                candidate.replica
                for candidate in self.candidates.values()
                if self.load(candidate.replica) < self._limit
            ]:
                ticket.replica, ticket.stage = min(replicas, key=lambda it: it.in_flight), Stage.PREFILLING
                ticket.replica.in_flight += 1
                self.queued[ticket.replica] += ticket.tokens
            elif now >= ticket.arrived_at + self._wait_s:
                ticket.stage = Stage.REFUSED
            else:
                break
            self.standard.waiting.remove(ticket)
            ticket.notify()
        return []  # no probes

    def load(self, replica: ReplicaState) -> float:
        return replica.in_flight


class QueuedTokens(Cap):
    """vLLM's --max-num-queued-tokens: a limit on the queued prompt tokens."""

    def load(self, replica: ReplicaState) -> float:
        return self.queued[replica]
