"""Finds the media in a prompt. Inline data is allowed, but a URL could make the engine call any host."""

import asyncio
import re
from collections.abc import Collection

import msgspec
import numpy as np
from msgspec import Raw

from router import errors
from router.body.fields import json_type
from router.body.scan import SLICE_BYTES

MAX_MARKS = 400_000  # the most quotes and braces in a prompt that is decoded here, which bounds the decoding time
MAX_URL_BYTES = 8192
MAX_LEVELS = 6

_ESCAPED_LETTER = re.compile(rb"\\u00[5-7]")
_HOST = re.compile(r"https?://([a-z0-9.-]+)(?::[0-9]{1,5})?(?:[/?#]|\Z)", re.IGNORECASE)
_NOTHING = Raw(b"null")
_BASE64 = Raw(b'"base64"')

Span = tuple[int, int]  # the offsets at which a value starts and ends


class _Part(msgspec.Struct, gc=False):
    """The fields that can lead to media in any dialect, for a message, a content part or a part's source."""

    type: Raw = _BASE64
    content: Raw = _NOTHING
    output: Raw = _NOTHING
    source: Raw = _NOTHING
    input_audio: Raw = _NOTHING
    file: Raw = _NOTHING
    image_url: Raw = _NOTHING
    audio_url: Raw = _NOTHING
    video_url: Raw = _NOTHING
    file_url: Raw = _NOTHING
    url: Raw = _NOTHING
    data: Raw = _NOTHING
    file_data: Raw = _NOTHING
    image_embeds: Raw = _NOTHING
    audio_embeds: Raw = _NOTHING
    uuid: Raw = _NOTHING


_decode = msgspec.json.Decoder(_Part | list[_Part | str]).decode


def may_hold_media(text: bytes | bytearray) -> bool:
    """A large text is not searched here, as that would block the event loop."""
    return len(text) > SLICE_BYTES or _may_hold_links(text) or _may_hold_data(text)


def _may_hold_data(text: bytes | bytearray) -> bool:
    return b'data"' in text or b'_embeds"' in text


def _may_hold_links(text: bytes | bytearray) -> bool:
    """Returns whether the text could contain a field to check, including one spelled with escaped letters."""
    return b'url"' in text or b'uuid"' in text or (b"\\" in text and bool(_ESCAPED_LETTER.search(text)))


class Media:
    def __init__(self) -> None:
        self.urls: list[str] = []
        self.has_uuid = False  # vLLM uses a part's uuid as its key in a media cache that all callers share
        self.spans: dict[str, list[Span]] = {}  # for each field, where its media are, in no particular order
        self._spans: list[Span] = []  # those of the field that is being read
        self._field_address = 0

    async def read(self, name: str, value: Raw) -> None:
        view, suspect, has_data, marks = memoryview(value), False, False, 0
        for at in range(0, len(view), SLICE_BYTES):
            part = bytes(view[at : at + SLICE_BYTES + 8])
            suspect = suspect or _may_hold_links(part)
            has_data = has_data or suspect or _may_hold_data(part)
            if len(view) > MAX_MARKS:
                marks += part.count(b'"') + part.count(b"{")
                await asyncio.sleep(0)
        if suspect and marks > MAX_MARKS:
            raise errors.invalid(f"'{name}' has over {MAX_MARKS:,} quotes and braces. Send fewer parts.", name)
        if not has_data or marks > MAX_MARKS:
            return
        self._spans, self._field_address = self.spans.setdefault(name, []), _address(value)
        try:
            await self._walk(value, MAX_LEVELS, is_source=False)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise errors.invalid(f"'{name}' cannot be read: {error}.", name) from None

    def check(self, domains: Collection[str], has_key: bool) -> None:
        for url in self.urls:
            if not ((found := _HOST.match(url)) and found[1].lower() in domains):
                allowed = f", or use a URL on {', '.join(domains)}" if domains else ""
                message = f"Media is not fetched from {errors.quoted(url)}. Send it inline, as a data: URL{allowed}."
                raise errors.api_error(400, "media_url_not_allowed", message)
        if self.has_uuid and has_key:
            raise errors.invalid("A part with a 'uuid' could name another caller's media. Leave that field out.")

    async def _walk(self, value: Raw, levels: int, is_source: bool) -> None:
        if json_type(value) not in ("an object", "an array"):
            return
        if not levels:
            raise errors.invalid(f"The content is nested more than {MAX_LEVELS} levels deep. Flatten it.")
        if len(value) > SLICE_BYTES:
            await asyncio.sleep(0)
        found = _decode(value)
        for index, part in enumerate(found if isinstance(found, list) else [found], 1):
            if not index % 256:
                await asyncio.sleep(0)
            if isinstance(part, _Part):
                await self._visit(part, levels, is_source)

    async def _visit(self, part: _Part, levels: int, is_source: bool) -> None:
        self.has_uuid |= levels < MAX_LEVELS and json_type(part.uuid) != "null"
        links = part.image_url, part.audio_url, part.video_url, part.file_url
        for link in (*links, part.url) if is_source else links:
            if link is not _NOTHING and json_type(link) == "a string":
                self._note(link)
                self._locate(link)
        # A source of type "text" also has `data`, which the model reads as text.
        base64 = part.data if is_source and part.type == _BASE64 else _NOTHING
        for data in (base64, part.file_data, part.image_embeds, part.audio_embeds):
            if data is not _NOTHING and json_type(data) != "null":
                self._locate(data)
        for inner in (*links, part.source, part.input_audio, part.file, part.content, part.output):
            if inner is not _NOTHING:
                await self._walk(inner, levels - 1, is_source=inner is not part.content and inner is not part.output)

    def _locate(self, value: Raw) -> None:
        start = _address(value) - self._field_address
        self._spans.append((start, start + len(value)))

    def _note(self, link: Raw) -> None:
        if bytes(memoryview(link)[:6]).lower() != b'"data:':
            if len(link) > MAX_URL_BYTES:
                raise errors.invalid(f"A media URL is over {MAX_URL_BYTES} bytes. Inline data starts with 'data:'.")
            self.urls.append(msgspec.json.decode(link))


def _address(value: Raw) -> int:
    """Returns where a value is in memory. A decoded Raw is a view of its input, so addresses give its offset there."""
    return np.frombuffer(memoryview(value), np.uint8).ctypes.data
