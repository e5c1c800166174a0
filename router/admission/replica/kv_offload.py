"""The prefix index of a replica with KV tiers: which tier should hold a prefix, and how long it takes to come back.

Every prompt is written to all tiers. So the largest decides what is a hit, and each faster one saves a leg of its trip.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router.admission.replica.prefixes import PrefixIndex
from router.admission.ticket import Ticket
from router.protocol import Capacity

MAX_TIER_BLOCKS = 131_072  # in each tier of a replica: 64 MiB of prompts
NOTICED_S = 0.05  # a shorter load is lost in the error of a first token's forecast
TIMED_S = 0.2  # a shorter one says little of its tier's speed
INITIAL_SLOWDOWN = 1.25
# A tier's speed is the host's, and shared. So its forecast rises fast after a late load, and falls slowly.
RISE, FALL, MOST_CHANGE = 0.7, 0.1, 3.0
# The index errs on the small side, so a very quick load has probably come from a faster tier, and counts for less.
NO_LOAD_BELOW, NO_LOAD_RATIO = 0.5, 0.7


@dataclass(slots=True)
class _Hop:
    """From one tier to the next faster."""

    faster: PrefixIndex
    token_s: float
    slowdown: float = INITIAL_SLOWDOWN
    busy_until: float = -math.inf


class TieredIndex(PrefixIndex):
    def __init__(self, capacity: Capacity) -> None:
        sizes = [capacity.kv_tokens or 0]
        for tier in capacity.tiers:
            sizes.append(max(tier.tokens, sizes[-1]))
        super().__init__(sizes[-1], MAX_TIER_BLOCKS)
        self._hops = [
            _Hop(PrefixIndex(size, MAX_TIER_BLOCKS), tier.token_s)
            for size, tier in zip(sizes, capacity.tiers, strict=False)
        ]

    def add(self, blocks: Sequence[int], tokens_each: float) -> None:
        super().add(blocks, tokens_each)
        for hop in self._hops:
            hop.faster.add(blocks, tokens_each)

    def withdraw(self, blocks: Sequence[int]) -> None:
        super().withdraw(blocks)
        for hop in self._hops:
            hop.faster.withdraw(blocks)

    def load_s(self, ticket: Ticket, now: float = math.inf) -> float:
        """Behind the loads that are under way `now`; by default, with none."""
        return max((after_s for _, after_s in self._hops_for(ticket, now)), default=0.0)

    def book(self, ticket: Ticket, now: float) -> None:
        """Before its blocks are added."""
        for index, after_s in self._hops_for(ticket, now):
            self._hops[index].busy_until = now + after_s
            ticket.load_s, ticket.load_tier = after_s, max(ticket.load_tier, index)
        ticket.exclude_from_timing |= ticket.load_s > NOTICED_S

    def note_first_token(self, ticket: Ticket, took_s: float) -> None:
        if ticket.load_s > TIMED_S:
            ratio = min((took_s - ticket.prefill_s) / ticket.load_s, MOST_CHANGE)
            if ratio < NO_LOAD_BELOW:
                ratio = NO_LOAD_RATIO
            self._hops[ticket.load_tier].slowdown *= ratio ** (RISE if ratio > 1 else FALL)

    def _hops_for(self, ticket: Ticket, now: float) -> Iterator[tuple[int, float]]:
        """The legs that its prefix must travel, the slowest first, and how long from now each ends."""
        blocks, after_s = ticket.demand.blocks, 0.0
        held = self.match(blocks)
        for index, hop in reversed(list(enumerate(self._hops))):
            if (missing := held - hop.faster.match(blocks)) > 0:
                tokens = ticket.tokens * missing / len(blocks)
                after_s = max(after_s, hop.busy_until - now) + tokens * hop.token_s * hop.slowdown
                yield index, after_s
