"""Reads a batch's input file one line at a time, and finds its mistakes or the order in which to run its lines."""

import codecs
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from msgspec import Raw

from router.batches.objects import MAX_LINES, Line, Mistake
from router.body.fields import Fields, decode_object, json_type, read
from router.body.reader import MAX_BODY_BYTES
from router.dialects.media import may_hold_media
from router.dialects.requests import MAX_COUNT, Route, count_in, is_true
from router.errors import ApiError, quoted
from router.request.stored import REFERENCE

MAX_MISTAKES = 100
LAST_LINE = 10 * MAX_LINES  # with the blank lines
MAX_ID_BYTES = 512
UNKNOWN_CONTEXT = 131_072  # tokens, for a model that has not been loaded
BYTES_PER_TOKEN = 2  # hardly any text has fewer
FIRST_PREFIX_BYTES, PREFIX_GROWTH = 64, 1.25

_BETWEEN_PROMPTS = re.compile(rb'["\]]\s*,')  # a match inside a text only makes the bound higher
_FORM = 'Each line is one JSON object with "custom_id", "method", "url" and "body".'
_LIMITS = ("too_many_requests", "request_too_large")
_OTHER_FORMATS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"{\0"): "The file is UTF-16. Save it as UTF-8.",
    (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd"): "The file is compressed. Upload the JSONL file itself.",
    (b"[",): f"The file is a JSON array, and must be JSONL. {_FORM}",
}


class _MistakeError(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.code, self.message, self.param = code, message, param


class Validation:
    def __init__(self, route: Route, context_of: Callable[[str], int | None]) -> None:
        """`context_of` gives a model's context length, or raises the error that a request for it would get."""
        self.is_over = False  # another thread may set this, to end the reading
        self.model = ""
        self.lines: list[Line] = []
        self.mistakes: list[Mistake] = []
        self._route = route
        self._context_of, self._context_length = context_of, 0
        self._numbers: dict[str, int] = {}  # by custom id

    def read(self, path: Path) -> None:
        with path.open("rb") as file:
            start = file.peek(1024).removeprefix(codecs.BOM_UTF8).lstrip()
            for message in (message for marks, message in _OTHER_FORMATS.items() if start.startswith(marks)):
                return self.mistakes.append(Mistake("invalid_json_line", message, 1))
            for number, offset, text in _lines_in(file):
                try:
                    self.lines.append(self._read_line(number, offset, text))
                except _MistakeError as error:
                    self.mistakes.append(Mistake(error.code, error.message, number, error.param))
                    self.is_over |= len(self.mistakes) == MAX_MISTAKES or error.code in _LIMITS
                if self.is_over:
                    break
        if not (self.lines or self.mistakes):
            self.mistakes.append(Mistake("empty_file", f"The file has no request. {_FORM}"))
        self.lines.sort()

    def _read_line(self, number: int, offset: int, text: bytes) -> Line:
        if len(self.lines) == MAX_LINES or number > LAST_LINE:
            message = f"A batch takes at most {MAX_LINES:,} requests, within {LAST_LINE:,} lines. Split the file."
            raise _MistakeError("too_many_requests", message)
        if len(text) > MAX_BODY_BYTES:
            raise _MistakeError("request_too_large", f"The line is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
        fields = _object_in(text.removeprefix(codecs.BOM_UTF8))  # files that were joined have a mark in the middle
        for name in ("custom_id", "method", "url", "body"):
            if name not in fields or json_type(fields[name]) == "null":
                raise _MistakeError("missing_required_parameter", f"Missing required parameter: {name}. {_FORM}", name)
        try:
            custom_id, method, url = (
                read(fields, name, str, "a string") or "" for name in ("custom_id", "method", "url")
            )
        except ApiError as error:
            raise _MistakeError("invalid_request", error.fields["message"], error.fields["param"]) from None
        self._check_envelope(number, custom_id, method, url)
        body, most_output_tokens = self._read_body(raw := fields["body"])
        most_tokens = self._most_prompt_tokens(body, bytes(raw)), most_output_tokens
        return Line(self._rank(body), number, custom_id, offset + text.index(raw), len(raw), *most_tokens)

    def _check_envelope(self, number: int, custom_id: str, method: str, url: str) -> None:
        if not 0 < len(custom_id.encode()) <= MAX_ID_BYTES:
            raise _MistakeError("invalid_request", f"'custom_id' takes 1 to {MAX_ID_BYTES} bytes.", "custom_id")
        if (first := self._numbers.setdefault(custom_id, number)) != number:
            message = f"Line {first} already has the custom_id {quoted(custom_id)}. Each must be unique."
            raise _MistakeError("duplicate_custom_id", message, "custom_id")
        if method.upper() != "POST":
            raise _MistakeError("invalid_method", f"'method' must be POST; got {quoted(method)}.", "method")
        if url.lower().strip("/") != self._route.path.strip("/"):
            message = f"The URL {quoted(url)} does not match the batch's endpoint, {self._route.path}. Make them equal."
            raise _MistakeError("invalid_url", message, "url")

    def _read_body(self, raw: Raw) -> tuple[Fields, int]:
        if json_type(raw) != "an object":
            raise _MistakeError("invalid_request", f"'body' must be an object; got {json_type(raw)}.", "body")
        if is_true(body := decode_object(bytes(raw)), "stream"):
            message = "Streaming is not supported in a batch. Remove 'stream'."
            raise _MistakeError("streaming_unsupported", message, "body.stream")
        try:
            model = self._route.model_in(body)
            if "previous_response_id" not in body:
                self._route.check_prompt(body)
            if model != self.model:
                self._context_length = self._context_of(model) or UNKNOWN_CONTEXT
            most_output_tokens = self._most_output_tokens(body)
        except ApiError as error:
            raise _MistakeError(error.code, error.fields["message"], f"body.{error.fields['param']}") from None
        if model != (self.model or model):
            message = f"A batch is for one model, and earlier lines name {quoted(self.model)}. Split the file by model."
            raise _MistakeError("mismatched_model", message, "body.model")
        self.model = model
        return body, most_output_tokens

    def _most_prompt_tokens(self, body: Fields, text: bytes) -> int:
        """Stored items and media may fill the context, however short the line is."""
        may_grow = "previous_response_id" in body or REFERENCE.search(text) or may_hold_media(text)
        return max(len(text) // BYTES_PER_TOKEN, self._context_length if may_grow else 0)

    def _most_output_tokens(self, body: Fields) -> int:
        if self._route.task != "generate":
            return 0
        prompts = bytes(body.get(self._route.list_field or "", b""))
        more_prompts = sum(1 for _ in _BETWEEN_PROMPTS.finditer(prompts)) if prompts.startswith(b"[") else 0
        answers = (count_in(body, "n") or 1) * (1 + more_prompts)
        limit = max(count_in(body, name) or 0 for name in self._route.limits) or self._context_length
        return min(answers * min(limit, self._context_length), MAX_COUNT)

    def _rank(self, body: Fields) -> bytes:
        """Returns short hashes of ever longer prefixes of the prompt. Sorting by them groups shared prefixes."""
        prompt = memoryview(
            b"".join(body[name] for name in (*self._route.preface, *self._route.prompt) if name in body)
        )
        rank, running, start, end = b"", 0, 0, FIRST_PREFIX_BYTES
        while end <= len(prompt):
            running = zlib.crc32(prompt[start:end], running)
            rank, start, end = rank + (running & 0xFFFF).to_bytes(2), end, int(end * PREFIX_GROWTH)
        return rank


def _lines_in(file: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Yields the number, the offset and the text of each line that is not blank, or that is past the last."""
    offset = 0
    for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES + 1), b""), 1):
        if text.removeprefix(codecs.BOM_UTF8).strip() or number > LAST_LINE:
            yield number, offset, text
        offset += len(text)


def _object_in(text: bytes) -> Fields:
    try:
        return decode_object(text)
    except (ValueError, RecursionError) as error:
        message = f"The line is not a valid JSON object: {error}. {_FORM}"
    if b"}\r{" in text:
        message = "The file's lines end with CR alone. Save it with LF or CRLF."
    elif text.strip() == b"{":
        message = f"This JSON object spans several lines. Write it without indentation. {_FORM}"
    raise _MistakeError("invalid_json_line", message)
