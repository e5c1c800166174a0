"""Serves the admin API on the pool's Unix socket, and the ops app on the ops port."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from pool.admin.api import build_admin_apps
from pool.admin.ops_app import build_ops_app
from pool.admin.status import StatusReporter
from pool.control.main import RunningPool
from router.http.listener import Listener

MAX_CONNECTIONS = 128  # On each socket. Beyond this, idle connections are closed, so descriptors never run out.


@contextlib.asynccontextmanager
async def serving(pool: RunningPool, reporter: StatusReporter) -> AsyncIterator[None]:
    pool.recorder.start_exporting(reporter.status)
    on_socket, behind_token = build_admin_apps(pool, reporter)
    for name, sock, app in (
        ("The admin socket", pool.holdings.admin, on_socket),
        ("The ops port", pool.holdings.ops, build_ops_app(reporter, pool.recorder.metrics, behind_token)),
    ):
        listener = pool.listeners[name] = Listener(sock, app, pool.clock)
        listener.limit = min(listener.limit // 4, MAX_CONNECTIONS)
    try:
        yield
    finally:
        for listener in pool.listeners.values():
            listener.close()
        await asyncio.sleep(0)  # This lets the connections close while the loop still runs.
