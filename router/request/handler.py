"""Handles one inference request: authenticate, read, admit, relay, record.

Each step releases what it took in a `with` block or in `_finish`, so a request ends exactly once however it ends.
"""

import asyncio
import logging
from collections.abc import Sequence
from functools import partial

from starlette.types import Receive, Scope, Send

from router import errors
from router.body.reader import Body
from router.dialects.history import conversation_id
from router.dialects.requests import Request, Route
from router.errors import ApiError, EngineLostError
from router.http.response import Response
from router.models import Model
from router.protocol import Outcome, Record
from router.request import recording
from router.request.attempt import Attempt
from router.request.tracing import continue_trace
from router.state import RouterState
from router.tenants.tenant import Permit
from router.upstream.exchange import Exchange

_PLACEMENT_HEADERS = b"x-pool-replica: %b\r\nx-pool-tier: %b\r\nx-pool-model: %b\r\n"
_BILLED = (Outcome.COMPLETED, Outcome.ABANDONED)
_UNANSWERED = (Outcome.ABANDONED, Outcome.FAILED, Outcome.UNAVAILABLE)
_NO_ROOM = (Outcome.REFUSED, Outcome.UNAVAILABLE)

log = logging.getLogger(__name__)


class Endpoint:
    """One inference route, as a bare ASGI application."""

    def __init__(self, state: RouterState, route: Route) -> None:
        self._state = state
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response = scope["response"]
        response.handler = asyncio.current_task()
        await RequestHandler(self._state, self._route, response).run(scope, receive)
        await response.end()


class RequestHandler:
    def __init__(self, state: RouterState, route: Route, response: Response) -> None:
        self._record = Record(response.id, route=route.path)
        self._state = state
        self._route = route
        self._response = response
        self._tenant = state.auth.anyone
        self._model: Model | None = None
        self._exchange: Exchange | None = None
        self._placement_headers = b""
        self._began_at = self._received_at = state.clock()

    async def run(self, scope: Scope, receive: Receive) -> None:
        state, record, permit = self._state, self._record, None
        try:
            self._tenant = state.auth.identify(scope["headers"], date := state.date())
            record.key = self._tenant.spec.name
            continue_trace(record, scope["headers"], state.sampled_share)
            permit = Permit(self._tenant, state.auth.access.month_ends_at - date, self._began_at)
            await self._serve(permit, scope, receive)
        except asyncio.CancelledError:
            record.outcome = Outcome.COMPLETED if self._is_answered else Outcome.ABANDONED
        except ApiError as error:
            return self._finish(permit, error)
        except Exception:
            log.exception("the request failed", extra={"request_id": record.id})
            return self._finish(permit, errors.internal())
        self._finish(permit, None)

    @property
    def _is_answered(self) -> bool:
        """Whether the client has the whole answer. SDKs disconnect at [DONE], which can precede the last HTTP byte."""
        return self._exchange is not None and self._exchange.answer.completed

    async def _serve(self, permit: Permit, scope: Scope, receive: Receive) -> None:
        state, tenant = self._state, self._tenant
        with Body(state.body_budget) as body:
            request = await self._route.parse(await self._receive(body, scope, receive), tenant.spec.digest)
            request.traceparent = self._record.traceparent
            request.demand.conversation_id = conversation_id(scope["headers"])
            tenant.adopt(request)
            choices = state.catalog.choices(request, tenant)
            self._record.model = choices[0].spec.name
            if tenant.tokens:
                permit.take_tokens(choices[0].expected_tokens(request), state.clock())
            if len(choices) > 1:
                await self._serve_any(choices, request, body)
            else:
                await self._serve_model(choices[0], request, body)

    async def _serve_any(self, choices: Sequence[Model], request: Request, body: Body) -> None:
        """Serves the request on the model that it asks for, which is the first choice, or on one of its fallbacks.

        A conversation's own model is tried first, because it has the hold and the prefix. The errors of the other
        fallbacks are hidden, because a request that they reject (say, as too long) may suit the first choice.
        """
        record, asked = self._record, choices[0]
        home = max(choices, key=lambda model: model.admission.conversations.closeness(request.demand))
        models, failures = [home, *(model for model in choices if model is not home)], {}
        for model in models:
            request.demand.can_fall_back = model is not models[-1]
            record.fell_back_from = None if model is asked else asked.spec.name
            try:
                return await self._serve_model(model, request, body)
            except ApiError as error:
                if self._response.started or (model is asked and error.outcome not in _NO_ROOM):
                    raise
                failures[model] = error.with_traceback(None)  # a cycle through this frame would keep the body alive
        # An agent needs to hear that its context is too long, and a 429 would only make it send the turn again.
        blamed = home if failures[home].outcome is Outcome.INVALID else asked
        record.model, record.replica, record.fell_back_from = blamed.spec.name, None, None
        raise failures.pop(blamed)

    async def _receive(self, body: Body, scope: Scope, receive: Receive) -> bytearray:
        data = await body.read(scope, receive)
        self._received_at = self._state.clock()
        self._record.upload_s = self._received_at - self._began_at
        return data

    async def _serve_model(self, model: Model, request: Request, body: Body) -> None:
        """Serves the request on one model, retrying once on another replica if the first is lost.

        A retry is safe only while the client has received nothing. More retries could let one request crash every
        replica.
        """
        state = self._state
        self._model, self._record.model, self._record.replica = model, model.spec.name, None
        for is_retry in (False, True):
            if state.closing:
                raise errors.shutting_down()
            request.demand.is_retry |= is_retry  # it stays a retry on a fallback model
            with Attempt(state, model, partial(model.submit, request, state.clock(), self._received_at)) as attempt:
                try:
                    return await self._make(attempt, request, body)
                except EngineLostError as lost:
                    if not self._report_lost_replica(model, attempt.replica_id, str(lost)) or is_retry:
                        raise errors.engine_failed(str(lost)) from None
                except ApiError as error:
                    if error.status != 500:  # vLLM answers 500 when its engine core has died
                        raise
                    if not self._report_lost_replica(model, attempt.replica_id, "it answered 500") or is_retry:
                        raise

    async def _make(self, attempt: Attempt, request: Request, body: Body) -> None:
        recording.note_terms(self._record, attempt.ticket)
        self._record.usage = None
        try:
            await attempt.admitted(request)
            await self._relay(attempt, request, body)
        finally:
            answer = attempt.answer if self._response.started else None
            recording.note_end(self._record, attempt.ticket, answer, self._state.clock())

    def _report_lost_replica(self, model: Model, replica: str, cause: str) -> bool:
        """Marks a replica as suspect, and returns whether the request can be retried on another."""
        now = self._state.clock()
        log.warning("lost replica %s: %s", replica, cause, extra={"request_id": self._record.id})
        model.admission.fleet.suspect(replica, now)
        if can_retry := not self._response.started and bool(model.admission.fleet.unsuspected(now)):
            self._record.lost_replica = self._record.lost_replica or self._record.replica
        return can_retry

    async def _relay(self, attempt: Attempt, request: Request, body: Body) -> None:
        record, ticket, model = self._record, attempt.ticket, attempt.model

        def release_body() -> None:
            request.fields.clear()  # output has started, so no retry can need the body
            body.release()

        exchange = self._exchange = attempt.exchange(request, self._response, release_body)
        record.replica = exchange.engine.spec.label
        recording.note_placement(record, ticket)
        tier = b"flex" if ticket.flex else b"standard"
        self._placement_headers = _PLACEMENT_HEADERS % (record.replica.encode(), tier, model.quoted_name)
        self._response.lines = self._placement_headers + self._tenant.header_lines()
        model.in_flight += 1
        model.flex_in_flight += ticket.flex
        try:
            await exchange.run()
        finally:
            model.in_flight -= 1
            model.flex_in_flight -= ticket.flex
        record.outcome = Outcome.COMPLETED if self._is_answered else Outcome.FAILED

    def _finish(self, permit: Permit | None, error: ApiError | None) -> None:
        """Records the request, releases its quota, and sends the error if there is one."""
        state, record, response = self._state, self._record, self._response
        now = state.clock()
        record.ended_at, record.duration_s = state.date(), now - self._began_at
        if error:
            record.outcome, record.code = Outcome.FAILED if response.started else error.outcome, error.code
            record.reason = error.reason
        if record.outcome not in _BILLED:
            record.usage = None
        if self._model and self._route.task and not response.started and record.outcome in _UNANSWERED:
            recording.note_silence(record, self._model.spec.sla, now - self._received_at)
        if record.usage and self._model and (price := self._model.spec.price):
            record.cost_nano = price.cost_nano(record.usage)
        if permit:
            permit.settle(record, now)
        state.on_record(record)
        if error and self._exchange and response.started:
            self._exchange.end_with_error(error)
        elif error:
            response.lines = (self._placement_headers if record.replica else b"") + self._tenant.header_lines()
            response.write_error(error.status, error.headers, self._route.dialect.error_body(error))
