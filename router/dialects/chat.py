"""Chat completions: the dialect from which the others are told apart. Embeddings and rerank share its usage."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, TypeVar

import msgspec

from router.errors import ApiError
from router.protocol import Usage

T = TypeVar("T")
Counts = Mapping[bytes, int]


class Event(Enum):
    PREAMBLE = auto()  # it says nothing of the answer yet
    OUTPUT = auto()
    USAGE = auto()  # and nothing else, so a client that did not ask never sees it
    END = auto()
    ERROR = auto()


class _Choice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        """Content, reasoning and tool calls count, whatever an engine calls them. A role does not."""
        delta = self.delta or {}
        return bool(self.text or self.finish_reason or any(value for name, value in delta.items() if name != "role"))


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)


class Chat:
    token_mark = b'"choices"'  # once in each event that carries a token
    cached_field = b"cached_tokens"

    def event(self, payload: bytes) -> Event:
        if payload == b"[DONE]":
            return Event.END
        if (chunk := parse(payload, _CHUNK)) is None:
            return Event.OUTPUT  # the client may understand it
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
        """How a stream that has begun says that it is broken, given its first event and its latest ones."""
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
