"""Splits a JSON object into its top-level fields, leaving each value as the bytes that the client sent."""

import asyncio
import codecs
import re
from itertools import pairwise
from typing import TypeVar

import msgspec
from msgspec import Raw

from router import errors
from router.body.scan import MAX_DEPTH, MAX_FIELDS, SLICE_BYTES, member_offsets, too_many_fields

T = TypeVar("T")
Fields = dict[str, Raw]
Piece = bytes | memoryview

# Validating a value blocks the event loop, so a larger value is only scanned here and the engine validates it.
MAX_VALIDATED_BYTES = 512 << 10
MAX_READ_BYTES = 4 << 10  # the largest value that the router decodes

_decode = msgspec.json.Decoder(Fields).decode
_OPENING = re.compile(rb"\s{0,4096}\{")
_KEY = re.compile(rb'\s{0,4096}("(?:[^"\\]|\\.){0,1024}")\s{0,4096}:\s{0,4096}(?=\S)')
_ESCAPE = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)")
_JSON_TYPES = {
    **dict.fromkeys(b"tf", "a boolean"),
    **dict(zip(b'{["n', ("an object", "an array", "a string", "null"), strict=True)),
}


async def split(body: bytearray) -> Fields:
    if body.startswith(codecs.BOM_UTF8):
        del body[:3]
    if not _OPENING.match(body):
        raise errors.invalid_json(_why_not_an_object(body))
    if len(body) > MAX_VALIDATED_BYTES:
        return await _split_large(body)
    if len(body) > SLICE_BYTES or body.count(b"{") + body.count(b"[") > MAX_DEPTH:
        await member_offsets(body)  # called only to enforce the limits on depth and field count
    fields = _validated(body)
    if len(fields) > MAX_FIELDS:
        raise too_many_fields()
    return fields


def join(fields: Fields) -> list[Piece]:
    """Returns the JSON object as a list of pieces, so that a large value is never copied."""
    pieces: list[Piece] = []
    run: list[bytes | Raw] = []
    for index, (key, value) in enumerate(fields.items()):
        run += (b"," if index else b"{", msgspec.json.encode(key), b":")
        if len(value) <= SLICE_BYTES:
            run.append(value)
        else:
            pieces += (b"".join(run), memoryview(value))
            run = []
    return [*pieces, b"".join([*run, b"}"])]


def json_type(value: Raw) -> str:
    return _JSON_TYPES.get(memoryview(value)[0], "a number")


def read(fields: Fields, name: str, kind: type[T], expected: str) -> T | None:
    """Returns a small field's decoded value, or None if the field is absent or null."""
    value = fields.get(name)
    if value is None or json_type(value) == "null":
        return None
    if len(value) > MAX_READ_BYTES:
        raise errors.invalid(f"'{name}' must be {expected}, of at most {MAX_READ_BYTES} bytes.", name)
    try:
        return msgspec.json.decode(value, type=kind)
    except msgspec.DecodeError:
        sent = errors.quoted(bytes(value).decode(errors="replace"))
        raise errors.invalid(f"'{name}' must be {expected}; got {json_type(value)}, {sent}.", name) from None


async def _split_large(body: bytearray) -> Fields:
    cuts = await member_offsets(body)
    tail = body[cuts[-1] : cuts[-1] + SLICE_BYTES]
    if tail.rstrip() != b"}" or len(tail) == SLICE_BYTES or any(body[cut] != ord(",") for cut in cuts[1:-1]):
        raise errors.invalid_json("it does not end with the object's closing brace")
    fields: Fields = {}
    for before, end in pairwise(cuts):
        if not (key := _KEY.match(body, before + 1, end)):
            raise errors.invalid_json(f"a field's name was expected (byte {before + 1})")
        if end - before <= MAX_VALIDATED_BYTES:
            fields |= _validated(b"{%b}" % bytes(body[before + 1 : end]), at=before)
        else:
            (name,) = _validated(b"{%b:0}" % key[1], at=before)
            fields[name] = Raw(memoryview(body)[key.end() : end])
        await asyncio.sleep(0)
    return fields


def decode_object(text: bytes | bytearray, at: int = 0) -> Fields:
    """Raises ValueError with the cause in plain words. `at` is the text's offset in the whole."""
    try:
        if not text.isascii():
            text.decode()
        return _decode(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 (byte {at + error.start})") from None
    except msgspec.DecodeError as error:
        if half := next((escape for escape in _ESCAPE.finditer(text) if escape[1]), None):
            raise ValueError(f"a text was cut in the middle of an emoji (byte {at + half.start()})") from None
        cause = str(error).removeprefix("JSON is malformed: ").replace("Input data was truncated", "it ends too soon")
        raise ValueError(f"{cause}, counting from byte {at}" if at else cause) from None


def _validated(text: bytes | bytearray, at: int = 0) -> Fields:
    try:
        return decode_object(text, at)
    except ValueError as error:
        raise errors.invalid_json(str(error)) from None


def _why_not_an_object(body: bytearray) -> str:
    if not body:
        return "it is empty"
    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it is UTF-16, and must be UTF-8"
    return f"it must start with '{{', and starts with {body[:20].decode(errors='replace')!r}"
