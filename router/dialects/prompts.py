"""Reads from a prompt's JSON what admission needs: counts for the token estimate, and hashes of the prefix blocks."""

import asyncio
import re
import string
from collections.abc import Iterator, Sequence

from msgspec import Raw

from router.admission.estimate.text import Text
from router.admission.replica.prefixes import BLOCK_BYTES, MAX_PROMPT_BLOCKS
from router.body.scan import SLICE_BYTES
from router.dialects.media import Span

MAX_MEDIA = 256  # the encoding of any further media is counted as text too
MEDIA_BYTES = 4096  # an image counts as this much text in a prefix, whatever the length of its encoding

_LETTERS = string.ascii_letters.encode()
# Indic characters take three bytes and start with 0xE0, but are counted with the two-byte alphabetic scripts.
_NOT_TWO_BYTE_LEADS = bytes(byte for byte in range(256) if not 0xC0 <= byte <= 0xE0)
_NOT_WIDE_LEADS = bytes(range(0xE1))
_HIGH = bytes(range(0x80, 0x100))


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

    async def read(self, value: Raw, may_be_list: bool, media: Sequence[Span] = ()) -> None:
        view, quotes, lists = memoryview(value), 0, 0
        are_ids = may_be_list and bytes(view[:64]).lstrip(b"[ \t\r\n")[:1].isdigit()
        self._media += len(media)
        for index, (part, is_media) in enumerate(self._parts(view, media)):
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
                quotes += may_be_list and part.count(b'"') - part.count(b'\\"')
            self._add_blocks(part)
        self.items = max(lists - 1, quotes // 2 if view[0] == ord("[") else 0, 1)

    def _parts(self, view: memoryview, media: Sequence[Span]) -> Iterator[tuple[bytes, bool]]:
        """Yields the value in slices, each with whether it belongs to a medium."""
        text_start = 0
        for start, end in sorted(media[:MAX_MEDIA]):
            yield from _slices(view[text_start:start], is_media=False)
            yield from _slices(view[start:end], is_media=True)
            self._add_blocks(bytes(MEDIA_BYTES))
            text_start = end
        yield from _slices(view[text_start:], is_media=False)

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

    def _add_blocks(self, part: bytes) -> None:
        if self._caches and len(self.blocks) < MAX_PROMPT_BLOCKS:
            data, running = self._unhashed + part, self._hash
            whole = len(data) - len(data) % BLOCK_BYTES
            self.blocks += [
                running := hash((running, data[at : at + BLOCK_BYTES])) for at in range(0, whole, BLOCK_BYTES)
            ]
            self._hash, self._unhashed = running, data[whole:]


def _slices(view: memoryview, is_media: bool) -> Iterator[tuple[bytes, bool]]:
    return ((bytes(view[at : at + SLICE_BYTES]), is_media) for at in range(0, len(view), SLICE_BYTES))
