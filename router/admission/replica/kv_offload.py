"""The prefix index of a replica with KV offload: which tier should hold a prefix, and how long it takes to load.

Every prompt is written to all tiers, so the largest tier decides what is a hit. A prefix returns to the GPU in hops,
from each tier to the next faster one, and skips the hops for the part that a faster tier still holds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from router.admission import tuning
from router.admission.replica.flight import Flight
from router.admission.replica.prefixes import PrefixIndex
from router.protocol import Capacity

MAX_TIER_BLOCKS = 131_072  # for each tier of a replica; this covers 64 MiB of prompt text


@dataclass(slots=True)
class _Hop:
    """The transfer from one tier to the next faster tier."""

    faster: PrefixIndex
    token_s: float
    slowdown: float = 1.0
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

    def load(self, blocks: Sequence[int], tokens: float, now: float = math.inf) -> tuple[float, int]:
        """Returns the time to load a prompt's prefix, and the slowest tier that has to be read.

        The load waits behind those under way at `now`; by default there are none.
        """
        hops = list(self._hops_for(blocks, tokens, now))
        return (hops[-1][1], hops[0][0]) if hops else (0.0, 0)

    def book(self, blocks: Sequence[int], tokens: float, now: float) -> None:
        """Reserves time on each hop that a prompt's prefix needs. Call this before adding the prompt's blocks."""
        for index, after_s in self._hops_for(blocks, tokens, now):
            self._hops[index].busy_until = now + after_s

    def note_first_token(self, flight: Flight, took_s: float) -> None:
        if flight.load_s > tuning.TIER_TIMED_S:
            ratio = min((took_s - flight.prefill_s) / flight.load_s, tuning.TIER_MOST_CHANGE)
            if ratio < tuning.TIER_NO_LOAD_BELOW:
                ratio = tuning.TIER_NO_LOAD_RATIO
            self._hops[flight.load_tier].slowdown *= ratio ** (tuning.TIER_RISE if ratio > 1 else tuning.TIER_FALL)

    def _hops_for(self, blocks: Sequence[int], tokens: float, now: float) -> Iterator[tuple[int, float]]:
        """Yields each hop that the prefix needs, slowest tier first, with the seconds from now until the hop ends."""
        held, after_s = self.match(blocks), 0.0
        for index, hop in reversed(list(enumerate(self._hops))):
            if (missing := held - hop.faster.match(blocks)) > 0:
                moved = tokens * missing / len(blocks)
                after_s = max(after_s, hop.busy_until - now) + moved * hop.token_s * hop.slowdown
                yield index, after_s
