"""The stub's KV cache, in blocks. A full block can be shared, and is keyed by the hash of the prefix it ends."""

from bisect import bisect
from collections import OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 16


def block_hashes(tokens: Sequence[str | int], salt: str | None = None) -> list[int]:
    hashes, running = [], hash(salt)
    for start in range(0, len(tokens) - BLOCK_TOKENS + 1, BLOCK_TOKENS):
        running = hash((running, *tokens[start : start + BLOCK_TOKENS]))
        hashes.append(running)
    return hashes


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class KvCache:
    """Tracks private, shared and idle blocks. An idle block stays cached for later hits until its space is needed."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity = capacity_tokens // BLOCK_TOKENS
        self._private = 0
        self._shared: dict[int, int] = {}  # how many sequences use each block
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.capacity - self._private - len(self._shared)

    def hits(self, hashes: Sequence[int]) -> int:
        """Returns how many leading blocks are cached. A prefix is evicted from its end, so bisection finds that."""
        return bisect(hashes, False, key=lambda each: each not in self._shared and each not in self._idle)

    def in_use(self, hashes: Sequence[int]) -> int:
        return bisect(hashes, False, key=lambda each: each not in self._shared)

    def share(self, hashes: Sequence[int]) -> None:
        shared, idle = self._shared, self._idle
        for each in hashes:
            if each in idle:
                del idle[each]
            shared[each] = shared.get(each, 0) + 1

    def take(self, count: int) -> None:
        self._private += count
        for _ in range(len(self._idle) - self.free):
            self._idle.popitem(last=False)

    def publish(self, hashes: Sequence[int]) -> None:
        """Turns private blocks that have become full into shared blocks."""
        self._private -= len(hashes)
        self.share(hashes)

    def release(self, hashes: Sequence[int], private: int) -> None:
        self._private -= private
        shared, idle = self._shared, self._idle
        for each in reversed(hashes):  # reversed, so that a prefix's last blocks are evicted first
            if users := shared.pop(each) - 1:
                shared[each] = users
            else:
                idle[each] = None
