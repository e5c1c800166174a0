"""One attempt to serve a request on one replica: it waits for admission, then reports its timings to admission."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Self

from router import errors
from router.admission.replica.flight import Flight
from router.admission.ticket import OnChange, Stage, Ticket
from router.dialects.requests import Request
from router.dialects.stream_parser import Answer
from router.errors import ApiError, EngineLostError
from router.models import Model
from router.state import RouterState
from router.upstream.exchange import Exchange
from router.upstream.sink import NullSink, Sink


class _SliceCutError(Exception):
    pass


class Attempt:
    """Owns the ticket that `submit` returns. Leaving the `with` block ends the ticket."""

    def __init__(self, state: RouterState, model: Model, submit: Callable[[OnChange], Ticket]) -> None:
        self.model = model
        self.replica_id = ""  # the replica that was last sent the request or a slice of it
        self._state = state
        self._exchange: Exchange | None = None
        self._slice: tuple[Exchange, Flight | None] | None = None
        self._changed: asyncio.Event | None = None
        self.ticket = submit(self._on_change)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._exchange:
            self._state.exchanges.remove(self._exchange)
        self.model.admission.end(self.ticket, self.answer.result() if self.answer else None, self._state.clock())

    @property
    def answer(self) -> Answer | None:
        return self._exchange.answer if self._exchange else None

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

    def exchange(self, request: Request, sink: Sink, on_first_output: Callable[[], None]) -> Exchange:
        state, ticket = self._state, self.ticket

        def note_first_output(exchange: Exchange) -> None:
            exchange.engine.last_output_at = now = state.clock()
            on_first_output()
            if ticket.demand.shows_first_token and ticket.flight:
                self.model.admission.first_token(ticket, exchange.watch_chunks, now)

        cached_share = ticket.slicing.cached_share if ticket.slicing else None
        self._exchange = self._open(request, sink, note_first_output, cached_share)
        return self._exchange

    async def _send_slice(self, request: Request) -> None:
        ticket, flight = self.ticket, self.ticket.flight
        exchange = self._open(request, NullSink(), lambda _: None)
        self._slice = exchange, flight
        try:
            with contextlib.suppress(_SliceCutError, ApiError):  # the real request will get the same error
                await exchange.run()
        finally:
            self._state.exchanges.remove(exchange)
            self._slice = None
        if ticket.flight is flight:
            self.model.admission.finish_slice(ticket, exchange.answer.result(), self._state.clock())

    def _open(
        self,
        request: Request,
        sink: Sink,
        on_first_output: Callable[[Exchange], None],
        cached_share: float | None = None,
    ) -> Exchange:
        assert self.ticket.replica
        self.replica_id = self.ticket.replica.name
        if (engine := self._state.catalog.engines.get(self.replica_id)) is None:
            raise EngineLostError("it stopped")
        self._state.exchanges.add(exchange := Exchange(request, engine, sink, on_first_output, cached_share))
        return exchange

    def _on_change(self, ticket: Ticket) -> None:
        if self._changed:
            self._changed.set()
        if self._slice and self._slice[1] is not ticket.flight:
            self._slice[0].fail(_SliceCutError())
