"""Where a request goes: to the replica where it costs least, of those that the guard allows."""

import math
from collections.abc import Collection, Container
from dataclasses import dataclass

from router.admission.estimate.cost import CostModel
from router.admission.estimate.statistics import WorkloadStats
from router.admission.feasibility import Feasibility
from router.admission.queues.fair_share import FairShares
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Ticket
from router.protocol import Choice

OPEN_REQUEST_S = 0.01  # what an open request weighs against backlog; without it, streams herd on one replica
TURN_S = 1e-13  # only breaks ties
MAX_TRIES = 6  # replicas that the guard is asked about, which bounds the cost of a decision
# Prefill that a cache would have saved stalls everyone, so it weighs this much more than a wait. The weight is divided
# by the prefix's uses: a second copy of a popular one soon pays for itself.
AFFINITY = 16.0
PREFIX_WAIT_SHARE = 0.5  # the share of its time to spare that a request waits for the replica that holds its prefix
WORTH_WAITING_S = 0.05  # of prefill saved
PRIVATE_USES = 2  # a prefix with more is popular, and is not waited for


@dataclass(eq=False, slots=True)
class Candidate:
    """A replica's standing, kept up to date so that a decision need not work it out for each."""

    replica: ReplicaState
    blocks: Container[int]  # those of its prefix index
    routable: bool = True
    room_s: float = math.inf
    load_s: float = 0.0
    slowdown: float = 1.0
    turn: int = 0  # when it was last chosen
    suspect_until: float = -math.inf

    def note_change(self, now: float) -> None:
        """Its room is taken to be unlimited until a tick or the guard says otherwise."""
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
        """On a typical replica that holds that many of its blocks."""
        return self._costs.prefill.likely_s(*ticket.prefill_work(self.cached(ticket, blocks)))

    def matches(self, ticket: Ticket, candidates: list[Candidate]) -> list[int]:
        """How many of its blocks each holds. Most hold as many as the first does: none, or a popular prefix."""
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
        """Checks and reserves in one step."""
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
        """Its caller pays for the work expected, and then for the difference to the work done."""
        before_s, ticket.work_s = ticket.work_s, self._feasibility.work_s(ticket, prefill_s, output_tokens)
        if ticket.demand.caller:
            self._shares.charge(ticket.demand.caller, ticket.work_s - before_s, now)

    def cached(self, ticket: Ticket, blocks: int) -> float:
        """Half a block, on average, follows the last whole one."""
        return self._stats.cache_trust * ticket.tokens * blocks / (len(ticket.demand.blocks) + 0.5)


def _choice(blocks: int, held: Collection[int], replicas: int) -> Choice:
    """`held` has each number of blocks that some replica holds."""
    if len(held) == 1:
        return Choice.LOAD if replicas > 1 else Choice.ONLY
    return Choice.PREFIX if blocks == max(held) else Choice.LOAD_OVER_PREFIX
