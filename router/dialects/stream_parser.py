"""Parsers of an engine's answer. Each is fed the body as it arrives, and returns the bytes to send to the client.

Nothing is returned before the first token, so until then an error can still set the response's HTTP status.
"""

import re
from itertools import pairwise

from router import errors
from router.admission.ticket import Result
from router.dialects.chat import CHAT, Chat, Event, error_within
from router.errors import ApiError
from router.protocol import Usage

MAX_EVENT_BYTES = 32 << 20
MAX_USAGE_BYTES = 4096  # enough for the usage and for the engine's timings, which follow it
MAX_WITHHELD_BYTES = 256 << 10  # an unstreamed answer up to this size is sent only once it is complete

_EVENT_END = re.compile(rb"\n\r?\n")
_COUNT = re.compile(rb'"([a-z_]{9,27}+)": ?([0-9]{1,12})')
_QUEUE_FULL = re.compile(rb"busy|queue|overload|too many|capacity", re.IGNORECASE)


class Answer:
    def __init__(self, dialect: Chat = CHAT, *, cached_share: float | None = None) -> None:
        """`cached_share` caps the part of the prompt that the client and the bill see as cached.

        It is for a prompt that the router prefilled in slices, which the engine then reports as a cache hit.
        """
        self.whole = False  # the client has been given the whole answer
        self.failed = False  # the engine ended the answer with an error
        self.chunks = 0
        self._dialect = dialect
        self._cached_share = cached_share
        self._counts: dict[bytes, int] = {}  # as the engine gave them

    @property
    def completed(self) -> bool:
        return self.whole and not self.failed

    def feed(self, data: bytes, last: bool) -> bytes:
        raise NotImplementedError

    def usage(self, likely_prompt_tokens: int, likely_cached_tokens: int = 0) -> Usage:
        """Returns the engine's usage counts, or an estimate from what the client received if the engine gave none."""
        usage = self._dialect.usage(self._counts)
        if not (usage and (self.whole or usage.completion_tokens)):
            prompt_tokens = usage.prompt_tokens if usage else likely_prompt_tokens
            usage = Usage(prompt_tokens, min(likely_cached_tokens, prompt_tokens), self.chunks, estimated=True)
        usage.cached_tokens -= self._over_cap(usage)
        return usage

    def result(self) -> Result | None:
        if not self.completed:
            return None
        usage, cached = self.usage(0), self._counts.get(self._dialect.cached_field)
        return Result(usage.prompt_tokens, usage.completion_tokens, cached, self.engine_ttft_s)

    @property
    def engine_ttft_s(self) -> float | None:
        prefill_ms = self._counts.get(b"time_to_first_token_ms")
        return None if prefill_ms is None else (prefill_ms + self._counts.get(b"queue_time_ms", 0)) / 1000

    def _note_counts(self, text: bytes, start: int) -> None:
        # Generated text cannot be mistaken for a count, because its quotes are escaped.
        for name, digits in _COUNT.findall(text, start, start + MAX_USAGE_BYTES):
            self._counts[name] = int(digits)

    def _over_cap(self, usage: Usage | None) -> int:
        if usage is None or self._cached_share is None:
            return 0
        return max(usage.cached_tokens - round(self._cached_share * usage.prompt_tokens), 0)

    def _with_cap(self, text: bytes) -> bytes:
        """Returns the text with the cap applied to its usage, whose counts must already have been noted."""
        dialect = self._dialect
        if not (excess := self._over_cap(dialect.usage(self._counts))) or (start := text.rfind(b'"usage":')) < 0:
            return text
        changes, end = {dialect.cached_field: -excess, dialect.uncached_field: excess}, start + MAX_USAGE_BYTES

        def corrected(count: re.Match[bytes]) -> bytes:
            return b'"%b":%d' % (count[1], int(count[2]) + changes[count[1]]) if count[1] in changes else count[0]

        return text[:start] + _COUNT.sub(corrected, text[start:end]) + text[end:]


class StreamedAnswer(Answer):
    """Parses server-sent events. Only whole events are passed on, so that the router can always add its own."""

    def __init__(self, wants_usage: bool, dialect: Chat = CHAT, *, cached_share: float | None = None) -> None:
        super().__init__(dialect, cached_share=cached_share)
        self._wants_usage = wants_usage
        self._mark = dialect.token_mark
        self._partial = bytearray()
        self._before_first_token: bytearray | None = bytearray()
        self._opening = self._latest = b""

    def feed(self, data: bytes, last: bool) -> bytes:
        if self._partial or not data.endswith(b"\n\n"):
            data = self._whole_events(data)
            if last and self._partial.rstrip().endswith(b"[DONE]"):
                data += self._partial.rstrip() + b"\n\n"
        if self._before_first_token is None:
            # Usage and errors come only at the end of a stream, so a read that ends in a plain token needs no parsing.
            final = data[data.rfind(b"\n\n", 0, -2) + 1 :]
            if self._mark in final and not (b'_tokens"' in final or b'"error"' in final or b"[DONE]" in final):
                self.chunks += data.count(self._mark)
                self._latest = final
                return data
        ends = [0, *(end.end() for end in _EVENT_END.finditer(data))]
        return b"".join([self._inspect(data[start:end]) for start, end in pairwise(ends)])

    def error_event(self, error: ApiError) -> bytes:
        return b"" if self.failed else self._dialect.error_event(error, self._opening, self._latest)

    def _whole_events(self, data: bytes) -> bytes:
        partial = self._partial
        searched = max(len(partial) - 2, 0)
        partial += data
        end = max(partial.rfind(b"\n\n", searched), partial.rfind(b"\n\r\n", searched))
        if end < 0:
            if len(partial) > MAX_EVENT_BYTES:
                raise errors.engine_failed(f"it sent an event of over {MAX_EVENT_BYTES >> 20} MiB")
            return b""
        end = partial.index(b"\n", end + 1) + 1
        events, self._partial = bytes(partial[:end]), partial[end:]
        return events

    def _inspect(self, event: bytes) -> bytes:
        if event.startswith(b"data:") and event.count(b"\n") == 2:
            payload = event[5:].strip()
        else:
            payload = b"\n".join([line[5:] for line in event.splitlines() if line.startswith(b"data:")]).strip()
        withheld = self._before_first_token
        if not payload:
            return event if withheld is None and event.strip() else b""
        self._opening, self._latest = self._opening or payload, payload
        if (at := payload.rfind(b'"usage":')) >= 0:
            self._note_counts(payload, at)
            if self._cached_share is not None:
                event = self._with_cap(event)
        match kind := self._dialect.event(payload):
            case Event.OUTPUT:
                self.chunks += self._mark in payload
            case Event.USAGE if not self._wants_usage:
                return b""
            case Event.END:
                self.whole = True
            case Event.ERROR if withheld is not None:
                code = (error_within(payload) or {}).get("code")
                raise engine_error(code if isinstance(code, int) and 400 <= code < 600 else 502, payload)
            case Event.ERROR:
                self.failed = True
        if withheld is None:
            return event
        withheld += event
        if kind is Event.OUTPUT or self.whole or len(withheld) > MAX_WITHHELD_BYTES:
            self._before_first_token = None
            return bytes(withheld)
        return b""


class WholeAnswer(Answer):
    """Parses an unstreamed answer: one JSON document, which is a result or an error."""

    def __init__(
        self, status: int, retry_after: bytes | None, dialect: Chat = CHAT, *, cached_share: float | None = None
    ) -> None:
        super().__init__(dialect, cached_share=cached_share)
        # A cap can change the answer's length, so it is applied only to an answer that is sent in one piece.
        self._max_withheld_bytes = MAX_WITHHELD_BYTES if cached_share is None else MAX_EVENT_BYTES
        self._status = status
        self._retry_after = retry_after
        self._withheld: bytearray | None = bytearray()
        self._overlap = self._usage = b""

    def feed(self, data: bytes, last: bool) -> bytes:
        is_all_withheld = self._withheld is not None
        if self._withheld is not None:
            self._withheld += data
            if not last and len(self._withheld) <= self._max_withheld_bytes:
                return b""
            data, self._withheld = bytes(self._withheld), None
            if self._status != 200 or not data.lstrip().startswith((b"{", b"[")):
                raise engine_error(self._status, data, self._retry_after)
        text = self._overlap + data
        # Take the last match, because objects echoed from the request come before it.
        if (at := text.rfind(b'"usage":')) >= 0:
            self._usage = text[at : at + MAX_USAGE_BYTES]
        elif 0 < len(self._usage) < MAX_USAGE_BYTES:
            self._usage += data[:MAX_USAGE_BYTES]
        self._overlap, self.whole = text[-len(b'"usage"') :], last
        if last:
            self._note_counts(self._usage, 0)
            if self._cached_share is not None and is_all_withheld:
                return self._with_cap(data)
        return data


def engine_error(status: int, body: bytes, retry_after: bytes | None = None) -> ApiError:
    """Returns the ApiError for an engine's error response, keeping the body if it already has the API's shape."""
    wait_s = min(int(retry_after), 3600) if retry_after and retry_after.isdigit() and len(retry_after) < 9 else 1
    if status == 503 and _QUEUE_FULL.search(body):
        return errors.overloaded("the engine's queue is full", wait_s)
    if 400 <= status < 600 and error_within(body) is not None:
        return ApiError(status, body, errors.retry_headers(wait_s) if status in (429, 503) else [])
    if status == 429:
        return errors.overloaded("the engine's queue is full", wait_s)
    message = f"The engine answered {status}: {body[:1000].decode(errors='replace').strip() or 'nothing more'}"
    status = status if 400 <= status < 600 else 502
    return errors.api_error(status, "engine_error", message, retry_after_s=wait_s if status == 503 else None)
