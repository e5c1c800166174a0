"""Which prompt prefixes one replica's cache should still hold.

A prompt is a list of blocks, each known by a hash of all that comes before its end. So a cache that holds a block holds
every earlier one, and the longest match is found by bisection.
"""

from collections import OrderedDict
from collections.abc import Sequence

BLOCK_BYTES = 512
MAX_PROMPT_BLOCKS = 4096
MAX_BLOCKS = 16384  # for each replica
UNKNOWN_CACHE_TOKENS = 500_000
USABLE_SHARE = 0.85  # answers take the rest


class PrefixIndex:
    def __init__(self, cache_tokens: int | None, max_blocks: int = MAX_BLOCKS) -> None:
        self._max_blocks = max_blocks
        self._capacity = USABLE_SHARE * (cache_tokens or UNKNOWN_CACHE_TOKENS)
        self._tokens = 0.0
        self._dropped: set[int] = set()
        self._dropped_before: set[int] = set()
        self.blocks: OrderedDict[int, tuple[float, int]] = OrderedDict()  # its tokens and its uses, oldest first

    def match(self, blocks: Sequence[int]) -> int:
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
        """Whether the next block was dropped only lately. The index errs on the small side, and the cache does not."""
        return matched < len(blocks) and (blocks[matched] in self._dropped or blocks[matched] in self._dropped_before)

    def uses(self, block: int) -> int:
        return self.blocks[block][1]

    def add(self, blocks: Sequence[int], tokens_each: float) -> None:
        held, new = self.blocks, (tokens_each, 1)
        for block in reversed(blocks):  # so that a prefix is forgotten from its end, as vLLM evicts it
            if entry := held.get(block):
                held[block] = entry[0], entry[1] + 1
                held.move_to_end(block)
            else:
                held[block] = new
                self._tokens += tokens_each
        while held and (self._tokens > self._capacity or len(held) > self._max_blocks):
            block, (tokens, _) = held.popitem(last=False)
            self._tokens -= tokens
            self._dropped.add(block)
        if len(self._dropped) > len(held) // 2:
            self._dropped, self._dropped_before = set(), self._dropped

    def withdraw(self, blocks: Sequence[int]) -> None:
        """Blocks that were never computed, unless another request has brought them since."""
        for block in reversed(blocks):
            if block not in self.blocks or self.uses(block) > 1:
                return
            self._tokens -= self.blocks.pop(block)[0]
