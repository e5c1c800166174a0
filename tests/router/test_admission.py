"""Admission as a caller sees it over HTTP, and what the router reads from a request for admission."""

import json

import pytest
from msgspec.structs import replace

from router.admission.estimate.tokens import TokenCounter
from router.dialects.requests import BY_PATH
from router.protocol import Capacity, ModelSpec, Sla
from tests.router.conftest import chat
from tests.wire import ANSWER, delta, event, post, until, usage, whole

PROMPT = "word " * 5000


@pytest.fixture
async def rig(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2)
    return rig


async def waiting(rig, body):
    count = rig.admission.waiting
    client = await rig.connect(post(body))
    await until(lambda: rig.admission.waiting > count)
    return client


async def test_a_request_with_no_room_waits_a_moment_and_is_told_when_to_retry_and_of_flex(rig):
    await rig.send(chat(PROMPT, stream=True))
    client = await waiting(rig, chat("other " + PROMPT, stream=True))
    await rig.advance(1.9)
    refused = await client.response()
    assert (refused.status, refused.error["code"], refused.headers["retry-after-ms"]) == (429, "overloaded", "1000")
    assert '"service_tier": "flex"' in refused.error["message"]
    assert "x-pool-replica" not in refused.headers and rig.calls.empty()


async def test_a_request_that_lost_its_deadline_on_a_dead_replica_is_served_by_a_busy_one_and_counts_as_late(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)), ttft_s=2, tokens_per_s=0)
    _, running, _ = await rig.streaming()
    client, lost = await rig.send(chat("other", stream=True))
    assert lost.engine != running.engine
    await rig.advance(3)
    lost.leave()
    retry = await rig.call()
    retry.begin()
    retry.finish(delta(content="x"))
    assert (retry.engine, (await client.response()).status) == (running.engine, 200)
    running.finish()
    (record,) = (record for record in await rig.records(2) if record.lost_replica)
    assert (record.ttft_s, record.in_time, record.flex) == (3, False, False)


async def test_the_idle_time_after_a_short_stream_is_not_taken_for_a_slow_pace(rig):
    _, call, response = await rig.streaming()
    call.finish(delta(content="b"), delta(content="c"), usage(10, 3))
    await response.read_body()
    for _ in range(3):
        await rig.advance(1)
    assert not rig.admission.profile.tpot_unreachable


async def test_a_retry_keeps_its_new_deadline_on_a_fallback_model(rig):
    spare = ModelSpec("spare", replicas=(await rig.engine("c"),))
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b), fallbacks=("spare",)), spare, ttft_s=2, tokens_per_s=0)
    await rig.streaming(model="spare")
    client, lost = await rig.send(chat(stream=True))
    await rig.advance(3)
    await rig.send(chat(PROMPT, stream=True))
    lost.leave()
    await until(lambda: rig.admission.waiting)
    await rig.advance(1)
    retry = await rig.call()
    retry.begin(delta(content="x"))
    assert (await client.head()).headers["x-pool-model"] == "spare"


def with_one_slot(replica):
    return replace(replica, id=f"small-{replica.id}", capacity=Capacity(streams=1))


async def test_a_flex_request_waits_for_room_and_its_wait_is_in_its_ttft(rig):
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),)), ttft_s=2)
    _, call, first = await rig.streaming()
    second = await waiting(rig, chat(stream=True, service_tier="flex"))
    await rig.advance(50)
    call.finish()
    assert first.headers["x-pool-tier"] == "standard"
    call = await rig.call()
    assert "service_tier" not in call.request.json
    call.begin()
    call.finish(delta(content="x"))
    assert (await second.response()).headers["x-pool-tier"] == "flex"
    assert [(record.flex, record.ttft_s) for record in await rig.records(2)] == [(False, 0), (True, 50)]


async def test_a_flex_request_that_falls_back_waits_only_once(rig):
    spare = ModelSpec("spare", replicas=(with_one_slot(rig.b),))
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),), fallbacks=("spare",)), spare, ttft_s=2)
    await rig.streaming()
    await rig.streaming(model="spare")
    client = await waiting(rig, chat(service_tier="flex"))
    await rig.advance(121)
    assert (await client.response()).status == 429


@pytest.mark.parametrize(("ending", "status"), [("waits too long", 429), ("loses its replica", 503), ("leaves", None)])
async def test_a_waiting_flex_request_always_ends(rig, ending, status):
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),)), ttft_s=2)
    first, _, _ = await rig.streaming()
    client = await waiting(rig, chat(service_tier="flex"))
    if ending == "loses its replica":
        await rig.serve(ModelSpec("m"), ttft_s=2)
    if status:
        await rig.advance(121)
        assert (await client.response()).status == status
    client.leave()
    await until(lambda: not rig.admission.waiting)
    first.leave()
    await rig.records(2)
    assert rig.calls.empty()


async def test_a_long_prompt_can_be_refused_with_the_limit(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), refuse_long_prompts=True)
    client, call = await rig.send(chat(PROMPT, stream=True))
    await rig.advance(1)
    call.begin()
    call.finish(delta(content="x"), usage(6000, 1))
    await client.response()
    await rig.advance(1)
    refused = await rig.ask(chat("other " * 30_000))
    assert (refused.status, refused.error["code"]) == (400, "prompt_too_long")
    assert f"at most about {rig.admission.profile.longest_prompt():,} uncached" in refused.error["message"]


async def test_an_unstreamed_ttft_that_no_engine_gave_is_marked_as_an_estimate(rig):
    client, call = await rig.send(chat(PROMPT))
    await rig.advance(9)
    call.send(whole(ANSWER))
    await client.response()
    (record,) = await rig.records()
    assert record.ttft_estimated and 7.9 < record.ttft_s < 8 and record.in_time is False


async def test_calibration_comes_before_traffic_and_leaves_no_record(rig):
    await rig.serve(ModelSpec("m", replicas=(replace(rig.b, is_vllm=True, calibrate=True),)), ttft_s=2)
    assert (await rig.ask(chat())).status == 503
    probes = 0
    while (await rig.report()).replicas["b"].calibrating:
        await rig.advance(0.01)
        while not rig.calls.empty():
            call, probes = rig.calls.get_nowait(), probes + 1
            call.begin()
            call.finish(event(choices=[{"text": "x"}]))
    assert probes == 12 and len(await rig.records(1)) == 1
    await rig.send(chat())


async def test_only_vllm_gets_a_sentinel_stream_and_only_while_it_is_needed(rig):
    await rig.serve(
        ModelSpec("m", replicas=(replace(rig.b, is_vllm=True),)), ModelSpec("u", replicas=(rig.a,)), ttft_s=2
    )
    clients = [await rig.connect(post(chat(model=model, max_tokens=9))) for model in "mu" for _ in range(4)]
    calls = [await rig.call() for _ in range(8)]
    await rig.advance(1)
    calls.append(await rig.call())
    (sentinel,) = (call for call in calls if call.request.json.get("stream"))  # it may overtake the last requests
    assert sentinel.engine == "b"
    for call in calls:
        if call is not sentinel:
            call.send(whole(ANSWER))
    for client in clients:
        await client.response()
    await rig.advance(1)
    assert await sentinel.is_closed() and rig.calls.empty()
    await rig.records(8)


async def demand_of(body, route="chat/completions", **options):
    return (await BY_PATH[f"/v1/{route}"].parse(bytearray(json.dumps(body, **options).encode()))).demand


async def tokens_of(body, route="chat/completions", **options):
    return TokenCounter().estimate((await demand_of(body, route, **options)).text)


@pytest.mark.parametrize("escaped", [True, False])
@pytest.mark.parametrize(("text", "tokens"), [("word ", 1.2), ("слово ", 3.4), ("漢字", 2), ("शब्द ", 2.8)])
async def test_a_script_is_counted_alike_however_it_is_encoded(text, tokens, escaped):
    assert await tokens_of(chat(text * 40_000), ensure_ascii=escaped) == pytest.approx(40_000 * tokens, rel=0.02)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 2_000_000}},
        {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
        {"type": "input_audio", "input_audio": {"data": "A" * 200_000}},
    ],
    ids=["inline", "linked", "audio"],
)
async def test_media_are_charged_by_their_number(part):
    assert await tokens_of(chat([part, part, {"type": "text", "text": "word " * 800}])) == pytest.approx(3000, rel=0.05)


async def test_a_data_url_within_a_text_is_text():
    assert await tokens_of(chat('{"url":"data:font/woff;base64,' + "A1" * 30_000 + '"}')) > 20_000


async def test_batches_and_n_are_counted():
    prompts = await demand_of({"model": "m", "prompt": ["a", 'say "b"', "c"], "n": 2}, route="completions")
    ids = await demand_of({"model": "m", "input": [[50_000] * 100] * 5}, route="embeddings")
    assert [(await demand_of(chat(n=n))).streams for n in (8.0, "8", "many", -1)] == [8, 8, 1, 1]
    assert (prompts.streams, ids.streams, ids.text.inputs, ids.text.token_ids) == (6, 0, 5, 500)
    rerank = {"model": "m", "query": "word " * 100, "documents": ["short"] * 50}
    assert await tokens_of(rerank, route="rerank") > 50 * 100


@pytest.mark.parametrize(
    ("fields", "is_cached"),
    [({"echo": False, "logprobs": 1}, True), ({"echo": True}, False), ({"prompt_logprobs": 0}, False)],
)
async def test_no_cache_hit_is_expected_for_a_prompt_whose_logprobs_are_wanted(fields, is_cached):
    assert bool((await demand_of({"model": "m", "prompt": PROMPT, **fields}, route="completions")).blocks) == is_cached


async def test_the_prefix_covers_salt_tools_history_and_images():
    def turns(*contents, **fields):
        return demand_of({"model": "m", "messages": [{"role": "user", "content": it} for it in contents], **fields})

    def image(data):
        return [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + data * 100_000}}]

    first, second = (await turns(PROMPT)).blocks, (await turns(PROMPT, PROMPT)).blocks
    assert first == second[: len(first)] and len(second) > len(first) > 0
    assert (await turns(PROMPT, "x" + PROMPT)).blocks[-1] != second[-1]
    for fields in ({"cache_salt": "s"}, {"tools": [{}]}):
        assert not set(first) & set((await turns(PROMPT, **fields)).blocks)
    same, again, other = [(await turns(image(data), PROMPT)).blocks for data in "AAB"]
    assert same == again and same[-1] != other[-1]


async def test_only_a_schema_that_is_enforced_counts_as_compiled():
    tools = [{"function": {"name": "f"}}]
    assert (await demand_of(chat(tools=tools))).schema is None
    enforced = [{"response_format": {"type": "json_object"}}, {"tools": tools, "tool_choice": "required"}]
    assert len({(await demand_of(chat(**fields))).schema for fields in enforced} - {None}) == 2


async def test_a_pace_that_is_set_while_a_request_waits_does_not_fail_it(rig):
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),)), ttft_s=2, tokens_per_s=0)
    first, _, _ = await rig.streaming()
    client = await waiting(rig, chat(stream=True))
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),)), ttft_s=2, tokens_per_s=30)
    first.leave()
    (call := await rig.call()).begin(delta(content="x"))
    call.finish(usage(5, 5))
    await client.response()
    assert (await rig.records(2))[1].outcome == "completed"


async def test_a_refusal_keeps_the_tier_that_it_had_on_its_own_model_whatever_the_fallback_made_of_it(rig):
    spare = ModelSpec("spare", replicas=(with_one_slot(rig.b),), sla=Sla(ttft_s=0.001, flex_wait_s=1))
    own = ModelSpec("m", replicas=(with_one_slot(rig.a),), fallbacks=("spare",))
    await rig._publish(models=(own, spare))
    clients = [(await rig.streaming(model=name))[0] for name in ("m", "spare")]
    refused = await waiting(rig, chat("word " * 500))
    for _ in range(2):
        await rig.advance(3)
    assert (await refused.response()).status == 429
    for client in clients:
        client.leave()
    record = (await rig.records(3))[0]
    assert (record.model, record.flex) == ("m", False)
