"""The part of an answer that a client already has, as read from the stream's transcript."""

from dataclasses import dataclass, field
from typing import NamedTuple

from router.dialects import sse
from router.dialects.chat import MALFORMED, Chat, Json, Kind


class Mark(NamedTuple):
    """A point at which both the token ids and the text are known."""

    ids: int
    characters: int


@dataclass
class Draft:
    pieces: list[str] = field(default_factory=list)  # the text of each event, which is nearly always one token
    prompt_tokens: int | None = None  # of the caller's own prompt, if the first engine gave its ids
    reasoning_tokens: int = 0
    ids: list[int] = field(default_factory=list)  # the prompt and the output, from the latest engine
    marks: list[Mark] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def cut(self, characters: int) -> "Draft":
        """Returns the draft from which an engine starts if it is given only so much of the text."""
        pieces = []
        for piece in self.pieces:
            if characters <= 0:
                break
            pieces.append(piece[:characters])
            characters -= len(piece)
        return Draft(pieces, self.prompt_tokens, self.reasoning_tokens)


def read_draft(events: bytes, dialect: Chat, start: Draft | None) -> Draft | None:
    """Returns the draft after an engine's events, or None if it does not end in plain text.

    `start` is the draft that the engine continued, if it was not the first engine.
    """
    draft = Draft([*start.pieces], start.prompt_tokens, start.reasoning_tokens) if start else Draft()
    characters = len(draft.text)
    try:
        for document in sse.documents(events):
            kind, text, _ = dialect.event(document)
            _add_ids(draft, document, is_first_engine=start is None)
            if kind is Kind.OTHER_OUTPUT or (kind is Kind.REASONING and draft.pieces):
                return None
            if kind is Kind.REASONING:
                generated = len(draft.ids) - draft.prompt_tokens if draft.prompt_tokens else 0
                draft.reasoning_tokens = max(generated, draft.reasoning_tokens + 1)
            if text:
                draft.pieces.append(text)
                characters += len(text)
                if draft.ids:
                    draft.marks.append(Mark(len(draft.ids), characters))
        return draft if draft.text else None
    except MALFORMED:
        return None


def _add_ids(draft: Draft, document: Json, is_first_engine: bool) -> None:
    choice = (document.get("choices") or [{}])[0]
    if prompt_ids := prompt_ids_in(document):
        draft.ids = prompt_ids
        if is_first_engine:
            draft.prompt_tokens = len(prompt_ids)
    if draft.ids:
        draft.ids += choice.get("token_ids") or ()


def prompt_ids_in(document: Json) -> list[int] | None:
    """Returns the prompt's ids, which vLLM puts in the first event of a chat, and in the choice of a completion."""
    found = document.get("prompt_token_ids") or (document.get("choices") or [{}])[0].get("prompt_token_ids")
    return list(found) if found else None
