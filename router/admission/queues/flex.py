"""The flex tier's queue. Flex requests have no SLA: they wait for room, within a share of the replicas' time.

The share is a budget of replica seconds that refills over time. So that a large request does not starve, one replica
may be claimed for it: the replica takes no newcomers until that request has been placed.
"""

import math
from itertools import chain, islice, takewhile

from router.admission import slices, tuning
from router.admission.fair_share import FairQueue, FairShares
from router.admission.queues.standard import TryToStart
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate
from router.admission.ticket import Stage, Ticket

MAX_TRIED = 8  # how many of the oldest requests are tried in one pass


class FlexQueue:
    def __init__(self, shares: FairShares, try_to_start: TryToStart) -> None:
        self.waiting = FairQueue(shares)
        self._try_to_start = try_to_start
        self._claim: tuple[Candidate, Ticket] | None = None
        self._begun: dict[Ticket, None] = {}  # the requests whose slices have begun
        self._spent_s = 0.0
        self._saved_s = tuning.FLEX_SAVED_S
        self._at = self._standard_at = -math.inf

    @property
    def claimed(self) -> Candidate | None:
        """The replica that takes no newcomers, so that a large request can be placed."""
        if not (self._claim and self._claim[1] in self.waiting):
            return None
        candidate, ticket = self._claim
        return candidate if candidate.replica.adapters.can_run(ticket.demand.adapter) else None

    def note_standard(self, now: float) -> None:
        self._standard_at = now

    def pass_time(self, now: float, replicas: int, is_standard_waiting: bool) -> None:
        """Refills the budget for the time that has passed. Claiming a replica is charged to the budget."""
        elapsed_s, self._at = now - self._at, now
        self._saved_s = tuning.FLEX_SAVED_S * replicas
        if now > self._standard_at + tuning.STANDARD_GONE_S or math.isinf(elapsed_s):
            self._spent_s = 0
        else:
            share = tuning.FLEX_CROWDED_SHARE if is_standard_waiting else tuning.FLEX_SHARE
            self._spent_s = max(self._spent_s + elapsed_s * (bool(self.claimed) - share * replicas), 0)

    def charge(self, work_s: float, now: float) -> None:
        if now <= self._standard_at + tuning.STANDARD_GONE_S:
            self._spent_s = max(self._spent_s + work_s, 0)

    def serve(self, available: list[Candidate], now: float) -> None:
        for ticket in self._next_up():
            candidates = available if self._spent_s < self._saved_s or ticket in self._begun else []
            if self._claim and ticket is self._claim[1]:
                candidates = [*candidates, self._claim[0]]
            if candidates and self._try_to_start(ticket, candidates, 0, now) and ticket in self.waiting:
                self._begun[ticket] = None

    def claim_replica(self, routable: list[Candidate], now: float) -> None:
        """Claims a replica for the first request that cannot wait for chance any longer, if the budget allows."""
        if self._claim and self.claimed and (self._claim[1] in self._begun or self._spent_s <= 2 * self._saved_s):
            return
        self._claim = None
        for ticket in self._next_up() if routable else ():
            if ticket in self._begun:
                is_due = slices.is_pressed(ticket, now)
            else:
                is_due = now >= ticket.arrived_at + tuning.CLAIM_AFTER_S and self._spent_s < self._saved_s
            # Keeping newcomers off a replica makes room on it, but frees no slot for an adapter.
            if is_due and (able := [it for it in routable if it.replica.adapters.can_run(ticket.demand.adapter)]):
                homes = [each for each in able if each.replica in ticket.homes] or able
                self._claim = min(homes, key=lambda candidate: candidate.load_s), ticket
                return

    def release(self, replica: ReplicaState) -> None:
        """Ends any claim on a replica that takes no more requests."""
        if self._claim and self._claim[0].replica is replica:
            self._claim = None

    def expired(self, now: float) -> list[Ticket]:
        return [ticket for ticket in self.waiting if ticket.terms.give_up_at <= now and ticket.stage is Stage.WAITING]

    def _next_up(self) -> list[Ticket]:
        """Returns the tickets to try: those begun or claiming a replica, then the oldest of the next callers."""
        waiting = self.waiting
        self._begun = {ticket: None for ticket in self._begun if ticket in waiting}
        callers = takewhile(lambda caller: not waiting.is_ahead_of(caller), waiting.callers())
        oldest = islice(chain.from_iterable(map(waiting.of, callers)), MAX_TRIED)
        claimant = self._claim[1:] if self._claim and self.claimed else ()
        return list(dict.fromkeys(chain(claimant, self._begun, oldest)))
