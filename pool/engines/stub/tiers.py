"""Simulates KV cache offload tiers. Writes go to all tiers and take no time. Reads pass through each faster tier."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from pool.domain.kv_tiers import CHUNK_BLOCKS
from pool.engines.stub.cache import BLOCK_TOKENS
from router.protocol import KvTier

CHUNK_TOKENS = CHUNK_BLOCKS * BLOCK_TOKENS


@dataclass
class _Store:
    tier: KvTier
    chunks: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the least recently used first
    busy_until: float = 0.0  # a tier serves one load at a time

    def hits(self, chunks: Sequence[int], start: int) -> int:
        return next((index for index in range(start, len(chunks)) if chunks[index] not in self.chunks), len(chunks))


class TieredCache:
    def __init__(self, tiers: Sequence[KvTier]) -> None:
        self._stores = [_Store(tier) for tier in tiers]

    def store(self, hashes: Sequence[int]) -> None:
        for store in self._stores:
            for chunk in reversed(_chunks(hashes)):
                store.chunks[chunk] = None
                store.chunks.move_to_end(chunk)
            while len(store.chunks) > store.tier.tokens // CHUNK_TOKENS:
                store.chunks.popitem(last=False)

    def load(self, hashes: Sequence[int], gpu_blocks: int, now: float) -> tuple[int, float]:
        """Loads a prefix whose first `gpu_blocks` are cached. Returns the blocks then on the GPU, and the end time."""
        # Data on disk passes through the memory tier, so a load is limited to that tier's size.
        chunks, reach = _chunks(hashes), [gpu_blocks // CHUNK_BLOCKS]
        chunks = chunks[: reach[0] + self._stores[0].tier.tokens // CHUNK_TOKENS]
        for store in self._stores:
            reach.append(store.hits(chunks, reach[-1]))
        for store, nearer in reversed(list(zip(self._stores, reach, strict=False))):
            if tokens := (reach[-1] - nearer) * CHUNK_TOKENS:
                now = store.busy_until = max(now, store.busy_until) + tokens * store.tier.token_s
        return reach[-1] * CHUNK_BLOCKS, now


def _chunks(hashes: Sequence[int]) -> Sequence[int]:
    """Returns each chunk's key, which is the hash of its last block."""
    return hashes[CHUNK_BLOCKS - 1 :: CHUNK_BLOCKS]
