"""Finds a faster replica for a stream whose own replica has turned too slow to keep the pace."""

import math

from router.admission import routing, rule, tuning
from router.admission.fleet import Fleet
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Lane, Terms, Ticket


class Mover:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._moved_at = -math.inf
        self._moves = 0  # made at that time

    def slow_replicas(self) -> list[ReplicaState]:
        replicas = self._fleet.replicas
        return [it for it in replicas if it.meter.fitted_slowdown >= tuning.MOVING_SLOWDOWN * it.profile.best_slowdown]

    def faster_home(self, ticket: Ticket, now: float) -> ReplicaState | None:
        """Returns a healthy replica that has room for a stream of a slow replica, if the stream should move."""
        replica, flight = ticket.replica, ticket.flight
        assert replica and flight
        profile = replica.profile
        if not flight.is_paced:
            return None
        is_spent = now == self._moved_at and self._moves >= tuning.MOVES_AT_ONCE
        if is_spent or not profile.sla.enforce or replica.progress.step_s() <= profile.tpot_target_s:
            return None
        others = self._fleet.others({replica.name}, ticket.demand.adapter)
        others = [each for each in others if each.replica.is_healthy and each.replica.breaker.is_closed]
        moved = Ticket(ticket.demand, now, ticket.tokens + replica.generated(flight), Terms(Lane.TURNS))
        for candidate, planned in routing.ranked(profile, moved, others, now, needs_room=False):
            if not rule.obstacle(candidate.replica, planned, 0, now):
                return candidate.replica
        return None

    def note_move(self, now: float) -> None:
        self._moves, self._moved_at = self._moves * (now == self._moved_at) + 1, now
