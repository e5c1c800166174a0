"""Accepts clients' connections and keeps their number within what the process can hold."""

import asyncio
import contextlib
import heapq
import resource
import socket
from collections.abc import Callable
from typing import cast

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.server import ServerState

from router.http.connection import ClientConnection

MAX_CONNECTIONS = 16384
ACCEPT_BATCH = 32  # uvloop's own server accepts one connection per loop iteration, so a burst would wait for seconds
UNSENT_BYTES = 128 << 10  # what the kernel may buffer for a client that is not reading


def raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10240, 65536):  # macOS reports no hard limit, and may refuse the higher one
        with contextlib.suppress(ValueError, OSError):
            soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


class Listener:
    def __init__(self, sock: socket.socket, app: ASGIApp, clock: Callable[[], float]) -> None:
        self._socket = sock
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._config = Config(
            app,
            ws="none",
            lifespan="off",
            interface="asgi3",
            proxy_headers=False,
            log_config=None,
            access_log=False,
        )
        self._state = ServerState()
        self._opening: set[asyncio.Task[object]] = set()
        self.connections = cast(set[ClientConnection], self._state.connections)
        # A request takes two descriptors: the client's and the engine's.
        self.limit = min(MAX_CONNECTIONS, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - 64) // 2)
        sock.setblocking(False)
        with contextlib.suppress(OSError, AttributeError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)
        self._loop.add_reader(sock.fileno(), self._accept)

    def tick(self, now: float) -> None:
        for connection in list(self.connections):
            connection.enforce_deadlines(now)
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def close(self) -> None:
        self._stop_accepting()
        for connection in list(self.connections):
            connection.transport.close()

    def _accept(self) -> None:
        room = self.limit - len(self.connections) - len(self._opening)
        if room <= 0:
            return self._make_room()
        for _ in range(min(room, ACCEPT_BATCH)):
            try:
                sock, _ = self._socket.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of descriptors
                return self._make_room()
            task = self._loop.create_task(self._open(sock))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(
                lambda: ClientConnection(self._config, self._state, self._clock), sock
            )

    def _make_room(self) -> None:
        """Closes the connections that have been idle or sending the longest.

        With none, stops accepting until a tick.
        """
        waiting = (connection for connection in self.connections if not connection.serving)
        oldest = heapq.nsmallest(self.limit // 64 + 1, waiting, key=lambda connection: connection.active_at)
        for connection in oldest:
            connection.transport.abort()
        if not oldest and not self._opening:
            self._stop_accepting()

    def _stop_accepting(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
