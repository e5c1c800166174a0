"""OpenAI's Responses API."""

import re
from typing import Any

import msgspec

from router.dialects.chat import Chat, Counts, Event, error_within, parse
from router.dialects.messages import type_of
from router.errors import ApiError
from router.protocol import Usage

_EVENTS = {
    **dict.fromkeys(("response.created", "response.queued", "response.in_progress"), Event.PREAMBLE),
    **dict.fromkeys(("response.completed", "response.incomplete"), Event.END),
    **dict.fromkeys(("response.failed", "error"), Event.ERROR),
}
_SEQUENCE = re.compile(rb'"sequence_number": ?([0-9]{1,12})')


class _Opening(msgspec.Struct):
    response: dict[str, Any] = {}


class Responses(Chat):
    token_mark = b'"delta":'

    def event(self, payload: bytes) -> Event:
        kind = type_of(payload)
        return _EVENTS.get(kind, Event.OUTPUT) if kind else super().event(payload)

    def usage(self, counts: Counts) -> Usage | None:
        if (prompt_tokens := counts.get(b"input_tokens")) is None:
            return None
        return Usage(prompt_tokens, counts.get(self.cached_field, 0), counts.get(b"output_tokens", 0))

    def error_event(self, error: ApiError, opening: bytes, latest: bytes) -> bytes:
        """Returns two events for a broken stream: OpenAI's SDK raises on the first, and Codex waits for the second."""
        own = error_within(error.body) or {}
        cause = {"code": "server_error", "message": own.get("message")}
        response = (parse(opening, msgspec.json.Decoder(_Opening)) or _Opening()).response | {
            "status": "failed",
            "error": cause,
        }
        events: list[dict[str, Any]] = [
            {"type": "error", **cause, "param": None, "error": own},
            {"type": "response.failed", "response": response},
        ]
        first = max(map(int, _SEQUENCE.findall(latest)), default=0) + 1
        return b"".join(
            b"event: %b\ndata: %b\n\n"
            % (each["type"].encode(), msgspec.json.encode(each | {"sequence_number": number}))
            for number, each in enumerate(events, first)
        )


RESPONSES = Responses()
