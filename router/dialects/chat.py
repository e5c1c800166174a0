"""OpenAI's Chat Completions, the base class of the other dialects. Embeddings and rerank share its usage format."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, TypeVar

import msgspec

from router.errors import ApiError
from router.protocol import Usage

T = TypeVar("T")
Counts = Mapping[bytes, int]


class Event(Enum):
    PREAMBLE = auto()  # comes before any output
    OUTPUT = auto()
    USAGE = auto()  # carries only usage, so it is hidden from a client that did not ask for usage
    END = auto()
    ERROR = auto()


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        """Returns whether the choice has output: content, reasoning or tool calls under any name, but not a role."""
        delta = self.delta or {}
        return bool(self.text or self.finish_reason or any(value for name, value in delta.items() if name != "role"))


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class Chat:
    token_mark = b'"choices"'  # appears once in each event that carries a token
    cached_field = b"cached_tokens"
    uncached_field: bytes | None = None  # set if the count of prompt tokens leaves out the cached tokens

    def event(self, payload: bytes) -> Event:
        if payload == b"[DONE]":
            return Event.END
        if (chunk := parse(payload, _CHUNK)) is None:
            return Event.OUTPUT  # pass an unreadable event on, since the client may understand it
        if chunk.error:
            return Event.ERROR
        if chunk.usage and not chunk.choices:
            return Event.USAGE
        return Event.OUTPUT if any(choice.has_output() for choice in chunk.choices or ()) else Event.PREAMBLE

    def usage(self, counts: Counts) -> Usage | None:
        if (prompt_tokens := counts.get(b"prompt_tokens")) is None:
            return None
        return Usage(prompt_tokens, counts.get(self.cached_field, 0), counts.get(b"completion_tokens", 0))

    def error_body(self, error: ApiError) -> bytes:
        return error.body

    def error_event(self, error: ApiError, opening: bytes, latest: bytes) -> bytes:
        """Returns the events that end a broken stream. `opening` and `latest` are its first and most recent events."""
        return b"data: %b\n\n" % error.body


CHAT = Chat()


def parse(payload: bytes, decoder: msgspec.json.Decoder[T]) -> T | None:
    try:
        return decoder.decode(payload)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return None


def error_within(payload: bytes) -> dict[str, Any] | None:
    chunk = parse(payload, _CHUNK)
    return chunk.error if chunk and isinstance(chunk.error, dict) else None
