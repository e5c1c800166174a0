"""Starts the pool of `pool bench --compare`, with the same stub engines for each side of the comparison."""

import contextlib
import json
from collections.abc import AsyncIterator

from pool.cli.scratch_pool import scratch_pool
from router.protocol import Sla

SIDES = {"admission off": False, "admission on": True}
CAPPED = "tuned cap"


@contextlib.asynccontextmanager
async def stub_pool(engine_args: list[str], replicas: int, sla: Sla) -> AsyncIterator[tuple[str, list[str]]]:
    """Yields the address of a pool whose models are named as in SIDES, and the addresses of the engines for the cap.

    The pool lists the cap's engines only to wait until they are ready.
    """
    sides = {**SIDES, CAPPED: False}

    def catalog(urls: list[str]) -> str:
        text = f"[sla]\nttft_s = {sla.ttft_s}\ntokens_per_s = {sla.tokens_per_s}\n"
        for index, (side, enforce) in enumerate(sides.items()):
            own = urls[index * replicas : (index + 1) * replicas]
            text += f'[models."{side}"]\nurls = {json.dumps(own)}\nsla.enforce = {json.dumps(enforce)}\n'
        return text

    async with scratch_pool(engine_args, len(sides) * replicas, catalog) as pool:
        yield pool.url, pool.engine_urls[-replicas:]
