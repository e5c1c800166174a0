"""One response, written straight to the client's transport: no task switch and no middleware for each token."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from router.errors import Headers

LINGER_S = 10.0
JSON = [(b"content-type", b"application/json")]
_ID_HEADERS = (b"x-request-id", b"request-id", b"inference-id")  # OpenAI's, Anthropic's and Hugging Face's
_ID_LINES = b"".join(name + b": ID\r\n" for name in _ID_HEADERS)


def new_id() -> str:
    """It starts with the time, so the ledger only ever grows at its end."""
    return f"{time.time_ns() // 1_000_000:012x}{random.getrandbits(80):020x}"


class Response:
    def __init__(self, cycle: RequestResponseCycle, request_id: str) -> None:
        self.id = request_id
        self.headers: Headers = []  # for any response, FastAPI's too
        self.lines = b""  # more of them, ready to send
        self.handler: asyncio.Task[object] | None = None  # cancelled when the client leaves
        self.on_congestion: Callable[[], None] | None = None  # called when `congested` changes
        self._cycle = cycle
        self._transport = cycle.transport
        self._head = b""
        self._chunked = False

    def delegate_to_fastapi(self) -> None:
        """To FastAPI, which writes the response itself."""
        self._cycle.default_headers = self.headers + [(name, self.id.encode()) for name in _ID_HEADERS]

    @property
    def started(self) -> bool:
        return self._cycle.response_started

    @property
    def congested(self) -> bool:
        return self._cycle.flow.write_paused

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        """The head leaves with the first write, in the same packet."""
        cycle = self._cycle
        cycle.response_started = True
        cycle.waiting_for_100_continue = False
        lines = [_ID_LINES.replace(b"ID", self.id.encode()), self.lines]
        lines += [b"%b: %b\r\n" % header for header in self.headers + headers]
        if length is not None:
            lines.append(b"content-length: %d\r\n" % length)
        elif cycle.scope["http_version"] == "1.1":  # HTTP/1.0 has no chunks: closing marks the end
            self._chunked = True
            lines.append(b"transfer-encoding: chunked\r\n")
        if cycle.more_body or not cycle.keep_alive:
            cycle.keep_alive = False
            lines.append(b"connection: close\r\n")
        self._head = b"".join([STATUS_LINE[status], *lines, b"\r\n"])

    def write(self, data: bytes, last: bool = False) -> None:
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            if last:
                data += b"0\r\n\r\n"
        if self._head:
            data, self._head = self._head + data, b""
        if not self._transport.is_closing():
            self._transport.write(data)

    def write_error(self, status: int, headers: Headers, body: bytes) -> None:
        self.start(status, JSON + headers, len(body))
        self.write(body)

    async def end(self) -> None:
        """Hands the connection back to uvicorn, for the client's next request."""
        cycle = self._cycle
        self.handler = None
        if cycle.more_body:
            await self._discard_body()
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            self._transport.close()
        cycle.on_response()

    def abort(self) -> None:
        """Closes without ending the body, which is how HTTP says that a response is broken."""
        self._cycle.keep_alive = False
        self._transport.close()

    async def _discard_body(self) -> None:
        """Closing on unread bytes resets the connection, and a client that is still sending loses the error."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_S):
                while (await self._cycle.receive()).get("more_body"):
                    pass
