"""Builds the requests that may make an engine continue a draft, the best first.

1. By token ids, which is exact. Only vLLM gives and takes them.
2. By text. An engine that is not known to continue a text is given less of it, and must repeat the rest as proof.
3. By generating the whole answer again, which works if the engine repeats the text, as it may at temperature 0.

The client gets nothing from a way until the engine has gone on with the text, so a way that fails costs only time.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
from msgspec import Raw

from router.body.fields import MAX_READ_BYTES, Fields, json_type
from router.continuation.draft import Draft, Mark
from router.dialects.requests import BY_PATH, Request, count_in, forces_a_tool, is_true
from router.dialects.responses import as_items
from router.protocol import ReplicaSpec, Software

PROOF_CHARACTERS = 16
DEFAULT_COMPLETION_TOKENS = 16

CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH, MESSAGES_PATH = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
)
_CONTINUES_TEXT = {
    Software.VLLM: (CHAT_PATH, COMPLETIONS_PATH, RESPONSES_PATH),
    Software.SGLANG: (CHAT_PATH, COMPLETIONS_PATH),
    Software.LLAMA_CPP: (CHAT_PATH, COMPLETIONS_PATH, MESSAGES_PATH),
}
# A request that sets one of these has a grammar, or its events hold more than text.
_NOT_PLAIN = frozenset(
    (
        *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        *("grammar", "json_schema", "regex", "ebnf"),
        *("logprobs", "prompt_logprobs", "return_token_ids", "echo", "suffix", "prompt_embeds"),
        *("use_beam_search", "background"),
    )
)
_FORMATS = frozenset(("response_format", "text", "output_config", "output_format"))
_GRAMMAR = re.compile(rb'"(?:json_schema|json_object|structural_tag|grammar|regex)"')
_UNSET = re.compile(rb"null|false")
_CHAT_ONLY = ("messages", "max_completion_tokens", "logprobs", "top_logprobs", "tools", "tool_choice")


@dataclass(frozen=True)
class Way:
    request: Request
    start: Draft  # the part of the draft that the engine is given
    overlap: str  # the rest of the draft, which the engine must generate again
    carried_tokens: int  # the tokens of the answer that the engine will count as prompt
    prompt_ids: int | None = None  # how many ids the engine must confirm that it took as its prompt


def can_be_continued(request: Request) -> bool:
    """Returns whether the request asks for one stream of text that a new request could go on with."""
    demand, fields = request.demand, request.fields
    if not request.is_streamed or demand.streams != 1 or demand.max_tokens == 1 or demand.truncates:
        return False
    return not (
        any(not _UNSET.fullmatch(fields[name]) for name in _NOT_PLAIN.intersection(fields))
        or any(_GRAMMAR.search(fields[name]) for name in _FORMATS.intersection(fields))
        or forces_a_tool(fields)
        or ("include_reasoning" in fields and not is_true(fields, "include_reasoning"))  # it hides part of the draft
    )


def is_sure(request: Request, draft: Draft, vocabulary: str, replica: ReplicaSpec) -> bool:
    """Returns whether the replica can continue the draft without having to repeat any of it."""
    return any(not way.overlap.strip() for way in ways(request, draft, vocabulary, replica))


def ways(request: Request, draft: Draft, vocabulary: str, replica: ReplicaSpec) -> Iterator[Way]:
    """Yields the ways for one replica. `vocabulary` is that of the draft's token ids."""
    limit, path = _limit(request, replica, len(draft.pieces)), request.route.path
    if replica.vocabulary != vocabulary:
        draft = replace(draft, prompt_tokens=None)
    if replica.is_vllm and (way := _by_ids(request, draft, limit)):
        yield way
    if draft.reasoning_tokens:  # a text cannot carry the reasoning that came before it
        return
    text = draft.text
    # At least one token must be left to generate, because only an engine can close the answer.
    longest = "".join(draft.pieces[: limit - 1] if limit else draft.pieces)
    if path in _CONTINUES_TEXT.get(replica.software, ()) and (replica.continues_chats or path == COMPLETIONS_PATH):
        yield from _by_text(request, draft, longest, limit)
    if (replica.software, path) != (Software.VLLM, MESSAGES_PATH):  # vLLM closes a final assistant message there
        pieces = draft.cut(min(len(text) - PROOF_CHARACTERS, len(longest))).pieces[:-1]
        yield from _by_text(request, draft, "".join(pieces), limit)
    yield Way(request, draft.cut(0), text, 0)


def _by_ids(request: Request, draft: Draft, limit: int | None) -> Way | None:
    if not draft.prompt_tokens or (draft.reasoning_tokens and request.demand.has_tools):
        return None
    # vLLM's text lags behind its ids by what could be the start of a stop string. The engine is then given fewer ids,
    # and must repeat at least one character.
    text, lag = draft.text, _stop_lag(request.fields)
    most_ids = draft.prompt_tokens + limit - 1 if limit else len(draft.ids)
    usable = (it for it in reversed(draft.marks) if it.characters + lag + bool(lag) <= len(text) and it.ids <= most_ids)
    if not (mark := next(usable, None if draft.reasoning_tokens else Mark(draft.prompt_tokens, -lag))):
        return None
    ids, carried, characters = draft.ids[: mark.ids], mark.ids - draft.prompt_tokens, mark.characters + lag
    fields = _with_fewer_tokens(request, limit, carried)
    if request.route.path == CHAT_PATH and not draft.reasoning_tokens:
        continued = replace(request, fields=fields | _raw(kv_transfer_params={"prompt_token_ids": ids}))
    else:  # a new reasoning parser would misread text that starts in the middle, and this route has no parser
        fields = {name: value for name, value in fields.items() if name not in _CHAT_ONLY}
        fields |= _raw(prompt=ids, max_tokens=limit and limit - carried)
        continued = replace(request, route=BY_PATH[COMPLETIONS_PATH], fields=fields)
    return Way(continued, draft.cut(characters), text[characters:], carried, len(ids))


def _by_text(request: Request, draft: Draft, text: str, limit: int | None) -> Iterator[Way]:
    """Yields the way that appends the text to the prompt, if the prompt has a form that allows it."""
    if not (text := text.rstrip()):  # chat templates trim a message, and a space belongs to the next token
        return
    start, path = draft.cut(len(text)), request.route.path
    fields = _with_fewer_tokens(request, limit, len(start.pieces))
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if path == COMPLETIONS_PATH:
        if json_type(fields["prompt"]) != "a string":
            return
        fields["prompt"] = Raw(bytes(fields["prompt"]).rstrip()[:-1] + msgspec.json.encode(text)[1:])
    elif path == RESPONSES_PATH:
        fields["input"] = as_items(fields["input"])
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message |= {"type": "message", "id": "msg_continued", "status": "incomplete", "content": content}
        fields["input"] = _appended(fields["input"], message)
    elif is_true(fields, "continue_final_message"):
        return
    else:
        fields["messages"] = _appended(fields["messages"], message)
        if path == CHAT_PATH:
            fields |= _raw(continue_final_message=True, add_generation_prompt=False)
    yield Way(replace(request, fields=fields), start, draft.text[len(text) :], len(start.pieces))


def _limit(request: Request, replica: ReplicaSpec, generated: int) -> int | None:
    """Returns the most tokens that the whole answer may have."""
    if stated := next(filter(None, (count_in(request.fields, name) for name in reversed(request.route.limits))), None):
        return stated
    has_default = request.route.path == COMPLETIONS_PATH and replica.software not in (
        Software.LLAMA_CPP,
        Software.OLLAMA,
    )
    is_default = has_default and "max_tokens" not in request.fields and generated <= DEFAULT_COMPLETION_TOKENS
    return DEFAULT_COMPLETION_TOKENS if is_default else None


def _with_fewer_tokens(request: Request, limit: int | None, carried: int) -> Fields:
    fields, names = dict(request.fields), request.route.limits
    if limit:
        fields |= _raw(**dict.fromkeys([name for name in names if name in fields] or names[:1], limit - carried))
    if least := count_in(fields, "min_tokens"):
        fields |= _raw(min_tokens=max(least - carried, 0))
    return fields


def _stop_lag(fields: Fields) -> int:
    if "stop" not in fields or is_true(fields, "include_stop_str_in_output"):
        return 0
    if len(fields["stop"]) > MAX_READ_BYTES:
        return len(fields["stop"])
    stops = msgspec.json.decode(fields["stop"]) or []
    return max([len(str(each)) - 1 for each in (stops if isinstance(stops, list) else [stops])], default=0)


def _appended(array: Raw, item: dict[str, Any]) -> Raw:
    return Raw(b"%b,%b]" % (bytes(array).rstrip()[:-1], msgspec.json.encode(item)))


def _raw(**values: object) -> Fields:
    return {name: Raw(msgspec.json.encode(value)) for name, value in values.items()}
