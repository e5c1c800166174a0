"""Scripted answers and errors: reads the replies file, and chooses the reply for each request."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from pool.config import toml_file
from pool.config.schema import Table
from pool.engines.stub.requests import EngineError
from pool.engines.stub.script import Question, Scripted
from router.errors import api_error

MAX_REPLIES = 1000  # per file

Text = Annotated[str, Field(min_length=1)]

_BELONGS_TO = {"arguments": "tool", "message": "status", "code": "status", "retry_after_s": "status"}
_POOL_CODES = {429: "overloaded", 503: "model_unavailable"}


class Reply(Table):
    contains: Text | None = None
    model: Text | None = None
    times: Annotated[int, Field(ge=1)] | None = None
    text: str | None = None
    tool: Text | None = None
    arguments: dict[str, Any] | None = None
    status: Annotated[int, Field(ge=400, le=599)] | None = None
    message: Text | None = None
    code: Text | None = None
    retry_after_s: Annotated[int, Field(ge=0, le=3600)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        given = [key for key, value in self if value is not None]
        for key, owner in _BELONGS_TO.items():
            if key in given and owner not in given:
                raise ValueError(f"{key} goes with {owner}; add {owner}, or remove {key}")
        if len(kinds := [key for key in given if key in ("text", "tool", "status")]) != 1:
            raise ValueError(f"give exactly one of text, tool and status; it has {' and '.join(kinds) or 'none'}")
        if "retry_after_s" in given and self.status not in (429, 503):
            raise ValueError("the pool sends Retry-After only with 429 and 503; change status, or remove retry_after_s")
        return self

    def fits(self, question: Question) -> bool:
        return (
            bool(self.status or (question.takes_call if self.tool else question.takes_text))
            and _plain(self.model or question.model) == _plain(question.model)
            and (not self.contains or _plain(self.contains) in _plain(question.text))
        )

    def play(self) -> Scripted:
        if self.status:
            message = self.message or f"The stub was scripted to answer {self.status}."
            body = api_error(self.status, self.code or _POOL_CODES.get(self.status, "scripted"), message).body
            fields = msgspec.json.decode(body)["error"]  # the type and code that the router would send
            raise EngineError(
                message, status=self.status, kind=fields["type"], code=fields["code"], retry_after_s=self.retry_after_s
            )
        text = self.text if self.arguments is None else msgspec.json.encode(self.arguments).decode()
        return Scripted(text, self.tool)


class RepliesFile(Table):
    version: Literal[1] = 1
    reply: list[Reply] = Field([], max_length=MAX_REPLIES)


class Replies:
    """A script for the stub. A request gets the first reply that matches it and has uses left."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []
        self._uses: Counter[int] = Counter()

    def __call__(self, question: Question) -> Scripted | None:
        for index, reply in enumerate(self._replies):
            if self._uses[index] != reply.times and reply.fits(question):
                self._uses[index] += 1
                return reply.play()
        return None

    def add(self, keys: dict[str, Any]) -> None:
        self._replies += _checked({"reply": [keys]}, "pool_stub.reply()")

    def load(self, path: Path, named_by: str) -> None:
        self._replies += _checked(toml_file.read(path, named_by, "Each reply starts with the line [[reply]]."), path)

    def reset(self) -> None:
        self._replies, self._uses = [], Counter()


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _checked(tables: dict[str, Any], source: Path | str) -> list[Reply]:
    try:
        return RepliesFile.model_validate(tables).reply
    except ValidationError as error:
        raise toml_file.mistakes(source, [_explain(each) for each in error.errors()]) from None


def _explain(mistake: ErrorDetails) -> str:
    location = mistake["loc"]
    if mistake["type"] == "extra_forbidden":
        hint = " Put it under a line [[reply]]." if location[0] in Reply.model_fields else ""
        return toml_file.unknown_key(mistake, Reply if len(location) > 1 else RepliesFile, hint)
    if location == ("reply",) and mistake["type"] == "list_type":
        return "Each reply starts with the line [[reply]], with two brackets on each side."
    return toml_file.explain(mistake)
