"""The prefix index of a replica with KV offload: which tier should hold a prefix, and how long it takes to load.

Every prompt is written to all tiers, so the largest tier decides what is a hit. A prefix returns to the GPU in hops,
from each tier to the next faster one, and skips the hops for the part that a faster tier still holds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router.admission.replica.prefixes import PrefixIndex
from router.admission.ticket import Ticket
from router.protocol import Capacity

MAX_TIER_BLOCKS = 131_072  # for each tier of a replica; this covers 64 MiB of prompt text
NOTICED_S = 0.05  # a shorter load is within the error of a TTFT forecast
TIMED_S = 0.2  # a shorter load says little about its tier's speed
INITIAL_SLOWDOWN = 1.25
# A tier's bandwidth is shared across the host, so its forecast rises quickly after a late load and falls slowly.
RISE, FALL, MOST_CHANGE = 0.7, 0.1, 3.0
# A load that takes under half its forecast probably came from a faster tier, so it counts as 0.7 of its forecast.
NO_LOAD_BELOW, NO_LOAD_RATIO = 0.5, 0.7


@dataclass(slots=True)
class _Hop:
    """The transfer from one tier to the next faster tier."""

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
        """Returns the time to load the request's prefix, behind the loads under way at `now` (by default, none)."""
        return max((after_s for _, after_s in self._hops_for(ticket, now)), default=0.0)

    def book(self, ticket: Ticket, now: float) -> None:
        """Reserves time on each hop that the request's prefix needs. Call this before adding the request's blocks."""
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
        """Yields each hop that the prefix needs, slowest tier first, with the seconds from now until the hop ends."""
        blocks, after_s = ticket.demand.blocks, 0.0
        held = self.match(blocks)
        for index, hop in reversed(list(enumerate(self._hops))):
            if (missing := held - hop.faster.match(blocks)) > 0:
                tokens = ticket.tokens * missing / len(blocks)
                after_s = max(after_s, hop.busy_until - now) + tokens * hop.token_s * hop.slowdown
                yield index, after_s
