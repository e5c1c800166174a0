"""The standard tier's short queue: callers in turn, and each one's oldest first, passing over those that do not fit."""

import math

from router.admission.feasibility import Guard
from router.admission.queues.fair_share import Queue, Shares
from router.admission.routing import Offer, Placement
from router.admission.ticket import Ticket

MAX_MISSES = 16  # in one pass, which bounds its cost
# A queue absorbs a burst. One that stands for longer is overload, and waiting in it would only delay everyone.
BURST_S = 15.0
OVERLOAD_WAIT_SHARE = 0.15  # of the TTFT target
# In overload, room is let grow to this before it is given out. Otherwise the shortest prompts would take it all.
OVERLOAD_ROOM_S = 0.06


class Standard:
    def __init__(self, placement: Placement, guard: Guard, shares: Shares) -> None:
        self.waiting = Queue(shares)
        self._placement = placement
        self._guard = guard
        self._shares = shares
        self._empty_at = -math.inf

    def submit(self, ticket: Ticket, offers: list[Offer], matches: list[int], now: float) -> None:
        if self._shares.is_shared:
            self._shares.note_prompt(ticket.demand.caller, ticket.least_prefill_s, now)
        if not (self._has_turn(ticket, offers, now) and self._place(ticket, offers, matches, now)):
            if not self.waiting:
                self._empty_at = now
            self.waiting.add(ticket)

    def serve(self, offers: list[Offer], now: float) -> None:
        placement, misses = self._placement, 0
        room_s, turn_at = _best_case(offers, now)
        for caller in self.waiting.callers() if room_s > 0 else ():
            for ticket in list(self.waiting.of(caller)):
                if ticket.least_prefill_s > room_s or ticket.give_up_at < turn_at:
                    continue
                if not self._has_turn(ticket, offers, now):
                    break
                placement.expect_length(ticket)
                if offer := self._place(ticket, offers, placement.matches(ticket, offers), now):
                    self.waiting.remove(ticket)
                    ticket.announce()
                    placement.refresh(offer, now)
                    room_s, turn_at = _best_case(offers, now)
                elif (misses := misses + 1) == MAX_MISSES:
                    return

    def expired(self, now: float) -> list[Ticket]:
        """Overload does not shorten the wait of a modest caller, who did not cause it."""
        overloaded = bool(self.waiting) and now > self._empty_at + BURST_S
        self._guard.least_room_s = OVERLOAD_ROOM_S if overloaded else 0
        arrived_by = now - OVERLOAD_WAIT_SHARE * self._guard.sla.ttft_s if overloaded else -math.inf
        return [
            each
            for each in self.waiting
            if each.give_up_at <= now
            or (each.arrived_at < arrived_by and not self._shares.is_modest(each.demand.caller))
        ]

    def _has_turn(self, ticket: Ticket, offers: list[Offer], now: float) -> bool:
        shares, caller = self._shares, ticket.demand.caller
        if not shares.must_give_way(caller, now):
            return True
        any_idle = not all(offer.replica.in_flight for offer in offers)
        return not self.waiting.is_ahead_of(caller, () if any_idle else shares.wanting(now))

    def _place(self, ticket: Ticket, offers: list[Offer], matches: list[int], now: float) -> Offer | None:
        shares = self._shares
        ticket.spare_s = shares.reserve_s(now) if shares.must_give_way(ticket.demand.caller, now) else 0
        return self._placement.place(ticket, offers, matches, now)


def _best_case(offers: list[Offer], now: float) -> tuple[float, float]:
    """The most room on any replica, and the soonest that a prefill could begin."""
    roomy = [offer for offer in offers if offer.room_s > 0]
    if not roomy:
        return 0, math.inf
    return max([it.room_s for it in roomy]), now + min([it.replica.progress.backlog_s(now) for it in roomy])
