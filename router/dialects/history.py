"""Reads what shows that a request continues a conversation: the messages that it repeats, or an id in its headers.

A request is the next turn of an earlier request if its history contains the last hash of the earlier history. Clients
rewrite much of what they resend, so a message is identified only by its role, its text and the tool call that it
answers.
"""

import asyncio
import hashlib
import re
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Raw
from stringzilla import contains, count

from router.body.scan import SLICE_BYTES
from router.dialects.media import Span

MAX_BOUNDARIES = 64  # one turn adds fewer messages than this
# Decoding blocks the event loop, so a prompt over either limit gets no history. Media do not count.
MAX_BYTES = 4 << 20
MAX_BRACES = 50_000
MESSAGES_AT_ONCE = 512
MAX_ID_BYTES = 128

_INSTRUCTING_ROLES = ("system", "developer")  # a handoff between agents replaces these messages
_INSTRUCTION = re.compile(rb'"role": ?"(?:system|developer)"')
_ID_HEADERS = (b"x-claude-code-session-id", b"thread-id", b"session-id", b"session_id", b"x-session-id")  # best first
_AGENT_HEADER = b"x-claude-code-agent-id"


class _Item(msgspec.Struct, gc=False):
    """A message or a part of a message, in any dialect."""

    role: str | None = None
    type: str | None = None
    text: str | None = None
    content: "str | list[_Item] | _Item | None" = None
    output: "str | list[_Item] | _Item | None" = None
    # These tell apart runs of one task whose tools return the same text, or only images.
    call_id: str | None = None
    tool_call_id: str | None = None
    tool_use_id: str | None = None


_decode = msgspec.json.Decoder(str | list[_Item]).decode


async def read_history(value: Raw, media: Sequence[Span], salt: str) -> Sequence[int]:
    """Returns a running hash at each of the last messages, or nothing if the prompt is too large or malformed."""
    if len(value) - sum(end - start for start, end in media) > MAX_BYTES:
        return ()
    prompt = _without(media, memoryview(value))
    if len(prompt) > MAX_BRACES and await _braces_in(prompt) > MAX_BRACES:
        return ()
    hashes, running = [], hash(salt)
    try:
        found = _decode(prompt)
        for index, message in enumerate([_Item("user", text=found)] if isinstance(found, str) else found, 1):
            if message.role not in _INSTRUCTING_ROLES and message.type != "reasoning":
                hashes.append(running := hash((running, message.role or "", _text_of(message))))
            if not index % MESSAGES_AT_ONCE:
                await asyncio.sleep(0)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError):
        return ()
    return hashes[-MAX_BOUNDARIES:]


def may_extend_a_prompt(body: bytearray) -> bool:
    """Returns False only if the body is sure to have a single message besides its instructions. It parses nothing."""
    roles: int = count(body, b'"role"')
    if contains(body, b'call_id"') or contains(body, b'"previous_response_id"'):
        return True
    return roles > 1 and roles - len(_INSTRUCTION.findall(body, 0, SLICE_BYTES)) > 1


def conversation_id(headers: Iterable[tuple[bytes, bytes]]) -> str | None:
    """Returns the id that the client gives its conversation. Each sub-agent of Claude Code has an id of its own."""
    sent = dict(headers)
    for name in _ID_HEADERS:
        if found := sent.get(name):
            if agent := sent.get(_AGENT_HEADER):
                found += b"/" + agent
            return found.decode("latin-1") if len(found) <= MAX_ID_BYTES else hashlib.sha256(found).hexdigest()
    return None


def _without(media: Sequence[Span], value: memoryview) -> memoryview:
    """Returns the JSON value with an empty string in place of each medium."""
    edges = [0, *sorted(edge for span in media for edge in span), len(value)]
    parts = (value[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return memoryview(b'""'.join(parts)) if media else value


async def _braces_in(prompt: memoryview) -> int:
    braces = 0
    for at in range(0, len(prompt), 8 * SLICE_BYTES):
        braces += bytes(prompt[at : at + 8 * SLICE_BYTES]).count(b"{")
        await asyncio.sleep(0)
    return braces


def _text_of(item: _Item) -> str:
    inner = item.text or item.content or item.output or ""
    if not isinstance(inner, str):
        inner = "".join(map(_text_of, inner)) if isinstance(inner, list) else _text_of(inner)
    return (item.call_id or item.tool_call_id or item.tool_use_id or "") + inner
