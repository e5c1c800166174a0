"""A client's connection: uvicorn's HTTP protocol, with timeouts and size limits, and a `Response` for each request."""

import asyncio
import math
from collections.abc import Callable
from typing import Any

import httptools
from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from router import errors
from router.http.response import Response, new_id

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 128
MAX_PIPELINED = 16
MAX_PIPELINED_BYTES = 256 << 10  # of the bodies that wait behind the request being served
REQUEST_TIMEOUT_S = 30.0  # the time to send a request, plus one second for each MIN_BYTES_PER_S of its body
MIN_BYTES_PER_S = 128 << 10
WRITE_TIMEOUT_S = 60.0  # for a client that has stopped reading
# This is longer than load balancers keep an idle connection (up to 600 s), so that the router never closes first.
IDLE_TIMEOUT_S = 620


class _PipelineFullError(Exception):
    pass


class ClientConnection(HttpToolsProtocol):
    def __init__(
        self,
        config: Config,
        state: ServerState,
        clock: Callable[[], float],
        after_response: Callable[["ClientConnection"], None],
        was_passed: bool,
    ) -> None:
        """`was_passed` means that another worker has passed the connection on, between two requests."""
        super().__init__(config, state, {})
        self._after_response = after_response
        self.response: Response | None = None  # the response to the request being served
        self.active_at = clock()
        self._clock = clock
        self._read_by = math.inf if was_passed else self.active_at + REQUEST_TIMEOUT_S
        self._idle_by = self.active_at + IDLE_TIMEOUT_S if was_passed else math.inf
        self._write_by = math.inf
        self._unparsed_bytes = 0
        self._ignore_input = self._is_receiving = False

    @property
    def serving(self) -> bool:
        """Whether a complete request awaits its answer.

        If not, the connection is idle or the client is still sending.
        """
        cycle = self.cycle
        return bool(self.pipeline) or (cycle is not None and not cycle.more_body and not cycle.response_complete)

    @property
    def is_idle(self) -> bool:
        """Whether no request is under way, so that another process could take the connection over."""
        is_busy = self._is_receiving or self._ignore_input or self.serving or self.transport.get_write_buffer_size()
        return not (is_busy or self.transport.is_closing())

    def enforce_deadlines(self, now: float) -> None:
        if self.response:
            self.response.tick(now)
        if now > self._write_by:
            self.transport.abort()
        elif now > self._idle_by:
            self.transport.close()
        elif now > self._read_by:
            if self.serving:  # the deadline belongs to a pipelined request that is not being read yet
                self._read_by = now + REQUEST_TIMEOUT_S
            else:
                message = f"The request took over {REQUEST_TIMEOUT_S:.0f} s to arrive. Send it without pauses."
                self._refuse(errors.api_error(408, "request_timeout", message))

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # a slow reader gets no buffer beyond the kernel's

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self.response and self.response.handler:
            self.response.handler.cancel()

    def data_received(self, data: bytes) -> None:
        if self._ignore_input:
            return
        self._unparsed_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _PipelineFullError):
                # HTTP requires the client to resend the unanswered requests.
                self._ignore_input, self._read_by, self.cycle.keep_alive = True, math.inf, False
            elif isinstance(error.__context__, errors.ApiError):
                self._refuse(error.__context__)
            else:
                cause = "it is TLS; use an http:// address" if data.startswith(b"\x16\x03") else error
                self._refuse(errors.api_error(400, "invalid_http", f"The request is not valid HTTP/1.1: {cause}."))
        else:
            if self._unparsed_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADERS:
                self._refuse(_head_too_large())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.active_at, self._is_receiving = self._clock(), True
        self._read_by, self._idle_by = self.active_at + REQUEST_TIMEOUT_S, math.inf

    def on_headers_complete(self) -> None:
        is_too_long = self._unparsed_bytes > MAX_HEAD_BYTES and self._head_size() > MAX_HEAD_BYTES
        if is_too_long or len(self.headers) > MAX_HEADERS:
            raise _head_too_large()
        self._unparsed_bytes = 0
        if len(self.pipeline) >= MAX_PIPELINED:
            raise _PipelineFullError
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            if self.pipeline:
                self.flow.resume_reading()  # keep reading, to notice if the client leaves

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if not self.cycle.response_started:
            self._read_by += len(body) / MIN_BYTES_PER_S
        super().on_body(body)
        if self.pipeline:
            self.flow.resume_reading()  # keep reading, to notice if the client leaves
            if sum(len(cycle.body) for cycle, _ in self.pipeline) > MAX_PIPELINED_BYTES:
                self.pipeline.popleft()
                self.cycle = self.pipeline[0][0] if self.pipeline else self._served
                raise _PipelineFullError

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            self._read_by, self._is_receiving = math.inf, False
            super().on_message_complete()
            self.flow.resume_reading()  # uvicorn pauses after a large body, and would not notice if the client left

    def on_response_complete(self) -> None:
        """Does what uvicorn does, but sets an idle deadline for `enforce_deadlines` instead of a timer per request."""
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.pipeline:
                self._start_asgi_task(*self.pipeline.pop())
            elif self._read_by == math.inf:  # otherwise the next request is already arriving
                self._idle_by = self._clock() + IDLE_TIMEOUT_S
                self._after_response(self)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_by = self._clock() + WRITE_TIMEOUT_S
        if self.response and self.response.on_congestion:
            self.response.on_congestion()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_by = math.inf
        if self.response and self.response.on_congestion:
            self.response.on_congestion()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._served = cycle
        response = self.response = Response(cycle, new_id())
        # The application gets a copy of the scope. Adding the response to the original would make a reference cycle.
        super()._start_asgi_task(
            cycle, lambda scope, receive, send: app({**scope, "response": response}, receive, send)
        )

    def _head_size(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parses the request again without its Upgrade header.

        Java's client offers HTTP/2 on every request, and the parser stops at such an offer, before the body.
        """
        method = self.parser.get_method()
        if method == b"CONNECT":
            return self._refuse(errors.api_error(405, "method_not_allowed", "gpu-pool is not a proxy."))
        if any(name == b"upgrade" and value.lower() == b"websocket" for name, value in self.headers):
            # Codex takes this status as its cue to use plain HTTP at once.
            return self._refuse(errors.api_error(426, "upgrade_not_supported", "gpu-pool has no WebSocket. Use POST."))
        lines = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, self.parser.get_http_version().encode(), b"".join(lines))
        self.parser = httptools.HttpRequestParser(self)
        self.loop.call_soon(self._resume_after_upgrade, head + rest)
        self.transport.pause_reading()

    def _resume_after_upgrade(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.data_received(data)

    def _refuse(self, error: errors.ApiError) -> None:
        """Sends an error for a request that never arrived in full, and closes the connection."""
        self._ignore_input, self._read_by, self.headers = True, math.inf, []
        if self.transport.is_closing():
            return
        if self.serving:
            self.cycle.keep_alive = False
            return
        if not (self.cycle and self.cycle.more_body and self.cycle.response_started):
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close" % len(error.body)
            self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[error.status], head, error.body))
        self.transport.close()


def _head_too_large() -> errors.ApiError:
    message = (
        f"The request's URL and headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB or {MAX_HEADERS} headers."
    )
    return errors.api_error(431, "headers_too_large", message)
