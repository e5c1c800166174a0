"""Handles one inference request: authenticate, read, admit, relay, record.

Each step releases what it took in a `with` block or in `_finish`, so a request ends exactly once however it ends.
"""

import asyncio
import logging
from collections.abc import Iterable, Sequence

from starlette.types import Receive, Scope, Send

from router import errors
from router.body.reader import Body
from router.dialects.history import conversation_id
from router.dialects.requests import Request, Route
from router.errors import ApiError
from router.http.response import Response
from router.models import Model
from router.protocol import Outcome, Record
from router.request import recording
from router.request.delivery import Delivery
from router.request.tracing import continue_trace
from router.state import RouterState
from router.tenants.tenant import Permit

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
        self._delivery: Delivery | None = None
        self._is_streamed = False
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
        return bool(self._delivery and self._delivery.answer and self._delivery.answer.whole)

    async def _serve(self, permit: Permit, scope: Scope, receive: Receive) -> None:
        state, tenant = self._state, self._tenant
        with Body(state.body_budget) as body:
            request = await self._route.parse(await self._receive(body, scope, receive), tenant.spec.digest)
            request.traceparent = self._record.traceparent
            request.demand.conversation_id = conversation_id(scope["headers"])
            tenant.adopt(request)
            choices = state.catalog.choices(request, tenant)
            self._record.model = choices[0].spec.name
            self._is_streamed = request.is_streamed
            self._keep_alive(request, scope["headers"])
            if state.poison:
                state.poison.check(request, state.clock())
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
            record.stayed_on_fallback = model is home and model is not asked
            try:
                return await self._serve_model(model, request, body)
            except ApiError as error:
                if self._response.has_output or (model is asked and error.outcome not in _NO_ROOM):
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

    def _keep_alive(self, request: Request, headers: Iterable[tuple[bytes, bytes]]) -> None:
        after_s = self._state.auth.access.keep_alive_after_s
        for name, value in headers:
            if name == b"x-pool-keep-alive-after":
                if not (value.isdigit() and len(value) <= 4):
                    raise errors.invalid("x-pool-keep-alive-after must be a whole number of seconds, up to 9999.")
                after_s = int(value)
        if after_s is not None:
            self._response.keep_alive_from(self._received_at + after_s, request.is_streamed)

    async def _serve_model(self, model: Model, request: Request, body: Body) -> None:
        record = self._record
        record.model, record.replica = model.spec.name, None
        self._delivery = Delivery(self._state, model, request, body, self._response, record)
        await self._delivery.run(self._tenant, self._received_at)
        record.outcome = Outcome.COMPLETED

    def _finish(self, permit: Permit | None, error: ApiError | None) -> None:
        """Records the request, releases its quota, and sends the error if there is one."""
        state, record, response = self._state, self._record, self._response
        now, model = state.clock(), self._delivery.model if self._delivery else None
        record.ended_at, record.duration_s = state.date(), now - self._began_at
        if error:
            record.outcome, record.code = Outcome.FAILED if response.has_output else error.outcome, error.code
            record.reason = error.reason
        if record.outcome not in _BILLED:
            record.usage = None
        if model and self._route.task and not response.has_output and record.outcome in _UNANSWERED:
            recording.note_silence(record, model.spec.sla, now - self._received_at)
        if record.usage and model and (price := model.spec.price):
            record.cost_nano = price.cost_nano(record.usage)
        if permit:
            permit.settle(record, now)
        state.on_record(record)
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
            response.lines = placement + self._tenant.header_lines()
            response.write_error(error.status, error.headers, dialect.error_body(error))
