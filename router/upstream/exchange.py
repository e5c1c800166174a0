"""Sends one request to one engine and relays the answer. The calling task sleeps; tokens move in socket callbacks."""

import asyncio
from collections.abc import Callable

from router.dialects.requests import Request
from router.dialects.stream_parser import Answer, StreamedAnswer, WholeAnswer
from router.errors import ApiError, EngineLostError
from router.http.response import JSON
from router.upstream.connection import Connection, Engine, StaleConnectionError
from router.upstream.sink import Sink

KEEP_ALIVE_S = 15.0

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # without this, an nginx in front buffers the tokens
]


class Exchange:
    def __init__(
        self,
        request: Request,
        engine: Engine,
        sink: Sink,
        on_first_output: Callable[["Exchange"], None],
        cached_share: float | None = None,
    ) -> None:
        self.engine = engine
        self.answer = Answer()
        self._request = request
        self._sink = sink
        self._cached_share = cached_share
        self._on_first_output = on_first_output
        self._connection: Connection | None = None
        self._ended: asyncio.Future[None] = asyncio.Future()
        self._error: Exception | None = None
        self._length: int | None = None
        self._wrote = False  # whether it wrote since the last tick; a flag is cheaper per token than reading the clock
        self._wrote_at = 0.0
        self._begun = self._count_is_unreliable = self._is_counted = False

    @property
    def streamed(self) -> bool:
        return isinstance(self.answer, StreamedAnswer)

    def watch_chunks(self) -> int | None:
        """Returns how many chunks have arrived, or None if a slow client has delayed them.

        From the first call on, this stream is read immediately instead of in batches, so that the count is current.
        """
        if self._count_is_unreliable:
            return None
        if not self._is_counted:
            self._is_counted = True
            self._apply_backpressure()
        return self.answer.chunks

    async def run(self) -> None:
        """Relays the whole answer to the sink. However this ends, the engine is left with no work for the request."""
        self._sink.on_congestion = self._apply_backpressure
        try:
            try:
                await self._run_on(self.engine.idle.pop() if self.engine.idle else await self.engine.connect())
            except StaleConnectionError:
                self._ended, self._error = asyncio.Future(), None
                await self._run_on(await self.engine.connect())
        finally:  # each of these would otherwise form a reference cycle
            self._sink.on_congestion = self._error = None
            del self._on_first_output

    def end_with_error(self, error: ApiError) -> None:
        """Ends a response that has already started, so that the client sees that it is broken."""
        if isinstance(self.answer, StreamedAnswer):
            self._sink.write(self.answer.error_event(error), last=True)
        else:
            self._sink.abort()

    def tick(self, now: float) -> None:
        if self._wrote:
            self._wrote = False
            self._wrote_at = self.engine.last_output_at = now
        elif now - self._wrote_at >= KEEP_ALIVE_S and self.streamed and self._begun:
            self._wrote_at = now
            if self._connection and not self._sink.congested:
                self._sink.write(b": keep-alive\n\n")

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        dialect, share = self._request.route.dialect, self._cached_share
        if status == 200 and headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            self.answer = StreamedAnswer(self._request.wants_usage, dialect, cached_share=share)
        else:
            self.answer = WholeAnswer(status, headers.get(b"retry-after"), dialect, cached_share=share)
            self._length = int(headers[b"content-length"]) if b"content-length" in headers else None

    def on_data(self, data: bytes, last: bool) -> None:
        if last:
            self._connection = None  # the connection has already gone back to the idle pool
        data = self.answer.feed(data, last)
        finished = last and self.answer.whole
        if data or finished:
            self._wrote = True
            if self._begun:
                self._sink.write(data, finished)
            else:
                self._begin(data, finished)
        if finished:
            self._end(None)
        elif last:
            self.fail(EngineLostError("its stream ended early"))

    def fail(self, error: Exception) -> None:
        # The answer is complete, and only the end of the HTTP message was missing.
        if self.answer.whole and not self._ended.done():
            self._sink.write(b"", last=True)
            self._end(None)
        else:
            self._end(error)

    async def _run_on(self, connection: Connection) -> None:
        self._connection = connection
        try:
            if not self._ended.done():
                self._send(connection)
            await self._ended
            if self._error:
                raise self._error
        finally:
            self._close_connection()

    def _send(self, connection: Connection) -> None:
        body = self._request.body_for(self.engine.spec.served_name)
        head = self.engine.head(self._request.route.path, self._sink.id, self._request.traceparent, sum(map(len, body)))
        connection.send([head + body[0], *body[1:]], self)

    def _begin(self, data: bytes, finished: bool) -> None:
        self._begun = True
        if self.streamed:
            self._sink.start(200, _EVENT_STREAM, None)
        else:
            self._count_is_unreliable = True  # an unstreamed answer has no chunks to count
            self._sink.start(200, JSON, len(data) if finished else self._length)
        self._sink.write(data, finished)
        self._on_first_output(self)
        self._apply_backpressure()

    def _apply_backpressure(self) -> None:
        """Pauses reading from the engine while the client is behind, so that no data piles up in the router."""
        if self._connection and self._begun:
            if self._sink.congested:
                self._count_is_unreliable = True
                self._connection.pause()
            else:
                self._connection.resume(batched=not self._is_counted)

    def _end(self, error: Exception | None) -> None:
        self._close_connection()
        if not self._ended.done():
            self._error = error
            self._ended.set_result(None)
        elif error and isinstance(self._error, StaleConnectionError):  # or the request would be sent again
            self._error = error

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
