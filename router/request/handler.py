"""Handles one inference request: authenticate, read, admit, relay, record.

Each step releases what it took in a `with` block or in `_finish`, so a request ends exactly once however it ends.
"""

import asyncio
import logging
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
            first, *fallbacks = state.catalog.choices(request, tenant)
            self._record.model = first.spec.name
            if tenant.tokens:
                permit.take_tokens(first.expected_tokens(request), state.clock())
            # A conversation that began on a fallback model stays there, where it has its hold and its prefix.
            homes = [each for each in fallbacks if each.has_conversation(request)]
            if homes and not first.has_conversation(request):
                if await self._fall_back(first, homes, request, body):
                    return
                fallbacks = [each for each in fallbacks if each not in homes]
            request.demand.can_fall_back = bool(fallbacks)
            try:
                await self._serve_model(first, request, body)
            except ApiError as refusal:
                if not fallbacks or refusal.outcome not in _NO_ROOM or self._response.started:
                    raise
                if not await self._fall_back(first, fallbacks, request, body):
                    raise

    async def _fall_back(self, first: Model, fallbacks: list[Model], request: Request, body: Body) -> bool:
        """Tries each fallback model, and returns whether one of them served the request.

        Their errors are hidden, because a request that a fallback rejects (say, as too long) may suit the first model.
        """
        record = self._record
        for model in fallbacks:
            request.demand.can_fall_back, record.fell_back_from = model is not fallbacks[-1], first.spec.name
            try:
                await self._serve_model(model, request, body)
            except ApiError:
                if self._response.started:
                    raise
            else:
                return True
        record.model, record.replica, record.fell_back_from = first.spec.name, None, None
        return False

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
