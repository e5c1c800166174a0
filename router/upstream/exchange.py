"""Sends one request to one engine and relays the answer. The calling task sleeps; tokens move in socket callbacks."""

import asyncio
import zlib
from collections.abc import Callable

from router.answers import engine_errors
from router.answers.answer import Answer
from router.answers.stream import MAX_EVENT_BYTES, StreamedAnswer
from router.answers.whole import WholeAnswer
from router.dialects.requests import Request
from router.errors import ApiError, EngineError, Fault
from router.http.response import EVENT_STREAM, JSON
from router.memory import Claim
from router.protocol import Software
from router.upstream.connection import WRITE_BYTES, Connection, Engine, StaleConnectionError
from router.upstream.sink import Sink


class Exchange:
    """`answer` is replaced by a WholeAnswer unless it reads a stream and the engine sends one."""

    def __init__(
        self,
        request: Request,
        engine: Engine,
        sink: Sink,
        answer: Answer,
        claim: Claim,
        on_first_output: Callable[["Exchange"], None],
    ) -> None:
        self.engine = engine
        self.answer = answer
        self.status = 0  # of the engine's response, once that has begun
        self.has_output = False  # some of this answer has gone to the sink
        self.heard_at = 0.0  # the last tick by which a token had arrived, or the client had held the stream up
        self.sent_at = engine.clock()
        self.may_lack_route = False  # the engine has served other routes, but never this one
        self.on_silence: Callable[[], None] | None = None
        self.request = request
        self._sink = sink
        self._claim = claim
        self._on_first_output = on_first_output
        self._connection: Connection | None = None
        self._ended: asyncio.Future[None] = asyncio.Future()
        self._error: Exception | None = None
        self._heard_chunks = 0
        self._error_headers: dict[bytes, bytes] = {}
        self._inflater: zlib._Decompress | None = None
        self._count_is_unreliable = False
        self._on_chunks: Callable[[int | None], None] | None = None

    @property
    def is_over(self) -> bool:
        """Whether the engine has sent all of its answer."""
        return self._connection is None or self.answer.whole

    @property
    def timely_chunks(self) -> int | None:
        """The chunks that have arrived, or None if a slow client has delayed them."""
        return None if self._count_is_unreliable else self.answer.chunks

    def watch_chunks(self, on_chunks: Callable[[int | None], None]) -> None:
        """From now on, reads this stream immediately instead of in the pump, and passes on its `timely_chunks`."""
        self._on_chunks = on_chunks
        self._apply_backpressure()
        on_chunks(self.timely_chunks)

    async def run(self) -> None:
        """Relays the whole answer to the sink. However this ends, the engine is left with no work for the request."""
        self._sink.on_congestion = self._apply_backpressure
        try:
            try:
                await self._run_on(self.engine.idle.pop() if self.engine.idle else await self.engine.connect())
            except StaleConnectionError:
                self._ended, self._error = asyncio.Future(), None
                await self._run_on(await self._reconnect())
            if isinstance(self.answer, WholeAnswer):
                await self._relay_whole(self.answer)
        finally:  # each of these would otherwise form a reference cycle
            self._sink.on_congestion = self._error = self.answer.error = self.on_silence = self._on_chunks = None
            del self._on_first_output
            self._claim.release()

    def tick(self, now: float) -> None:
        if self.answer.chunks != self._heard_chunks:
            self._heard_chunks = self.answer.chunks
            self.heard_at = self.engine.last_output_at = now
        elif self._sink.congested:
            self.heard_at = now

    def on_head(self, status: int, headers: dict[bytes, bytes]) -> None:
        self.status = status
        if status != 200:
            self._error_headers = headers
        if headers.get(b"content-encoding", b"").lower() in (b"gzip", b"deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        is_stream = headers.get(b"content-type", b"").lower().startswith(b"text/event-stream")
        if not (status == 200 and is_stream and isinstance(self.answer, StreamedAnswer)):
            self.answer = WholeAnswer(self.answer.presentation, self.request.route, self._claim)

    def on_data(self, data: bytes, last: bool) -> None:
        if last:
            self._connection = None  # the connection has already gone back to the idle pool
        if self._inflater:
            data = self._inflate(self._inflater, data)
        answer = self.answer
        if data := answer.feed(data, last):
            if self.has_output:
                self._sink.write(data, last and answer.whole)
            else:
                self._begin_stream(data, last and answer.whole)
        if self._on_chunks:
            self._on_chunks(self.timely_chunks)
        if last or answer.error:
            self._end(answer.error)

    def fail(self, error: Exception) -> None:
        answer = self.answer
        is_open = self.has_output and not (answer.whole or self._ended.done())
        if is_open and isinstance(answer, StreamedAnswer) and isinstance(error, EngineError):
            self._sink.write(answer.break_off(error))
        self._end(error)

    async def _reconnect(self) -> Connection:
        try:
            return await self.engine.connect()
        except EngineError:  # the connection was not stale after all
            raise EngineError(Fault.CRASH, "it closed the connection") from None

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
        request, wants_ids = self.request, self.answer.presentation.hides_token_ids
        body = request.body_for(self.engine.spec, wants_ids)
        head = self.engine.head(request.route.engine_path, self._sink.id, request.traceparent, sum(map(len, body)))
        connection.send([head + body[0], *body[1:]], self)

    @staticmethod
    def _inflate(inflater: "zlib._Decompress", data: bytes) -> bytes:
        try:
            data = inflater.decompress(data, MAX_EVENT_BYTES)
        except zlib.error:
            raise engine_errors.unreadable("a body that cannot be decompressed") from None
        if inflater.unconsumed_tail:
            raise engine_errors.unreadable("a body that grows beyond all bounds when it is decompressed")
        return data

    def _begin_stream(self, data: bytes, last: bool) -> None:
        self.has_output = True
        if not self._sink.started:
            self._sink.start(200, EVENT_STREAM, None)
        self._sink.write(data, last)
        self._on_first_output(self)
        self._apply_backpressure()

    async def _relay_whole(self, answer: WholeAnswer) -> None:
        sink = self._sink
        if self.status != 200:
            raise self._error_in(bytes(answer.body[: engine_errors.MAX_ERROR_BYTES]))
        if sink.started and self.request.is_streamed:
            raise engine_errors.unreadable("an answer that is not a stream")
        pieces = await answer.checked()
        self.has_output = self._count_is_unreliable = True  # an unstreamed answer has no chunks to count
        if not sink.started:
            sink.start(200, JSON, sum(map(len, pieces)))
        sink.filler = b""
        self._on_first_output(self)
        parts = [memoryview(it)[at : at + WRITE_BYTES] for it in pieces for at in range(0, len(it), WRITE_BYTES)]
        for index, part in enumerate(parts):
            if index:
                await sink.drained()
            sink.write(bytes(part), last=part is parts[-1])
        answer.whole = True

    def _error_in(self, body: bytes) -> ApiError | EngineError:
        status, headers = self.status, self._error_headers
        if self.engine.spec.software is Software.SCRIPTED_STUB:
            return engine_errors.as_sent(status, body, headers)
        if status in engine_errors.NO_SUCH_ROUTE and self.may_lack_route:
            return EngineError(Fault.DECLINED, "it lacks this route", engine_errors.as_sent(status, body, headers))
        return engine_errors.from_response(status, body, headers)

    def _apply_backpressure(self) -> None:
        """Pauses reading from the engine while the client is behind, so that no data piles up in the router."""
        if self._connection and self.has_output:
            if self._sink.congested:
                self._count_is_unreliable = True
                self._connection.pause()
                if self._on_chunks:
                    self._on_chunks(None)
            else:
                self._connection.resume(in_pump=not self._on_chunks)

    def _end(self, error: Exception | None) -> None:
        self._close_connection()
        if not self._ended.done():
            if self.answer.whole:  # what the engine does after the end of its answer does not matter
                self._sink.write(b"", last=True)
            else:
                self._error = error
            self._ended.set_result(None)
        elif error and isinstance(self._error, StaleConnectionError):  # or the request would be sent again
            self._error = error

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None
