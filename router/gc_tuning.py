"""Runs full garbage collections only when there is garbage.

Python runs a full collection whenever enough objects have grown old, as every stream's objects do. At 3,840 streams
that stalls the event loop for about 200 ms. Requests leave no reference cycles behind, so this module collects only
when memory grows beyond what the open connections explain.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

BLOCKS_PER_CONNECTION = 500  # about twice what a running stream holds
SPARE_BLOCKS = 500_000
CHECK_S = 5.0
_NEVER = 2**31 - 1


async def collect_garbage(connections: Callable[[], int]) -> None:
    gc.freeze()
    gc.set_threshold(2000, 5, _NEVER)
    baseline = sys.getallocatedblocks()
    while True:
        await asyncio.sleep(CHECK_S)
        in_use = connections() * BLOCKS_PER_CONNECTION
        if sys.getallocatedblocks() > baseline + in_use + SPARE_BLOCKS:
            gc.collect()
            baseline = max(baseline, sys.getallocatedblocks() - in_use)
