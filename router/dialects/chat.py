"""OpenAI's Chat Completions, the base class of the other dialects. Completions, embeddings and rerank use it too.

A dialect's methods assume that a document has the API's shape. Their callers treat MALFORMED as the engine's fault.
"""

from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from router.errors import ApiError
from router.protocol import Usage

Json = dict[str, Any]
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)

_PLAIN = {"role", "content"}


class Kind(Enum):
    """What one event of a stream holds."""

    PREAMBLE = auto()  # no output: a role, a ping, or the opening of a text
    TEXT = auto()
    REASONING = auto()
    OTHER_OUTPUT = auto()  # a tool call, or anything else that is not plain text
    FINISH = auto()  # the end of one choice, content block or output item
    USAGE = auto()  # only usage, which is hidden from a client that did not ask for it
    END = auto()
    ERROR = auto()


class Event(NamedTuple):
    kind: Kind
    text: str = ""
    has_token: bool = False


class Chat:
    token_mark = b'"finish_reason":null'  # appears once in each event that carries a token and ends nothing
    end_marker: bytes | None = b"[DONE]"
    usage_is_optional = True

    def event(self, document: Json) -> Event:
        if document.get("error") or document.get("object") == "error":
            return Event(Kind.ERROR)
        if not (choices := document.get("choices")):
            return Event(Kind.USAGE if document.get("usage") else Kind.PREAMBLE)
        kind, text, has_token = Kind.PREAMBLE, "", False
        for choice in choices:
            delta = choice.get("delta") or {}
            text = delta.get("content") or choice.get("text") or ""
            others = not delta.keys() <= _PLAIN and {name for name in delta.keys() - _PLAIN if delta[name]}
            if others:
                kind = Kind.REASONING if others <= {"reasoning", "reasoning_content"} else Kind.OTHER_OUTPUT
            elif text:
                kind = Kind.TEXT
            has_token |= bool(text or others)
            if reason := choice.get("finish_reason"):
                return Event(Kind.ERROR if reason in ("abort", "error") else Kind.FINISH, text, has_token)
        return Event(kind, text, has_token)

    def envelope(self, document: Json) -> Json:
        """Returns the part of an event that holds the model's name and the usage."""
        return document

    def usage(self, counts: Json) -> Usage:
        details = counts.get("prompt_tokens_details") or {}
        prompt_tokens = count(counts, "prompt_tokens" if "prompt_tokens" in counts else "total_tokens")
        return Usage(prompt_tokens, count(details, "cached_tokens"), count(counts, "completion_tokens"))

    def write_usage(self, counts: Json, usage: Usage) -> None:
        write_openai_usage(counts, usage, "prompt_tokens", "completion_tokens")

    def encode(self, document: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(document)

    def error_body(self, error: ApiError) -> bytes:
        return error.body

    def error_event(self, error: ApiError, opening: bytes, latest: bytes) -> bytes:
        """Returns the events that end a broken stream. `opening` and `latest` are the first and last bytes sent."""
        return b"data: %b\n\n" % error.body.replace(b"\n", b" ").replace(b"\r", b" ")


CHAT = Chat()


def count(counts: Json, name: str) -> int:
    """Returns a token count, or 0 if the engine gave none that can be true."""
    value = counts.get(name)
    return int(value) if isinstance(value, int | float) and 0 < value < 10**12 else 0


def write_openai_usage(counts: Json, usage: Usage, prompt_name: str, output_name: str) -> None:
    counts[prompt_name], counts[output_name] = usage.prompt_tokens, usage.completion_tokens
    counts["total_tokens"] = usage.prompt_tokens + usage.completion_tokens
    if (details := counts.get(name := f"{prompt_name}_details")) or usage.cached_tokens:
        counts[name] = (details or {}) | {"cached_tokens": usage.cached_tokens}
