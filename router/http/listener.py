"""Accepts clients' connections, keeps their number within its limit, and spreads them evenly over the workers.

All workers accept from one socket. A worker that has more than its share lets the others accept first, and passes a
connection to them when it is between two requests. A retiring worker passes on all its connections in that way, so a
client never finds its connection closed.
"""

import asyncio
import contextlib
import heapq
import math
import resource
import socket
from collections.abc import Callable
from typing import NamedTuple, cast

from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.server import ServerState

from router.http.connection import ClientConnection

MAX_CONNECTIONS = 16384
# uvloop's own server accepts one connection in each turn of the loop, so a burst would wait for seconds, unseen. The
# number here doubles for as long as it leaves connections waiting.
FIRST_ACCEPTS, MOST_ACCEPTS = 32, 1024
UNSENT_BYTES = 128 << 10  # what the kernel may buffer for a client that is not reading
CROWDED = 1.1  # a worker's share is this many times the mean, and one more
YIELD_S = 0.005


class Handoff(NamedTuple):
    """The two ends of the datagram socket pair over which workers pass connections to each other."""

    taking: socket.socket
    passing: socket.socket


def raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (10240, 65536):  # macOS reports no hard limit, and may refuse the higher one
        with contextlib.suppress(ValueError, OSError):
            soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


class Listener:
    """It begins to accept at its first tick."""

    def __init__(
        self, sock: socket.socket, app: ASGIApp, clock: Callable[[], float], handoff: Handoff | None = None
    ) -> None:
        self.is_retiring = False
        self._sources: dict[socket.socket, Callable[[], socket.socket]] = {sock: lambda: sock.accept()[0]}
        if handoff:
            self._sources[handoff.taking] = lambda: socket.socket(fileno=socket.recv_fds(handoff.taking, 1, 1)[1][0])
        self._socket, self._handoff = sock, handoff
        self._share = math.inf
        self._elsewhere, self._accepts = 0, FIRST_ACCEPTS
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
        for each in (sock, *(handoff or ())):
            each.setblocking(False)
        with contextlib.suppress(OSError, AttributeError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body would wait 40 ms behind its head
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)

    @property
    def is_empty(self) -> bool:
        return not self._count

    def tick(self, now: float) -> None:
        for connection in list(self.connections):
            connection.enforce_deadlines(now)
            if self.is_retiring:
                self._offer(connection)
        for source in self._sources:
            self._watch(source)

    def share_with(self, workers: int, connections: int) -> None:
        """Takes note of the other workers, and of the connections that they have together."""
        self._elsewhere = connections
        self._share = CROWDED * (connections + self._count) / (workers + 1) + 1 if workers else math.inf

    def retire(self) -> None:
        self._stop_accepting()
        self.is_retiring = True
        for connection in list(self.connections):
            self._offer(connection)

    def close(self) -> None:
        self._stop_accepting()
        self._sources = {}
        for connection in list(self.connections):
            connection.transport.close()

    @property
    def _count(self) -> int:
        return len(self.connections) + len(self._opening)

    def _watch(self, source: socket.socket) -> None:
        if not self.is_retiring:
            self._loop.add_reader(source.fileno(), self._on_readable, source)

    def _on_readable(self, source: socket.socket) -> None:
        if self._count < self._share:
            return self._accept(source, self._share - self._count)
        self._loop.remove_reader(source.fileno())
        self._loop.call_later(YIELD_S, self._after_yielding, source)

    def _after_yielding(self, source: socket.socket) -> None:
        if source in self._sources and not self.is_retiring:
            self._watch(source)
            self._accept(source, math.inf)

    def _accept(self, source: socket.socket, most: float) -> None:
        room = min(self.limit, MAX_CONNECTIONS - self._elsewhere) - self._count
        if room <= 0:
            return self._make_room()
        accepts, self._accepts = self._accepts, min(2 * self._accepts, MOST_ACCEPTS)
        for _ in range(math.ceil(min(room, most, accepts))):
            try:
                sock = self._sources[source]()
            except (BlockingIOError, ConnectionAbortedError):
                self._accepts = FIRST_ACCEPTS
                return
            except (OSError, IndexError):  # out of descriptors
                return self._make_room()
            task = self._loop.create_task(self._open(sock, was_passed=source is not self._socket))
            self._opening.add(task)
            task.add_done_callback(self._opening.discard)

    async def _open(self, sock: socket.socket, was_passed: bool) -> None:
        with contextlib.suppress(OSError):
            await self._loop.connect_accepted_socket(
                lambda: ClientConnection(self._config, self._state, self._clock, self._offer, was_passed), sock
            )

    def _offer(self, connection: ClientConnection) -> None:
        """Passes a connection to the other workers, if this one should and can."""
        if (self.is_retiring or len(self.connections) > self._share) and self._handoff and connection.is_idle:
            with contextlib.suppress(OSError):  # the queue is full, so the connection stays for now
                socket.send_fds(self._handoff.passing, [b"c"], [connection.transport.get_extra_info("socket").fileno()])
                connection.transport.abort()  # this closes only this process's descriptor
                self.connections.discard(connection)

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
        for source in self._sources:
            self._loop.remove_reader(source.fileno())
