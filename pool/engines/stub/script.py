"""The interface through which a test scripts the stub's answers."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Question:
    model: str
    text: str  # the last user message, the prompt, the inputs or the query
    takes_text: bool = False
    takes_call: bool = False


@dataclass(frozen=True)
class Scripted:
    text: str | None  # the answer, or a tool call's arguments; None generates arguments from the tool's schema
    function: str | None = None


Script = Callable[[Question], Scripted | None]  # a script may also raise an EngineError
