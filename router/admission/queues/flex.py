"""The flex tier's queue: requests with no promise, which wait for room within a share of the replicas' time."""

import math
from itertools import chain, islice, takewhile

from router.admission.feasibility import Feasibility
from router.admission.queues.fair_share import FairQueue, FairShares
from router.admission.routing import Candidate, Routing
from router.admission.ticket import Ticket

SHARE = 0.23  # a little under the promised quarter, since the last turn is taken on credit
OVERLOAD_SHARE = 0.05  # while more than OVERLOAD_REFUSED of standard requests are refused
OVERLOAD_REFUSED = 0.02
SAVED_S = 15.0  # the most that each replica saves up
STANDARD_GONE_S = 30.0  # after this long with no standard request, flex has all the time
HOLD_AFTER_S = 1.0
MAX_TRIED = 8  # the oldest, in one pass


class FlexQueue:
    def __init__(self, routing: Routing, feasibility: Feasibility, shares: FairShares) -> None:
        self.waiting = FairQueue(shares)
        self.held: Candidate | None = None  # takes nothing else until the oldest request fits
        self.standard_at = -math.inf  # when the last standard request came
        self._routing = routing
        self._feasibility = feasibility
        self._holder: Ticket | None = None
        self._spent_s = self._refused = 0.0
        self._saved_s = SAVED_S
        self._at = self._prefills_until = -math.inf

    def pass_time(self, now: float, replicas: int) -> None:
        elapsed_s, self._at = now - self._at, now
        self._saved_s = SAVED_S * replicas
        if now > self.standard_at + STANDARD_GONE_S or math.isinf(elapsed_s):
            self._spent_s = 0
        else:
            share = OVERLOAD_SHARE if self._refused > OVERLOAD_REFUSED else SHARE
            self._spent_s = max(self._spent_s + elapsed_s * (bool(self.held) - share * replicas), 0)

    def note_standard(self, refused: bool, now: float) -> None:
        if not self.held and now > self._prefills_until:  # the refusals that flex causes are paid for already
            self._refused += (refused - self._refused) / 100

    def serve(self, available: list[Candidate], now: float) -> None:
        routing = self._routing
        for ticket in self._next_up():
            routing.expect_length(ticket)  # much may have been learned while it waited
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
        if self.held not in candidates or self._spent_s > 2 * self._saved_s:
            self.held = self._holder = None
            oldest = next(iter(self._next_up()), None)
            if oldest and candidates and self._spent_s < self._saved_s and now >= oldest.arrived_at + HOLD_AFTER_S:
                self.held, self._holder = min(candidates, key=lambda candidate: candidate.load_s), oldest

    def can_use_held(self, ticket: Ticket) -> bool:
        """Whether a standard request would be long over before the held replica has drained."""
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
        """The oldest of those whose turn it is, and the one for which a replica is held."""
        waiting = self.waiting
        callers = takewhile(lambda caller: not waiting.is_ahead_of(caller), waiting.callers())
        tickets = list(islice(chain.from_iterable(map(waiting.of, callers)), MAX_TRIED))
        return [self._holder, *tickets] if self._holder and self._holder not in tickets else tickets
