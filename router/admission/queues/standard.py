"""The standard tier's short queue.

Callers are served in fair-share order, and each caller's oldest request first. A request that does not fit is skipped.
"""

import math
from collections.abc import Callable

from router.admission import tuning
from router.admission.fair_share import FairQueue, FairShares
from router.admission.routing import Candidate
from router.admission.ticket import Ticket
from router.protocol import Sla

MAX_MISSES = 16  # the most failed placements in one pass, which bounds the cost of the pass

# Takes a ticket, the candidates, the room to leave and the time. Returns the replica that began on the request, if any.
TryToStart = Callable[[Ticket, list[Candidate], float, float], Candidate | None]


class StandardQueue:
    def __init__(self, shares: FairShares, try_to_start: TryToStart) -> None:
        self.waiting = FairQueue(shares)
        self._shares = shares
        self._try_to_start = try_to_start
        self._empty_at = -math.inf

    def is_overloaded(self, now: float) -> bool:
        """Returns whether the queue has stayed occupied for longer than a burst would keep it."""
        return bool(self.waiting) and now > self._empty_at + tuning.BURST_S

    def submit(self, ticket: Ticket, candidates: list[Candidate], now: float) -> None:
        if self.is_overloaded(now) and self._shares.has_several_callers:
            self._shares.note_prompt(ticket.demand.caller, ticket.terms.prefill_s, now)
        if not (self.is_due(ticket, now) and self._try(ticket, candidates, now)):
            self._shares.note_prompt(ticket.demand.caller, ticket.terms.prefill_s, now)
            if not self.waiting:
                self._empty_at = now
            self.waiting.add(ticket)

    def serve(self, candidates: list[Candidate], now: float) -> None:
        misses = 0
        room_s, start_at = _best_case(candidates, now)
        for caller in self.waiting.callers() if room_s > 0 else ():
            for ticket in list(self.waiting.of(caller)):
                if ticket.terms.prefill_s > room_s or ticket.terms.give_up_at < start_at:
                    continue
                if not self.is_due(ticket, now):
                    break
                if candidate := self._try(ticket, candidates, now):
                    candidate.refresh(now)
                    room_s, start_at = _best_case(candidates, now)
                elif (misses := misses + 1) == MAX_MISSES:
                    return

    def expired(self, sla: Sla, now: float) -> list[Ticket]:
        """Returns the tickets whose wait has run out, which the controller then refuses.

        Overload shortens the wait, except for callers under their fair share, who did not cause it.
        """
        arrived_by = now - tuning.OVERLOAD_WAIT_SHARE * sla.ttft_s if self.is_overloaded(now) else -math.inf
        return [
            ticket
            for ticket in self.waiting
            if ticket.terms.give_up_at <= now
            or (ticket.terms.counted_from < arrived_by and not self._shares.is_under_share(ticket.demand.caller))
        ]

    def is_due(self, ticket: Ticket, now: float) -> bool:
        """Returns whether the request's caller need not give way to a caller that has had less."""
        shares, caller = self._shares, ticket.demand.caller
        return not (shares.must_yield(caller) and self.waiting.is_ahead_of(caller, shares.keeping_place(now)))

    def _try(self, ticket: Ticket, candidates: list[Candidate], now: float) -> Candidate | None:
        reserve_s = self._shares.reserve_s(now) if self._shares.must_yield(ticket.demand.caller) else 0
        return self._try_to_start(ticket, candidates, reserve_s, now)


def _best_case(candidates: list[Candidate], now: float) -> tuple[float, float]:
    """Returns the most room on any replica, and the earliest time at which a prefill could start."""
    roomy = [candidate for candidate in candidates if candidate.room_s > 0]
    if not roomy:
        return 0, math.inf
    least_backlog_s = min([candidate.replica.progress.backlog_s(now) for candidate in roomy])
    return max([candidate.room_s for candidate in roomy]), now + least_backlog_s
