"""Where a request goes: to the replica where it costs least, of those that the guard allows."""

import math
from collections.abc import Collection, Container
from dataclasses import dataclass

from router.admission.estimate.cost import Costs
from router.admission.estimate.statistics import WorkloadStats
from router.admission.feasibility import Guard
from router.admission.queues.fair_share import Shares
from router.admission.replica.state import Replica
from router.admission.ticket import Ticket
from router.protocol import Choice

OPEN_REQUEST_S = 0.01  # what an open request weighs against backlog; without it, streams herd on one replica
TURN_S = 1e-13  # only breaks ties
MAX_TRIES = 6  # replicas that the guard is asked about, which bounds the cost of a decision
# Prefill that a cache would have saved stalls everyone, so it weighs this much more than a wait. The weight is divided
# by the prefix's uses: a second copy of a popular one soon pays for itself.
AFFINITY = 16.0
PATIENCE = 0.5  # the share of its time to spare that a request waits for the replica that holds its prefix
WORTH_WAITING_S = 0.05  # of prefill saved
PRIVATE_USES = 2  # a prefix with more is popular, and is not waited for


@dataclass(eq=False, slots=True)
class Offer:
    """A replica's standing, kept up to date so that a decision need not work it out for each."""

    replica: Replica
    blocks: Container[int]  # those of its prefix index
    routable: bool = True
    room_s: float = math.inf
    load_s: float = 0.0
    slowness: float = 1.0
    turn: int = 0  # when it was last chosen
    suspect_until: float = -math.inf

    def note_change(self, now: float) -> None:
        """Its room is taken to be unlimited until a tick or the guard says otherwise."""
        replica = self.replica
        self.room_s, self.slowness = math.inf, replica.meter.slowness
        self.load_s = replica.progress.backlog_s(now) + OPEN_REQUEST_S * replica.in_flight + TURN_S * self.turn


class Placement:
    def __init__(self, costs: Costs, habits: WorkloadStats, guard: Guard, shares: Shares) -> None:
        self._costs = costs
        self._habits = habits
        self._guard = guard
        self._shares = shares
        self._turn = 0

    def refresh(self, offer: Offer, now: float) -> None:
        offer.note_change(now)
        if self._guard.sla.enforce:
            offer.room_s = self._guard.room_s(offer.replica, now) / offer.slowness

    def expect_length(self, ticket: Ticket) -> None:
        ticket.length = min(self._habits.length, ticket.demand.max_tokens or math.inf, self._guard.context_length)

    def prefill_s(self, ticket: Ticket, blocks: int) -> float:
        """On a typical replica that holds that many of its blocks."""
        return self._costs.prefill.likely_s(*ticket.prefill_work(self.cached(ticket, blocks)))

    def matches(self, ticket: Ticket, offers: list[Offer]) -> list[int]:
        """How many of its blocks each holds. Most hold as many as the first does: none, or a popular prefix."""
        blocks = ticket.demand.blocks
        if not blocks or not offers:
            return [0] * len(offers)
        usual = offers[0].replica.prefixes.match(blocks)
        last, following = blocks[usual - 1], blocks[usual] if usual < len(blocks) else None
        return [
            usual
            if following not in offer.blocks and (not usual or last in offer.blocks)
            else offer.replica.prefixes.match(blocks)
            for offer in offers
        ]

    def place(self, ticket: Ticket, offers: list[Offer], matches: list[int], now: float) -> Offer | None:
        """Checks and reserves in one step."""
        prefills = {blocks: self.prefill_s(ticket, blocks) for blocks in set(matches)}
        weight, enforce = 1.0, self._guard.sla.enforce
        if len(prefills) > 1:
            longest = max(prefills)
            uses = offers[matches.index(longest)].replica.prefixes.uses(ticket.demand.blocks[longest - 1])
            weight = AFFINITY / uses
            patience_s = PATIENCE * min(ticket.give_up_at - ticket.arrived_at, self._guard.sla.ttft_s)
            if enforce and uses <= PRIVATE_USES and now < ticket.arrived_at + patience_s:
                most_s = prefills[longest] + WORTH_WAITING_S
                prefills = {blocks: each if each <= most_s else math.inf for blocks, each in prefills.items()}
        scores = [
            offer.load_s + weight * prefill_s * offer.slowness
            if (prefill_s := prefills[blocks]) <= offer.room_s
            else math.inf
            for offer, blocks in zip(offers, matches, strict=True)
        ]
        for _ in range(MAX_TRIES):
            if (best := min(scores, default=math.inf)) == math.inf:
                break
            index = scores.index(best)
            offer, blocks, scores[index] = offers[index], matches[index], math.inf
            if not enforce or not self._guard.obstacle(offer.replica, ticket, self.cached(ticket, blocks), now):
                self.assign(ticket, offer, blocks, prefills[blocks], now)
                ticket.choice = _choice(blocks, prefills, len(offers))
                self.charge(ticket, prefills[blocks], None, now)
                return offer
            self.refresh(offer, now)
        return None

    def assign(self, ticket: Ticket, offer: Offer, blocks: int, prefill_s: float, now: float) -> None:
        ticket.cached_blocks, ticket.cached = blocks, self.cached(ticket, blocks)
        ticket.prefill_s = offer.slowness * prefill_s
        offer.turn = self._turn = self._turn + 1
        offer.replica.take(ticket, now)
        offer.note_change(now)

    def charge(self, ticket: Ticket, prefill_s: float, output_tokens: float | None, now: float) -> None:
        """Its caller pays for the work expected, and then for the difference to the work done."""
        before_s, ticket.work_s = ticket.work_s, self._guard.work_s(ticket, prefill_s, output_tokens)
        if ticket.demand.caller:
            self._shares.charge(ticket.demand.caller, ticket.work_s - before_s, now)

    def cached(self, ticket: Ticket, blocks: int) -> float:
        """Half a block, on average, follows the last whole one."""
        return self._habits.cache_trust * ticket.tokens * blocks / (len(ticket.demand.blocks) + 0.5)


def _choice(blocks: int, held: Collection[int], replicas: int) -> Choice:
    """`held` has each number of blocks that some replica holds."""
    if len(held) == 1:
        return Choice.LOAD if replicas > 1 else Choice.ONLY
    return Choice.PREFIX if blocks == max(held) else Choice.LOAD_OVER_PREFIX
