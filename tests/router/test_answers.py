"""What a client gets for each thing that an engine can send."""

import asyncio
import gzip
import json

import pytest

from router.answers import stream
from router.answers import whole as whole_answers
from router.answers.answer import Presentation
from router.answers.stream import StreamedAnswer
from router.protocol import Usage
from router.upstream.pump import Pump
from tests.router.conftest import chat
from tests.wire import (
    DONE,
    END,
    STREAM_HEAD,
    Message,
    as_relayed,
    capture,
    chunk,
    delta,
    event,
    events_of,
    until,
    usage,
    whole,
)

WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
ROLE = delta(role="assistant", content="")


async def relayed(rig, engine_sends, **fields):
    client, call = await rig.send(chat(**fields))
    call.send(engine_sends)
    return await client.response()


@pytest.mark.parametrize(
    "name", ["chat_stream_include_usage", "chat_stream_n2", "chat_stream_natural_stop", "completions_stream"]
)
async def test_vllms_streams_arrive_byte_for_byte(rig, name):
    response = await relayed(rig, capture(name), **WITH_USAGE)
    assert response.body == await as_relayed(capture(name))
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (await rig.records())[0].outcome == "completed"


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_a_stream_may_be_split_anywhere(newline):
    sent = (await Message.parse(capture("chat_stream_include_usage"))).body.replace(b"\n", newline)
    expected = b"".join(each + newline * 2 for each in sent.split(newline * 2)[:-1] if b'"usage"' not in each)
    splits = [[sent[:at], sent[at:]] for at in range(len(sent) + 1)] + [[bytes([byte]) for byte in sent]]
    for pieces in splits:
        answer = StreamedAnswer(Presentation(wants_usage=False))
        passed = [answer.feed(piece, last=False) for piece in pieces] + [answer.feed(b"", last=True)]
        assert b"".join(passed) == expected
        assert all(each.endswith(newline * 2) for each in passed if each)
        assert (answer.whole, answer.usage(0)) == (True, Usage(33, 0, 2))


async def test_an_engines_http_may_be_split_anywhere_too(rig):
    client, call = await rig.send(chat(**WITH_USAGE))
    sent = capture("chat_stream_include_usage")
    for at in range(0, len(sent), 7):
        call.send(sent[at : at + 7])
        await asyncio.sleep(0)
    assert (await client.response()).body == await as_relayed(sent)


async def test_an_event_may_be_megabytes(rig):
    large = delta(content="x" * 5_000_000)
    response = await relayed(rig, STREAM_HEAD + chunk(large + large + DONE) + END, stream=True)
    assert response.body == large + large + DONE


def test_an_endless_event_is_cut_off(monkeypatch):
    monkeypatch.setattr(stream, "MAX_EVENT_BYTES", 1000)
    (answer := StreamedAnswer(Presentation())).feed(b"data: " + b"x" * 1000, last=False)
    assert "an event of over" in str(answer.error)


async def test_streams_flow_without_epoll_too(rig, monkeypatch):
    monkeypatch.setattr(Pump, "available", False)
    _, call, response = await rig.streaming()
    call.finish(delta(content="second"))
    assert (await response.read_body()).body == delta(content="second") + DONE


async def test_usage_is_always_asked_for_and_shown_only_to_those_who_asked(rig):
    client, call = await rig.send(chat(stream=True))
    assert call.request.json["stream_options"] == {"include_usage": True}
    call.send(capture("chat_stream_include_usage"))
    assert b"usage" not in (await client.response()).body
    assert (await rig.records())[0].usage == Usage(33, 0, 2)


async def test_running_usage_reaches_a_client_that_asked_for_it(rig):
    options = {"include_usage": True, "continuous_usage_stats": True}
    client, call = await rig.send(chat(stream=True, stream_options=options))
    assert call.request.json["stream_options"] == options
    call.send(capture("chat_stream_continuous_usage"))
    assert [each["usage"]["completion_tokens"] for each in events_of((await client.response()).body)[:-1]] == [
        0,
        1,
        2,
        2,
    ]


async def test_a_model_that_writes_markers_does_not_fool_the_parser(rig):
    _, call, response = await rig.streaming()
    tricks = [delta(content=text) for text in ("[DONE]", "error", '"usage":{"prompt_tokens":9}', "data: [DONE]\n\n")]
    for trick in tricks:
        call.emit(trick)
        assert await response.read_chunk() == trick
    call.send(END)
    assert events_of((await response.read_body()).body)[0]["error"]["code"] == "engine_failed"
    assert [(each.outcome, each.usage) for each in await rig.records()] == [("failed", None)]


async def test_an_abandoned_stream_is_counted_for_what_it_got_as_an_estimate(rig):
    client, call, response = await rig.streaming(content="word " * 80)
    call.emit(delta(content="a") + delta(content="b"))
    await response.read_chunk()
    client.leave()
    (record,) = await rig.records()
    assert (record.outcome, record.usage.completion_tokens, record.usage.estimated) == ("abandoned", 3, True)
    assert 90 <= record.usage.prompt_tokens <= 135


async def test_a_client_that_hangs_up_at_done_was_served(rig):
    client, call, response = await rig.streaming()
    call.emit(usage(5, 1) + DONE)
    assert await response.read_chunk() == DONE
    client.leave()
    (record,) = await rig.records()
    assert (record.outcome, record.usage) == ("completed", Usage(5, 0, 1))


@pytest.mark.parametrize(
    "token", [{"content": "x"}, {"reasoning": "x"}, {"reasoning_content": "x"}, {"tool_calls": [{"index": 0}]}]
)
async def test_headers_wait_and_ttft_runs_until_a_real_token(rig, token):
    client, call = await rig.send(chat(stream=True))
    (exchange,) = rig.worker.state.exchanges
    call.begin(b": keep-alive\n\n", ROLE, delta(content=""))
    await until(lambda: exchange.status)
    await rig.advance(20)
    assert not any(each.response.started for each in rig.worker.listener.connections)
    call.finish(delta(**token))
    assert (await client.response()).body == ROLE + delta(content="") + delta(**token) + DONE
    assert (await rig.records())[0].ttft_s == 20


async def test_an_unstreamed_answer_is_unchanged_and_its_ttft_is_the_engines(rig):
    sent = capture("flags_per_request_metrics_nonstream")
    client, call = await rig.send(chat(stream_options={"include_usage": True}))
    assert not {"stream", "stream_options"} & set(call.request.json)
    await rig.advance(9)
    call.send(sent)
    assert (await client.response()).body == await as_relayed(sent)
    (record,) = await rig.records()
    assert (record.usage, record.ttft_s) == (Usage(33, 0, 2), pytest.approx(0.215))


async def test_a_large_answer_is_counted_and_renamed_and_its_size_is_limited(rig, monkeypatch):
    body = b'{"choices":[%b0],"model":"/srv/x","usage":{"prompt_tokens":12345,"completion_tokens":678}}' % (
        b"0," * 900_000
    )
    assert (await relayed(rig, whole(body))).body == body.replace(b"/srv/x", b"m")
    monkeypatch.setattr(whole_answers, "MAX_HELD_BYTES", 1 << 20)
    assert (await relayed(rig, whole(body))).status == 429
    monkeypatch.setattr(whole_answers, "MAX_ANSWER_BYTES", 1 << 19)
    assert "Ask for less" in (await relayed(rig, whole(body))).error["message"]
    assert [each.usage for each in await rig.records(3)] == [Usage(12345, 0, 678), None, None]


async def test_keep_alive_comments_fill_a_long_silence_between_whole_events(rig):
    _, call, response = await rig.streaming()
    second, third = delta(content="second"), delta(content="third")
    call.emit(second + third[:20])
    assert await response.read_chunk() == second
    for seconds in (1, 14, 1):
        await rig.advance(seconds)
    call.finish(third[20:])
    assert (await response.read_body()).body == b": keep-alive\n\n" + third + DONE


@pytest.mark.parametrize("name", ["error_bad_cache_salt", "error_unknown_model"])
async def test_the_engines_4xx_is_unchanged(rig, name):
    response, sent = await relayed(rig, capture(name), stream=True), await Message.parse(capture(name))
    assert (response.status, response.body) == (sent.status, sent.body)


async def test_an_error_inside_a_200_before_any_token_becomes_the_status(rig):
    response = await relayed(rig, capture("error_bad_json_schema_stream"), stream=True)
    assert (response.status, response.headers["content-type"]) == (400, "application/json")
    assert "invalid regex" in response.error["message"]


@pytest.mark.parametrize(
    ("status", "body", "expected", "retry_after"),
    [
        (503, b'{"error":{"message":"Loading model"}}', 503, "30"),
        (429, b"slow down", 429, "30"),
        (200, b"<html>Sign in</html>", 502, None),
        (700, b'{"error":{}}', 502, None),
    ],
)
async def test_an_odd_answer_keeps_its_meaning_and_its_retry_after(rig, status, body, expected, retry_after):
    response = await relayed(rig, whole(body, status).replace(b"\r\n", b"\r\nretry-after: 30\r\n", 1))
    assert (response.status, response.headers.get("retry-after")) == (expected, retry_after)
    assert "error" in response.json


async def test_the_engines_full_queue_is_a_429(rig):
    response = await relayed(rig, capture("error_queue_full"))
    assert (response.status, response.error["code"]) == (429, "overloaded")
    assert (response.headers["retry-after"], response.headers["retry-after-ms"]) == ("1", "1000")
    assert (await rig.records())[0].outcome == "refused"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (capture("error_chat_on_embedding_model"), 404),
        (whole(b"<html>Bad Gateway</html>", 502), 502),
        (whole(b"", 302), 502),
        (whole(b"\xff", 599), 599),
        (b"SSH-2.0-OpenSSH\r\n", 502),
    ],
)
async def test_whatever_else_an_engine_says_gets_the_apis_shape(rig, sent, status):
    response = await relayed(rig, sent)
    assert (response.status, set(response.json)) == (status, {"error"})


async def test_the_engines_own_error_event_passes_and_is_a_failure(rig):
    response = await relayed(rig, capture("engine_sigkill_chat_stream"), stream=True)
    assert [each["error"]["code"] for each in events_of(response.body) if "error" in str(each)] == [500]
    assert (await rig.records())[0].outcome == "failed"


@pytest.mark.parametrize("half_event", [b"", chunk(b'data: {"choi')])
@pytest.mark.parametrize("ending", [b"", END])
async def test_a_broken_stream_ends_in_an_error_event_and_never_looks_finished(rig, half_event, ending):
    _, call, response = await rig.streaming()
    call.send(half_event + ending)
    call.writer.close()
    (last,) = events_of((await response.read_body()).body)
    assert last["error"]["code"] == "engine_failed"
    assert (await rig.records())[0].outcome == "failed"


async def test_a_killed_api_server_breaks_its_stream_visibly(rig):
    client, call = await rig.send(chat(stream=True))
    call.send(capture("api_sigkill_chat_stream"))
    call.writer.close()
    *tokens, last = events_of((await client.response()).body)
    assert tokens and last["error"]["code"] == "engine_failed"


@pytest.mark.parametrize("padding", [0, 1_000_000])
@pytest.mark.parametrize("has_length", [True, False])
async def test_an_unstreamed_answer_that_is_cut_short_fails_and_is_free(rig, padding, has_length):
    body = b'{"choices":["%b"],"usage":{"prompt_tokens":5,"completion_tokens":1}}' % (b"x" * padding)
    client, call = await rig.send(chat())
    call.send((whole(body) if has_length else b"HTTP/1.1 200 OK\r\n\r\n" + body)[:-1])
    call.writer.close()
    assert (await client.response()).status == 502
    assert [(each.outcome, each.usage) for each in await rig.records()] == [("failed", None)]


async def test_an_engine_that_marks_the_end_by_closing_is_understood(rig):
    client, call = await rig.send(chat(stream=True))
    said = event(choices=[{"text": "x"}])
    call.send(b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + said + DONE[:-1])
    call.writer.close()
    assert (await client.response()).body == said + DONE


def compact(*events):
    return b"".join(events).replace(b", ", b",").replace(b": ", b":").replace(b"data:", b"data: ")


FINISH = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
ZEROS = {"prompt_tokens": 0, "completion_tokens": 0}


@pytest.mark.parametrize("style", [compact, lambda *events: b"".join(events)])
@pytest.mark.parametrize(
    "ending",
    [
        [usage(7, 2), FINISH, DONE],
        [FINISH, usage(7, 2)],  # some servers send no [DONE]
        [
            event(choices=[{"delta": {}, "finish_reason": "stop"}], usage={"prompt_tokens": 7, "completion_tokens": 2}),
            DONE,
        ],
        [event(choices=[{"delta": {}, "finish_reason": "stop"}], usage=ZEROS), usage(7, 2), DONE],
    ],
    ids=["usage first", "no end marker", "llama.cpp", "Ollama"],
)
async def test_usage_is_read_and_hidden_wherever_an_engine_puts_it(rig, style, ending):
    _, call, response = await rig.streaming()
    call.send(chunk(style(delta(content="b"), *ending)) + END)
    body = (await response.read_body()).body
    assert (b"usage" in body, b"stop" in body, body.endswith(DONE)) == (False, True, True)
    assert [(each.outcome, each.usage) for each in await rig.records()] == [("completed", Usage(7, 0, 2))]


@pytest.mark.parametrize(
    "error",
    [
        event(error={"message": "boom", "code": 500}),
        event(object="error", message="boom"),
        event(choices=[{"delta": {}, "finish_reason": "abort"}]),
        b"data: <html>\n\n",
    ],
)
async def test_an_error_is_seen_whatever_follows_it_in_the_same_read(rig, error):
    _, call, response = await rig.streaming()
    call.send(chunk(compact(delta(content="b"), error, delta(content="c"), FINISH, DONE)) + END)
    token, last = events_of((await response.read_body()).body)
    assert (token["choices"][0]["delta"], set(last)) == ({"content": "b"}, {"error"})
    assert [(each.outcome, each.usage) for each in await rig.records()] == [("failed", None)]


async def test_sglangs_flat_error_gets_the_apis_shape(rig):
    flat = {"object": "error", "message": "top_p is wrong", "type": "BadRequestError", "param": None, "code": 400}
    response = await relayed(rig, whole(json.dumps(flat).encode(), 400))
    assert (response.status, response.json) == (400, {"error": {name: flat[name] for name in list(flat)[1:]}})


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 4096 tokens. However, your prompt contains at least 5031 input tokens",
        "The input (5031 tokens) is longer than the model's context length (4096 tokens).",
        "request (5031 tokens) exceeds the available context size (4096 tokens), try increasing it",
    ],
    ids=["vLLM", "SGLang", "llama.cpp"],
)
@pytest.mark.parametrize("status", [400, 500])
async def test_a_prompt_over_the_context_gets_the_error_by_which_agents_compact(rig, message, status):
    sent = whole(json.dumps({"error": {"message": message, "type": "BadRequestError"}}).encode(), status)
    openai, anthropic = await rig.relay(chat(), sent), await rig.relay(chat(), sent, path="/v1/messages")
    assert (openai.status, openai.error["code"], openai.error["message"]) == (400, "context_length_exceeded", message)
    assert anthropic.error["type"] == openai.error["type"] == "invalid_request_error"
    assert anthropic.error["message"].startswith("prompt is too long: 5031 tokens > 4096 maximum")


@pytest.mark.parametrize(
    ("body", "kind"), [(b'{"choices":[]}', b"application/json"), (ROLE + FINISH + DONE, b"text/event-stream")]
)
async def test_a_gzip_answer_is_relayed_as_plain_text(rig, body, kind):
    sent = whole(gzip.compress(body)).replace(b"application/json", kind + b"\r\ncontent-encoding: gzip")
    assert (await relayed(rig, sent, stream=b"event" in kind)).body == body


async def test_every_event_names_the_model_as_callers_do(rig):
    token = compact(event(model="/srv/x", choices=[{"delta": {"content": "/srv/x"}, "finish_reason": None}]))
    response = await relayed(rig, STREAM_HEAD + chunk(token) + chunk(token * 3 + DONE) + END, stream=True)
    assert response.body == token.replace(b"/srv/x", b"m", 1) * 4 + DONE


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("succeeds", [True, False])
async def test_a_caller_can_ask_to_be_kept_alive_before_the_first_token(rig, streamed, succeeds):
    client, call = await rig.send(chat(stream=streamed), headers="x-pool-keep-alive-after: 30\r\n")
    filler, body = (b": keep-alive\n\n", delta(content="x") + DONE) if streamed else (b"\n", b'{"choices":[]}')
    for seconds in (29, 1, 15):
        await rig.advance(seconds)
    if not succeeds:
        call.send(whole(b'{"error":{"message":"no"}}', 400))
        body = (b"data: %b\n\n" if streamed else b"%b") % b'{"error":{"message":"no"}}'
    else:
        call.send(STREAM_HEAD + chunk(body) + END if streamed else whole(body))
    response = await client.response()
    assert (response.status, response.body) == (200, 2 * filler + body)
    assert (await rig.records())[0].outcome == ("completed" if succeeds else "invalid")
