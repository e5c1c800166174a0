"""Ranks the replicas for a request. The dispatcher takes the first of them that the rule allows.

    score = backlog + a price for each open request and for the held share + weight * prefill time on that replica

The prefill time depends on how much of the prompt the replica has cached. The weight comes from tuning.AFFINITY.
"""

import math
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass

from router.admission import rule, tuning
from router.admission.profile import Profile
from router.admission.replica.breaker import CircuitBreaker
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand, Ticket
from router.protocol import Choice

MAX_TRIES = 6  # the most replicas checked for one request, which bounds the cost of a decision
_TIE_BREAK = 1e-13  # for each placement, so that a tie goes to the replica chosen longest ago


@dataclass(eq=False, slots=True)
class Candidate:
    """A replica with its cached routing inputs, so that a decision need not recompute them for every replica."""

    replica: ReplicaState
    blocks: Container[int]  # the blocks in the replica's prefix index
    breaker: CircuitBreaker
    room_s: float = math.inf
    load_s: float = 0.0
    slowdown: float = 1.0
    packing_s: float = 0.0  # while a batch is present, this rises from each replica to the next
    placement: int = 0  # the number of the last placement that chose this replica

    def note_change(self, now: float, placement: int = 0) -> None:
        """Updates the replica's own part of the score. Its room counts as unlimited until `refresh` recomputes it."""
        replica = self.replica
        self.room_s, self.slowdown, self.placement = math.inf, replica.likely_slowdown, placement or self.placement
        self.load_s = (
            replica.progress.backlog_s(now)
            + tuning.OPEN_REQUEST_S * replica.in_flight
            + tuning.HELD_REPLICA_S * replica.holds.load
            + self.packing_s
            + _TIE_BREAK * self.placement
        )

    def refresh(self, now: float) -> None:
        self.note_change(now)
        if not self.replica.lines.tickets:  # otherwise a preemption may make room
            self.room_s = rule.room_s(self.replica, now) / self.slowdown


def matches(demand: Demand, candidates: list[Candidate]) -> list[int]:
    """Returns how many of the prompt's blocks each candidate holds.

    Most hold the same number as the first (none, or a popular prefix), which two lookups can confirm.
    """
    blocks = demand.blocks
    if not blocks or not candidates:
        return [0] * len(candidates)
    usual = candidates[0].replica.prefixes.match(blocks)
    last, following = blocks[usual - 1], blocks[usual] if usual < len(blocks) else None
    if not usual:
        return [each.replica.prefixes.match(blocks) if following in each.blocks else 0 for each in candidates]
    return [
        usual if following not in each.blocks and last in each.blocks else each.replica.prefixes.match(blocks)
        for each in candidates
    ]


def ranked(
    profile: Profile, ticket: Ticket, candidates: list[Candidate], now: float, needs_room: bool = True
) -> Iterator[tuple[Candidate, Flight]]:
    """Yields the best replicas in order, each with the flight that the request would have there."""
    demand, known = ticket.demand, ticket.matches
    held = known[1] if known and known[0] is candidates else matches(demand, candidates)
    prefills = {
        blocks: profile.prefill_s(demand, ticket.tokens, profile.cached(demand, ticket.tokens, blocks) if blocks else 0)
        for blocks in set(held)
    }
    weight = 1.0
    if len(prefills) > 1:
        longest = max(prefills)
        uses = candidates[held.index(longest)].replica.prefixes.uses(demand.blocks[longest - 1])
        weight = tuning.AFFINITY / uses
        wait_s = tuning.PREFIX_WAIT_SHARE * min(ticket.terms.give_up_at - ticket.arrived_at, profile.sla.ttft_s)
        if needs_room and uses <= tuning.PRIVATE_USES and now < ticket.arrived_at + wait_s:
            most_s = prefills[longest] + tuning.WORTH_WAITING_S
            prefills = {blocks: cost_s if cost_s <= most_s else math.inf for blocks, cost_s in prefills.items()}
    if len(prefills) == 1:  # the usual case, and the costliest line of a decision
        prefill_s = prefills[held[0]]
        least_room_s = prefill_s if needs_room else -math.inf
        scores = [it.load_s + prefill_s * it.slowdown if least_room_s <= it.room_s else math.inf for it in candidates]
    else:
        scores = [
            candidate.load_s + weight * prefill_s * candidate.slowdown
            if (prefill_s := prefills[blocks]) <= candidate.room_s or not needs_room
            else math.inf
            for candidate, blocks in zip(candidates, held, strict=True)
        ]
    # Packing fills the best replicas first, so the search must go on past them.
    for _ in range(len(candidates) if candidates and candidates[0].packing_s else MAX_TRIES):
        if (best := min(scores, default=math.inf)) == math.inf:
            return
        index = scores.index(best)
        candidate, blocks, scores[index] = candidates[index], held[index], math.inf
        yield candidate, candidate.replica.plan(ticket, blocks, now, _choice(blocks, prefills, len(candidates)))


def _choice(blocks: int, held: Collection[int], replicas: int) -> Choice:
    """Returns why a replica was chosen. `held` has every distinct number of cached blocks among the replicas."""
    if len(held) == 1:
        return Choice.LOAD if replicas > 1 else Choice.ONLY
    return Choice.PREFIX if blocks == max(held) else Choice.LOAD_OVER_PREFIX
