"""Waits for the reconciler to bring something about."""

import asyncio
import contextlib
from collections.abc import Callable

POLL_S = 0.1


async def until(condition: Callable[[], object], timeout_s: float | None = None) -> bool:
    """Returns True as soon as the condition holds, and False if the time runs out first."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():  # noqa: ASYNC110 (the state has no event to wait on)
                await asyncio.sleep(POLL_S)
            return True
    return False
