"""What the router reads from a request to recognize the turns of a conversation."""

import json

import pytest

from router.dialects import history
from router.dialects.history import conversation_id
from router.dialects.requests import BY_PATH
from router.http import cors

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"


def said(content, role="user", **fields):
    return {"role": role, "content": content, **fields}


def text(words, kind="text", **fields):
    return {"type": kind, "text": words, **fields}


async def demand_of(prompt, path=CHAT, secret="", dumps=json.dumps, **fields):
    body = {"model": "m", "input" if path == RESPONSES else "messages": prompt, **fields}
    return (await BY_PATH[path].parse(bytearray(dumps(body).encode()), secret)).demand


def follows(later, earlier):
    return earlier.history[-1] in later.history[:-1]


async def test_a_chat_is_followed_through_a_handoff_and_dropped_reasoning():
    call = {"tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]}
    result = said("fine", "tool", tool_call_id="c")
    first = await demand_of(
        [said("Triage.", "system"), said("hé"), said(None, "assistant", reasoning="hm", **call), result]
    )
    second = await demand_of(
        [said("Refund.", "developer"), said([text("hé")]), said("", "assistant", **call), result, said("So?")],
        dumps=lambda body: json.dumps(body, indent=1, sort_keys=True, ensure_ascii=False),
        tools=[{}],
    )
    assert (follows(second, first), follows(first, second), follows(first, first)) == (True, False, False)


async def test_messages_are_followed_as_cache_marks_move_and_thinking_is_dropped():
    mark, use = {"cache_control": {"type": "ephemeral"}}, {"type": "tool_use", "id": "c", "input": {"text": 1}}
    result, thought = {"type": "tool_result", "tool_use_id": "c"}, {"type": "thinking", "thinking": "hm"}
    first = [said([text("hi", **mark)]), said([thought, use], "assistant"), said([result | mark | {"content": "ok"}])]
    second = [said("hi"), said([use], "assistant"), said([result | {"content": [text("ok")]}]), said("So?")]
    assert follows(await demand_of(second, MESSAGES, system="b"), await demand_of(first, MESSAGES, system="a"))


async def test_responses_are_followed_from_a_plain_string_and_without_reasoning_items():
    hello, thought = said([text("hi", "input_text")], type="message"), {"type": "reasoning", "content": [text("hm")]}
    call = [{"type": "function_call", "call_id": "c"}, {"type": "function_call_output", "call_id": "c", "output": "ok"}]
    prompts = "hi", [hello, thought, *call], [hello, *call, said("So?")]
    first, second, third = [await demand_of(each, RESPONSES, instructions=str(each)) for each in prompts]
    assert follows(second, first) and follows(third, second)


async def test_a_shared_system_prompt_another_key_or_another_tool_call_is_another_conversation():
    rules = said("rule " * 5000, "system")
    first, other = [await demand_of([rules, said(question)]) for question in "ab"]
    assert (len(first.history), set(first.history) & set(other.history)) == (1, set())
    assert not follows(await demand_of([rules, said("a"), said("b")], secret="other key"), first)
    one, two = [await demand_of([said("a"), said("ok", "tool", tool_call_id=call)]) for call in "12"]
    assert one.history[-1] != two.history[-1]


async def test_only_the_last_boundaries_are_kept():
    earlier, later = [await demand_of([said(str(turn)) for turn in range(turns)]) for turns in (1000, 1002)]
    assert (len(later.history), later.history[-3]) == (history.MAX_BOUNDARIES, earlier.history[-1])


@pytest.mark.parametrize(
    "prompt",
    [
        list,
        lambda: [1],
        lambda: [said(5)],
        lambda: [said([text({})])],
        lambda: [said("a" * history.MAX_BYTES)],
        lambda: [said([{}] * history.MAX_BRACES)],
    ],
)
async def test_a_malformed_or_huge_prompt_has_no_history(prompt):
    assert not (await demand_of(prompt())).history


async def test_tools_and_a_forced_length_are_noted():
    offers = [], None, [{}]
    assert [(await demand_of([], tools=each)).has_tools for each in offers] == [False, False, True]
    for fields, least in [
        ({"max_tokens": 9, "ignore_eos": False}, 0),
        ({"max_tokens": 9, "min_tokens": 5}, 5),
        ({"max_completion_tokens": 9, "min_tokens": 5, "ignore_eos": True}, 9),
        ({"ignore_eos": "True"}, 10**9),
    ]:
        assert (await demand_of([], **fields)).min_tokens == least


def test_an_id_comes_from_the_most_specific_header_and_is_bounded():
    session = (b"x-claude-code-session-id", b"s")
    assert conversation_id([(b"host", b"h"), (b"thread-id", b"")]) is None
    assert [conversation_id([session, *more]) for more in ([], [(b"x-claude-code-agent-id", b"a")])] == ["s", "s/a"]
    assert conversation_id([(b"session-id", b"s"), (b"thread-id", b"t")]) == "t"
    assert {conversation_id([(name, b"\xff")]) for name in (b"session-id", b"session_id", b"x-session-id")} == {"ÿ"}
    long_ids = {conversation_id([(b"thread-id", b"a" * 9000 + end)]) for end in (b"1", b"2")}
    assert [len(each) <= history.MAX_ID_BYTES for each in long_ids] == [True, True]


def test_a_browser_may_send_the_id_headers():
    names = b"session-id,session_id,thread-id,x-claude-code-agent-id,x-claude-code-session-id,x-session-id"
    scope = {"method": "OPTIONS", "headers": [(b"origin", b"o"), (b"access-control-request-headers", names)]}
    assert (b"access-control-allow-headers", names) in cors.headers_for(scope, ["o"])
