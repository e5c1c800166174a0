"""One request's trip to one engine. The task that starts it sleeps until the end; tokens move in callbacks."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from router.dialects.requests import Request
from router.dialects.stream_parser import Answer, StreamedAnswer, WholeAnswer
from router.errors import ApiError, EngineLostError, Headers
from router.http.response import JSON
from router.upstream.connection import Connection, Engine, StaleConnectionError

KEEP_ALIVE_S = 15.0

_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or an nginx in front holds tokens back
]


class Recipient(Protocol):
    """A client's `Reply`, or nobody."""

    id: str
    on_congestion: Callable[[], None] | None

    @property
    def congested(self) -> bool: ...
    def start(self, status: int, headers: Headers, length: int | None) -> None: ...
    def write(self, data: bytes, last: bool = False) -> None: ...
    def cut(self) -> None: ...


class Exchange:
    def __init__(
        self, request: Request, engine: Engine, reply: Recipient, on_first_output: Callable[["Exchange"], None]
    ) -> None:
        self.engine = engine
        self.answer = Answer()
        self._request = request
        self._reply = reply
        self._on_first_output = on_first_output
        self._connection: Connection | None = None
        self._ended: asyncio.Future[None] = asyncio.Future()
        self._error: Exception | None = None
        self._length: int | None = None
        self._wrote = False  # since the last tick; a flag costs a token less than a clock would
        self._wrote_at = 0.0
        self._begun = self._is_uncountable = self._is_counted = False

    @property
    def streamed(self) -> bool:
        return isinstance(self.answer, StreamedAnswer)

    def watch_chunks(self) -> int | None:
        """Has them read at once from now on, and says how many have come. None if the client has held them up."""
        if self._is_uncountable:
            return None
        if not self._is_counted:
            self._is_counted = True
            self._follow_client()
        return self.answer.chunks

    async def run(self) -> None:
        """Returns once the client has the whole answer. However it ends, the engine is left with nothing to do."""
        self._reply.on_congestion = self._follow_client
        try:
            try:
                await self._over(self.engine.idle.pop() if self.engine.idle else await self.engine.connect())
            except StaleConnectionError:
                self._ended, self._error = asyncio.Future(), None
                await self._over(await self.engine.connect())
        finally:  # each of these would close a reference cycle
            self._reply.on_congestion = self._error = None
            del self._on_first_output

    def break_off(self, error: ApiError) -> None:
        """Tells a client that already has part of the answer that it will get no more."""
        if isinstance(self.answer, StreamedAnswer):
            self._reply.write(self.answer.break_off(error), last=True)
        else:
            self._reply.cut()

    def tick(self, now: float) -> None:
        if self._wrote:
            self._wrote = False
            self._wrote_at = self.engine.heard_at = now
        elif now - self._wrote_at >= KEEP_ALIVE_S and self.streamed and self._begun:
            self._wrote_at = now
            if self._connection and not self._reply.congested:
                self._reply.write(b": keep-alive\n\n")

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        if status == 200 and headers.get(b"content-type", b"").lower().startswith(b"text/event-stream"):
            self.answer = StreamedAnswer(self._request.wants_usage, self._request.route.dialect)
        else:
            self.answer = WholeAnswer(status, headers.get(b"retry-after"), self._request.route.dialect)
            self._length = int(headers[b"content-length"]) if b"content-length" in headers else None

    def on_data(self, data: bytes, last: bool) -> None:
        if last:
            self._connection = None  # it has gone back to the idle ones
        data = self.answer.feed(data, last)
        finished = last and self.answer.whole
        if data or finished:
            self._wrote = True
            if self._begun:
                self._reply.write(data, finished)
            else:
                self._begin(data, finished)
        if finished:
            self._end(None)
        elif last:
            self.fail(EngineLostError("its stream ended early"))

    def fail(self, error: Exception) -> None:
        if self.answer.whole and not self._ended.done():  # only HTTP's own ending was missing
            self._reply.write(b"", last=True)
            self._end(None)
        else:
            self._end(error)

    async def _over(self, connection: Connection) -> None:
        self._connection = connection
        try:
            if not self._ended.done():
                self._send(connection)
            await self._ended
            if self._error:
                raise self._error
        finally:
            self._hang_up()

    def _send(self, connection: Connection) -> None:
        body = self._request.body_for(self.engine.spec.served_name)
        head = self.engine.head(
            self._request.route.path, self._reply.id, self._request.traceparent, sum(map(len, body))
        )
        connection.send([head + body[0], *body[1:]], self)

    def _begin(self, data: bytes, finished: bool) -> None:
        self._begun = True
        if self.streamed:
            self._reply.start(200, _EVENT_STREAM, None)
        else:
            self._is_uncountable = True  # it has no chunks to count
            self._reply.start(200, JSON, len(data) if finished else self._length)
        self._reply.write(data, finished)
        self._on_first_output(self)
        self._follow_client()

    def _follow_client(self) -> None:
        """A client that falls behind pauses its own engine connection, so nothing piles up here."""
        if self._connection and self._begun:
            if self._reply.congested:
                self._is_uncountable = True
                self._connection.pause()
            else:
                self._connection.resume(at_leisure=not self._is_counted)

    def _end(self, error: Exception | None) -> None:
        self._hang_up()
        if not self._ended.done():
            self._error = error
            self._ended.set_result(None)

    def _hang_up(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
