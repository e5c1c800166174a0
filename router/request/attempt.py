"""One attempt to serve a request on one replica: it waits for admission, then reports its timings to admission."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Self

from router import errors
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.ticket import OnChange, Stage, Ticket
from router.answers.answer import Answer, Presentation
from router.answers.stream import StreamedAnswer
from router.dialects.requests import Request
from router.errors import ApiError, EngineError, Fault
from router.memory import Claim
from router.models import Model
from router.state import RouterState
from router.upstream.connection import Engine
from router.upstream.exchange import Exchange
from router.upstream.sink import NullSink, Sink


class _SliceCutError(Exception):
    pass


class Attempt:
    """Owns the ticket that `submit` returns. Leaving the `with` block ends the ticket."""

    def __init__(self, state: RouterState, model: Model, submit: Callable[[OnChange], Ticket]) -> None:
        self.model = model
        self.replica: ReplicaState | None = None  # the replica that was last sent the request or a slice of it
        self.engine: Engine | None = None
        self.was_clean = False  # that replica had not been failing
        self.exchange: Exchange | None = None
        self.sent_at = state.clock()
        self._state = state
        self._slice: tuple[Exchange, Flight | None] | None = None
        self._changed: asyncio.Event | None = None
        self.ticket = submit(self._on_change)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        result = self.exchange.answer.result() if self.exchange else None
        self.model.admission.end(self.ticket, result, self._state.clock())

    @property
    def has_output(self) -> bool:
        return self.exchange is not None and self.exchange.has_output

    async def admitted(self, request: Request) -> None:
        """Waits until the request is placed, and sends its slices meanwhile. Raises the refusal, usually a 429."""
        ticket = self.ticket
        while ticket.stage in (Stage.WAITING, Stage.SLICING):
            if ticket.stage is Stage.SLICING:
                await self._send_slice(request.as_slice())
            else:
                self._changed = asyncio.Event()
                await self._changed.wait()
        if ticket.replica is None:
            if self._state.closing:
                raise errors.shutting_down()
            raise self.model.refusal(ticket).because(ticket.refusal.reason if ticket.refusal else "")

    def find_engine(self) -> Engine:
        """Returns the engine of the replica on which admission has placed the request."""
        self.replica = replica = self.ticket.replica
        assert replica
        if (engine := self._state.catalog.engines.get(replica.name)) is None:
            raise EngineError(Fault.UNREACHABLE, "it stopped")
        self.engine, self.was_clean = engine, replica.breaker.is_clean and not engine.spec.is_stuck
        return engine

    async def run(self, request: Request, sink: Sink, answer: Answer, on_first_output: Callable[[Self], None]) -> None:
        state, ticket = self._state, self.ticket

        def note_first_output(exchange: Exchange) -> None:
            exchange.heard_at = exchange.engine.last_output_at = now = state.clock()
            exchange.engine.served_paths.add(request.route.engine_path)
            on_first_output(self)
            if ticket.demand.shows_first_token and ticket.flight:
                self.model.admission.first_token(ticket, exchange.watch_chunks, now)

        self.exchange, self.sent_at = self._new_exchange(request, sink, answer, note_first_output), state.clock()
        await self._run(self.exchange)

    async def _send_slice(self, request: Request) -> None:
        ticket, flight = self.ticket, self.ticket.flight
        answer = StreamedAnswer(Presentation(request.route.dialect))
        exchange = self._new_exchange(request, NullSink(), answer, lambda _: None)
        self._slice = exchange, flight
        try:
            with contextlib.suppress(_SliceCutError, ApiError):  # the real request will get the same error
                await self._run(exchange)
        finally:
            self._slice = None
        if ticket.flight is flight:
            self.model.admission.finish_slice(ticket, exchange.answer.result(), self._state.clock())

    def _new_exchange(
        self, request: Request, sink: Sink, answer: Answer, on_first_output: Callable[[Exchange], None]
    ) -> Exchange:
        return Exchange(request, self.find_engine(), sink, answer, Claim(self._state.answer_budget), on_first_output)

    async def _run(self, exchange: Exchange) -> None:
        self._state.exchanges.add(exchange)
        try:
            await exchange.run()
        finally:
            self._state.exchanges.remove(exchange)

    def _on_change(self, ticket: Ticket) -> None:
        if self._changed:
            self._changed.set()
        if self._slice and self._slice[1] is not ticket.flight:
            self._slice[0].fail(_SliceCutError())
