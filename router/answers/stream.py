"""Reads a streamed answer. What it does with an event never depends on how the bytes were split into reads.

Only whole events are passed on, so that the router can always add its own. Nothing is passed on before the first
token, so until then another replica can take over, or an error can set the response's HTTP status.
"""

import re

import msgspec
from stringzilla import contains, count  # five times as fast as the methods of bytes

from router.answers import engine_errors
from router.answers.answer import Answer, Presentation
from router.answers.transcript import Transcript
from router.dialects import sse
from router.dialects.chat import MALFORMED, Event, Json, Kind
from router.errors import ApiError, EngineError, Fault

MAX_EVENT_BYTES = 32 << 20
MAX_WITHHELD_BYTES = 32 << 20  # the opening events of Responses repeat the request's tools and instructions

_ITEM_DONE = b'"response.output_item.done"'
_OUTPUT_IDS = re.compile(rb',"token_ids":\[[0-9,]*\]')
_ANY_IDS = re.compile(rb', ?"(?:prompt_)?token_ids": ?\[[^\]]*\]')


class StreamedAnswer(Answer):
    """With a transcript, the events that close the answer are withheld until its end.

    A client whose engine dies then has only text, which another replica can continue and close.
    """

    def __init__(self, presentation: Presentation, streams: int = 1, transcript: Transcript | None = None) -> None:
        super().__init__(presentation)
        self.has_begun = False
        self.opening = self.latest = b""  # the first and the most recent bytes that were passed on
        self._transcript = transcript
        self._unfinished = streams
        self._mark = presentation.dialect.token_mark
        self._partial = bytearray()
        self._withheld = bytearray()
        self._is_closing = False  # the end of a choice, block or item is withheld
        self._is_flowing = False  # it has begun and nothing is withheld, so plain tokens need no parsing
        self._renaming: tuple[bytes, bytes] | None = None

    def feed(self, data: bytes, last: bool) -> bytes:
        if self._partial or not data.endswith(b"\n\n"):
            data = self._whole_events(data, last)
        if not (self._is_flowing and (passed := self._pass_plain_tokens(data))):
            passed = b"".join(map(self._take, sse.split(data)))
        if last and not (self.whole or self.error):
            passed += self.break_off(EngineError(Fault.CRASH, "its stream ended early"), is_clean=True)
        return passed

    def break_off(self, error: ApiError | EngineError, is_clean: bool = False) -> bytes:
        """Ends a stream from which no more will come. Returns its last bytes if only its end marker was missing."""
        marker = self.presentation.dialect.end_marker
        if marker and self._unfinished <= 0 and (is_clean or self._counted_at == self.chunks):
            return self._take(b"data: %b\n\n" % marker)
        self.error, self._is_flowing = error, False
        return b""

    def _pass_plain_tokens(self, events: bytes) -> bytes:
        """Returns the client's bytes if every event is a plain token, and otherwise nothing. This is the hot path."""
        tokens = count(events, self._mark)
        if not tokens or tokens != count(events, b"\n\n"):
            return b""
        if contains(events, b'_tokens"') or contains(events, b'"error"'):
            return b""
        self.chunks += tokens
        if self._transcript:
            self._transcript.add(events)
        if self.presentation.hides_token_ids:
            events = _OUTPUT_IDS.sub(b"", events)
        if self._renaming:
            events = events.replace(*self._renaming)
        self.latest = events[events.rfind(b"\n\n", 0, -2) + 1 :]  # a whole read would take too much memory
        return events

    def _whole_events(self, data: bytes, last: bool) -> bytes:
        partial = self._partial
        searched = max(len(partial) - 2, 0)
        partial += data
        if last and partial.rstrip().endswith(b"[DONE]") and not partial.endswith((b"\n\n", b"\n\r\n")):
            partial[len(partial.rstrip()) :] = b"\n\n"
            searched = 0
        end = max(partial.rfind(b"\n\n", searched), partial.rfind(b"\n\r\n", searched))
        if end < 0:
            if len(partial) > MAX_EVENT_BYTES:
                self.break_off(engine_errors.unreadable(f"an event of over {MAX_EVENT_BYTES >> 20} MiB"))
            return b""
        end = partial.index(b"\n", end + 1) + 1
        events, self._partial = bytes(partial[:end]), partial[end:]
        return events

    def _take(self, sent: bytes) -> bytes:
        """Reads one event, and returns the bytes that the client may have now."""
        if self.whole or self.error:
            return b""
        if self._is_flowing and (passed := self._pass_plain_tokens(sent)):
            return passed
        shown = _ANY_IDS.sub(b"", sent) if self.presentation.hides_token_ids else sent
        if not (payload := sse.payload_of(shown)):
            return sent if self.has_begun and sent.lstrip().startswith(b":") else b""
        try:
            kind, shown = self._read(sent, shown, payload)
        except MALFORMED:
            return self.break_off(engine_errors.unreadable("an event that is not part of the API"))
        except (ApiError, EngineError) as error:
            self.error, self._is_flowing = error.with_traceback(None), False
            return b""
        return self._pass(kind, sent, shown)

    def _read(self, sent: bytes, shown: bytes, payload: bytes) -> tuple[Kind, bytes]:
        """Returns the event's kind and the client's version of it. Raises the error that the event holds."""
        dialect = self.presentation.dialect
        if payload == dialect.end_marker:
            if not self.has_begun and self._unfinished > 0:
                raise engine_errors.unreadable("an empty stream")
            return Kind.END, shown
        event = dialect.event(document := sse.decode(payload))
        if event.kind is Kind.ERROR:
            raise engine_errors.from_event(document)
        self.chunks += event.has_token
        self._unfinished -= event.kind is Kind.FINISH
        envelope = dialect.envelope(document)
        name = envelope.get("model")
        if is_changed := self._rename(envelope):
            self._renaming = _model_field(name), _model_field(envelope["model"])
        is_changed |= self._note_usage(envelope)
        if (previous_id := self.presentation.previous_response_id) and envelope is not document:
            envelope["previous_response_id"], is_changed = previous_id, True
        if dialect.usage_is_optional and not self.presentation.wants_usage and document.get("usage"):
            if event.kind is Kind.USAGE:
                return event.kind, b""
            is_changed = bool(document.pop("usage"))
        return self._show(event, document, sent, None if is_changed else shown)

    def _show(self, event: Event, document: Json, sent: bytes, unchanged: bytes | None) -> tuple[Kind, bytes]:
        return event.kind, unchanged or self.presentation.dialect.encode(document)

    def _pass(self, kind: Kind, sent: bytes, shown: bytes) -> bytes:
        """Withholds the event, or returns it after the events that were withheld."""
        transcript, was_closing = self._transcript, self._is_closing
        self._withheld += shown
        if (results := self.presentation.results) is not None and (kind is Kind.END or _ITEM_DONE in shown):
            results.append(sse.payload_of(shown))
        if kind is Kind.FINISH:
            must_wait = self._is_closing = bool(transcript and transcript.is_kept)
        else:
            must_wait = kind in (Kind.PREAMBLE, Kind.USAGE) and (was_closing or not self.has_begun)
            if transcript and kind not in (Kind.USAGE, Kind.END):
                transcript.add(sent)
        if must_wait:
            self._is_flowing = False
            if len(self._withheld) > MAX_WITHHELD_BYTES:
                return self.break_off(engine_errors.unreadable(f"over {MAX_WITHHELD_BYTES >> 20} MiB without a token"))
            return b""
        if transcript and was_closing:  # the client now has the end of a text, so there is no text to continue
            transcript.drop()
        passed, self._withheld = bytes(self._withheld), bytearray()
        self.has_begun, self._is_closing, self.whole = True, False, kind is Kind.END
        self._is_flowing = not self.whole
        self.opening, self.latest = self.opening or passed, passed or self.latest
        return passed


def _model_field(name: object) -> bytes:
    return b'"model":' + msgspec.json.encode(name)
