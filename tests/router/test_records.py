"""What a request's record says about its trace, its placement, its timings and its refusal."""

import pytest
from msgspec.structs import replace

from router.protocol import ModelSpec
from tests.router.conftest import chat
from tests.wire import DONE, END, STREAM_HEAD, chunk, delta, post, until, usage

CALLER = f"00-{'a' * 32}-{'b' * 16}-01"
ANSWER = STREAM_HEAD + chunk(delta(content="x") + usage(1000, 1) + DONE) + END


async def traceparent_for(rig, sent):
    return (await rig.send(chat(), headers=f"traceparent: {sent}\r\n"))[1].request.headers.get("traceparent")


async def test_with_tracing_off_only_a_valid_context_is_passed_on(rig):
    wrong = "nonsense", f"00-{'0' * 32}-{'b' * 16}-01", CALLER + "0"
    assert [await traceparent_for(rig, each) for each in (CALLER, *wrong)] == [CALLER, None, None, None]


@pytest.mark.parametrize(("share", "flags"), [(0, "00"), (1, "01")])
async def test_with_tracing_on_the_engine_is_a_child_of_our_span_and_the_caller_decides_on_sampling(rig, share, flags):
    rig.worker.state.sampled_share = share
    _, trace_id, span_id, kept = (await traceparent_for(rig, CALLER)).split("-")
    assert (trace_id, kept) == ("a" * 32, "01") and span_id != "b" * 16
    assert (await traceparent_for(rig, "")).endswith(flags)


async def test_a_returning_prompt_is_placed_by_its_prefix(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    for _ in range(2):
        await rig.relay(chat("word " * 1000, stream=True), ANSWER)
    first, second = await rig.records(2)
    assert (first.choice, second.choice, second.replica) == ("load", "prefix", first.replica)
    assert first.predicted_cached_tokens == 0 < second.predicted_cached_tokens


@pytest.mark.parametrize(("late_s", "slow_s", "kept"), [(1.9, 1.9, (True, True)), (2.1, 2.1, (False, False))])
async def test_a_request_is_judged_by_both_targets(rig, late_s, slow_s, kept):
    client, call = await rig.send(chat(stream=True))
    rig.now += late_s
    call.begin(delta(content="x"))
    await client.head()
    rig.now += slow_s
    call.finish(usage(5, 31))
    (record,) = await rig.records()
    assert (record.in_time, record.on_pace) == kept
    assert (record.ttft_target_s, record.pace_target) == ((None, None) if all(kept) else (2, 30))


async def test_a_refusal_names_its_reason_to_the_operator_only_and_a_bad_request_is_not_quoted(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2)
    first, _ = await rig.send(chat("word " * 5000, stream=True))
    second = await rig.connect(post(chat("more " * 5000)))
    await until(lambda: rig.admission.waiting)
    await rig.advance(3)
    assert "replica" not in (await second.response()).error["message"]
    await rig.ask(chat(stream="sesame"))
    first.leave()
    refused, invalid, _ = await rig.records(3)
    assert refused.reason.startswith("The only replica ran 1 requests, and the prompt could no longer have started")
    assert invalid.reason is None


@pytest.mark.parametrize(
    ("headers", "own_id"),
    [
        ("X-Request-Id:  job 7 \r\n", "job 7"),
        ("x-client-request-id: mine\r\nx-request-id: the proxy's\r\n", "mine"),
        ("x-request-id: the proxy's\r\nx-client-request-id: mine\r\n", "mine"),
        (f"x-request-id: {'x' * 513}\r\n", None),
    ],
)
async def test_the_callers_own_id_is_recorded_and_never_replaces_the_pools(rig, headers, own_id):
    response = await rig.relay(chat(stream=True), ANSWER, headers=headers)
    (record,) = await rig.records()
    assert (record.client_request_id, response.headers["x-request-id"]) == (own_id, record.id)


async def test_an_open_request_is_reported_as_stalled_while_its_first_or_next_token_is_overdue(rig):
    async def stalled_after(seconds):
        await rig.advance(seconds)
        return (await rig.report()).models["m"].stalled

    await rig.serve(ModelSpec("m", replicas=(rig.a,)))
    client, call = await rig.send(chat(stream=True))
    await rig.send(chat(stream=True, service_tier="flex"))
    await rig.send(chat())  # An unstreamed answer of any length may take a while.
    assert [await stalled_after(1.5), await stalled_after(1)] == [0, 1]
    call.begin(delta(content="x"))
    await client.head()
    assert [await stalled_after(1), await stalled_after(6)] == [0, 1]
    call.send(chunk(delta(content="y")))
    assert await stalled_after(2) == 0


async def test_a_stream_that_may_be_holding_back_a_tool_call_is_stalled_only_after_a_long_silence(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)))
    await rig.streaming(tools=[{"type": "function", "function": {"name": "f"}}])
    for seconds, stalled in ((1, 0), (10, 0), (25, 1)):
        await rig.advance(seconds)
        assert (await rig.report()).models["m"].stalled == stalled


async def test_a_long_unstreamed_answer_is_not_stalled_although_its_engine_looks_silent(rig):
    await rig.serve(ModelSpec("m", replicas=(replace(rig.a, is_stuck=True),)))
    await rig.send(chat(max_tokens=2000))
    await rig.advance(45)
    assert (await rig.report()).models["m"].stalled == 0
