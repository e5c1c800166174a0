"""Tracks which prompt prefixes one replica's KV cache should still hold.

A prompt is a list of blocks, each identified by a hash of the whole prompt up to the block's end. A cache that holds a
block therefore holds every earlier block, and bisection finds the longest match.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice

from router.admission import tuning

BLOCK_BYTES = 512
MAX_PROMPT_BLOCKS = 4096
MAX_BLOCKS = 16384  # for each replica
UNKNOWN_CACHE_TOKENS = 500_000


class PrefixIndex:
    def __init__(self, cache_tokens: int | None, max_blocks: int = MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        self._capacity = tuning.PROMPT_CACHE_SHARE * (cache_tokens or UNKNOWN_CACHE_TOKENS)
        self._tokens = 0.0
        self._dropped: set[int] = set()
        self._dropped_before: set[int] = set()
        # Each block's token count and use count, least recently used first.
        self.blocks: OrderedDict[int, tuple[float, int]] = OrderedDict()

    def match(self, blocks: Sequence[int]) -> int:
        """Returns how many leading blocks of a prompt the cache should hold."""
        held = self.blocks
        if not blocks or blocks[0] not in held:
            return 0
        if blocks[-1] in held:
            return len(blocks)
        low, high = 1, len(blocks)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if blocks[middle] in held else (low, middle)
        return low

    def may_hold_more(self, blocks: Sequence[int], matched: int) -> bool:
        """Returns whether the next block was evicted only recently. The real cache is larger, and may still hold it."""
        return matched < len(blocks) and (blocks[matched] in self._dropped or blocks[matched] in self._dropped_before)

    def uses(self, block: int) -> int:
        return self.blocks[block][1]

    def add(self, blocks: Sequence[int], tokens_each: float) -> None:
        held, new, added = self.blocks, (tokens_each, 1), 0
        for block in reversed(blocks):  # in reverse, so that a prefix is evicted from its end, as vLLM does
            if entry := held.get(block):
                held[block] = entry[0], entry[1] + 1
                held.move_to_end(block)
            else:
                held[block] = new
                added += 1
        self._tokens += added * tokens_each
        while held and (self._tokens > self._capacity or len(held) > self._max_blocks):
            block, (tokens, _) = held.popitem(last=False)
            self._tokens -= tokens
            self._dropped.add(block)
        if len(self._dropped) > len(held) // 2:
            self._dropped, self._dropped_before = set(), self._dropped

    def save(self) -> tuple[list[int], float]:
        """Returns the arguments with which `add` gives an empty index the most recently used blocks."""
        return list(islice(reversed(self.blocks), MAX_BLOCKS)), self._tokens / max(len(self.blocks), 1)

    def withdraw(self, blocks: Sequence[int]) -> None:
        """Removes blocks that were never computed, unless another request has also used them."""
        for block in reversed(blocks):
            if block not in self.blocks or self.uses(block) > 1:
                return
            self._tokens -= self.blocks.pop(block)[0]
