"""The framing of server-sent events."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec

_EVENT_END = re.compile(rb"\n\r?\n")

decode = msgspec.json.Decoder(dict[str, Any]).decode


def split(events: bytes) -> list[bytes]:
    ends = [0, *(end.end() for end in _EVENT_END.finditer(events))]
    return [events[start:end] for start, end in pairwise(ends)]


def payload_of(event: bytes) -> bytes:
    """Returns the event's data, which is empty for a comment."""
    if event.startswith(b"data:") and event.count(b"\n") == 2:
        return event[5:].strip()
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()


def documents(events: bytes) -> Iterator[dict[str, Any]]:
    return map(decode, filter(None, map(payload_of, split(events))))
