"""The framing of server-sent events."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

# An event is its lines and a blank one. The group is atomic because Python 3.11.2, which Debian 12 has, gets a
# possessive repeat of a plain group wrong.
split = re.compile(rb"[^\n]*\n(?>(?!\r?\n)[^\n]*\n)*+\r?\n").findall
decode = msgspec.json.Decoder(dict[str, Any]).decode


def payload_of(event: bytes) -> bytes:
    """Returns the event's data, which is empty for a comment."""
    if event.startswith(b"data:") and event.count(b"\n") == 2:
        return event[5:].strip()
    return b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()


def documents(events: bytes) -> Iterator[dict[str, Any]]:
    return map(decode, filter(None, map(payload_of, split(events))))
