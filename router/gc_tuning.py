"""Collects garbage only when there is some.

Python collects whenever enough objects have been made, and stalls the event loop for about 200 ms when it looks at the
objects of 3,840 streams. Requests leave no reference cycles behind, so this module collects only when memory grows
beyond what the open requests explain.
"""

import asyncio
import gc
import sys
from collections.abc import Callable

BLOCKS_PER_CONNECTION = 500  # about twice what a running stream holds
SPARE_BLOCKS = 500_000
CHECK_S = 5.0


async def collect_garbage(connections: Callable[[], int]) -> None:
    gc.freeze()
    gc.disable()
    baseline = sys.getallocatedblocks()
    while True:
        await asyncio.sleep(CHECK_S)
        in_use = connections() * BLOCKS_PER_CONNECTION
        if sys.getallocatedblocks() > baseline + in_use + SPARE_BLOCKS:
            gc.collect()
            baseline = max(baseline, sys.getallocatedblocks() - in_use)
