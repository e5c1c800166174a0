"""An HTTP/1.1 client for engines, on bare non-blocking sockets. Only admission limits the number of connections."""

import asyncio
import math
import socket
import ssl
from collections import deque
from collections.abc import Callable
from typing import Protocol
from urllib.parse import urlsplit

import httptools

from router.body.fields import Piece
from router.errors import EngineError, Fault
from router.protocol import ReplicaSpec
from router.upstream.dialer import Dialer
from router.upstream.pump import Pump

CONNECT_TIMEOUT_S = 5.0
STALE_WITHIN_S = 1.0  # a reused connection that closes later than this had taken the request
MAX_IDLE_CONNECTIONS = 128
MAX_HEAD_BYTES = 256 << 10
READ_BYTES = 64 << 10
WRITE_BYTES = 256 << 10

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_CLOSED = httptools.HttpResponseParser(None)


class Receiver(Protocol):
    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None: ...
    def on_data(self, data: bytes, last: bool) -> None: ...
    def fail(self, error: Exception) -> None: ...


class StaleConnectionError(Exception):
    """The engine closed an idle connection just as the router reused it. This says nothing about its health."""


class Engine:
    """One replica's address, and the idle connections to it."""

    def __init__(self, spec: ReplicaSpec, pump: Pump, clock: Callable[[], float]) -> None:
        self.spec = spec
        self.pump = pump
        self.clock = clock
        self.last_output_at = -math.inf
        self.down_at = -math.inf  # when it last refused a connection
        self._dialer = Dialer(spec.address)
        self.idle: list[Connection] = []
        self._url = None if spec.address.startswith("/") else urlsplit(spec.address)
        self._base_path = self._url.path if self._url else ""
        authorization = f"authorization: Bearer {spec.api_key}\r\n" if spec.api_key else ""
        host = self._url.netloc if self._url else "localhost"
        self._headers = (
            f"host: {host}\r\ncontent-type: application/json\r\naccept-encoding: identity\r\n{authorization}"
        )

    def head(self, path: str, request_id: str, traceparent: str | None, length: int) -> bytes:
        """Returns the request's head. The client's other headers are dropped, as some would steer the scheduler."""
        trace = f"traceparent: {traceparent}\r\n" if traceparent else ""
        return (
            f"POST {self._base_path}{path} HTTP/1.1\r\n{self._headers}{trace}"
            f"x-request-id: {request_id}\r\ncontent-length: {length}\r\n\r\n"
        ).encode()

    async def connect(self) -> "Connection":
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                return Connection(self, await self._dialer.dial())
        except OSError as error:
            self.down_at = self.clock()
            raise EngineError(Fault.UNREACHABLE, f"it cannot be reached ({error.strerror or 'timed out'})") from None

    def close_idle(self) -> None:
        while self.idle:
            self.idle[-1].close()


class Connection:
    """A connection to an engine, carrying one request at a time. It is read while idle too, to notice a close."""

    def __init__(self, engine: Engine, sock: socket.socket) -> None:
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._engine = engine
        self._socket = sock
        self._fd = sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._parts: list[bytes] = []
        self.on_body = self._parts.append  # the parser calls this for each chunk, and it runs no Python code
        self._parser = httptools.HttpResponseParser(self)
        self._receiver: Receiver | None = None
        self._unsent: deque[memoryview] = deque()
        self._headers: dict[bytes, bytes] = {}
        self._head_bytes, self._stale_until = 0, -math.inf
        self._is_used = self._in_body = self._ended = self._reusable = self._awaits_writable = False
        self._watcher: asyncio.AbstractEventLoop | Pump | None = None
        self._watch(self._loop)

    def send(self, pieces: list[Piece], receiver: Receiver) -> None:
        self._receiver = receiver
        self._stale_until = self._engine.clock() + STALE_WITHIN_S if self._is_used else -math.inf
        self._is_used = True
        self._headers = {}
        self._head_bytes = 0
        self._in_body = self._ended = False
        self._unsent.extend(map(memoryview, pieces))
        self._write()

    def resume(self, in_pump: bool) -> None:
        """Reads the socket again: in the pump if `in_pump`, and otherwise as soon as data arrives."""
        self._watch(self._engine.pump if in_pump and Pump.available else self._loop)

    def pause(self) -> None:
        self._watch(None)

    def close(self) -> None:
        """Closes the connection, which makes vLLM abort any request on it."""
        self._receiver = None
        self._watch(None)
        self._stop_writing()
        self._socket.close()
        self._parser = _CLOSED  # the parser refers to this connection, so drop it to avoid a reference cycle
        if self in self._engine.idle:
            self._engine.idle.remove(self)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200 and self._receiver:
            self._in_body = True
            self._receiver.on_head(status, self._headers)

    def on_message_complete(self) -> None:
        self._ended = self._in_body
        self._reusable = self._parser.should_keep_alive() and not self._unsent

    def _read(self) -> None:
        try:
            data = self._socket.recv(READ_BYTES)
        except _WOULD_BLOCK:
            return
        except OSError:
            data = b""
        receiver = self._receiver
        if receiver is None:
            return self.close()
        try:
            self._parse(data)
            body = b"".join(self._parts)
            self._parts.clear()
            if self._ended:
                self._retire()
            if self._in_body:
                receiver.on_data(body, self._ended)
        except Exception as error:  # any error here must fail only this request
            receiver.fail(error)

    def _parse(self, data: bytes) -> None:
        if not data:
            return self._on_eof()
        if not self._in_body:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                raise EngineError(Fault.BAD_ANSWER, "its response's headers never end")
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise EngineError(Fault.BAD_ANSWER, "it does not speak HTTP/1.1") from error

    def _on_eof(self) -> None:
        if not self._head_bytes and self._engine.clock() < self._stale_until:
            raise StaleConnectionError
        if not self._in_body or b"content-length" in self._headers or b"transfer-encoding" in self._headers:
            raise EngineError(Fault.CRASH, "it closed the connection")
        self._ended, self._reusable = True, False  # a body of no stated length ends with its connection

    def _retire(self) -> None:
        if self._reusable and len(self._engine.idle) < MAX_IDLE_CONNECTIONS:
            self._receiver = None
            self._watch(self._loop)
            self._engine.idle.append(self)
        else:
            self.close()

    def _write(self) -> None:
        piece = self._unsent[0]
        try:
            self._unsent[0] = piece = piece[self._socket.send(piece[:WRITE_BYTES]) :]
        except _WOULD_BLOCK:
            pass
        except OSError:
            return self._stop_writing()  # the next read will show why; the engine may have answered early
        if not piece:
            self._unsent.popleft()
        if not self._unsent:
            self._stop_writing()
        elif not self._awaits_writable:
            self._awaits_writable = True
            self._loop.add_writer(self._fd, self._write)

    def _stop_writing(self) -> None:
        self._unsent.clear()
        if self._awaits_writable:
            self._awaits_writable = False
            self._loop.remove_writer(self._fd)

    def _watch(self, watcher: asyncio.AbstractEventLoop | Pump | None) -> None:
        if watcher is not self._watcher:
            if self._watcher is not None:
                self._watcher.remove_reader(self._fd)
            if watcher is not None:
                watcher.add_reader(self._fd, self._read)
            self._watcher = watcher
