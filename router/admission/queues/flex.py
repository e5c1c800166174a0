"""The flex tier's queue: requests with no promise, which wait for room within a share of the replicas' time."""

import math
from itertools import chain, islice, takewhile

from router.admission.feasibility import Guard
from router.admission.queues.fair_share import Queue, Shares
from router.admission.routing import Offer, Placement
from router.admission.ticket import Ticket

SHARE = 0.23  # a little under the promised quarter, since the last turn is taken on credit
OVERLOAD_SHARE = 0.05  # while more than OVERLOAD_REFUSED of standard requests are refused
OVERLOAD_REFUSED = 0.02
SAVED_S = 15.0  # the most that each replica saves up
STANDARD_GONE_S = 30.0  # after this long with no standard request, flex has all the time
HOLD_AFTER_S = 1.0
TRIED = 8  # the oldest, in one pass


class Flex:
    def __init__(self, placement: Placement, guard: Guard, shares: Shares) -> None:
        self.waiting = Queue(shares)
        self.held: Offer | None = None  # takes nothing else until the oldest request fits
        self.standard_at = -math.inf  # when the last standard request came
        self._placement = placement
        self._guard = guard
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

    def serve(self, open_offers: list[Offer], now: float) -> None:
        placement = self._placement
        for ticket in self._next_up():
            placement.expect_length(ticket)  # much may have been learned while it waited
            offers = open_offers if self._spent_s < self._saved_s else []
            if self.held and ticket is self._holder:
                offers = [*offers, self.held]
            if offers and placement.place(ticket, offers, placement.matches(ticket, offers), now):
                self.remove(ticket)
                if now <= self.standard_at + STANDARD_GONE_S:
                    self._spent_s += self._guard.work_s(ticket, ticket.prefill_s)
                if ticket.prefill_s > self._guard.sla.ttft_s:
                    self._prefills_until = now + ticket.prefill_s + self._guard.sla.ttft_s
                ticket.announce()

    def hold_back(self, offers: list[Offer], now: float) -> None:
        if self.held not in offers or self._spent_s > 2 * self._saved_s:
            self.held = self._holder = None
            oldest = next(iter(self._next_up()), None)
            if oldest and offers and self._spent_s < self._saved_s and now >= oldest.arrived_at + HOLD_AFTER_S:
                self.held, self._holder = min(offers, key=lambda offer: offer.load_s), oldest

    def can_spare(self, ticket: Ticket) -> bool:
        """Whether a standard request would be long over before the held replica has drained."""
        assert self.held
        batch = self.held.replica.batch
        left = max([it.length - (batch.steps - it.first_step) for it in batch.tickets if it.is_paced], default=0)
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
        tickets = list(islice(chain.from_iterable(map(waiting.of, callers)), TRIED))
        return [self._holder, *tickets] if self._holder and self._holder not in tickets else tickets
