"""Prefills a long prompt in slices, so that it does not block its replica.

A slice is the request itself, asking for one token. The router cuts it off when another request is placed on the
replica, or before a stream would fall off pace. The engine keeps the finished steps in its prefix cache, so the next
slice goes on from there. Once a slice gets its token, the whole prompt is cached and the real request is sent.
"""

from dataclasses import dataclass

from router.admission import rule, tuning
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate
from router.admission.ticket import Result, Ticket


@dataclass(eq=False, slots=True)
class Slicing:
    """One prompt's progress through its slices."""

    replica: ReplicaState | None = None  # the replica that has the finished part
    count: int = 0
    spent_s: float = 0.0
    needed_s: float = 0.0  # the forecast for the whole prefill
    is_done: bool = False
    cached_share: float | None = None  # the share of the prompt that was cached before the first slice

    @property
    def left_s(self) -> float:
        return 0 if self.is_done else max(self.needed_s - self.spent_s, 0)

    def is_done_on(self, candidates: list[Candidate]) -> bool:
        """Returns whether no more slices are needed, as the prompt is cached on the replica that will take it."""
        return self.is_done and all(each.replica is self.replica for each in candidates)

    def begin(self, replica: ReplicaState, flight: Flight, now: float) -> None:
        if replica is not self.replica:
            self.replica, self.spent_s, self.needed_s, self.is_done = replica, 0, flight.prefill_s, False
        if self.cached_share is None:
            self.cached_share = flight.cached_blocks / len(flight.demand.blocks)
        self.count += 1
        replica.begin_slice(flight, overrun_s(replica, flight), now)

    def cut(self, flight: Flight, now: float) -> None:
        assert self.replica
        self.spent_s += now - flight.sent_at
        self.replica.progress.end_slice(now, was_cut=True)

    def finish(self, flight: Flight, result: Result | None, now: float) -> None:
        """Ends the slicing. With no result the engine rejected the slice, and the real request will find out why."""
        assert self.replica
        self.spent_s, self.is_done = self.spent_s + now - flight.sent_at, True
        self.replica.progress.end_slice(now, was_cut=False)
        if result:
            self.replica.remember_prompt(flight)
            if self.count == 1 and result.prompt_tokens and result.cached_tokens is not None:
                self.cached_share = result.cached_tokens / result.prompt_tokens


def is_pressed(ticket: Ticket, now: float) -> bool:
    """Returns whether a long prompt can no longer afford to give way."""
    left_s = ticket.slicing.left_s if ticket.slicing and ticket.slicing.replica else ticket.terms.prefill_s
    if ticket.flight:
        left_s = max(left_s - (now - ticket.flight.sent_at), 0)
    return now + left_s + tuning.PRESSED_LEAD_S >= ticket.terms.last_call_at


def overrun_s(replica: ReplicaState, flight: Flight) -> float:
    """Returns the longest that the engine goes on with a slice after the router has cut it off."""
    tokens = replica.capacity.step_tokens or tuning.UNKNOWN_STEP_TOKENS
    step_s = replica.planned_slowdown * replica.profile.costs.prefill.likely_s(tokens, tokens * flight.tokens)
    return min(tuning.STEPS_AHEAD * step_s, flight.prefill_s)


def can_begin(replica: ReplicaState, flight: Flight, is_urgent: bool, now: float) -> bool:
    """Returns whether a slice may begin. An urgent slice gives way to first tokens, but not to the pace."""
    if not replica.capacity.step_tokens or replica.progress.backlog_s(now) or replica.prefilling:
        return False
    if rule.is_full(replica, flight):
        return False
    return is_urgent or _spare_s(replica, now) >= overrun_s(replica, flight) + tuning.SHORTEST_SLICE_S


def must_end(replica: ReplicaState, is_urgent: bool, now: float) -> bool:
    return not is_urgent and _spare_s(replica, now) < 0


def _spare_s(replica: ReplicaState, now: float) -> float:
    return rule.room_s(replica, now) - replica.holds.coming_prefill_s
