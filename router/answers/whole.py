"""Reads an unstreamed answer. The client gets none of it until all of it has arrived and has been checked."""

import re

import msgspec
from msgspec import Raw

from router import errors
from router.answers import engine_errors
from router.answers.answer import Answer, Presentation
from router.body import fields as json_fields
from router.body.fields import Fields, Piece
from router.dialects import rerank
from router.dialects.chat import MALFORMED
from router.dialects.requests import Route
from router.errors import ApiError
from router.memory import Claim

MAX_ANSWER_BYTES = 256 << 20
MAX_HELD_BYTES = 2 << 30  # for all answers
ALWAYS_TAKEN_BYTES = 256 << 10

_READ = ("model", "usage", "metrics")
_ABORTED = re.compile(rb'"finish_reason": ?"(?:abort|error)"')


class WholeAnswer(Answer):
    def __init__(self, presentation: Presentation, route: Route, claim: Claim) -> None:
        super().__init__(presentation)
        self.body = bytearray()
        self._route = route
        self._claim = claim

    def feed(self, data: bytes, last: bool) -> bytes:
        self.body += data
        if len(self.body) > MAX_ANSWER_BYTES:
            message = f"The answer is over the limit of {MAX_ANSWER_BYTES >> 20} MiB. Ask for less in one request."
            self.error = errors.api_error(502, "engine_error", message)
        elif self._claim.add(len(data)) > MAX_HELD_BYTES and len(self.body) > ALWAYS_TAKEN_BYTES:
            self.error = errors.overloaded(f"it already holds {MAX_HELD_BYTES >> 30} GiB of answers")
        return b""

    async def checked(self) -> list[Piece]:
        """Returns the client's version of a body that came with status 200. Raises the error that the body holds."""
        is_rerank = self._route.task == "rerank"
        try:
            is_list = is_rerank and self.body.startswith(b"[")
            fields = rerank.from_list(self.body) if is_list else await json_fields.split(self.body)
            has_failed = fields.get("status") == Raw(b'"failed"') or _ABORTED.search(fields.get("choices", b""))
            if self._route.result in fields and not has_failed:
                is_changed = self._edit(fields)
                if is_rerank:
                    rerank.add_meta(fields, self.usage(0).prompt_tokens)
                pieces: list[Piece] = json_fields.join(fields) if is_changed or is_rerank else [memoryview(self.body)]
                if self.presentation.results is not None:
                    self.presentation.results.append(b"".join(pieces))
                return pieces
            document = msgspec.json.decode(self.body) if has_failed or fields.keys() & {"error", "message"} else None
        except (*MALFORMED, ApiError):
            raise engine_errors.unreadable("a body that is not valid JSON of the API") from None
        if document:
            raise engine_errors.from_event(document)
        raise engine_errors.unreadable(f"an answer without '{self._route.result}'")

    def _edit(self, fields: Fields) -> bool:
        envelope = {name: msgspec.json.decode(fields[name]) for name in _READ if name in fields}
        changes = {"model": self._rename(envelope), "usage": self._note_usage(envelope)}
        if previous_id := self.presentation.previous_response_id:
            envelope["previous_response_id"], changes["previous_response_id"] = previous_id, True
        fields |= {name: Raw(msgspec.json.encode(envelope[name])) for name, changed in changes.items() if changed}
        return any(changes.values())
