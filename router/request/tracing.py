"""W3C trace context. The router only picks a request's span id; the control plane builds the span from the record."""

import re
from collections.abc import Iterable

from router.protocol import Record

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|\Z)")


def continue_trace(record: Record, headers: Iterable[tuple[bytes, bytes]], sampled_share: float | None) -> None:
    """Sets the trace context to send to the engine. With tracing off, the caller's own context is passed on."""
    trace_id = parent = flags = None
    for name, value in headers:
        if name == b"traceparent" and (sent := _TRACEPARENT.match(value.strip())):
            trace_id, parent, flags = (each.decode() for each in sent.groups())
    if sampled_share is not None:
        span_id = record.id[-16:]  # the random part of the request id
        own_flags = "01" if int(span_id, 16) < sampled_share * 2**64 else "00"
        record.traceparent, record.parent_span_id = f"00-{trace_id or record.id}-{span_id}-{flags or own_flags}", parent
    elif parent:
        record.traceparent = f"00-{trace_id}-{parent}-{flags}"
