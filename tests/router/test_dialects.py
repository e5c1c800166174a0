"""The Responses and Messages APIs and token counting, tested with bytes captured from real vLLM."""

import json
import re

import pytest
from msgspec.structs import replace

from router.admission import controller
from router.answers.answer import Presentation, cap_cached
from router.answers.stream import StreamedAnswer
from router.answers.whole import WholeAnswer
from router.dialects.chat import CHAT
from router.dialects.messages import MESSAGES
from router.dialects.requests import BY_PATH
from router.dialects.responses import RESPONSES
from router.memory import Budget, Claim
from router.protocol import ModelSpec, Usage
from tests.router.conftest import chat
from tests.wire import ANSWER, END, STREAM_HEAD, Message, as_relayed, capture, chunk, events_of, whole

BODIES = {"responses": {"model": "m", "input": "Hi"}, "messages": chat(max_tokens=9)}


async def events_in(name):
    return [each + b"\n\n" for each in (await Message.parse(capture(name))).body.split(b"\n\n")[:-1]]


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("messages_stream", 2), ("messages_nonstream", 4), ("responses_stream", 3), ("responses_nonstream", 3)],
)
async def test_answers_arrive_byte_for_byte_and_are_counted(rig, name, tokens):
    api, mode = name.split("_")
    client, call = await rig.send(BODIES[api] | {"stream": mode == "stream"}, path=f"/v1/{api}")
    assert (call.request.start.split()[1], "stream_options" in call.request.json) == (f"/v1/{api}", False)
    call.send(capture(name))
    assert (await client.response()).body == await as_relayed(capture(name))
    assert [(each.outcome, each.usage) for each in await rig.records()] == [("completed", Usage(33, 0, tokens))]


@pytest.mark.parametrize(("name", "dialect", "first"), [("messages", MESSAGES, 2), ("responses", RESPONSES, 4)])
async def test_the_opening_events_are_no_token_and_a_stream_that_is_left_is_estimated(name, dialect, first):
    answer, events = StreamedAnswer(Presentation(dialect)), await events_in(f"{name}_stream")
    passed = [answer.feed(each, last=False) for each in events[: first + 2]]
    assert passed[: first + 1] == [b""] * first + [b"".join(events[: first + 1])]
    assert answer.usage(33) == Usage(33, 0, 2, estimated=True)


async def test_a_messages_stream_that_is_left_is_billed_for_its_chunks_and_not_by_its_opening():
    answer, (opening, block, token, *_) = StreamedAnswer(Presentation(MESSAGES)), await events_in("messages_stream")
    answer.feed(opening.replace(b'"output_tokens":0', b'"output_tokens":1') + block + token * 200, last=False)
    assert answer.usage(0) == Usage(33, 0, 200, estimated=True)


async def read_whole(presentation, api, body):
    answer = WholeAnswer(presentation, BY_PATH[f"/v1/{api}".replace("chat", "chat/completions")], Claim(Budget()))
    answer.feed(body, last=True)
    seen, answer.whole = b"".join(await answer.checked()), True
    return answer, seen


async def test_anthropics_prompt_is_the_sum_of_three_figures_and_a_tools_input_is_not_usage():
    counts = {"input_tokens": 5, "output_tokens": 4, "cache_creation_input_tokens": 16, "cache_read_input_tokens": 64}
    forged = [{"type": "tool_use", "input": {"usage": {"cache_read_input_tokens": 999}}}]
    for told, expected in [(counts, Usage(85, 64, 4)), ({"input_tokens": 5, "output_tokens": 4}, Usage(5, 0, 4))]:
        answer, _ = await read_whole(
            Presentation(MESSAGES), "messages", json.dumps({"content": forged, "usage": told}).encode()
        )
        assert answer.usage(0) == expected


async def test_a_broken_responses_stream_ends_with_an_error_and_a_terminal_event(rig):
    events = (await events_in("responses_stream"))[:6]
    client, call = await rig.send(BODIES["responses"] | {"stream": True}, path="/v1/responses")
    call.send(STREAM_HEAD + b"".join(map(chunk, events)) + END)
    opening, *_, error, failed = events_of((await client.response()).body)
    assert (error["type"], error["error"]["code"], error["sequence_number"]) == ("error", "engine_failed", 6)
    assert (failed["type"], failed["response"]["id"]) == ("response.failed", opening["response"]["id"])


async def test_a_broken_messages_stream_ends_with_one_error_event(rig):
    cut = STREAM_HEAD + b"".join(map(chunk, (await events_in("messages_stream"))[:3])) + END
    for sent in (cut, capture("engine_sigkill_messages_stream")):
        body = (await rig.relay(BODIES["messages"] | {"stream": True}, sent, path="/v1/messages")).body
        assert (body.count(b"event: error\n"), events_of(body)[-1]["type"]) == (1, "error")
    assert [each.outcome for each in await rig.records(2)] == ["failed"] * 2


async def test_errors_have_anthropics_shape_on_its_routes(rig):
    errors = [
        await rig.ask(chat(model="x"), path="/v1/messages?beta=true"),
        await rig.ask(b"{", path="/v1/messages/count_tokens"),
        await rig.get("/v1/messages"),
        await rig.relay(chat(), capture("error_queue_full_messages_stream"), path="/v1/messages"),
        await rig.relay(chat(), capture("error_messages_unknown_model"), path="/v1/messages"),
    ]
    assert {each.json["type"] for each in errors} == {"error"}
    kinds = "not_found_error", "invalid_request_error", "invalid_request_error", "rate_limit_error", "not_found_error"
    assert [(each.status, each.error["type"]) for each in errors] == list(
        zip((404, 400, 405, 429, 404), kinds, strict=True)
    )


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
async def test_claude_codes_nonce_and_moving_cache_marks_do_not_hide_its_prefix(separators):
    async def blocks(turns):
        texts = [{"type": "text", "text": f"turn {turn} " * 300} for turn in range(turns)]
        texts[-1]["cache_control"] = {"type": "ephemeral", "ttl": "1h"}
        texts[0] = {"cache_control": {"type": "ephemeral"}, **texts[0]} if turns == 2 else texts[0]
        system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={turns}a;"}, {"text": "rule " * 500}]
        body = {"model": "m", "system": system, "messages": [{"role": "user", "content": [it]} for it in texts]}
        return (
            await BY_PATH["/v1/messages"].parse(bytearray(json.dumps(body, separators=separators).encode()))
        ).demand.blocks

    earlier, later = await blocks(2), await blocks(3)
    assert len(earlier) > 10 and later[: len(earlier)] == earlier


async def test_a_conversation_in_responses_is_one_prompt_after_its_instructions():
    body = {"model": "m", "instructions": "rule " * 500, "input": [{"role": "user", "content": "a"}] * 3}
    demand = (
        await BY_PATH["/v1/responses"].parse(bytearray(json.dumps(body | {"max_output_tokens": 7}).encode()))
    ).demand
    assert (demand.streams, len(demand.blocks), demand.max_tokens) == (1, 5, 7)


async def test_counting_tokens_is_free_bounded_and_teaches_admission_nothing(rig, monkeypatch):
    monkeypatch.setattr(controller, "MAX_UNMETERED", 2)
    client, call = await rig.send({"model": "m", "prompt": "Hi"}, path="/tokenize")
    assert ((await rig.report()).replicas["a"].in_flight, rig.admission.fleet.candidates["a"].replica.in_flight) == (
        1,
        0,
    )
    assert (await rig.ask(chat(), path="/v1/messages/count_tokens")).status == 429
    call.send(capture("tokenize_prompt"))
    assert (await client.response()).json["count"] == 2
    assert [(each.outcome, each.usage) for each in await rig.records(2)] == [("refused", None), ("completed", None)]


async def test_an_engine_whose_core_has_died_is_left_for_another(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    client, first = await rig.send(chat())
    first.send(whole(b'{"error": {"message": "EngineCore encountered an issue", "code": 500}}', 500))
    (second := await rig.call()).send(whole(ANSWER))
    assert ((await client.response()).status, second.engine != first.engine) == (200, True)


DATA = "QUJD" * 75_000
SOURCE = {"type": "base64", "media_type": "image/png", "data": DATA}


async def text_of(api, *parts, **options):
    body = {"model": "m", "input" if api == "responses" else "messages": [{"role": "user", "content": parts}]}
    return (await BY_PATH[f"/v1/{api}"].parse(bytearray(json.dumps(body, **options).encode()))).demand.text


@pytest.mark.parametrize("options", [{"separators": (",", ":")}, {"sort_keys": True, "indent": 1}])
@pytest.mark.parametrize(
    ("api", "part"),
    [
        ("messages", {"type": "image", "source": SOURCE}),
        ("messages", {"type": "image", "source": SOURCE | {"data": "QUJD"}}),
        ("messages", {"type": "document", "source": SOURCE | {"media_type": "application/pdf"}}),
        ("messages", {"type": "tool_result", "content": [{"type": "image", "source": SOURCE}]}),
        ("messages", {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}),
        ("responses", {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}"}),
        ("responses", {"type": "input_image", "image_url": "https://example.com/a.png"}),
        ("responses", {"type": "input_file", "filename": "a.pdf", "file_data": DATA}),
        ("chat/completions", {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{DATA}"}}),
        ("chat/completions", {"type": "input_audio", "input_audio": {"format": "wav", "data": DATA}}),
        ("chat/completions", {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{DATA}"}}),
        ("chat/completions", {"type": "image_url", "image_url": {"url": "https://example.com/a", "detail": "low"}}),
        ("chat/completions", {"type": "image_embeds", "image_embeds": DATA}),
    ],
)
async def test_a_medium_counts_once_in_every_dialect_and_key_order(api, part, options):
    text = await text_of(api, part, {"type": "text", "text": "a" * 1000}, part, **options)
    assert (text.media, 1000 < text.letters < 1200) == (2, True)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_use", "name": "input_audio", "input": {"data": DATA}},
        {"type": "tool_use", "input": {"source": SOURCE}},
        {"type": "tool_use", "input": {"url": f"data:image/png;base64,{DATA}"}},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": DATA}},
        {"type": "tool_use", "input": {"data": DATA, "rows": [""] * 200_000}},
    ],
)
async def test_text_in_a_field_that_is_named_like_a_medium_is_text(part):
    text = await text_of("messages", part)
    assert (text.media, text.letters > len(DATA)) == (0, True)


async def with_cache_hit(name):
    """Returns a captured answer, changed to have 32 of its 33 prompt tokens cached."""
    body = (await Message.parse(capture(name))).body.replace(b'"cached_tokens":0', b'"cached_tokens":32')
    uncached = b'"input_tokens":1,"output_tokens":\\1,"cache_creation_input_tokens":0,"cache_read_input_tokens":32'
    return re.sub(rb'"input_tokens":33,"output_tokens":(\d),"cache_creation[^}]*', uncached, body)


@pytest.mark.parametrize(("share", "cached"), [(0, 0), (0.25, 8), (1, 32), (None, 32)])
@pytest.mark.parametrize("mode", ["stream", "nonstream"])
@pytest.mark.parametrize(("api", "dialect"), [("chat", CHAT), ("messages", MESSAGES), ("responses", RESPONSES)])
async def test_the_client_and_the_bill_see_only_the_share_that_was_cached_before(api, dialect, mode, share, cached):
    sent = await with_cache_hit(f"{api}_{mode}".replace("chat_stream", "chat_stream_include_usage"))
    presentation = Presentation(dialect, restate=None if share is None else cap_cached(share))
    if mode == "stream":
        answer = StreamedAnswer(presentation)
        seen = b"".join(answer.feed(sent[at : at + 50], at + 50 >= len(sent)) for at in range(0, len(sent), 50))
    else:
        answer, seen = await read_whole(presentation, api, sent)
    expected = sent.replace(b'tokens":32', b'tokens":%d' % cached)
    assert seen == expected.replace(b'"input_tokens":1,', b'"input_tokens":%d,' % (33 - cached))
    usage = answer.usage(0)
    assert (usage.prompt_tokens, usage.cached_tokens, answer.result().cached_tokens) == (33, cached, 32)


def test_an_estimate_is_capped_too():
    answer = StreamedAnswer(Presentation(MESSAGES, restate=cap_cached(0.5)))
    assert answer.usage(100, 96) == Usage(100, 50, 0, estimated=True)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
@pytest.mark.parametrize(
    "answer",
    [
        b'{"results":[{"index":0,"relevance_score":0.5,"document":{"text":"a"}}]}',
        b'[{"score":0.5,"document":"a","index":0}]',
    ],
    ids=["vLLM", "SGLang"],
)
async def test_rerank_has_one_form_for_all_of_coheres_clients_and_all_engines(rig, path, answer):
    await rig.serve(ModelSpec("m", "rerank", replicas=(rig.a,)))
    client, call = await rig.send({"model": "m", "query": "q", "documents": [{"text": "a"}, "b"]}, path=path)
    assert (call.request.start.split()[1], call.request.json["documents"]) == ("/v1/rerank", ["a", "b"])
    call.send(whole(answer))
    results = [{"index": 0, "relevance_score": 0.5, "document": {"text": "a"}}]
    assert (await client.response()).json == {"results": results, "meta": {}}


async def test_embeddings_as_raw_bytes_are_refused_by_name(rig):
    refused = await rig.ask({"model": "m", "input": "a", "encoding_format": "bytes"}, path="/v1/embeddings")
    assert (refused.status, refused.error["param"]) == (400, "encoding_format")


async def test_an_engine_is_spared_the_fields_that_it_rejects(rig):
    fussy = replace(rig.a, omitted_fields=("cache_salt",), takes_thinking_budget=False)
    await rig.serve(ModelSpec("m", replicas=(fussy,)))
    _, call = await rig.send(
        chat(cache_salt="a", thinking={"type": "enabled", "budget_tokens": 2000}), path="/v1/messages"
    )
    assert call.request.json == chat(model="served", thinking={"type": "adaptive"})


@pytest.mark.parametrize(("path", "sent"), [("/v1/messages", 4096), ("/v1/chat/completions", 128_000)])
async def test_only_messages_have_their_required_limit_cut_to_the_context(rig, path, sent):
    await rig.serve(ModelSpec("m", replicas=(replace(rig.a, context_length=4096),)))
    _, call = await rig.send(chat(max_tokens=128_000), path=path)
    assert call.request.json["max_tokens"] == sent
