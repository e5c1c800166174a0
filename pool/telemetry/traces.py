"""Builds a finished request's trace from its record. The span gets the id that was already sent to the engine."""

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from pool.domain.records import missed_targets
from pool.telemetry.metrics import OPERATIONS, PROVIDER
from router.protocol import Outcome, Record


class _Ids(RandomIdGenerator):
    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        chosen, self.span_id = self.span_id, 0
        return chosen or super().generate_span_id()


class Traces:
    def __init__(self, resource: Resource, processor: SpanProcessor) -> None:
        self._ids = _Ids()
        # The sampler is ALWAYS_ON because the router has already chosen which requests to trace.
        self.provider = TracerProvider(ALWAYS_ON, resource, shutdown_on_exit=False, id_generator=self._ids)
        self.provider.add_span_processor(processor)
        self._tracer = self.provider.get_tracer("gpu-pool")

    def add(self, record: Record) -> None:
        if record.traceparent is None:  # the request had no valid key
            return
        _, trace_id, span_id, flags = record.traceparent.split("-")
        if not int(flags, 16) & trace.TraceFlags.SAMPLED:
            return
        self._ids.trace_id, self._ids.span_id = int(trace_id, 16), int(span_id, 16)
        caller = trace.SpanContext(self._ids.trace_id, int(record.parent_span_id or "0", 16), is_remote=True)
        operation = OPERATIONS.get(record.route, "chat")

        def moment(since_start_s: float) -> int:
            return int(1e9 * (record.ended_at - max(record.duration_s - since_start_s, 0)))

        span = self._tracer.start_span(
            f"{operation} {record.model or ''}".strip(),
            trace.set_span_in_context(trace.NonRecordingSpan(caller)),
            trace.SpanKind.SERVER,
            _attributes(record, operation),
            start_time=moment(0),
        )
        if record.outcome in (Outcome.FAILED, Outcome.UNAVAILABLE):
            span.set_status(trace.StatusCode.ERROR, record.reason)
        for name, start_s, end_s in _stages(record):
            stage = self._tracer.start_span(name, trace.set_span_in_context(span), start_time=moment(start_s))
            stage.end(moment(end_s))
        span.end(moment(record.duration_s))


def _stages(record: Record) -> list[tuple[str, float, float]]:
    received_s, end_s = record.upload_s, record.duration_s
    if record.queue_s is None:
        return [("queue", received_s, end_s)] if record.outcome is Outcome.REFUSED or record.never_started else []
    sent_s = received_s + record.queue_s
    if record.ttft_s is None or record.never_started:
        return [("queue", received_s, sent_s), ("first token", sent_s, end_s)]
    first_s = received_s + record.ttft_s
    return [("queue", received_s, sent_s), ("first token", sent_s, first_s), ("decode", first_s, end_s)]


def _attributes(record: Record, operation: str) -> dict[str, str | int]:
    attributes: dict[str, str | int | None] = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": PROVIDER,
        "gen_ai.request.model": record.fell_back_from or record.model,
        "gen_ai.response.model": record.replica and record.model,
        "http.route": record.route,
        "error.type": record.code,
        "pool.request_id": record.id,
        "pool.key": record.key or None,
        "pool.replica": record.replica,
        "pool.tier": record.tier,
        "pool.outcome": str(record.outcome),
        "pool.missed": ",".join(missed_targets(record)) or None,
        "gen_ai.conversation.id": record.conversation,
        "pool.turn": record.turn or None,
    }
    if usage := record.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.prompt_tokens
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached_tokens
        attributes["gen_ai.usage.output_tokens"] = usage.completion_tokens
    return {name: value for name, value in attributes.items() if value is not None}
