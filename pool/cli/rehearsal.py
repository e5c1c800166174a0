"""python -m pool.cli.rehearsal HANDOVER: shows that this version could take over a running pool, and changes nothing.

It reads the pool's state, loads every program of the project, and serves one request from a scratch pool.
"""

import asyncio
import importlib
import json
import sys
from pathlib import Path

import aiohttp

from pool.cli.scratch_pool import scratch_pool
from pool.config import models_file
from pool.control.upgrade.handover import Handover, Release
from pool.control.upgrade.upgrader import DOES_NOT_FIT
from pool.errors import PoolError

_RAY_PROGRAMS = ("pool.serve.head", "pool.serve.driver")


def main(path: Path) -> None:
    try:
        handover = Handover.load(path)
        Release.installed().require_fit_with(handover.release, runs_ray=handover.ray_address is not None)
        models_file.check(handover.pool.catalog, handover.pool.catalog_path or models_file.SHIPPED)
    except PoolError as error:
        print("error:", *str(error).splitlines())
        sys.exit(DOES_NOT_FIT)
    for name in _RAY_PROGRAMS if handover.ray_address else ():
        importlib.import_module(name)
    try:
        asyncio.run(_serve_one_request())
    except PoolError as error:
        sys.exit(f"error: {error}")


async def _serve_one_request() -> None:
    body = {"model": "m-1b", "max_tokens": 2, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}
    async with (
        scratch_pool(["serve", "m-1b"], 1, lambda urls: f"[models.m-1b]\nurls = {json.dumps(urls)}") as (url, _),
        aiohttp.request("POST", f"{url}/v1/chat/completions", json=body) as response,
    ):
        if not (answer := await response.read()).endswith(b"data: [DONE]\n\n"):
            raise PoolError(f"its router gave a broken answer: {answer[-300:]!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
