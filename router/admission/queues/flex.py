"""The flex tier's queue. Flex requests have no SLA: they wait for room, within a share of the replicas' time.

The share is a budget of replica seconds that refills over time. So that a large request does not starve, one replica
may be held for the oldest request: the replica drains until that request fits.
"""

import math
from itertools import chain, islice, takewhile

from router.admission.fair_share import FairQueue, FairShares
from router.admission.feasibility import Feasibility
from router.admission.routing import Candidate, Routing
from router.admission.ticket import Ticket

SHARE = 0.23  # a little under the documented quarter, because the last request may overdraw the budget
OVERLOAD_SHARE = 0.05  # the share while more than OVERLOAD_REFUSED of standard requests are refused
OVERLOAD_REFUSED = 0.02
SAVED_S = 15.0  # the most unused budget that accumulates for each replica
STANDARD_GONE_S = 30.0  # after this long with no standard request, flex may use all the time
HOLD_AFTER_S = 1.0
MAX_TRIED = 8  # how many of the oldest requests are tried in one pass


class FlexQueue:
    def __init__(self, routing: Routing, feasibility: Feasibility, shares: FairShares) -> None:
        self.waiting = FairQueue(shares)
        self.held: Candidate | None = None  # the replica that is draining until the oldest request fits
        self.standard_at = -math.inf  # when the last standard request arrived
        self._routing = routing
        self._feasibility = feasibility
        self._holder: Ticket | None = None
        self._spent_s = self._refused = 0.0
        self._saved_s = SAVED_S
        self._at = self._prefills_until = -math.inf

    def pass_time(self, now: float, replicas: int) -> None:
        """Refills the budget for the time that has passed. Holding a replica is charged to the budget."""
        elapsed_s, self._at = now - self._at, now
        self._saved_s = SAVED_S * replicas
        if now > self.standard_at + STANDARD_GONE_S or math.isinf(elapsed_s):
            self._spent_s = 0
        else:
            share = OVERLOAD_SHARE if self._refused > OVERLOAD_REFUSED else SHARE
            self._spent_s = max(self._spent_s + elapsed_s * (bool(self.held) - share * replicas), 0)

    def note_standard(self, refused: bool, now: float) -> None:
        if not self.held and now > self._prefills_until:  # refusals that flex caused are already charged to its budget
            self._refused += (refused - self._refused) / 100

    def serve(self, available: list[Candidate], now: float) -> None:
        routing = self._routing
        for ticket in self._next_up():
            routing.expect_length(ticket)  # the estimate may have changed while the request waited
            candidates = available if self._spent_s < self._saved_s else []
            if self.held and ticket is self._holder:
                candidates = [*candidates, self.held]
            if candidates and routing.place(ticket, candidates, routing.matches(ticket, candidates), now):
                self.remove(ticket)
                if now <= self.standard_at + STANDARD_GONE_S:
                    self._spent_s += self._feasibility.work_s(ticket, ticket.prefill_s)
                if ticket.prefill_s > self._feasibility.sla.ttft_s:
                    self._prefills_until = now + ticket.prefill_s + self._feasibility.sla.ttft_s
                ticket.notify()

    def hold_replica(self, candidates: list[Candidate], now: float) -> None:
        """Holds the least loaded replica for the oldest request once that has waited, if the budget allows."""
        if self.held not in candidates or self._spent_s > 2 * self._saved_s:
            self.held = self._holder = None
            oldest = next(iter(self._next_up()), None)
            if oldest and candidates and self._spent_s < self._saved_s and now >= oldest.arrived_at + HOLD_AFTER_S:
                self.held, self._holder = min(candidates, key=lambda candidate: candidate.load_s), oldest

    def can_use_held(self, ticket: Ticket) -> bool:
        """Returns whether a standard request would end long before the held replica has drained."""
        assert self.held
        batch = self.held.replica.batch
        left = max(
            [stream.length - (batch.steps - stream.first_step) for stream in batch.tickets if stream.has_tpot_target],
            default=0,
        )
        return 4 * ticket.length < left and ticket.least_prefill_s < HOLD_AFTER_S / 10

    def expired(self, now: float) -> list[Ticket]:
        return list(takewhile(lambda ticket: ticket.give_up_at <= now, self.waiting))

    def remove(self, ticket: Ticket) -> None:
        self.waiting.remove(ticket)
        if ticket is self._holder:
            self.held = self._holder = None

    def _next_up(self) -> list[Ticket]:
        """Returns the tickets to try: the one that holds a replica, then the oldest of the callers next in turn."""
        waiting = self.waiting
        callers = takewhile(lambda caller: not waiting.is_ahead_of(caller), waiting.callers())
        tickets = list(islice(chain.from_iterable(map(waiting.of, callers)), MAX_TRIED))
        return [self._holder, *tickets] if self._holder and self._holder not in tickets else tickets
