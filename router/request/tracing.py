"""The ids by which a caller follows its request: its own request id, and W3C trace context.

The router only picks a request's span id. The control plane builds the span from the record.
"""

import re
from collections.abc import Iterable

from router.protocol import Record

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(?:-|\Z)")
_CLIENT_ID = re.compile(rb"[ -~]{1,512}")  # OpenAI's limit; any other id is ignored


def note_caller_ids(record: Record, headers: Iterable[tuple[bytes, bytes]], sampled_share: float | None) -> None:
    """Notes the caller's request id, and sets the engine's trace context, which with tracing off is the caller's."""
    trace_id = parent = flags = None
    for name, value in headers:
        if name == b"traceparent" and (sent := _TRACEPARENT.match(value.strip())):
            trace_id, parent, flags = (each.decode() for each in sent.groups())
        elif name == b"x-client-request-id" or (name == b"x-request-id" and not record.client_request_id):
            record.client_request_id = value.decode() if _CLIENT_ID.fullmatch(value := value.strip()) else None
    if sampled_share is not None:
        span_id = record.id[-16:]  # the random part of the request id
        own_flags = "01" if int(span_id, 16) < sampled_share * 2**64 else "00"
        record.traceparent, record.parent_span_id = f"00-{trace_id or record.id}-{span_id}-{flags or own_flags}", parent
    elif parent:
        record.traceparent = f"00-{trace_id}-{parent}-{flags}"
