"""The stub's KV cache, in blocks. A full block can be shared, and is keyed by the hash of the prefix it ends."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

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
        self._shared: Counter[int] = Counter()
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.capacity - self._private - len(self._shared)

    def hits(self, hashes: Sequence[int]) -> int:
        missing = (i for i, each in enumerate(hashes) if each not in self._shared and each not in self._idle)
        return next(missing, len(hashes))

    def in_use(self, hashes: Iterable[int]) -> int:
        return sum(each in self._shared for each in hashes)

    def share(self, hashes: Iterable[int]) -> None:
        for each in hashes:
            self._idle.pop(each, None)
            self._shared[each] += 1

    def take(self, count: int) -> None:
        self._private += count
        while len(self._idle) > self.free:
            self._idle.popitem(last=False)

    def publish(self, hashes: Sequence[int]) -> None:
        """Turns private blocks that have become full into shared blocks."""
        self._private -= len(hashes)
        self.share(hashes)

    def release(self, hashes: Sequence[int], private: int) -> None:
        self._private -= private
        for each in reversed(hashes):  # reversed, so that a prefix's last blocks are evicted first
            self._shared[each] -= 1
            if not self._shared[each]:
                del self._shared[each]
                self._idle[each] = None
