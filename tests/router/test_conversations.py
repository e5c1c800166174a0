"""Conversations, slices and misses, as a caller and the operator see them over HTTP."""

import json

import pytest
from msgspec.structs import replace

from router.protocol import Capacity, ModelSpec, Outcome, Price
from tests.router.conftest import bearer, chat, key
from tests.wire import ANSWER, delta, event, post, until, whole

BUSY = chat("word " * 5000, stream=True)
LONG = "long " * 40_000
ASKED, ANSWERED = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
NEXT = [ASKED, ANSWERED, {"role": "user", "content": "More"}]


@pytest.fixture
async def rig(rig):
    rig.sliced = replace(rig.a, id="sliced", capacity=Capacity(step_tokens=1024))
    await rig.serve(ModelSpec("m", replicas=(rig.sliced,), price=Price(10**9, 0, 10**9)), ttft_s=2)
    return rig


def counted(prompt_tokens, cached_tokens):
    details = {"prompt_tokens_details": {"cached_tokens": cached_tokens}}
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": 1, **details})


@pytest.mark.parametrize(
    ("path", "first", "second", "headers"),
    [
        ("/v1/chat/completions", {"messages": [ASKED]}, {"messages": NEXT}, ""),
        ("/v1/messages", {"messages": [ASKED]}, {"messages": NEXT}, ""),
        ("/v1/responses", {"input": "Hi"}, {"input": NEXT}, ""),
        ("/v1/completions", {"prompt": "Hi"}, {"prompt": "Other"}, "x-session-id: 1\r\n"),
    ],
)
async def test_a_later_turn_is_served_while_a_newcomer_is_refused(rig, path, first, second, headers):
    await rig.relay({"model": "m", **first}, whole(ANSWER), path=path, headers=headers)
    busy, _ = await rig.send(BUSY)
    newcomer = await rig.connect(post(chat("other " * 5000)))
    turn = await rig.connect(post({"model": "m", **second}, path=path, headers=headers))
    await until(lambda: rig.admission.waiting + rig.calls.qsize() == 2)
    await rig.advance(1.9)
    assert (await newcomer.response()).status == 429
    (await rig.call()).send(whole(ANSWER))
    assert (await turn.response()).status == 200
    busy.leave()
    one, _, two, _ = await rig.records(4)
    assert (two.conversation, two.turn, two.protected, one.protected) == (one.conversation, 2, True, False)


async def test_a_conversation_stays_on_the_fallback_model_that_began_it(rig):
    spare = ModelSpec("spare", replicas=(rig.b,))
    await rig.serve(ModelSpec("m", fallbacks=("spare",)), spare, ttft_s=2)
    await rig.relay({"model": "m", "messages": [ASKED]}, whole(ANSWER))
    await rig.serve(ModelSpec("m", replicas=(rig.a,), fallbacks=("spare",)), spare, ttft_s=2)
    answers = [await rig.relay(body, whole(ANSWER)) for body in ({"model": "m", "messages": NEXT}, chat("new"))]
    assert [answer.headers["x-pool-model"] for answer in answers] == ["spare", "m"]


@pytest.mark.parametrize(("status", "heard"), [(400, (400, "spare")), (429, (503, "m"))])
async def test_a_conversations_fallback_is_tried_once_and_its_rejection_reaches_the_caller(rig, status, heard):
    await rig.serve(ModelSpec("m", fallbacks=("spare",)), ModelSpec("spare", replicas=(rig.b,)), ttft_s=2)
    await rig.relay({"model": "m", "messages": [ASKED]}, whole(ANSWER))
    answer = await rig.relay({"model": "m", "messages": NEXT}, whole(b"{}", status=status))
    _, record = await rig.records(2)
    assert (answer.status, record.model) == heard and rig.calls.empty()


@pytest.mark.parametrize(("turns", "headers"), [(2, ""), (1, "x-session-id: 1\r\n")])
async def test_a_run_stays_on_its_fallback_when_another_run_begins_with_the_same_message(rig, turns, headers):
    spare, messages = ModelSpec("spare", replicas=(rig.b,)), [ASKED]
    await rig.serve(ModelSpec("m", fallbacks=("spare",)), spare, ttft_s=2)
    for _ in range(turns):
        await rig.relay({"model": "m", "messages": messages}, whole(ANSWER), headers=headers)
        messages = [*messages, *NEXT[1:]]
    await rig.serve(ModelSpec("m", replicas=(rig.a,), fallbacks=("spare",)), spare, ttft_s=2)
    other = await rig.relay({"model": "m", "messages": [ASKED]}, whole(ANSWER))
    own = await rig.relay({"model": "m", "messages": messages}, whole(ANSWER), headers=headers)
    assert (other.headers["x-pool-model"], own.headers["x-pool-model"]) == ("m", "spare")


async def test_screenshots_do_not_end_the_protection_of_a_run(rig):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 3_000_000}}
    shown = {"role": "user", "content": [image, {"type": "text", "text": "Look"}]}
    for messages in ([shown], [shown, ANSWERED, shown]):
        await rig.relay({"model": "m", "messages": messages}, whole(ANSWER))
    assert [record.turn for record in await rig.records(2)] == [1, 2]


async def test_a_slice_gives_way_to_a_short_prompt_and_is_not_billed_as_a_cache_hit(rig):
    body = chat(LONG, stream=True, n=2, max_completion_tokens=50, stream_options={"include_usage": True})
    client, first = await rig.send(body)
    assert {name: first.request.json.get(name) for name in ("max_tokens", "max_completion_tokens", "n")} == {
        "max_tokens": 1,
        "max_completion_tokens": None,
        "n": None,
    }
    assert (await rig.report()).replicas["sliced"].in_flight == 1  # a drain must wait for it
    assert (await rig.relay(chat(), whole(ANSWER))).status == 200
    assert await first.is_closed()
    await rig.advance(2)
    second = await rig.call()
    second.begin()
    second.finish(delta(content="x"), counted(40_000, 20_000))
    real = await rig.call()
    assert (real.request.json["n"], real.request.json["max_completion_tokens"]) == (2, 50)
    real.begin()
    real.finish(delta(content="x"), counted(40_000, 39_984))
    assert b'"cached_tokens":0' in (await client.response()).body
    _, record = await rig.records(2)
    assert (record.slices, record.usage.cached_tokens, record.flex) == (2, 0, True)


async def test_a_client_that_leaves_between_slices_pays_for_what_they_have_cached(rig):
    client, first = await rig.send(chat(LONG))
    await rig.advance(1)
    assert (await rig.relay(chat(), whole(ANSWER))).status == 200
    assert await first.is_closed()
    client.leave()
    _, record = await rig.records(2)
    assert (record.outcome, record.usage.estimated, record.usage.completion_tokens) == ("abandoned", True, 0)
    assert 0 < record.usage.prompt_tokens == record.cost_nano / 1000 < 40_000


async def test_a_slice_that_the_engine_rejects_leaves_the_error_to_the_real_request(rig):
    client, call = await rig.send(chat(LONG))
    for message in ("slice", "real"):
        call.send(whole(json.dumps({"error": {"message": message}}).encode(), 400))
        call = await rig.call() if message == "slice" else None
    assert (await client.response()).error["message"] == "real"
    await rig.records()


async def test_a_slice_ends_with_its_client_and_is_retried_if_its_replica_dies(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.sliced, replace(rig.b, capacity=rig.sliced.capacity))), ttft_s=2)
    client, lost = await rig.send(chat(LONG))
    lost.leave()
    retry = await rig.call()
    assert retry.engine != lost.engine
    client.leave()
    assert await retry.is_closed()
    await rig.records()


async def test_a_prompt_that_is_abandoned_during_its_slices_counts_against_the_quota(rig):
    await rig.allow(key("fickle", tpm=50_000))
    client, _ = await rig.send(chat(LONG), headers=bearer("fickle"))
    client.leave()
    await rig.records()
    assert (await rig.ask(chat(LONG), headers=bearer("fickle"))).error["code"] == "rate_limit_exceeded"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("waited_s", "in_time"), [(1, None), (5, False)])
async def test_a_client_that_gives_up_after_the_target_is_a_miss(rig, stream, waited_s, in_time):
    client, _ = await rig.send(chat(stream=stream))
    await rig.advance(waited_s)
    client.leave()
    (record,) = await rig.records()
    assert (record.outcome, record.in_time, record.never_started) == (Outcome.ABANDONED, in_time, in_time is False)


async def test_a_stream_that_is_abandoned_behind_the_pace_is_a_miss(rig):
    client, _, _ = await rig.streaming()
    await rig.advance(0.4)
    rig.now += 5
    client.leave()
    (record,) = await rig.records()
    assert (record.in_time, record.on_pace) == (True, False)


async def test_an_abandoned_unstreamed_answer_counts_against_quota_and_budget(rig):
    await rig.allow(key("hog", tpm=1000, budget_nano=10**12))
    client, _ = await rig.send(chat(n=128, ignore_eos=True, max_tokens=100_000), headers=bearer("hog"))
    for _ in range(45):
        await rig.advance(1)
    client.leave()
    (record,) = await rig.records()
    assert record.usage.estimated and record.usage.completion_tokens > 128 * 300 and record.cost_nano > 0
    await rig.advance(600)
    assert (await rig.ask(chat(), headers=bearer("hog"))).error["code"] == "rate_limit_exceeded"
