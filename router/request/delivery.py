"""Gets one model's answer to a client, in as many attempts as that takes. All of them write to the one response.

While the client has no output, a failed attempt is simply made again on another replica. Once it has some, the next
attempt must continue that output.
"""

from dataclasses import replace
from functools import partial

from router import errors
from router.answers.answer import Answer, Presentation, cap_cached
from router.answers.stream import StreamedAnswer
from router.body.reader import Body
from router.continuation import ways
from router.continuation.stream import ContinuableStream
from router.dialects.chat import CHAT
from router.dialects.requests import Request
from router.errors import ApiError, EngineError, Fault
from router.http.response import Response
from router.models import Model
from router.protocol import Record
from router.request import recording, stalls
from router.request.attempt import Attempt
from router.request.failover import Failover
from router.state import RouterState
from router.tenants.tenant import Tenant

_PLACEMENT_HEADERS = b"x-pool-replica: %b\r\nx-pool-tier: %b\r\nx-pool-model: %b\r\n"


class Delivery:
    def __init__(
        self, state: RouterState, model: Model, request: Request, body: Body, response: Response, record: Record
    ) -> None:
        self.model = model
        self.answer: Answer | None = None  # the latest answer of which the client has output
        self.placement_headers = b""
        self._state = state
        self._request = request
        self._body = body
        self._response = response
        self._record = record
        self._attempt: Attempt | None = None
        self._failover: Failover | None = None
        self._stream: ContinuableStream | None = None
        self._first_token_at = 0.0

    async def run(self, tenant: Tenant, arrived_at: float) -> None:
        state, model, request = self._state, self.model, self._request
        request.demand.avoided = frozenset()
        if ways.can_be_continued(request):
            self._stream = ContinuableStream(request, state.transcript_budget)
        state.deliveries.add(self)
        try:
            while True:
                if state.closing and not self.answer:
                    raise errors.shutting_down()
                with Attempt(state, model, partial(model.submit, request, state.clock(), arrived_at)) as attempt:
                    try:
                        return await self._make(attempt, request, tenant)
                    except EngineError as error:
                        request = self._after(attempt, request, error, arrived_at)
                if attempt.has_output:
                    arrived_at = state.clock()
        finally:
            state.deliveries.remove(self)
            if self._stream:
                self._stream.close()

    def watch(self, now: float) -> None:
        """Takes the request away from a replica that has stalled or turned slow, if another replica can serve it."""
        if not (self._attempt and (exchange := self._attempt.exchange)):
            return
        is_last_chance = self._failover is not None and self._failover.is_last_chance
        try:
            if reason := stalls.reason_to_move(self._attempt, self._stream, is_last_chance, now):
                exchange.fail(reason)
        except Exception as error:  # this reads the request and its answer, so an error must fail only this request
            exchange.fail(error)

    def end_with_error(self, error: ApiError) -> None:
        """Ends a response that has output, so that the client sees that it is broken."""
        if isinstance(answer := self.answer, StreamedAnswer):
            self._response.write(answer.presentation.dialect.error_event(error, answer.opening, answer.latest), True)
        else:
            self._response.abort()

    async def _make(self, attempt: Attempt, request: Request, tenant: Tenant) -> None:
        record, ticket, model, is_first = self._record, attempt.ticket, self.model, self.answer is None
        if is_first:
            recording.note_terms(record, ticket)
            record.usage = None
        try:
            await attempt.admitted(request)
            record.replica = attempt.find_engine().spec.label
            if is_first:
                recording.note_placement(record, ticket)
                tier = b"flex" if ticket.flex else b"standard"
                self.placement_headers = _PLACEMENT_HEADERS % (record.replica.encode(), tier, model.quoted_name)
                self._response.lines = self.placement_headers + tenant.header_lines()
            self._attempt = attempt
            model.in_flight += 1
            model.flex_in_flight += ticket.flex
            await (self._begin(attempt, request) if is_first else self._continue(attempt))
        finally:
            if self._attempt:
                model.in_flight -= 1
                model.flex_in_flight -= ticket.flex
            self._attempt, answer, now = None, self.answer if attempt.has_output else None, self._state.clock()
            if is_first:
                recording.note_end(record, ticket, answer, now)
            elif answer:
                recording.note_continuation(record, ticket, answer, now - self._first_token_at)

    async def _begin(self, attempt: Attempt, request: Request) -> None:
        presentation, slicing = self._presentation(attempt), attempt.ticket.slicing
        if slicing and slicing.cached_share is not None:
            presentation.restate = cap_cached(slicing.cached_share)
        if self._stream:
            answer: Answer = self._stream.begin(presentation)
        elif request.is_streamed:
            answer = StreamedAnswer(presentation, request.demand.streams)
        else:
            answer = Answer(presentation)
        await attempt.run(request, self._response, answer, self._on_first_output)

    async def _continue(self, attempt: Attempt) -> None:
        assert self._stream and attempt.engine
        fault, cause = Fault.DECLINED, "no other replica could continue it"
        for request, answer in self._stream.continuations(self._presentation(attempt), attempt.engine.spec):
            try:
                return await attempt.run(request, self._response, answer, self._on_first_output)
            except EngineError as error:
                # An error status may be the answer to this one way, and the engine may still take the next.
                is_refused = attempt.exchange and attempt.exchange.status >= 400 and error.fault is not Fault.BUSY
                if attempt.has_output or not (is_refused or error.fault is Fault.DECLINED):
                    raise
                if fault is Fault.DECLINED:
                    fault, cause = error.fault, str(error)
            except ApiError as error:
                if error.status >= 500 or attempt.has_output:
                    raise
        raise EngineError(fault, cause)

    def _presentation(self, attempt: Attempt) -> Presentation:
        assert attempt.engine
        request, spec = self._request, attempt.engine.spec
        gives_ids = spec.is_vllm and request.route.dialect is CHAT and not request.demand.text.media
        return Presentation(
            request.route.dialect,
            request.wants_usage,
            self.model.spec.name if spec.served_name else "",
            hides_token_ids=gives_ids and self._stream is not None and "return_token_ids" not in spec.omitted_fields,
        )

    def _on_first_output(self, attempt: Attempt) -> None:
        assert attempt.exchange and attempt.engine
        now, is_first, self.answer = self._state.clock(), self.answer is None, attempt.exchange.answer
        self._response.has_output = True
        if self._failover:
            self._failover.note_output(attempt, now)
        if self._stream and isinstance(self.answer, StreamedAnswer):
            self._stream.adopt(attempt.engine.spec.vocabulary, recording.cached_share(attempt.ticket), self._body.size)
        else:
            self._request.fields.clear()  # no other attempt can need the body
        if is_first:
            self._first_token_at = now
            self._body.release()
        else:
            self._record.moves += 1

    def _after(self, attempt: Attempt, request: Request, error: EngineError, arrived_at: float) -> Request:
        """Returns the request for the next attempt, or raises the caller's error if there can be none."""
        record, now = self._record, self._state.clock()
        failover = self._failover = self._failover or Failover(record.id, arrived_at)
        failover.note_fault(attempt, error, now)
        if attempt.has_output:
            if not (self._stream and (draft := self._stream.draft())):
                raise failover.give_up(error, now) from None
            request = replace(request, demand=self._stream.remaining_demand(draft))
        if not failover.prepare_retry(attempt, request.demand, error, now):
            if failover.is_dangerous:
                self._state.poison.note(request, failover.crashed, failover.began_at, now)
            raise failover.give_up(error, now) from None
        record.lost_replica = record.lost_replica or record.replica
        record.retries += self.answer is None
        return request
