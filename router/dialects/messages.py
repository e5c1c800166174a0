"""Anthropic's Messages API."""

import re

import msgspec

from router.dialects.chat import Chat, Counts, Event, error_within, parse
from router.errors import ApiError
from router.protocol import Usage

# These fields change from turn to turn and the engine leaves them out of the prompt, so prefix hashes skip them.
NOISE = re.compile(
    rb'x-anthropic-billing-header[^"]{0,500}'
    rb'|, ?"cache_control": ?\{[^{}]{0,100}\}'
    rb'|"cache_control": ?\{[^{}]{0,100}\}, ?'
)

_EVENTS = {"message_start": Event.PREAMBLE, "ping": Event.PREAMBLE, "message_stop": Event.END, "error": Event.ERROR}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _Typed(msgspec.Struct):
    type: str = ""


_TYPED = msgspec.json.Decoder(_Typed)


def type_of(payload: bytes) -> str:
    return found.type if (found := parse(payload, _TYPED)) else ""


class Messages(Chat):
    token_mark = b'"delta":'
    cached_field = b"cache_read_input_tokens"
    uncached_field = b"input_tokens"

    def event(self, payload: bytes) -> Event:
        return _EVENTS.get(type_of(payload), Event.OUTPUT)

    def usage(self, counts: Counts) -> Usage | None:
        """Returns the usage. Anthropic's input_tokens excludes cache reads and writes, so they are added back."""
        if (uncached := counts.get(b"input_tokens")) is None:
            return None
        read, written = counts.get(self.cached_field, 0), counts.get(b"cache_creation_input_tokens", 0)
        return Usage(uncached + read + written, read, counts.get(b"output_tokens", 0))

    def error_body(self, error: ApiError) -> bytes:
        if type_of(error.body) == "error":
            return error.body
        own = error_within(error.body) or {}
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        fields = {"type": kind, "message": own.get("message"), "code": own.get("code")}
        return msgspec.json.encode({"type": "error", "error": fields})

    def error_event(self, error: ApiError, opening: bytes, latest: bytes) -> bytes:
        return b"event: error\ndata: %b\n\n" % self.error_body(error)


MESSAGES = Messages()
