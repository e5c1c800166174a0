"""Starts a temporary pool of stub engines. They are `urls` engines, so it needs no Ray."""

import asyncio
import contextlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from pool.admin.client import AdminClient, NotRunningError
from pool.errors import PoolError
from pool.interpreter import python_module
from pool.node import logs
from pool.node.child import Child
from pool.node.helper_process import RETRYING
from pool.store.folder import StateFolder

START_S = 60.0


class ScratchPool(NamedTuple):
    folder: StateFolder
    url: str
    engine_urls: list[str]

    def error_lines(self) -> str:
        return _error_lines(self.folder)


@contextlib.asynccontextmanager
async def scratch_pool(
    engine_args: list[str], count: int, catalog: Callable[[list[str]], str]
) -> AsyncIterator[ScratchPool]:
    """Yields the pool once it is ready. `catalog` makes its models.toml from the engines' addresses."""
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, children, urls = Path(name), [], []
        for _ in range(count):
            listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            urls.append(f"http://127.0.0.1:{listening.getsockname()[1]}")
            command = [*python_module("pool.engines.stub"), *engine_args, "--fd", str(listening.fileno())]
            children.append(Child.start(command, folder / "log", pass_fds=[listening.fileno()]))
        (folder / "models.toml").write_text(catalog(urls))
        env = {key: value for key, value in os.environ.items() if not key.startswith(("POOL_", "OTEL_"))}
        command = [*python_module("pool"), "up", "--port=0", "--ops-port=0"]
        pool = Child.start(command, folder / "log", env | {"POOL_STATE_DIR": name, "POOL_DRAIN_S": "0"}, cwd=folder)
        state = StateFolder(folder)
        try:
            yield ScratchPool(state, await _address(state, [pool, *children]), urls)
        finally:
            with contextlib.suppress(PoolError):  # A clean stop removes the pool's run folder.
                AdminClient(state).stop()
                await asyncio.wait_for(pool.wait(), START_S)
            for child in (pool, *children):
                child.signal(signal.SIGKILL)


async def _address(state: StateFolder, children: list[Child]) -> str:
    deadline = time.monotonic() + START_S
    while time.monotonic() < deadline and not any(child.exited.done() for child in children):
        with contextlib.suppress(NotRunningError):
            if (status := AdminClient(state).status()).ready:
                return status.url
            if status.problems:
                raise PoolError(status.problems[0].partition(RETRYING)[0])
        await asyncio.sleep(0.1)
    raise PoolError(f"A temporary pool did not start: {_error_lines(state)}")


def _error_lines(state: StateFolder) -> str:
    return " | ".join(logs.error_lines(state.path / "log"))
