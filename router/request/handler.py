"""Handles one inference request: authenticate, read, admit, relay, record.

Each step releases what it took in a `with` block or in `_finish`, so a request ends exactly once however it ends.
"""

import asyncio
import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from starlette.types import Receive, Scope, Send

from router import errors
from router.admission.ticket import Caller
from router.body import fields
from router.body.reader import Body
from router.catalog import Model
from router.dialects.history import conversation_id, may_extend_a_prompt
from router.dialects.media import may_hold_media
from router.dialects.requests import Request, Route
from router.dialects.responses import RESPONSES
from router.errors import ApiError, Headers
from router.gate import Entry
from router.http.response import Response
from router.messages import Close
from router.protocol import FlexReason, KeySpec, Outcome, Record
from router.questions import Question
from router.request import recording
from router.request.delivery import Delivery
from router.request.stored import STORE, StoredContext
from router.request.tracing import note_caller_ids
from router.session import Session
from router.state import WorkerState
from router.upstream.sink import Recipient

_BILLED = (Outcome.COMPLETED, Outcome.ABANDONED)
_UNANSWERED = (Outcome.ABANDONED, Outcome.FAILED, Outcome.UNAVAILABLE)
_NO_ROOM = (Outcome.REFUSED, Outcome.UNAVAILABLE)

log = logging.getLogger(__name__)


class Endpoint:
    """One inference route, as a bare ASGI application."""

    def __init__(self, state: WorkerState, route: Route) -> None:
        self._state = state
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response = scope["response"]
        response.handler = asyncio.current_task()
        await RequestHandler(self._state, self._route, response).run(scope, receive)
        await response.end()


class RequestHandler:
    def __init__(self, state: WorkerState, route: Route, response: Recipient) -> None:
        self._record = Record(response.id, route=route.path)
        self._state = state
        self._route = route
        self._response = response
        self._session: Session | None = None
        self._model: Model | None = None
        self._delivery: Delivery | None = None
        self._stored: StoredContext | None = None
        self._is_streamed = False
        self._entry = Entry(state.gate)
        # The request has already waited for the event loop, and its client counts that time too.
        self._unseen_s = state.lag.unseen_s
        self._began_at = self._received_at = state.clock() - self._unseen_s

    async def run(self, scope: Scope, receive: Receive) -> None:
        state, record = self._state, self._record
        try:
            key = self._identify(scope["headers"])
            record.key = key.name
            note_caller_ids(record, scope["headers"], state.sampled_share)
            self._session = state.link.begin(record.id, key, record.route, record.batch)
            self._session.on_answer = self._entry.leave
            await self._serve(self._session, key, scope, receive)
        except asyncio.CancelledError:
            record.outcome = Outcome.COMPLETED if self._is_answered else Outcome.ABANDONED
            left_at = state.clock()
            await self._note_unseen_work()
            return self._finish(None, left_at)
        except ApiError as error:
            return self._finish(error)
        except Exception:
            log.exception("the request failed", extra={"request_id": record.id})
            return self._finish(errors.internal())
        self._finish(None)

    def _identify(self, headers: Headers) -> KeySpec:
        return self._state.auth.identify(headers, self._state.date())

    @property
    def _is_answered(self) -> bool:
        """Whether the client has the whole answer. SDKs disconnect at [DONE], which can precede the last HTTP byte."""
        return bool(self._delivery and self._delivery.answer and self._delivery.answer.whole)

    async def _serve(self, session: Session, key: KeySpec, scope: Scope, receive: Receive) -> None:
        with Body(self._state.body_budget) as body:
            try:
                # A key that is over its limits must not cost an upload. A body that is already here costs little.
                if not (self._response.has_whole_request and body.is_plain(scope)):
                    await session.open()
                request, choices = await self._read(key, await self._receive(body, scope, receive), scope["headers"])
                if len(choices) > 1:
                    await self._serve_any(session, choices, request, body)
                else:
                    await self._serve_model(session, choices[0], request, body)
            except ApiError as error:
                if error.outcome is Outcome.INVALID:  # it counts against the key's limits, and their 429 comes first
                    await session.open()
                raise

    async def _read(self, key: KeySpec, data: bytearray, headers: Headers) -> tuple[Request, list[Model]]:
        state, route, named = self._state, self._route, conversation_id(headers)
        if not state.gate.try_to_enter(self._entry):
            await self._wait_at_gate(key, data, is_named=named is not None)
        request = await (self._parse_stored(key, data) if route.dialect is RESPONSES else route.parse(data, key.digest))
        request.traceparent, demand = self._record.traceparent, request.demand
        request.wants_usage |= key.always_usage
        demand.flex, demand.is_batch = demand.flex or key.flex, self._record.batch is not None
        demand.caller = Caller(key.name, key.weight) if key.digest else None
        demand.conversation_id, demand.lag_s = named, state.lag.lag_s
        choices = state.catalog.choices(request, key)
        self._record.model, self._is_streamed = choices[0].spec.name, request.is_streamed
        self._keep_alive(request, headers)
        return request, choices

    async def _parse_stored(self, key: KeySpec, data: bytearray) -> Request:
        async def ask(question: Question, answer_type: Any) -> Any:
            assert self._session
            await self._session.open()  # a key that is over its limits must not cost a lookup
            self._entry.leave()  # a slow store must not keep other requests at the gate
            return await self._state.control.ask(key.digest, question, answer_type, STORE)

        sent, self._stored = await fields.split(data), StoredContext(key.digest, Body(self._state.body_budget))
        await self._stored.read(sent, ask, may_store=not self._record.batch)
        return await self._route.read(sent, key.digest, self._stored.has_stored_input or may_hold_media(data))

    async def _wait_at_gate(self, key: KeySpec, data: bytearray, is_named: bool) -> None:
        """Raises a 429 if a standard first turn has waited too long. Only the authority can judge other requests."""
        state, is_flex = self._state, key.flex or b'"flex"' in data
        await state.gate.wait(self._entry, (key.name, is_flex), is_flex or is_named or may_extend_a_prompt(data))
        if not self._entry.has_slot:
            name = fields.read(await fields.split(data), "model", str, "a string")
            if name and (spec := state.catalog.find(name, key, self._route.task).spec).sla.enforce:
                self._record.model = spec.name
                raise errors.router_overloaded(state.gate.retry_after_s())

    async def _serve_any(self, session: Session, choices: Sequence[Model], request: Request, body: Body) -> None:
        """Serves the request on the model that it asks for, which is the first choice, or on one of its fallbacks.

        A conversation's own model is tried first, because it has the hold and the prefix. The errors of the other
        fallbacks are hidden, because a request that they reject (say, as too long) may suit the first choice.
        """
        record, asked, names = self._record, choices[0], [model.spec.name for model in choices]
        home = choices[names.index(await session.find_home(names, request.demand))]
        models, failures, records = [home, *(model for model in choices if model is not home)], {}, {}
        for model in models:
            request.demand = replace(request.demand, can_fall_back=model is not models[-1])
            record.fell_back_from = None if model is asked else asked.spec.name
            record.stayed_on_fallback = model is home and model is not asked
            try:
                return await self._serve_model(session, model, request, body)
            except ApiError as error:
                if self._response.has_output or (model is asked and error.outcome not in _NO_ROOM):
                    raise
                failures[model] = error.with_traceback(None)  # a cycle through this frame would keep the body alive
                records[model] = replace(record, replica=None, fell_back_from=None)
        # An agent needs to hear that its context is too long, and a 429 would only make it send the turn again.
        blamed = home if failures[home].outcome is Outcome.INVALID else asked
        self._record, self._model = records[blamed], blamed
        raise failures.pop(blamed)

    async def _receive(self, body: Body, scope: Scope, receive: Receive) -> bytearray:
        was_here, data = self._response.has_whole_request, await body.read(scope, receive)
        if not was_here:
            self._received_at = self._state.clock() - self._unseen_s
            self._record.upload_s = self._received_at - self._began_at
        return data

    def _keep_alive(self, request: Request, headers: Headers) -> None:
        after_s = self._state.auth.access.keep_alive_after_s
        for name, value in headers:
            if name == b"x-pool-keep-alive-after":
                if not (value.isdigit() and len(value) <= 4):
                    raise errors.invalid("x-pool-keep-alive-after must be a whole number of seconds, up to 9999.")
                after_s = int(value)
        if after_s is not None:
            self._response.keep_alive_from(self._received_at + after_s, request.is_streamed)

    async def _serve_model(self, session: Session, model: Model, request: Request, body: Body) -> None:
        record = self._record
        self._model, record.model, record.replica = model, model.spec.name, None
        self._delivery = Delivery(self._state, session, model, request, body, self._response, record, self._stored)
        await self._delivery.run(self._received_at, self._entry.is_shed)
        record.outcome = Outcome.COMPLETED

    async def _note_unseen_work(self) -> None:
        """Asks what was done for a client that left with no output: slices, or a part of an unstreamed answer."""
        session, delivery, record = self._session, self._delivery, self._record
        if session and delivery and not self._response.has_output:
            with contextlib.suppress(ApiError, asyncio.CancelledError):
                done = await session.abandon()
                record.usage = done.usage
                if done.standing and not (delivery.attempt and delivery.attempt.placed):
                    recording.note_unplaced(record, done.standing)

    def _finish(self, error: ApiError | None, left_at: float | None = None) -> None:
        """Records the request, has the authority release what it held, and sends the error if there is one."""
        state, record, response, delivery = self._state, self._record, self._response, self._delivery
        now, model = left_at or state.clock(), self._model
        record.ended_at, record.duration_s, record.shed = state.date(), now - self._began_at, self._entry.is_shed
        if error:
            record.outcome, record.code = Outcome.FAILED if response.has_output else error.outcome, error.code
            record.reason = error.reason
        is_cut_line = record.batch and not self._is_answered  # it will run again
        if record.outcome not in _BILLED or is_cut_line:
            record.usage = None
        if model and self._route.task and not response.has_output and record.outcome in _UNANSWERED:
            recording.note_silence(record, model.spec.sla, now - self._received_at)
        if model:
            recording.note_targets(record, model.spec.sla)
        if record.usage and model and (price := model.spec.price):
            record.cost_nano = price.cost_nano(record.usage, record.flex_because is FlexReason.ASKED)
        self._entry.leave()
        if session := self._session:
            result, chunks = delivery.attempt.summary() if delivery and delivery.attempt else (None, None)
            session.close(Close(session.number, result, chunks, record.outcome, record.cost_nano, _used_tokens(record)))
        state.on_record(record)
        if stored := self._stored:
            if record.outcome is Outcome.COMPLETED and (keep := stored.to_keep()):
                state.control.keep(keep)
            stored.release()
        if error:
            self._send_error(error)

    def _send_error(self, error: ApiError) -> None:
        response, delivery, dialect = self._response, self._delivery, self._route.dialect
        if delivery and response.has_output:
            delivery.end_with_error(error)
        elif response.started:  # it was kept alive, so its status has gone out already
            response.write(
                dialect.error_event(error, b"", b"") if self._is_streamed else dialect.error_body(error), True
            )
        else:
            placement = delivery.placement_headers if delivery and self._record.replica else b""
            response.lines = placement + (self._session.limit_headers if self._session else b"")
            response.write_error(error.status, error.headers, dialect.error_body(error))


def _used_tokens(record: Record) -> int | None:
    """Returns None if the client left before any usage was known. The engine still worked, so the estimate stays."""
    if usage := record.usage:
        return usage.prompt_tokens + usage.completion_tokens
    return None if record.outcome is Outcome.ABANDONED and (record.replica or record.slices) else 0
