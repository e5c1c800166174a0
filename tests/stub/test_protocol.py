"""Sends requests straight to the stub engine, and compares its responses with captures from vLLM."""

import asyncio
import json
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pool.engines.stub import text
from tests.wire import Message, capture, events_of, post, until

TOOLS = ["--enable-auto-tool-choice"]
HELLO = [{"role": "user", "content": "Hello"}]


def outline(value):
    """Returns a JSON value's keys and types, without null fields and the fields that vLLM's flags add."""
    if isinstance(value, dict):
        optional = ("metrics", "created_cache_tokens")
        return {key: outline(each) for key, each in value.items() if each is not None and key not in optional}
    return [outline(each) for each in value] if isinstance(value, list) else type(value)


def events_by_choice(body):
    """Returns a stream's events sorted by choice, because their interleaving depends on timing."""
    events = events_of(body)
    return sorted(events, key=lambda it: it["choices"][0]["index"] if "'choices': [{" in str(it) else len(events))


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("chat_nonstream", "smol"),
        ("chat_stream_include_usage", "smol"),
        ("chat_stream_continuous_usage", "smol"),
        ("chat_stream_n2", "smol"),
        ("completions_nonstream", "smol"),
        ("completions_stream", "smol"),
        ("rerank_v1", "rerank"),
        ("error_bad_json_schema_stream", "smol"),
        ("error_context_too_long_stream", "smol"),
        ("error_chat_on_embedding_model", "embed"),
        ("error_stream_options_without_stream", "smol"),
        ("error_tools_without_parser", "smol"),
        ("error_unknown_model", "smol"),
        ("error_bad_cache_salt", "smol"),
        ("error_messages_unknown_model", "smol"),
        ("error_responses_previous_id", "smol"),
        ("messages_count_tokens", "smol"),
        ("messages_nonstream", "smol"),
        ("messages_stream", "smol"),
        ("responses_nonstream", "smol"),
        ("responses_stream", "smol"),
    ],
)
async def test_it_answers_a_captured_request_in_the_captured_form(stub, name, model):
    ask = await stub(*([] if model == "smol" else ["--runner", "pooling"]), name=model)
    ours, theirs = await ask(capture(name, "request")), await Message.parse(capture(name))
    kinds = [each.headers["content-type"].partition(";")[0] for each in (ours, theirs)]
    assert (ours.status, kinds[0]) == (theirs.status, kinds[1])
    read = events_by_choice if kinds[0] == "text/event-stream" else json.loads
    assert outline(read(ours.body)) == outline(read(theirs.body))


async def test_it_says_that_it_is_a_stub_and_a_seed_changes_the_rest(stub):
    ask = await stub()
    answers = [(await ask({"messages": HELLO, "seed": seed})).json for seed in (1, 1, 2)]
    first, again, other = (answer["choices"][0]["message"]["content"] for answer in answers)
    assert first == again != other
    assert first.startswith("This is a stub answer")
    assert answers[0]["system_fingerprint"] == "gpu-pool-stub"


def test_it_answers_the_same_in_another_process():
    code = "from pool.engines.stub.text import *; print(sentence(seeded(['a'])), embedding('a b', 8))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed == f"{text.sentence(text.seeded(['a']))} {text.embedding('a b', 8)}\n"


async def test_length_follows_stop_min_tokens_and_ignore_eos(stub):
    ask = await stub()
    (stopped,) = (await ask({"messages": HELLO, "stop": [" answer"]})).json["choices"]
    assert (stopped["message"]["content"], stopped["finish_reason"]) == ("This is a stub", "stop")
    for fields in ({"ignore_eos": True}, {"min_tokens": 90}):
        assert (await ask({"messages": HELLO, "max_tokens": 90, **fields})).json["usage"]["completion_tokens"] == 90


async def test_a_reasoning_model_thinks_first(stub):
    ask = await stub("--reasoning-parser", "any")
    deltas = [
        each["choices"][0]["delta"] for each in events_of((await ask({"messages": HELLO, "stream": True})).body)[:-1]
    ]
    assert "reasoning" in deltas[1]
    message = (await ask({"messages": HELLO})).json["choices"][0]["message"]
    for field in ("reasoning", "content"):
        assert message[field] == "".join(each.get(field, "") for each in deltas)


async def test_it_calls_the_tool_that_was_spoken_of_and_answers_its_result_with_text(stub):
    ask = await stub(*TOOLS)
    schema = {
        "properties": {"unit": {"$ref": "#/$defs/unit"}, "days": {"type": "integer", "minimum": 2}, "note": {}},
        "required": ["unit", "days"],
        "$defs": {"unit": {"enum": ["C", "F"]}},
    }
    tools = [{"function": {"name": "get_time"}}, {"function": {"name": "get_weather", "parameters": schema}}]
    messages = [{"role": "user", "content": "How is the weather?"}]
    (choice,) = (await ask({"messages": messages, "tools": tools})).json["choices"]
    function = choice["message"]["tool_calls"][0]["function"]
    assert (choice["finish_reason"], function["name"]) == ("tool_calls", "get_weather")
    assert json.loads(function["arguments"]) == {"unit": "C", "days": 2}
    messages += [choice["message"], {"role": "tool", "content": "fine"}]
    assert (await ask({"messages": messages, "tools": tools})).json["choices"][0]["finish_reason"] == "stop"


async def test_a_queued_stream_gets_its_200_at_once_a_full_queue_503_and_a_departure_aborts(stub):
    ask = await stub("--max-num-seqs", "1", "--max-num-queued-reqs", "2")
    endless = post({"messages": HELLO, "stream": True, "ignore_eos": True})
    streams = [await ask.send(endless) for _ in range(2)]
    assert [response.status for response, _ in streams] == [200, 200]
    assert (await ask({"messages": HELLO})).status == 503

    scrape = (await ask(b"GET /metrics HTTP/1.1\r\nhost: x\r\n\r\n")).body.decode()
    values = {each.name: each.value for family in text_string_to_metric_families(scrape) for each in family.samples}
    assert (values["vllm:num_requests_running"], values["vllm:num_requests_waiting"]) == (1, 1)
    assert values["vllm:kv_cache_usage_perc"] > 0

    for _, writer in streams:
        writer.close()
    await until(lambda: not ask.scheduler.busy)
    assert ask.scheduler.cache.free == ask.scheduler.cache.capacity
    scrape = (await ask(b"GET /metrics HTTP/1.1\r\nhost: x\r\n\r\n")).body.decode()
    assert 'vllm:e2e_request_latency_seconds_count{engine="0",model_name="smol"} 0.0' in scrape


@pytest.mark.parametrize("name", ["tokenize_chat", "tokenize_prompt"])
@pytest.mark.parametrize("flags", [[], ["--runner", "pooling"]])
async def test_any_model_tokenizes(stub, name, flags):
    ours, theirs = (await (await stub(*flags))(capture(name, "request"))).json, await Message.parse(capture(name))
    assert ours.keys() == theirs.json.keys()
    assert (ours["count"], ours["max_model_len"]) == (len(ours["tokens"]), 4096)
    assert {type(each) for each in ours["tokens"]} == {int}


async def test_counts_agree_with_usage_and_go_beyond_the_context(stub):
    ask = await stub()
    used = (await ask({"messages": HELLO})).json["usage"]["prompt_tokens"]
    for path, field in (("/tokenize", "count"), ("/v1/messages/count_tokens", "input_tokens")):
        assert (await ask(post({"messages": HELLO}, path))).json[field] == used
        assert (await ask(post({"messages": [{"role": "user", "content": " a" * 5000}]}, path))).json[field] > 5000


async def test_queued_responses_are_announced_at_once_and_messages_only_with_a_token(stub):
    ask = await stub("--max-num-seqs", "1")
    _, hog = await ask.send(post({"messages": HELLO, "stream": True, "ignore_eos": True}))
    message, _ = await ask.send(post({"messages": HELLO, "stream": True, "max_tokens": 1}, "/v1/messages"))
    started = asyncio.create_task(message.read_chunk())
    response, _ = await ask.send(post({"input": "Hello", "stream": True}, "/v1/responses"))
    announced = [each["type"] for each in events_of(await response.read_chunk())]
    assert announced == ["response.created", "response.in_progress"]
    assert (len(ask.scheduler.waiting), started.done()) == (2, False)
    hog.close()
    assert (await started).startswith(b"event: message_start\n")
    assert (await response.read_chunk()).startswith(b"event: response.output_item.added\n")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": []}),
        ("/v1/responses", {"input": [{"content": "no role"}]}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": 3}]}),
        ("/v1/responses", {"input": "a", "tools": [{"type": "function"}]}),
        ("/v1/responses", {"input": "a", "text": {"format": "json"}}),
        ("/v1/responses", {"input": " a" * 5000}),
        ("/v1/messages", {"messages": HELLO}),
        ("/v1/messages", {"messages": [{"role": "user", "content": []}], "max_tokens": 1}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "tool_choice": {"type": "any"}}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1, "output_config": {"format": {"schema": 3}}}),
        ("/tokenize", {}),
    ],
)
async def test_a_bad_request_gets_400_in_the_shape_of_its_api(stub, path, body):
    response = await (await stub())(post(body, path))
    assert (response.status, response.error["type"]) == (400, "BadRequestError")
    assert ("type" in response.json) == (path == "/v1/messages")
