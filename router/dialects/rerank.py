"""Bridges the forms of a rerank request and answer that Cohere's clients and the engines use."""

import re
from typing import Any

import msgspec
from msgspec import Raw

from router import errors
from router.body.fields import Fields

MAX_WRAPPED_BYTES = 8 << 20  # decoding blocks the event loop

_WRAPPED = re.compile(rb"\[\s{0,4096}\{")


def unwrap_documents(sent: Fields) -> None:
    """Turns documents of the form {"text": ...} into the strings that engines take."""
    if not _WRAPPED.match(documents := sent["documents"]):
        return
    if len(documents) > MAX_WRAPPED_BYTES:
        if b'"content"' in bytes(memoryview(documents)[:4096]):  # vLLM's own form, for media
            return
        message = f"Documents that are objects may take {MAX_WRAPPED_BYTES >> 20} MiB in all. Send them as strings."
        raise errors.invalid(message, "documents")
    try:
        found: list[Any] = msgspec.json.decode(documents)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise errors.invalid_json(f"'documents' cannot be read ({error})") from None
    sent["documents"] = Raw(msgspec.json.encode([it.get("text", it) if isinstance(it, dict) else it for it in found]))


def from_list(body: bytearray) -> Fields:
    """Returns the usual answer for SGLang's, which is a bare list."""
    results = [
        {"index": each["index"], "relevance_score": each["score"]}
        | ({"document": {"text": each["document"]}} if isinstance(each.get("document"), str) else {})
        for each in msgspec.json.decode(body)
    ]
    return {"results": Raw(msgspec.json.encode(results))}


def add_meta(answer: Fields, prompt_tokens: int) -> None:
    """Adds the `meta` object, without which some of Cohere's clients reject an answer."""
    meta = {"tokens": {"input_tokens": prompt_tokens}} if prompt_tokens else {}
    answer.setdefault("meta", Raw(msgspec.json.encode(meta)))
