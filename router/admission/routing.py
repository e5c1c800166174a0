"""Picks a request's replica: the one with the lowest score among those that pass the feasibility check.

    score = backlog + OPEN_REQUEST_S * open requests + weight * prefill time on that replica

The prefill time depends on how much of the prompt the replica has cached. The weight comes from AFFINITY.
"""

import math
from collections.abc import Collection, Container
from dataclasses import dataclass

from router.admission.estimate.cost import CostModel
from router.admission.estimate.statistics import WorkloadStats
from router.admission.fair_share import FairShares
from router.admission.feasibility import Feasibility
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Ticket
from router.protocol import Choice

OPEN_REQUEST_S = 0.01  # the score of each open request; without it, streams would pile onto one replica
TURN_S = 1e-13  # only breaks ties, in favour of the replica chosen longest ago
MAX_TRIES = 6  # the most replicas checked for one request, which bounds the cost of a decision
# A prefill that a cache hit would have avoided stalls every stream, so it weighs this much more than waiting. The
# weight is divided by the prefix's use count, because a second copy of a popular prefix soon pays for itself.
AFFINITY = 16.0
PREFIX_WAIT_SHARE = 0.5  # the share of its queue time that a request waits for the replica that holds its prefix
WORTH_WAITING_S = 0.05  # the least prefill time that such a wait must save
PRIVATE_USES = 2  # a prefix with more uses is popular, and no request waits for it


@dataclass(eq=False, slots=True)
class Candidate:
    """A replica with its cached routing inputs, so that a decision need not recompute them for every replica."""

    replica: ReplicaState
    blocks: Container[int]  # the blocks in the replica's prefix index
    routable: bool = True
    room_s: float = math.inf
    load_s: float = 0.0
    slowdown: float = 1.0
    turn: int = 0  # the number of the last placement that chose this replica
    suspect_until: float = -math.inf

    def note_change(self, now: float) -> None:
        """Updates the replica's own part of the score. Its room counts as unlimited until `refresh` recomputes it."""
        replica = self.replica
        self.room_s, self.slowdown = math.inf, replica.meter.slowdown
        self.load_s = replica.progress.backlog_s(now) + OPEN_REQUEST_S * replica.in_flight + TURN_S * self.turn


class Routing:
    def __init__(self, costs: CostModel, stats: WorkloadStats, feasibility: Feasibility, shares: FairShares) -> None:
        self._costs = costs
        self._stats = stats
        self._feasibility = feasibility
        self._shares = shares
        self._turn = 0

    def refresh(self, candidate: Candidate, now: float) -> None:
        candidate.note_change(now)
        if self._feasibility.sla.enforce:
            candidate.room_s = self._feasibility.room_s(candidate.replica, now) / candidate.slowdown

    def expect_length(self, ticket: Ticket) -> None:
        ticket.length = min(self._stats.length, ticket.demand.max_tokens or math.inf, self._feasibility.context_length)

    def prefill_s(self, ticket: Ticket, blocks: int) -> float:
        """Returns the prefill time on a typical replica that has `blocks` of the prompt's blocks cached."""
        return self._costs.prefill.likely_s(*ticket.prefill_work(self.cached(ticket, blocks)))

    def matches(self, ticket: Ticket, candidates: list[Candidate]) -> list[int]:
        """Returns how many of the prompt's blocks each candidate holds.

        Most hold the same number as the first (none, or a popular prefix), which two lookups can confirm.
        """
        blocks = ticket.demand.blocks
        if not blocks or not candidates:
            return [0] * len(candidates)
        usual = candidates[0].replica.prefixes.match(blocks)
        last, following = blocks[usual - 1], blocks[usual] if usual < len(blocks) else None
        return [
            usual
            if following not in candidate.blocks and (not usual or last in candidate.blocks)
            else candidate.replica.prefixes.match(blocks)
            for candidate in candidates
        ]

    def place(self, ticket: Ticket, candidates: list[Candidate], matches: list[int], now: float) -> Candidate | None:
        """Reserves the best feasible replica for the request and returns it, or returns None if none is feasible."""
        prefills = {blocks: self.prefill_s(ticket, blocks) for blocks in set(matches)}
        weight, enforce = 1.0, self._feasibility.sla.enforce
        if len(prefills) > 1:
            longest = max(prefills)
            uses = candidates[matches.index(longest)].replica.prefixes.uses(ticket.demand.blocks[longest - 1])
            weight = AFFINITY / uses
            prefix_wait_s = PREFIX_WAIT_SHARE * min(ticket.give_up_at - ticket.arrived_at, self._feasibility.sla.ttft_s)
            if enforce and uses <= PRIVATE_USES and now < ticket.arrived_at + prefix_wait_s:
                most_s = prefills[longest] + WORTH_WAITING_S
                prefills = {blocks: cost_s if cost_s <= most_s else math.inf for blocks, cost_s in prefills.items()}
        scores = [
            candidate.load_s + weight * prefill_s * candidate.slowdown
            if (prefill_s := prefills[blocks]) <= candidate.room_s
            else math.inf
            for candidate, blocks in zip(candidates, matches, strict=True)
        ]
        for _ in range(MAX_TRIES):
            if (best := min(scores, default=math.inf)) == math.inf:
                break
            index = scores.index(best)
            candidate, blocks, scores[index] = candidates[index], matches[index], math.inf
            if not enforce or not self._feasibility.reject_reason(
                candidate.replica, ticket, self.cached(ticket, blocks), now
            ):
                self.assign(ticket, candidate, blocks, prefills[blocks], now)
                ticket.choice = _choice(blocks, prefills, len(candidates))
                self.charge(ticket, prefills[blocks], None, now)
                return candidate
            self.refresh(candidate, now)
        return None

    def assign(self, ticket: Ticket, candidate: Candidate, blocks: int, prefill_s: float, now: float) -> None:
        ticket.cached_blocks, ticket.cached = blocks, self.cached(ticket, blocks)
        ticket.prefill_s = candidate.slowdown * prefill_s
        candidate.turn = self._turn = self._turn + 1
        candidate.replica.take(ticket, now)
        candidate.note_change(now)

    def charge(self, ticket: Ticket, prefill_s: float, output_tokens: float | None, now: float) -> None:
        """Charges the request's work to its caller: first the expected work, and at the end the difference."""
        before_s, ticket.work_s = ticket.work_s, self._feasibility.work_s(ticket, prefill_s, output_tokens)
        if ticket.demand.caller:
            self._shares.charge(ticket.demand.caller, ticket.work_s - before_s, now)

    def cached(self, ticket: Ticket, blocks: int) -> float:
        """Returns the tokens expected from `blocks` cached blocks. The 0.5 stands for the last, partial block."""
        return self._stats.cache_trust * ticket.tokens * blocks / (len(ticket.demand.blocks) + 0.5)


def _choice(blocks: int, held: Collection[int], replicas: int) -> Choice:
    """Returns why a replica was chosen. `held` has every distinct number of cached blocks among the replicas."""
    if len(held) == 1:
        return Choice.LOAD if replicas > 1 else Choice.ONLY
    return Choice.PREFIX if blocks == max(held) else Choice.LOAD_OVER_PREFIX
