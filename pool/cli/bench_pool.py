"""Starts a temporary pool for `pool bench --compare`, with the same stub engines for each side of the comparison."""

import asyncio
import contextlib
import json
import os
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from pool.admin.client import AdminClient, NotRunningError
from pool.errors import PoolError
from pool.interpreter import python_module
from pool.node import logs
from pool.node.child import Child
from pool.store.folder import StateFolder
from router.protocol import Sla

SIDES = {"admission off": False, "admission on": True}
CAPPED = "tuned cap"
START_S = 60.0


@contextlib.asynccontextmanager
async def stub_pool(engine_args: list[str], replicas: int, sla: Sla) -> AsyncIterator[tuple[str, list[str]]]:
    """Yields the address of a pool whose models are named as in SIDES, and the addresses of the engines for the cap.

    The pool uses `urls` engines, so it needs no Ray. It lists the cap's engines only to wait until they are ready.
    """
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, children = Path(name), []
        catalog = f"[sla]\nttft_s = {sla.ttft_s}\ntokens_per_s = {sla.tokens_per_s}\n"
        for side, enforce in {**SIDES, CAPPED: False}.items():
            urls = []
            for _ in range(replicas):
                listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                urls.append(f"http://127.0.0.1:{listening.getsockname()[1]}")
                command = [*python_module("pool.engines.stub"), *engine_args, "--fd", str(listening.fileno())]
                children.append(Child(command, folder / "log", pass_fds=[listening.fileno()]))
            catalog += f'[models."{side}"]\nurls = {json.dumps(urls)}\nsla.enforce = {json.dumps(enforce)}\n'
        (folder / "models.toml").write_text(catalog)
        env = {key: value for key, value in os.environ.items() if not key.startswith("POOL_")}
        command = [*python_module("pool"), "up", "--port=0", "--ops-port=0"]
        pool = Child(command, folder / "log", env | {"POOL_STATE_DIR": name, "POOL_DRAIN_S": "0"}, cwd=folder)
        try:
            yield await _address(StateFolder(folder), [pool, *children]), urls
        finally:
            with contextlib.suppress(PoolError):  # A clean stop removes the pool's run folder.
                AdminClient(StateFolder(folder)).stop()
                await asyncio.wait_for(pool.wait(), START_S)
            for child in (pool, *children):
                child.signal(9)


async def _address(state: StateFolder, children: list[Child]) -> str:
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline and not any(child.exited.done() for child in children):
        with contextlib.suppress(NotRunningError):
            if (status := AdminClient(state).status()).ready:
                return status.url
        await asyncio.sleep(0.1)
    raise PoolError("The comparison's own pool did not start: " + " | ".join(logs.error_lines(state.path / "log")))
