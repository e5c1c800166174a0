"""Gives a Responses request the stored items that it refers to, and has its own response stored.

Engines store nothing, so each gets the whole conversation. Any replica can therefore serve any turn.
"""

import asyncio
import hashlib
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Raw

from router import errors
from router.body.fields import Fields, json_type, read
from router.body.reader import MAX_BODY_BYTES, Body
from router.body.scan import member_offsets
from router.dialects.chat import MALFORMED
from router.dialects.responses import as_items
from router.errors import ApiError
from router.questions import REPEAT_MARK, FindItems, FindResponse, Item, Keep, Question

STORE = "response store"
MAX_ITEMS = 10_000
MAX_ID_LENGTH = 200
ITEMS_AT_ONCE = 256

_SETTINGS = ("tools", "instructions")
_SLICE_BYTES, _LONGEST_REFERENCE = 64 << 10, 300
REFERENCE = re.compile(
    rb'"type"\s{0,16}:\s{0,16}"item_reference"|\{\s{0,16}"id"\s{0,16}:\s{0,16}"[^"]{0,200}"\s{0,16}\}'
)

Asker = Callable[[Question, Any], Awaitable[Any]]  # takes a question and the type of its answer


class _Head(msgspec.Struct, gc=False):
    type: str | None = None
    role: str | None = None
    id: str | None = None


class _Result(msgspec.Struct):
    """An event that ends an item or a response, or else an unstreamed response."""

    item: Raw = Raw()
    response: Raw = Raw()


class StoredContext:
    """One request's part in a stored conversation."""

    def __init__(self, owner: str, body: Body) -> None:
        self.previous_id: str | None = None
        self.has_stored_input = False
        self.results: list[bytes] | None = None  # the answer's reader adds to this, if the response is to be stored
        self._owner = owner
        self._body = body
        self._input: list[Item] = []

    async def read(self, sent: Fields, ask: Asker, may_store: bool) -> None:
        """Puts the whole conversation into the request's input."""
        _refuse_unsupported(sent)
        self.previous_id = read(sent, "previous_response_id", str, "a string") or None
        is_stored = may_store and read(sent, "store", bool, "true or false") is not False
        own = sent.get("input", Raw(b"null"))
        own = Raw(b"[]") if self.previous_id and json_type(own) == "null" else own
        must_expand = self.previous_id or await _has_reference(own)
        if not (is_stored or must_expand) or json_type(own) not in ("a string", "an array"):
            return
        if (items := await _items_in(as_items(own))) is None:
            return _refuse_too_large() if must_expand else None
        references = [item for item in items if isinstance(item, str)]
        found = await self._find_items(references, ask) if references else {}
        whole = await self._previous_items(ask) + [found[it] if isinstance(it, str) else it for it in items]
        if (size := sum(len(item.json) + 1 for item in whole)) > MAX_BODY_BYTES or len(whole) > MAX_ITEMS:
            _refuse_too_large()
        self._body.hold(size)
        self.has_stored_input = bool(self.previous_id or references)
        if self.has_stored_input:
            sent["input"] = Raw(b"[%b]" % b",".join(item.json for item in whole))
            sent.pop("previous_response_id", None)
        if is_stored:
            self._input, self.results = whole, []

    def to_keep(self) -> Keep | None:
        """Returns what to store of a completed request, unless its answer is not a response."""
        if not self.results:
            return None
        with suppress(*MALFORMED):
            *events, last = (msgspec.json.decode(each, type=_Result) for each in self.results)
            fields = msgspec.json.decode(last.response or self.results[-1], type=Fields)
            output = [_item(bytes(each)) for each in msgspec.json.decode(fields.pop("output"), type=list[Raw])]
            settings = _item(msgspec.json.encode({name: fields.pop(name) for name in _SETTINGS if name in fields}))
            streamed = [_item(bytes(each.item)) for each in events if each.item]
            response_id = msgspec.json.decode(fields["id"], type=str)
            return Keep(self._owner, response_id, msgspec.json.encode(fields), settings, self._input, output, streamed)
        return None

    def release(self) -> None:
        self._body.release()

    async def _previous_items(self, ask: Asker) -> list[Item]:
        if not self.previous_id:
            return []
        previous: Keep | None = await ask(FindResponse(self._owner, self.previous_id, True), Keep | None)
        if previous is None:
            message = not_stored("Previous response", self.previous_id)
            raise errors.api_error(400, "previous_response_not_found", message, param="previous_response_id")
        return previous.input + previous.output

    async def _find_items(self, ids: list[str], ask: Asker) -> dict[str, Item]:
        items: list[Item] | None = await ask(FindItems(self._owner, ids), list[Item] | None)
        if items is None:
            _refuse_too_large()
        found = {item.id: item for item in items or ()}
        for missing in (each for each in ids if each not in found):
            raise errors.api_error(400, "item_not_found", not_stored("Item", missing), param="input")
        return found


def not_stored(kind: str, its_id: str) -> str:
    return (
        f"{kind} with id {errors.quoted(its_id)} not found for this API key. It was sent with `store: false`, was "
        "never completed, or is no longer stored. Send the whole conversation in 'input'."
    )


async def _has_reference(value: Raw) -> bool:
    """Searches in slices, so that a large input does not hold up the event loop."""
    for start in range(0, len(value), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        if REFERENCE.search(value, start, start + _SLICE_BYTES + _LONGEST_REFERENCE):
            return True
    return False


async def _items_in(array: Raw) -> list[Item | str] | None:
    """Returns the items, with only the id in place of each reference. Returns None if there are too many."""
    text = bytearray(array)
    try:
        cuts = await member_offsets(text, MAX_ITEMS)
    except ApiError:
        return None
    items: list[Item | str] = []
    for index, json in enumerate(_members(text, cuts), 1):
        head = _head_of(json)
        is_reference = head.type == "item_reference" or not (head.type or head.role or head.id is None)
        items.append((head.id or "").partition(REPEAT_MARK)[0][:MAX_ID_LENGTH] if is_reference else _item(json, head))
        if not index % ITEMS_AT_ONCE:
            await asyncio.sleep(0)
    return items


def _members(text: bytearray, cuts: list[int]) -> Iterator[bytes]:
    """Their white space is kept, so that a later turn has the same bytes, and so the same prefix hashes."""
    members = (bytes(memoryview(text)[before + 1 : end]) for before, end in pairwise(cuts))
    return (each for each in members if each and not each.isspace())


def _head_of(json: bytes) -> _Head:
    try:
        return msgspec.json.decode(json, type=_Head)
    except MALFORMED:  # the engine will say what is wrong with it
        return _Head()


def _item(json: bytes, head: _Head | None = None) -> Item:
    digest, own_id = hashlib.sha256(json).hexdigest()[:32], (head or _head_of(json)).id
    return Item((own_id or f"msg_{digest}")[:MAX_ID_LENGTH], digest, json)


def _refuse_unsupported(sent: Fields) -> None:
    for name, is_used, cure in (
        ("conversation", "conversation" in sent and json_type(sent["conversation"]) != "null", "previous_response_id"),
        ("background", sent.get("background") == Raw(b"true"), "a batch"),
    ):
        if is_used:
            message = f"gpu-pool does not support '{name}'. Use {cure}."
            raise errors.api_error(400, "unsupported_parameter", message, param=name)


def _refuse_too_large() -> None:
    message = (
        f"With its stored items, this conversation is over the limit of {MAX_BODY_BYTES >> 20} MiB or {MAX_ITEMS:,} "
        "items. Begin a new one from a summary."
    )
    raise errors.api_error(413, "request_too_large", message, param="input")
