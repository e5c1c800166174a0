"""OpenAI's Responses API."""

import contextlib

from msgspec import Raw

from router.body.fields import json_type
from router.dialects import sse
from router.dialects.chat import MALFORMED, Chat, Event, Json, Kind, count, write_openai_usage
from router.dialects.messages import MESSAGES
from router.errors import ApiError
from router.protocol import Usage

_KINDS = {
    **dict.fromkeys(("response.created", "response.queued", "response.in_progress"), Kind.PREAMBLE),
    **dict.fromkeys(("response.completed", "response.incomplete"), Kind.END),
    **dict.fromkeys(("response.failed", "error"), Kind.ERROR),
}


class Responses(Chat):
    token_mark = b'"delta":'
    end_marker = None
    usage_is_optional = False

    def event(self, document: Json) -> Event:
        if kind := _KINDS.get(name := document.get("type", "error")):
            return Event(kind)
        if name == "response.output_text.delta":
            return Event(Kind.TEXT, document["delta"], True)
        if name.endswith(".done"):
            return Event(Kind.FINISH)
        if (document.get("item") or document.get("part") or {}).get("type") in ("message", "output_text"):
            return Event(Kind.PREAMBLE)
        return Event(Kind.OTHER_OUTPUT, has_token="delta" in document)

    def envelope(self, document: Json) -> Json:
        return document.get("response") or document

    def usage(self, counts: Json) -> Usage:
        details = counts.get("input_tokens_details") or {}
        return Usage(count(counts, "input_tokens"), count(details, "cached_tokens"), count(counts, "output_tokens"))

    def write_usage(self, counts: Json, usage: Usage) -> None:
        write_openai_usage(counts, usage, "input_tokens", "output_tokens")

    def encode(self, document: Json) -> bytes:
        return MESSAGES.encode(document)

    def error_event(self, error: ApiError, opening: bytes, latest: bytes) -> bytes:
        """Returns two events for a broken stream: OpenAI's SDK raises on the first, and Codex waits for the second."""
        own, response, number = error.fields, {}, 0
        with contextlib.suppress(*MALFORMED, StopIteration):
            response = dict(next(sse.documents(opening))["response"])
            number = [*sse.documents(latest)][-1]["sequence_number"] + 1
        code = {429: "rate_limit_exceeded", 400: error.code}.get(error.status, "server_error")
        cause = {"code": code, "message": own.get("message")}
        failed = {"type": "response.failed", "response": response | {"status": "failed", "error": cause}}
        return self.encode(
            {"type": "error", **cause, "param": None, "error": own, "sequence_number": number}
        ) + self.encode(failed | {"sequence_number": number + 1})


RESPONSES = Responses()


def as_items(value: Raw) -> Raw:
    """Returns a request's input as a list, in which form the later turns of a stored conversation repeat it."""
    return Raw(b'[{"role":"user","content":%b}]' % bytes(value)) if json_type(value) == "a string" else value
