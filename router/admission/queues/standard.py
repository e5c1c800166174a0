"""The standard tier's short queue.

Callers are served in fair-share order, and each caller's oldest request first. A request that does not fit is skipped.
"""

import math

from router.admission.fair_share import FairQueue, FairShares
from router.admission.feasibility import Feasibility
from router.admission.routing import Candidate, Routing
from router.admission.ticket import Ticket

MAX_MISSES = 16  # the most failed placements in one pass, which bounds the cost of the pass
# A queue that stays non-empty for longer than this is overload, not a burst. Waiting in it would only delay everyone.
BURST_S = 15.0
OVERLOAD_WAIT_SHARE = 0.15  # in overload, a request waits only this share of the TTFT target
# In overload, a replica must have this much room before it takes a prompt. Otherwise the shortest prompts would take
# all of it.
OVERLOAD_ROOM_S = 0.06


class StandardQueue:
    def __init__(self, routing: Routing, feasibility: Feasibility, shares: FairShares) -> None:
        self.waiting = FairQueue(shares)
        self._routing = routing
        self._feasibility = feasibility
        self._shares = shares
        self._empty_at = -math.inf

    def submit(self, ticket: Ticket, candidates: list[Candidate], matches: list[int], now: float) -> None:
        if self._shares.is_shared:
            self._shares.note_prompt(ticket.demand.caller, ticket.least_prefill_s, now)
        if not (self._has_turn(ticket, candidates, now) and self._place(ticket, candidates, matches, now)):
            if not self.waiting:
                self._empty_at = now
            self.waiting.add(ticket)

    def serve(self, candidates: list[Candidate], now: float) -> None:
        routing, misses = self._routing, 0
        room_s, turn_at = _best_case(candidates, now)
        for caller in self.waiting.callers() if room_s > 0 else ():
            for ticket in list(self.waiting.of(caller)):
                if ticket.least_prefill_s > room_s or ticket.give_up_at < turn_at:
                    continue
                if not self._has_turn(ticket, candidates, now):
                    break
                routing.expect_length(ticket)
                if candidate := self._place(ticket, candidates, routing.matches(ticket, candidates), now):
                    self.waiting.remove(ticket)
                    ticket.notify()
                    routing.refresh(candidate, now)
                    room_s, turn_at = _best_case(candidates, now)
                elif (misses := misses + 1) == MAX_MISSES:
                    return

    def expired(self, now: float) -> list[Ticket]:
        """Returns the tickets whose wait has run out, which the controller then refuses.

        Overload shortens the wait, except for callers under their fair share, who did not cause it.
        """
        overloaded = bool(self.waiting) and now > self._empty_at + BURST_S
        self._feasibility.least_room_s = OVERLOAD_ROOM_S if overloaded else 0
        arrived_by = now - OVERLOAD_WAIT_SHARE * self._feasibility.sla.ttft_s if overloaded else -math.inf
        return [
            ticket
            for ticket in self.waiting
            if ticket.give_up_at <= now
            or (ticket.counted_from < arrived_by and not self._shares.is_under_share(ticket.demand.caller))
        ]

    def _has_turn(self, ticket: Ticket, candidates: list[Candidate], now: float) -> bool:
        shares, caller = self._shares, ticket.demand.caller
        if not shares.must_yield(caller, now):
            return True
        any_idle = not all(candidate.replica.in_flight for candidate in candidates)
        return not self.waiting.is_ahead_of(caller, () if any_idle else shares.recently_rejected(now))

    def _place(self, ticket: Ticket, candidates: list[Candidate], matches: list[int], now: float) -> Candidate | None:
        shares = self._shares
        ticket.spare_s = shares.reserve_s(now) if shares.must_yield(ticket.demand.caller, now) else 0
        return self._routing.place(ticket, candidates, matches, now)


def _best_case(candidates: list[Candidate], now: float) -> tuple[float, float]:
    """Returns the most room on any replica, and the earliest time at which a prefill could start."""
    roomy = [candidate for candidate in candidates if candidate.room_s > 0]
    if not roomy:
        return 0, math.inf
    least_backlog_s = min([candidate.replica.progress.backlog_s(now) for candidate in roomy])
    return max([candidate.room_s for candidate in roomy]), now + least_backlog_s
