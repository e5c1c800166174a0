"""One attempt to serve a request on one replica: it waits for admission, then reports its timings to admission."""

import asyncio
import math
from collections.abc import Callable
from typing import Self

from router import errors
from router.admission.estimate.statistics import GRACE_S
from router.admission.ticket import Stage, Ticket
from router.dialects.requests import Request
from router.dialects.stream_parser import Answer
from router.errors import EngineLostError
from router.models import Model
from router.protocol import FlexReason, Record
from router.state import RouterState
from router.upstream.exchange import Exchange
from router.upstream.sink import Sink


class Attempt:
    """Owns an admission ticket. Leaving the `with` block ends the ticket."""

    def __init__(self, state: RouterState, model: Model, ticket: Ticket) -> None:
        self.model = model
        self.ticket = ticket
        self._state = state
        self._exchange: Exchange | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        result = None
        if self._exchange:
            self._state.exchanges.remove(self._exchange)
            result = self._exchange.answer.result()
        self.model.admission.end(self.ticket, result, self._state.clock())

    async def admitted(self, record: Record) -> str:
        """Waits for admission's decision. Returns the replica's id, or raises the refusal, which is usually a 429."""
        ticket = self.ticket
        record.flex = ticket.flex
        record.flex_because = (FlexReason.ASKED if ticket.demand.flex else FlexReason.LONG) if ticket.flex else None
        if ticket.stage is Stage.WAITING:
            decided = asyncio.Event()
            ticket.on_decision = decided.set
            await decided.wait()
        if ticket.replica is None:
            record.refused_work_s += ticket.work_s * (record.fell_back_from is None)
            if self._state.closing:
                raise errors.shutting_down()
            raise self.model.refusal(ticket).because(ticket.reject_reason)
        return ticket.replica.name

    def exchange(self, request: Request, sink: Sink, on_first_output: Callable[[], None]) -> Exchange:
        state, ticket = self._state, self.ticket
        engine = state.catalog.engines.get(ticket.replica.name) if ticket.replica else None
        if engine is None:
            raise EngineLostError("it stopped")

        def note_first_output(exchange: Exchange) -> None:
            engine.last_output_at = now = state.clock()
            on_first_output()
            if ticket.demand.shows_first_token:
                self.model.admission.first_token(ticket, exchange.watch_chunks, now)

        self._exchange = Exchange(request, engine, sink, note_first_output)
        state.exchanges.add(self._exchange)
        return self._exchange

    def note_placement(self, record: Record) -> None:
        ticket = self.ticket
        record.queue_s, record.work_s = ticket.sent_at - ticket.arrived_at, ticket.work_s
        if ticket.replica and not ticket.is_unmetered:
            record.choice, record.beside = ticket.choice, ticket.replica.in_flight - 1
            record.predicted_ttft_s = ticket.due_at - ticket.arrived_at
            record.predicted_cached_tokens = round(ticket.cached)

    def note_answer(self, record: Record, answer: Answer) -> None:
        """Records usage, TTFT and TPOT for a response that has started."""
        ticket, now, sla = self.ticket, self._state.clock(), self.model.spec.sla
        record.usage = usage = answer.usage(round(ticket.tokens), round(ticket.cached))
        first_at = ticket.first_at
        if not ticket.demand.shows_first_token:
            record.ttft_estimated = (engine_s := answer.engine_ttft_s) is None
            first_at = (now if math.isnan(first_at) else first_at) if engine_s is None else ticket.sent_at + engine_s
        record.ttft_s = first_at - ticket.arrived_at
        record.in_time = None if ticket.flex else record.ttft_s <= sla.ttft_s
        if answer.completed and not record.ttft_estimated and usage.completion_tokens > ticket.demand.streams > 0:
            gaps, decode_s = usage.completion_tokens / ticket.demand.streams - 1, max(now - first_at, 0)
            record.token_s = decode_s / gaps
            client_lagged = ticket.chunks and ticket.chunks() is None
            if not (ticket.flex or client_lagged) and self.model.admission.feasibility.tpot_target_s < math.inf:
                record.on_pace = decode_s <= gaps / sla.tokens_per_s + GRACE_S
