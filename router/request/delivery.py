"""Gets one model's answer to a client, in as many attempts as that takes. All of them write to the one response.

While the client has no output, a failed attempt is simply made again on another replica. Once it has some, the next
attempt must continue that output. The authority decides whether there is a next attempt, and where.
"""

import math

from router import errors
from router.answers.answer import Answer, Presentation, cap_cached
from router.answers.stream import StreamedAnswer
from router.body.reader import Body
from router.catalog import Model
from router.continuation import ways
from router.continuation.stream import ContinuableStream
from router.dialects.chat import CHAT
from router.dialects.requests import Request
from router.errors import ApiError, EngineError, Fault
from router.messages import Error
from router.protocol import Record, ReplicaSpec
from router.request import recording
from router.request.attempt import Attempt
from router.request.stored import StoredContext
from router.session import Session
from router.state import WorkerState
from router.upstream.sink import Recipient

_PLACEMENT_HEADERS = b"x-pool-replica: %b\r\nx-pool-tier: %b\r\nx-pool-model: %b\r\n"


class Delivery:
    def __init__(
        self,
        state: WorkerState,
        session: Session,
        model: Model,
        request: Request,
        body: Body,
        response: Recipient,
        record: Record,
        stored: StoredContext | None,
    ) -> None:
        self.model = model
        self.answer: Answer | None = None  # the latest answer of which the client has output
        self.attempt: Attempt | None = None  # the latest attempt
        self.placement_headers = b""
        self._state = state
        self._session = session
        self._request = request
        self._body = body
        self._response = response
        self._record = record
        self._stored = stored
        self._stream: ContinuableStream | None = None
        self._first_token_at = 0.0
        self._has_failed = False

    async def run(self, arrived_at: float, is_shed: bool) -> None:
        state, request = self._state, self._request
        if state.closing:
            raise errors.shutting_down()
        state.link.require_authority()
        self.model.check(request)
        # A fallback may be tried long after it was chosen, and its weights may have changed since.
        request.demand.adapter = state.catalog.models.get(self.model.spec.name, self.model).spec.adapter
        is_suspect = state.pool.poison_sizes and request.size in state.pool.poison_sizes
        fingerprint = request.fingerprint() if is_suspect else None
        self._session.submit(self.model.spec.name, request.demand, arrived_at, fingerprint, is_shed)
        if ways.can_be_continued(request):
            self._stream = ContinuableStream(request, state.transcript_budget)
        try:
            while True:
                with Attempt(state, self._session, self._stream) as self.attempt:
                    try:
                        return await self._make(self.attempt, arrived_at)
                    except EngineError as error:
                        self._report_failure(self.attempt, error)
        finally:
            if self._stream:
                self._stream.close()

    def end_with_error(self, error: ApiError) -> None:
        """Ends a response that has output, so that the client sees that it is broken."""
        if isinstance(answer := self.answer, StreamedAnswer):
            self._response.write(answer.presentation.dialect.error_event(error, answer.opening, answer.latest), True)
        else:
            self._response.abort()

    async def _make(self, attempt: Attempt, arrived_at: float) -> None:
        record, model, is_first = self._record, self.model, self.answer is None
        try:
            placed = await attempt.admitted(self._request)
        except ApiError:
            if is_first and (standing := self._session.standing):
                recording.note_unplaced(record, standing)
            raise
        if self._has_failed:
            record.lost_replica = record.lost_replica or record.replica
            record.retries += is_first
        spec = attempt.engine.spec
        record.replica = spec.label
        try:
            if not is_first:
                return await self._continue(attempt, spec)
            recording.note_placement(record, placed, arrived_at, self._request.demand.lag_s)
            tier = b"flex" if record.flex else b"standard"
            self.placement_headers = _PLACEMENT_HEADERS % (spec.label.encode(), tier, model.quoted_name)
            self._response.lines = self.placement_headers + self._session.limit_headers
            await self._begin(attempt, spec)
        finally:
            if attempt.has_output and is_first:
                recording.note_answer(record, attempt, model.spec.sla, arrived_at, self._state.clock())
            elif attempt.has_output:
                recording.note_continuation(record, attempt, model.spec.sla, self._state.clock() - self._first_token_at)

    async def _begin(self, attempt: Attempt, replica: ReplicaSpec) -> None:
        presentation, request, placed = self._presentation(replica), self._request, attempt.placed
        if placed and placed.standing.slices:
            presentation.restate = cap_cached(placed.cached_share)
        if self._stream:
            answer: Answer = self._stream.begin(presentation)
        elif request.is_streamed:
            answer = StreamedAnswer(presentation, request.demand.streams)
        else:
            answer = Answer(presentation)
        await attempt.run(request, self._response, answer, self._on_first_output)

    async def _continue(self, attempt: Attempt, replica: ReplicaSpec) -> None:
        assert self._stream
        fault, cause = Fault.DECLINED, "no other replica could continue it"
        for request, answer in self._stream.continuations(self._presentation(replica), replica):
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

    def _presentation(self, replica: ReplicaSpec) -> Presentation:
        request = self._request
        gives_ids = replica.is_vllm and request.route.dialect is CHAT and not request.demand.text.media
        return Presentation(
            request.route.dialect,
            request.wants_usage,
            self.model.spec.name if replica.served_name else "",
            hides_token_ids=gives_ids and self._stream is not None and "return_token_ids" not in replica.omitted_fields,
            previous_response_id=self._stored.previous_id if self._stored else None,
            results=self._stored.results if self._stored else None,
        )

    def _on_first_output(self, attempt: Attempt) -> None:
        assert attempt.exchange and attempt.placed
        is_first, self.answer = self.answer is None, attempt.exchange.answer
        self._response.has_output = True
        if self._stream and isinstance(self.answer, StreamedAnswer):
            self._stream.adopt(attempt.exchange.engine.spec.vocabulary, attempt.placed.cached_share, self._body.size)
        else:
            self._request.fields.clear()  # no other attempt can need the body
        if is_first:
            self._first_token_at = attempt.first_at
            self._body.release()
        else:
            self._record.moves += 1

    def _report_failure(self, attempt: Attempt, error: EngineError) -> None:
        """Asks the authority for the next attempt, or raises the caller's error if there can be none."""
        state, stream, rest = self._state, self._stream, None
        if state.closing and not self.answer:
            raise errors.shutting_down() from None
        if attempt.has_output and stream and (draft := stream.draft()):
            rest = stream.remaining_demand(draft)
        can_retry, engine = rest is not None or not attempt.has_output, state.catalog.engines.get(attempt.replica)
        down_at = engine.down_at if engine and engine.down_at > -math.inf else None
        # Only a request that has failed before can be found to crash engines.
        fingerprint = self._request.fingerprint() if self._has_failed and can_retry else None
        self._session.fail(attempt.replica, error, down_at, fingerprint, can_retry, rest)
        self._has_failed = True
        self._request.demand.is_retry |= error.fault.earns_retry  # for a fallback model
        if not can_retry:
            raise Error.of(error.for_caller).exception() from None  # the original would make a reference cycle
