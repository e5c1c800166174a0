"""The baseline of `pool bench --compare`: a concurrency cap for each replica, with a short queue."""

from collections import deque
from collections.abc import Callable
from functools import cache

from pool.bench.results import Cap, Summary
from router.admission.controller import Admission
from router.admission.probes import Probe
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand, Lane, OnChange, Result, Stage, Terms, Ticket

WAIT_SHARES = (0.25, 0.05, 0.5)  # the queue timeouts to try, as shares of the TTFT target; the likeliest is first
MAX_LIMIT = 1024


class CappedAdmission(Admission):
    """Applies a cap in a simulation. The oldest request goes to the replica with the fewest open requests."""

    def __init__(self, cap: Cap) -> None:
        super().__init__()
        self._cap = cap
        self._queue = deque[Ticket]()

    def submit(
        self,
        demand: Demand,
        now: float,
        arrived_at: float | None = None,
        on_change: OnChange | None = None,
        is_shed: bool = False,
    ) -> Ticket:
        ticket = Ticket(demand, now, self.profile.tokens.estimate(demand.text), Terms(Lane.STANDARD), on_change)
        self._queue.append(ticket)
        self.tick(now)
        return ticket

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        pass

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        if ticket.replica:
            ticket.replica.in_flight -= 1
            self.tick(now)

    def tick(self, now: float) -> list[tuple[ReplicaState, Probe]]:
        while self._queue:
            ticket = self._queue[0]
            if roomy := [replica for replica in self.fleet.replicas if self.load(replica) < self._cap.requests]:
                self.place(self._queue.popleft(), min(roomy, key=lambda replica: replica.in_flight))
            elif now >= ticket.arrived_at + self._cap.wait_s:
                self._queue.popleft().move(Stage.REFUSED)
            else:
                break
        return []

    def load(self, replica: ReplicaState) -> float:
        return replica.in_flight

    def place(self, ticket: Ticket, replica: ReplicaState) -> None:
        replica.in_flight += 1
        ticket.move(Stage.PLACED, replica)


def tune(trial: Callable[[Cap], Summary], ttft_s: float) -> Cap:
    """Returns the cap with the most good requests among those that keep the SLA, or among all if none keeps it."""
    trial = cache(trial)

    def score(cap: Cap) -> tuple[bool, float, int]:
        return trial(cap).promise_kept, trial(cap).good_requests_per_s, -trial(cap).refused

    def refined(cap: Cap) -> Cap:
        step = cap.requests
        while step > 1:
            step //= 2
            cap = max(cap, *(Cap(max(cap.requests + each, 1), cap.wait_s) for each in (-step, step)), key=score)
        return cap

    best = cap = Cap(1, WAIT_SHARES[0] * ttft_s)
    while trial(cap).refused and score(cap)[1] >= score(best)[1] / 2 and cap.requests < MAX_LIMIT:
        best = max(best, cap := Cap(2 * cap.requests, cap.wait_s), key=score)
    return max((refined(Cap(best.requests, share * ttft_s)) for share in WAIT_SHARES), key=score)
