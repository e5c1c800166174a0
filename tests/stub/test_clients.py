"""Tests the stub engine's Responses and Messages APIs with the official clients."""

import json

import pytest
from openai import AsyncOpenAI
from pydantic import BaseModel

from tests.running import anthropic_sdk

LONG = "Tell me of the weather. " * 20
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SMOL = {"model": "smol", "max_tokens": 200}


class Forecast(BaseModel):
    city: str
    highs: list[float]


@pytest.fixture
async def url(stub):
    return (await stub("--enable-auto-tool-choice", "--reasoning-parser", "any")).url


@pytest.fixture
async def openai(url):
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="any") as client:
        yield client


@pytest.fixture
async def anthropic(url):
    async with anthropic_sdk().AsyncAnthropic(base_url=url, api_key="any") as client:
        yield client


def user(content):
    return [{"role": "user", "content": content}]


async def test_a_streamed_response_adds_up_to_the_whole_one(openai):
    whole = await openai.responses.create(model="smol", input=LONG)
    async with openai.responses.stream(model="smol", input=LONG) as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(it.delta for it in events if it.type == "response.output_text.delta") == whole.output_text
    assert ([item.type for item in final.output], final.status) == (["reasoning", "message"], "completed")
    assert 0 < final.usage.output_tokens_details.reasoning_tokens < final.usage.output_tokens
    assert whole.usage.input_tokens_details.cached_tokens == 0 < final.usage.input_tokens_details.cached_tokens


async def test_responses_call_a_function_among_codexs_tools_and_answer_its_output(openai):
    tools = [{"type": "web_search"}, {"type": "custom", "name": "weather"}]
    tools.append({"type": "function", "name": "look", "parameters": SCHEMA})
    async with openai.responses.stream(model="smol", input=LONG, tools=tools) as stream:
        pieces = [event.delta async for event in stream if event.type == "response.function_call_arguments.delta"]
        (call,) = (await stream.get_final_response()).output
    assert (call.name, call.arguments, json.loads(call.arguments)) == ("look", "".join(pieces), {"city": "stub"})
    history = [*user(LONG), call, {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}]
    assert (await openai.responses.create(model="smol", input=history, tools=tools)).output_text.startswith("This is")


async def test_an_agent_that_must_call_a_tool_calls_its_own_tool_and_then_its_output_tool(openai):
    tools = [{"type": "function", "function": {"name": name}} for name in ("final_result", "get_weather")]
    messages, called = user(LONG), []
    for _ in range(2):
        answer = await openai.chat.completions.create(**SMOL, messages=messages, tools=tools, tool_choice="required")
        (call,) = (message := answer.choices[0].message).tool_calls
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
        called.append(call.function.name)
    assert called == ["get_weather", "final_result"]


async def test_a_streamed_message_adds_up_to_the_whole_one(anthropic):
    whole = await anthropic.messages.create(**SMOL, messages=user(LONG))
    async with anthropic.messages.stream(**SMOL, messages=user(LONG)) as stream:
        final = await stream.get_final_message()
    (thought, said), usage = final.content, final.usage
    assert (thought, said.text, final.stop_reason) == (whole.content[0], whole.content[1].text, "end_turn")
    assert usage.input_tokens + usage.cache_read_input_tokens == whole.usage.input_tokens > usage.input_tokens


async def test_messages_call_a_tool_and_answer_its_result(anthropic):
    asked = {**SMOL, "tools": [{"name": "look", "input_schema": SCHEMA}], "thinking": {"type": "disabled"}}
    async with anthropic.messages.stream(**asked, messages=user(LONG)) as stream:
        first = await stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input) == ("tool_use", "look", {"city": "stub"})
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "rain"}]}])
    history = [*user(LONG), {"role": "assistant", "content": [call]}, *result, {"role": "system", "content": "Go on."}]
    second = await anthropic.messages.create(**asked, messages=history, stop_sequences=[" stub"])
    assert (second.content[0].text, second.stop_reason, second.stop_sequence) == ("This is a", "stop_sequence", " stub")


async def test_all_apis_share_one_cache_which_a_salt_splits_and_claude_codes_nonce_does_not(openai, anthropic):
    await openai.chat.completions.create(model="smol", messages=[{"role": "system", "content": "Hi"}, *user(LONG)])
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1a2b", "Hi")]
    for salt, hits in ((None, True), ("a", False)):
        extra = {"extra_body": {"cache_salt": salt}}
        message = await anthropic.messages.create(**SMOL, system=system, messages=user(LONG), **extra)
        assert (message.usage.cache_read_input_tokens > 0) == hits
    for salt, hits in (("a", True), ("b", False)):
        extra = {"extra_body": {"cache_salt": salt}}
        response = await openai.responses.create(model="smol", instructions="Hi", input=LONG, **extra)
        assert (response.usage.input_tokens_details.cached_tokens > 0) == hits


async def test_the_parse_helpers_get_their_types(openai, anthropic):
    chat = await openai.chat.completions.parse(model="smol", messages=user("Hi"), response_format=Forecast)
    response = await openai.responses.parse(model="smol", input="Hi", text_format=Forecast)
    message = await anthropic.messages.parse(**SMOL, messages=user("Hi"), output_format=Forecast)
    expected = Forecast(city="stub", highs=[1])
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output == expected
