"""A request's life: identify, read, admit, relay, record. Each step's `with` undoes it, so it ends exactly once."""

import asyncio
import logging

from starlette.types import Receive, Scope, Send

from router import errors
from router.body.reader import Body
from router.dialects.requests import Request, Route
from router.errors import ApiError, EngineLostError
from router.http.response import Reply
from router.models import Model
from router.protocol import Outcome, Record
from router.request.attempt import Attempt
from router.request.tracing import continue_trace
from router.state import RouterState
from router.tenants.tenant import Permit
from router.upstream.exchange import Exchange

_PLACEMENT = b"x-pool-replica: %b\r\nx-pool-tier: %b\r\nx-pool-model: %b\r\n"
_BILLED = (Outcome.COMPLETED, Outcome.ABANDONED)
_NO_ROOM = (Outcome.REFUSED, Outcome.UNAVAILABLE)

log = logging.getLogger(__name__)


class Endpoint:
    """One inference route, as a bare ASGI application."""

    def __init__(self, dispatcher: RouterState, route: Route) -> None:
        self._dispatcher = dispatcher
        self._route = route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply: Reply = scope["reply"]
        reply.handler = asyncio.current_task()
        await Call(self._dispatcher, self._route, reply).run(scope, receive)
        await reply.end()


class Call:
    def __init__(self, dispatcher: RouterState, route: Route, reply: Reply) -> None:
        self._record = Record(reply.id, route=route.path)
        self._dispatcher = dispatcher
        self._route = route
        self._reply = reply
        self._tenant = dispatcher.gate.anyone
        self._model: Model | None = None
        self._exchange: Exchange | None = None
        self._placement = b""
        self._began_at = self._received_at = dispatcher.clock()

    async def run(self, scope: Scope, receive: Receive) -> None:
        dispatcher, record, permit = self._dispatcher, self._record, None
        try:
            self._tenant = dispatcher.gate.identify(scope["headers"], date := dispatcher.date())
            record.key = self._tenant.spec.name
            continue_trace(record, scope["headers"], dispatcher.sampled_share)
            permit = Permit(self._tenant, dispatcher.gate.access.month_ends_at - date, self._began_at)
            await self._serve(permit, scope, receive)
        except asyncio.CancelledError:
            record.outcome = Outcome.COMPLETED if self._is_answered else Outcome.ABANDONED
        except ApiError as error:
            return self._close(permit, error)
        except Exception:
            log.exception("the request failed", extra={"request_id": record.id})
            return self._close(permit, errors.internal())
        self._close(permit, None)

    @property
    def _is_answered(self) -> bool:
        """SDKs hang up at [DONE], which can be before the response's last byte."""
        return self._exchange is not None and self._exchange.answer.completed

    async def _serve(self, permit: Permit, scope: Scope, receive: Receive) -> None:
        dispatcher, tenant = self._dispatcher, self._tenant
        with Body(dispatcher.intake) as body:
            request = await self._route.parse(await self._receive(body, scope, receive), tenant.spec.digest)
            request.traceparent = self._record.traceparent
            tenant.adopt(request)
            first, *fallbacks = dispatcher.catalog.choices(request, tenant)
            self._record.model, request.demand.can_fall_back = first.spec.name, bool(fallbacks)
            if tenant.tokens:
                permit.take_tokens(first.expected_tokens(request), dispatcher.clock())
            try:
                await self._ask(first, request, body)
            except ApiError as refusal:
                if not fallbacks or refusal.outcome not in _NO_ROOM or self._reply.started:
                    raise
                if not await self._fall_back(first, fallbacks, request, body):
                    raise

    async def _fall_back(self, first: Model, fallbacks: list[Model], request: Request, body: Body) -> bool:
        """Their errors are not passed on: what one cannot take, such as a long prompt, may be fine for the first."""
        record = self._record
        for model in fallbacks:
            request.demand.can_fall_back, record.fell_back_from = model is not fallbacks[-1], first.spec.name
            try:
                await self._ask(model, request, body)
            except ApiError:
                if self._reply.started:
                    raise
            else:
                return True
        record.model, record.replica, record.fell_back_from = first.spec.name, None, None
        return False

    async def _receive(self, body: Body, scope: Scope, receive: Receive) -> bytearray:
        data = await body.read(scope, receive)
        self._received_at = self._dispatcher.clock()
        self._record.upload_s = self._received_at - self._began_at
        return data

    async def _ask(self, model: Model, request: Request, body: Body) -> None:
        """A second try is safe while the client has nothing. More could let one request crash every replica."""
        dispatcher = self._dispatcher
        self._model, self._record.model, self._record.replica = model, model.spec.name, None
        for last_try in (False, True):
            if dispatcher.closing:
                raise errors.shutting_down()
            with Attempt(dispatcher, model, model.submit(request, dispatcher.clock(), self._received_at)) as trip:
                replica = await trip.admitted(self._record)
                try:
                    return await self._relay(trip, request, body)
                except EngineLostError as lost:
                    if not self._can_turn_from(model, replica, str(lost)) or last_try:
                        raise errors.engine_failed(str(lost)) from None
                except ApiError as error:  # 500 is how vLLM says that its core has died
                    if error.status != 500 or not self._can_turn_from(model, replica, "it answered 500") or last_try:
                        raise

    def _can_turn_from(self, model: Model, replica: str, cause: str) -> bool:
        now = self._dispatcher.clock()
        log.warning("lost replica %s: %s", replica, cause, extra={"request_id": self._record.id})
        model.admission.suspect(replica, now)
        if can_retry := not self._reply.started and bool(model.admission.trusted(now)):
            self._record.lost_replica = self._record.lost_replica or self._record.replica
        return can_retry

    async def _relay(self, trip: Attempt, request: Request, body: Body) -> None:
        record, ticket, model = self._record, trip.ticket, trip.model

        def release_body() -> None:
            request.fields.clear()  # no retry can need it now
            body.release()

        exchange = self._exchange = trip.exchange(request, self._reply, release_body)
        record.replica = exchange.engine.spec.label
        trip.note_placement(record)
        tier = b"flex" if ticket.flex else b"standard"
        self._placement = _PLACEMENT % (record.replica.encode(), tier, model.quoted_name)
        self._reply.lines = self._placement + self._tenant.header_lines()
        model.in_flight += 1
        model.flex_in_flight += ticket.flex
        try:
            await exchange.run()
        finally:
            model.in_flight -= 1
            model.flex_in_flight -= ticket.flex
            if self._reply.started and self._route.task:
                trip.note_answer(record, exchange.answer)
        record.outcome = Outcome.COMPLETED if self._is_answered else Outcome.FAILED

    def _close(self, permit: Permit | None, error: ApiError | None) -> None:
        dispatcher, record, reply = self._dispatcher, self._record, self._reply
        now = dispatcher.clock()
        record.ended_at, record.duration_s = dispatcher.date(), now - self._began_at
        if error:
            record.outcome, record.code = Outcome.FAILED if reply.started else error.outcome, error.code
            record.reason = error.reason
        if record.outcome not in _BILLED:
            record.usage = None
        if record.usage and self._model and (price := self._model.spec.price):
            record.cost_nano = price.cost_nano(record.usage)
        if permit:
            permit.settle(record, now)
        dispatcher.on_record(record)
        if error and self._exchange and reply.started:
            self._exchange.break_off(error)
        elif error:
            reply.lines = (self._placement if record.replica else b"") + self._tenant.header_lines()
            reply.write_error(error.status, error.headers, self._route.dialect.error_body(error))
