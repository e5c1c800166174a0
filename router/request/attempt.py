"""The worker's side of one attempt: it waits for a replica, sends the request there, and tells the authority."""

import contextlib
from collections.abc import Callable
from typing import Self

from router.admission.ticket import Result
from router.answers.answer import Answer, Presentation
from router.answers.stream import StreamedAnswer
from router.continuation.stream import ContinuableStream
from router.dialects.requests import Request
from router.errors import ApiError, EngineError, Fault
from router.memory import Claim
from router.messages import FirstOutput, Move, Placed, Resume, Silent, Slice, SliceDone, Submit
from router.session import Session
from router.state import WorkerState
from router.upstream.connection import Engine
from router.upstream.exchange import Exchange
from router.upstream.sink import NullSink, Sink


class CutError(Exception):
    """The authority no longer wants a slice, a probe or a line of a batch."""


class Attempt:
    """While its `with` block lasts, the attempt takes the authority's orders."""

    def __init__(self, state: WorkerState, session: Session, stream: ContinuableStream | None = None) -> None:
        self.replica = ""  # the replica that was last sent the request or a slice of it
        self.placed: Placed | None = None
        self.exchange: Exchange | None = None
        self.first_at = 0.0
        self._state = state
        self._session = session
        self._stream = stream
        self._running: Exchange | None = None  # the request's exchange, or a slice's

    def __enter__(self) -> Self:
        self._session.running = self
        return self

    def __exit__(self, *_: object) -> None:
        self._session.running = None

    @property
    def has_output(self) -> bool:
        return self.exchange is not None and self.exchange.has_output

    @property
    def engine(self) -> Engine:
        if (engine := self._state.catalog.engines.get(self.replica)) is None:
            raise EngineError(Fault.UNREACHABLE, "it stopped")
        return engine

    async def admitted(self, request: Request) -> Placed:
        """Waits until the request is placed, and sends its slices meanwhile. Raises the refusal, usually a 429."""
        while isinstance(step := await self._session.next_step(), Slice):
            await self._send_slice(request.as_slice(), step)
        self.placed, self.replica = step, step.replica
        return step

    async def run(self, request: Request, sink: Sink, answer: Answer, on_first_output: Callable[[Self], None]) -> None:
        def note_first_output(exchange: Exchange) -> None:
            self.first_at = exchange.heard_at = self._state.clock()
            on_first_output(self)
            if can_move := self._can_move:
                exchange.on_silence = self._report_silence
            self._session.link.send(FirstOutput(self._session.number, can_move, exchange.is_over))

        self.exchange = self._new_exchange(request, sink, answer, note_first_output)
        try:
            await self._run(self.exchange)
        except CutError:
            if self.placed:
                await self._session.next_step()  # raises the refusal by which the line had to give way
            raise

    def summary(self) -> tuple[Result | None, int | None]:
        """Returns what admission learns from: the engine's counts if it finished, and the chunks that came in time."""
        return (self.exchange.answer.result(), self.exchange.timely_chunks) if self.exchange else (None, None)

    def watch(self) -> None:
        if self.exchange and self._running:
            link, number = self._session.link, self._session.number
            self.exchange.watch_chunks(lambda chunks: link.note_chunks(number, chunks))

    def move(self, move: Move) -> None:
        if not (exchange := self._running) or exchange.has_output != move.had_output:
            return
        try:
            if not exchange.has_output or self._can_continue_on(move.homes):
                exchange.fail(EngineError(move.fault, move.cause))
        except Exception as error:  # this reads the request and its answer, so an error must fail only this request
            exchange.fail(error)

    def cut(self) -> None:
        if self._running:
            self._running.fail(CutError())

    def resume(self, submit: Submit) -> Resume | None:
        if not (placed := self.placed):
            return None
        chunks = self.exchange.answer.chunks if self.exchange and self.has_output else None
        can_move = self.has_output and self._can_move
        return Resume(submit.request, submit, placed.replica, placed.standing.is_flex, placed.due_at, chunks, can_move)

    @property
    def _can_move(self) -> bool:
        return bool(self._stream and self.exchange and isinstance(self.exchange.answer, StreamedAnswer))

    def _can_continue_on(self, homes: list[str]) -> bool:
        stream, engines = self._stream, self._state.catalog.engines
        if not (stream and homes):
            return bool(stream and stream.draft())
        return all(home in engines for home in homes) and stream.is_sure_on([engines[home].spec for home in homes])

    def _report_silence(self) -> None:
        assert self.exchange
        # An engine may buffer a tool call. With token ids, vLLM sends an event for each token all the same.
        may_be_buffering = (
            self.exchange.request.demand.has_tools and not self.exchange.answer.presentation.hides_token_ids
        )
        self._session.link.send(Silent(self._session.number, self.exchange.heard_at, may_be_buffering))

    async def _send_slice(self, request: Request, order: Slice) -> None:
        self.replica, answer = order.replica or "", StreamedAnswer(Presentation(request.route.dialect))
        exchange = self._new_exchange(request, NullSink(), answer, lambda _: None)
        with contextlib.suppress(CutError):
            with contextlib.suppress(ApiError):  # the real request will get the same error
                await self._run(exchange)
            self._session.link.send(SliceDone(order.request, order.attempt, order.number, exchange.answer.result()))

    def _new_exchange(
        self, request: Request, sink: Sink, answer: Answer, on_first_output: Callable[[Exchange], None]
    ) -> Exchange:
        exchange = Exchange(request, self.engine, sink, answer, Claim(self._state.answer_budget), on_first_output)
        exchange.may_lack_route = self.placed is not None and self.placed.lacks_route
        return exchange

    async def _run(self, exchange: Exchange) -> None:
        self._running = exchange
        self._state.exchanges.add(exchange)
        try:
            await exchange.run()
        finally:
            self._running = None
            self._state.exchanges.remove(exchange)
