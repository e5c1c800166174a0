"""Reads from a prompt's JSON what admission needs: counts for the token estimate, and hashes of the prefix blocks."""

import asyncio
import re
import string
from collections.abc import Iterator

from msgspec import Raw

from router.admission.estimate.tokens import Text
from router.admission.replica.prefixes import BLOCK_BYTES, MAX_PROMPT_BLOCKS
from router.body.scan import SLICE_BYTES

MAX_MEDIA = 256  # any further media are counted as text
MEDIA_BYTES = 4096  # an image counts as this much text in a prefix, whatever the length of its encoding

_LETTERS = string.ascii_letters.encode()
# Indic characters take three bytes and start with 0xE0, but are counted with the two-byte alphabetic scripts.
_NOT_TWO_BYTE_LEADS = bytes(byte for byte in range(256) if not 0xC0 <= byte <= 0xE0)
_NOT_WIDE_LEADS = bytes(range(0xE1))
_HIGH = bytes(range(0x80, 0x100))
# These markers cannot occur inside a JSON string, because its quotes would be escaped.
_DATA_URL = (b'url":"data:', b'url": "data:')
_RAW_DATA = (b'"data":"', b'"data": "')
_OVERLAP = 32


class PromptReader:
    def __init__(self, salt: str, caches: bool, noise: re.Pattern[bytes] | None = None) -> None:
        self.blocks: list[int] = []
        self._caches = caches
        self._noise = noise
        self._hash = hash(salt)
        self._unhashed = b""
        self._letters = self._spaces = self._symbols = self._alphabetic = self._ideographic = self._media = 0
        self._ids = 0
        self.items = 1  # the number of texts or token lists in the last value read

    @property
    def text(self) -> Text:
        characters = self._letters, self._spaces, self._symbols, self._alphabetic, self._ideographic
        return Text(self.items, *characters, self._media, self._ids)

    async def read(self, value: Raw, is_batch: bool) -> None:
        view, quotes, lists = memoryview(value), 0, 0
        are_ids = is_batch and bytes(view[:64]).lstrip(b"[ \t\r\n")[:1].isdigit()
        for index, (part, is_media) in enumerate(self._parts(view)):
            if index:
                await asyncio.sleep(0)
            if is_media:
                self._hash = hash((self._hash, part))
                continue
            if self._noise and (b"cache_control" in part or b"billing-header" in part):
                part = self._noise.sub(b"", part)
            if are_ids:
                self._ids += part.count(b",") + (not index)
                lists += part.count(b"[")
            else:
                self._count(part)
                quotes += is_batch and part.count(b'"') - part.count(b'\\"')
            self._add_blocks(part)
        self.items = max(lists - 1, quotes // 2 if view[0] == ord("[") else 0, 1)

    def _parts(self, view: memoryview) -> Iterator[tuple[bytes, bool]]:
        start, is_media = 0, False
        while start < len(view):
            part = bytes(view[start : start + SLICE_BYTES])
            end = part.find(b'"') if is_media else self._media_start(part)
            turns = end >= 0
            if not turns:  # a marker may span two slices, so they overlap
                end = len(part) - _OVERLAP * (len(part) == SLICE_BYTES)
            yield part[:end], is_media
            if turns and is_media:
                self._media += 1
                self._add_blocks(bytes(MEDIA_BYTES))
            start, is_media = start + end, is_media ^ turns

    def _media_start(self, part: bytes) -> int:
        if self._media >= MAX_MEDIA:
            return -1
        # A single-byte search, which is many times faster, first rules each marker out.
        markers = _DATA_URL * (b";" in part) + _RAW_DATA * (b"_" in part and b"input_audio" in part)
        return min([at + len(marker) for marker in markers if (at := part.find(marker)) >= 0], default=-1)

    def _count(self, part: bytes) -> None:
        if b"\\" in part and (escaped := part.count(b"\\u")):
            narrow = part.count(b"\\u0")
            self._alphabetic += narrow
            self._ideographic += escaped - narrow
            part = part.decode("raw_unicode_escape", "ignore").encode("ascii", "ignore") if part.isascii() else part
        rest = part.translate(None, _LETTERS)
        self._letters += len(part) - len(rest)
        if not rest.isascii():
            self._alphabetic += len(rest.translate(None, _NOT_TWO_BYTE_LEADS))
            self._ideographic += len(rest.translate(None, _NOT_WIDE_LEADS))
            rest = rest.translate(None, _HIGH)
        spaces = rest.count(b" ")
        self._spaces += spaces
        self._symbols += len(rest) - spaces
        if b"/" in rest:  # count linked media: this is "image_url": {"url": "https:// with its letters removed
            self._media += rest.count(b'_":{"":"://') + rest.count(b'_": {"": "://')

    def _add_blocks(self, part: bytes) -> None:
        if self._caches and len(self.blocks) < MAX_PROMPT_BLOCKS:
            data, running = self._unhashed + part, self._hash
            whole = len(data) - len(data) % BLOCK_BYTES
            self.blocks += [
                running := hash((running, data[at : at + BLOCK_BYTES])) for at in range(0, whole, BLOCK_BYTES)
            ]
            self._hash, self._unhashed = running, data[whole:]
