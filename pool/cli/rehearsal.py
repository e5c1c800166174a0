"""python -m pool.cli.rehearsal HANDOVER STATE_FOLDER: shows that this version could take over a running pool.

It reads that pool's state, and changes none of it. It then starts a temporary pool, upgrades it, and asks it for an
answer. Every earlier version calls this module by its name, and with these arguments.
"""

import asyncio
import importlib
import json
import signal
import sys
from pathlib import Path

import aiohttp

from pool.admin.client import AdminClient
from pool.cli.scratch_pool import scratch_pool
from pool.config import models_file
from pool.control.operations.messages import Upgrade
from pool.control.upgrade.handover import Handover, Release
from pool.control.upgrade.rehearse import DOES_NOT_FIT
from pool.errors import PoolError
from pool.store import keys
from pool.store.folder import StateFolder
from pool.store.spending import Spending

_RAY_PROGRAMS = ("pool.serve.head", "pool.serve.driver")
_REQUEST = {"model": "m-1b", "max_tokens": 2, "stream": True, "messages": [{"role": "user", "content": "Hi"}]}


def main(path: Path, folder: StateFolder) -> None:
    status = DOES_NOT_FIT
    try:
        handover = Handover.load(path)
        Release.installed().require_fit_with(handover.release, runs_ray=handover.ray_address is not None)
        models_file.check(handover.pool.catalog, handover.pool.catalog_path or models_file.SHIPPED)
        keys.load(folder.keys)  # A running pool outlives damage to these files, but no version can start with it.
        Spending(folder.ledger)
        status = 1
        for name in _RAY_PROGRAMS if handover.ray_address else ():
            importlib.import_module(name)
        asyncio.run(_try_a_pool())
    except PoolError as error:
        print("error:", *str(error).splitlines())
        sys.exit(status)


async def _try_a_pool() -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with scratch_pool(["serve", "m-1b"], 1, lambda urls: f"[models.m-1b]\nurls = {json.dumps(urls)}") as pool:
        *_, outcome = await asyncio.to_thread(list, AdminClient(pool.folder).follow(Upgrade(rehearse=False)))
        if outcome.exit_status != 0:
            raise PoolError(outcome.error.splitlines()[0] if outcome.error else pool.error_lines())
        async with aiohttp.request("POST", f"{pool.url}/v1/chat/completions", json=_REQUEST) as response:
            if not (answer := await response.read()).endswith(b"data: [DONE]\n\n"):
                raise PoolError(f"its router gave a broken answer: {answer[-300:]!r}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), StateFolder(Path(sys.argv[2])))
