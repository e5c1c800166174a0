"""Anthropic's Messages API."""

import re

import msgspec

from router.dialects.chat import Chat, Event, Json, Kind, count
from router.errors import ApiError
from router.protocol import Usage

# These fields change from turn to turn and the engine leaves them out of the prompt, so prefix hashes skip them.
NOISE = re.compile(
    rb'x-anthropic-billing-header[^"]{0,500}'
    rb'|, ?"cache_control": ?\{[^{}]{0,100}\}'
    rb'|"cache_control": ?\{[^{}]{0,100}\}, ?'
)

_KINDS = {
    "content_block_stop": Kind.FINISH,
    "message_delta": Kind.FINISH,
    "message_stop": Kind.END,
    "error": Kind.ERROR,
}
_BLOCKS = {"text": Kind.PREAMBLE, "thinking": Kind.REASONING}
_DELTAS = {"text_delta": Kind.TEXT, "thinking_delta": Kind.REASONING}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Messages(Chat):
    token_mark = b'"content_block_delta"'
    end_marker = None
    usage_is_optional = False

    def event(self, document: Json) -> Event:
        match name := document.get("type", "error"):
            case "content_block_delta":
                delta = document["delta"]
                return Event(_DELTAS.get(delta["type"], Kind.OTHER_OUTPUT), delta.get("text") or "", True)
            case "content_block_start":
                return Event(_BLOCKS.get(document["content_block"]["type"], Kind.OTHER_OUTPUT))
        return Event(_KINDS.get(name, Kind.PREAMBLE))

    def envelope(self, document: Json) -> Json:
        return document["message"] if document.get("type") == "message_start" else document

    def usage(self, counts: Json) -> Usage:
        """Returns the usage. Anthropic's input_tokens excludes cache reads and writes, so they are added back."""
        read, written = count(counts, "cache_read_input_tokens"), count(counts, "cache_creation_input_tokens")
        return Usage(count(counts, "input_tokens") + read + written, read, count(counts, "output_tokens"))

    def write_usage(self, counts: Json, usage: Usage) -> None:
        uncached = usage.prompt_tokens - usage.cached_tokens
        written = min(count(counts, "cache_creation_input_tokens"), uncached)
        counts["input_tokens"], counts["output_tokens"] = uncached - written, usage.completion_tokens
        counts["cache_creation_input_tokens"], counts["cache_read_input_tokens"] = written, usage.cached_tokens

    def encode(self, document: Json) -> bytes:
        return b"event: %b\n%b" % (document["type"].encode(), super().encode(document))

    def error_body(self, error: ApiError) -> bytes:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        own = error.fields
        fields = {"type": kind, "message": error.anthropic_message or own.get("message"), "code": own.get("code")}
        return msgspec.json.encode({"type": "error", "error": fields})

    def error_event(self, error: ApiError, opening: bytes, latest: bytes) -> bytes:
        return b"event: error\ndata: %b\n\n" % self.error_body(error)


MESSAGES = Messages()
