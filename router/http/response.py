"""An HTTP response written directly to the client's transport, so that a token costs no task switch or middleware."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from router.errors import Headers

LINGER_S = 10.0
KEEP_ALIVE_S = 15.0
JSON = [(b"content-type", b"application/json")]
EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # without this, an nginx in front buffers the tokens
]
_COMMENT = b": keep-alive\n\n"
_ID_HEADERS = (b"x-request-id", b"request-id", b"inference-id")  # OpenAI's, Anthropic's and Hugging Face's
_ID_LINES = b"".join(name + b": ID\r\n" for name in _ID_HEADERS)


def new_id() -> str:
    """Returns a new request id. It starts with the time, so that the ledger's inserts always go at its end."""
    return f"{time.time_ns() // 1_000_000:012x}{random.getrandbits(80):020x}"


class Response:
    def __init__(self, cycle: RequestResponseCycle, request_id: str) -> None:
        self.id = request_id
        self.headers: Headers = []  # added to every response, including FastAPI's
        self.lines = b""  # further headers, already encoded
        self.handler: asyncio.Task[object] | None = None  # cancelled when the client leaves
        self.on_congestion: Callable[[], None] | None = None  # called when `congested` changes
        self.has_output = False  # the client has part of an answer, which a head or filler alone is not
        self.filler = b""  # what may be written during a silence
        self._early_head: Headers = []
        self._start_by = math.inf
        self._wrote = False  # whether it wrote since the last tick; a flag is cheaper per token than reading the clock
        self._wrote_at = 0.0
        self._cycle = cycle
        self._transport = cycle.transport
        self._head = b""
        self._chunked = False

    def delegate_to_fastapi(self) -> None:
        """Passes the headers and the request id to uvicorn, for a response that FastAPI writes."""
        self._cycle.default_headers = self.headers + [(name, self.id.encode()) for name in _ID_HEADERS]

    @property
    def started(self) -> bool:
        return self._cycle.response_started

    @property
    def has_whole_request(self) -> bool:
        return not self._cycle.more_body

    @property
    def congested(self) -> bool:
        return self._cycle.flow.write_paused

    def keep_alive_from(self, at: float, is_streamed: bool) -> None:
        """Starts the response at that time if no output has come, so that a proxy does not take it for idle."""
        self._start_by, self._early_head = at, EVENT_STREAM if is_streamed else JSON

    def tick(self, now: float) -> None:
        if now >= self._start_by and not self.started:
            self.start(200, self._early_head, None)
            self.filler = self.filler or b"\n"  # JSON may begin with whitespace
            self.write(self.filler)
        if not self._wrote and self.filler and now - self._wrote_at >= KEEP_ALIVE_S and not self.congested:
            self.write(self.filler)
        if self._wrote:
            self._wrote, self._wrote_at = False, now

    async def drained(self) -> None:
        await (self._cycle.flow.drain() if self.congested else asyncio.sleep(0))

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        """Prepares the status line and headers. They are sent with the first write, in the same packet."""
        cycle = self._cycle
        cycle.response_started = True
        self.filler = _COMMENT if headers is EVENT_STREAM else b""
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
        self._wrote = True
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
        if last:
            data += b"0\r\n\r\n" * self._chunked
            self._chunked, self.filler = False, b""
        if self._head:
            data, self._head = self._head + data, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def write_error(self, status: int, headers: Headers, body: bytes) -> None:
        self.start(status, JSON + headers, len(body))
        self.write(body)

    async def end(self) -> None:
        """Hands the connection back to uvicorn, for the client's next request."""
        cycle = self._cycle
        self.handler, self.filler = None, b""
        if cycle.more_body:
            await self._discard_body()
        cycle.response_started = cycle.response_complete = True
        if not cycle.keep_alive:
            self._transport.close()
        cycle.on_response()

    def abort(self) -> None:
        """Closes the connection without ending the body, which is how HTTP signals a broken response."""
        self._cycle.keep_alive = False
        self._transport.close()

    async def _discard_body(self) -> None:
        """Reads and drops the rest of the request body.

        Closing with unread bytes resets the connection, and a client that is still sending would never see the error.
        """
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LINGER_S):
                while (await self._cycle.receive()).get("more_body"):
                    pass
