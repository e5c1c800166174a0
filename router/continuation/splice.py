"""Reads the answer of an engine that continues a draft, and rewrites its events to follow those that the client has."""

from dataclasses import dataclass, replace

from router.answers.answer import Presentation
from router.answers.stream import StreamedAnswer
from router.answers.transcript import Transcript
from router.continuation.draft import prompt_ids_in
from router.continuation.ways import Way
from router.dialects import sse
from router.dialects.chat import Event, Json, Kind
from router.dialects.messages import MESSAGES
from router.dialects.responses import RESPONSES
from router.errors import EngineError, Fault
from router.protocol import Usage


@dataclass(frozen=True)
class Seam:
    """What the client's stream had when it broke."""

    is_chat: bool
    opening: bytes
    latest: bytes
    text: str
    cached_share: float  # of the prompt; the first replica never reported its own, so this is what was expected of it


class ContinuedAnswer(StreamedAnswer):
    def __init__(self, presentation: Presentation, way: Way, seam: Seam, transcript: Transcript) -> None:
        restate = _Restate(way.start.prompt_tokens, way.carried_tokens, seam.cached_share)
        super().__init__(replace(presentation, restate=restate), transcript=transcript)
        self.opening, self.latest = seam.opening, seam.latest
        self.texts = [seam.text]  # all the text that the client is given
        self._overlap, self._unconfirmed_ids = way.overlap, way.prompt_ids
        self._reasoning_tokens = way.start.reasoning_tokens
        self._first = presentation.dialect.envelope(next(sse.documents(seam.opening)))
        self._last = [*sse.documents(seam.latest)][-1]
        self._is_chat, self._has_text = seam.is_chat, False

    def _pass_plain_tokens(self, events: bytes) -> bytes:
        return b""  # every event is rewritten

    def _show(self, event: Event, document: Json, sent: bytes, unchanged: bytes | None) -> tuple[Kind, bytes]:
        dialect, kind = self.presentation.dialect, event.kind
        if self._unconfirmed_ids:
            if len(prompt_ids_in(sse.decode(sse.payload_of(sent))) or ()) != self._unconfirmed_ids:
                raise _declined("it did not take the token ids as its prompt")
            self._unconfirmed_ids = None
        text = self._after_overlap(event.text)
        self._has_text |= bool(event.text)
        self.texts.append(text)
        if not self.has_begun and not text:
            if kind in (Kind.PREAMBLE, Kind.TEXT):
                return Kind.PREAMBLE, b""
            # The client's open text block can only be closed by an engine that opened one too.
            is_unclosable = dialect in (MESSAGES, RESPONSES) and not self._has_text
            if kind is Kind.REASONING or self._overlap.strip() or is_unclosable:
                raise _declined("it did not go on with the text")
        if dialect is RESPONSES:
            self._follow_response(document, text)
        elif dialect is not MESSAGES:
            self._follow_choice(document, event, text)
        elif kind is Kind.TEXT:
            document["delta"]["text"] = text
        return kind, dialect.encode(document)

    def _after_overlap(self, text: str) -> str:
        """Returns the part of the engine's text that is new to the client."""
        shared = min(len(text), len(self._overlap))
        same = next((at for at in range(shared) if text[at] != self._overlap[at]), shared)
        rest = self._overlap[same:]
        if same < shared and rest.strip():
            raise _declined("it did not repeat the text")
        self._overlap = rest if same == shared else ""  # whitespace need not be repeated exactly
        return text[same:]

    def _follow_choice(self, document: Json, event: Event, text: str) -> None:
        document |= {name: self._first[name] for name in ("id", "object", "created") if name in self._first}
        for choice in document.get("choices") or ():
            if not self._is_chat:
                choice["text"] = text
            elif "text" in choice:  # the chat goes on through /v1/completions
                choice["delta"] = {"content": text}
                del choice["text"]
            elif event.text:
                choice["delta"]["content"] = text
            choice.get("delta", {}).pop("role", None)
        if self._reasoning_tokens and document.get("usage"):
            document["usage"]["completion_tokens_details"] = {"reasoning_tokens": self._reasoning_tokens}

    def _follow_response(self, document: Json, text: str) -> None:
        last, is_first_item = self._last, not document.get("output_index")
        if "sequence_number" in last:
            document["sequence_number"] = last["sequence_number"] = last["sequence_number"] + 1
        if response := document.get("response"):
            response |= {
                name: self._first[name] for name in ("id", "created_at", "max_output_tokens") if name in self._first
            }
        item = response["output"][0] if response and response.get("output") else document.get("item")
        if item and is_first_item and item["type"] == "message":
            item["id"], item["content"][0]["text"] = last["item_id"], "".join(self.texts)
        elif is_first_item and document["type"].startswith(("response.output_text.", "response.content_part.")):
            document["item_id"] = last["item_id"]
            if "delta" in document:
                document["delta"] = text
            else:
                document.get("part", document)["text"] = "".join(self.texts)


@dataclass(frozen=True)
class _Restate:
    """Gives the usage that the first engine would have reported, from that of the engine that continued."""

    prompt_tokens: int | None  # None if the first engine gave no ids; `carried_tokens` then only counts events
    carried_tokens: int
    cached_share: float

    def __call__(self, told: Usage) -> Usage:
        prompt_tokens = self.prompt_tokens or max(told.prompt_tokens - self.carried_tokens, 1)
        carried = self.carried_tokens if told.estimated else max(told.prompt_tokens - prompt_tokens, 0)
        is_estimate = told.estimated or (self.prompt_tokens is None and self.carried_tokens > 0)
        cached_tokens = round(self.cached_share * prompt_tokens)
        return Usage(prompt_tokens, cached_tokens, told.completion_tokens + carried, is_estimate or cached_tokens > 0)


def _declined(cause: str) -> EngineError:
    return EngineError(Fault.DECLINED, f"another replica could not continue it, as {cause}")
