"""Serves the admin API on the pool's Unix socket, and the ops app on the ops port."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

from pool.admin.api import build_admin_app
from pool.admin.ops_app import build_ops_app
from pool.admin.status import StatusReporter
from pool.control.main import RunningPool
from router.http.listener import Listener

MAX_CONNECTIONS = 128  # On each socket. Beyond this, idle connections are closed, so descriptors never run out.


@contextlib.asynccontextmanager
async def serving(pool: RunningPool, reporter: StatusReporter) -> AsyncIterator[None]:
    pool.recorder.start_exporting(reporter.status)
    with socket.create_server(str(pool.folder.admin_socket), family=socket.AF_UNIX, backlog=1024) as admin_socket:
        pool.folder.admin_socket.chmod(0o600)
        apps = {
            admin_socket: build_admin_app(pool, reporter),
            pool.ports.ops: build_ops_app(reporter, pool.recorder.metrics),
        }
        listeners = [Listener(sock, app, pool.clock) for sock, app in apps.items()]
        for listener, name in zip(listeners, ("The admin socket", "The ops port"), strict=True):
            listener.limit = min(listener.limit // 4, MAX_CONNECTIONS)
            pool.plane.supervisor.every(1, name, listener.tick)
        try:
            yield
        finally:
            for listener in listeners:
                listener.close()
            await asyncio.sleep(0)  # This lets the connections close while the loop still runs.
