"""What a failing replica costs its callers, and what a failing request costs the replicas."""

import asyncio

import pytest
from msgspec.structs import replace

from router.authority import poison
from router.protocol import ModelSpec
from tests.router.conftest import chat
from tests.wire import ANSWER, DONE, END, STREAM_HEAD, capture, chunk, delta, event, post, until, whole

ERROR = b'{"error":{"message":"sk-secret is wrong"}}'
GOOD_STREAM = STREAM_HEAD + chunk(delta(content="x") + DONE) + END
BAD = {
    **{str(status): whole(ERROR, status) for status in (401, 403, 404, 429, 500, 502, 503, 504)},
    "a redirect": whole(b"", 302),
    "a full queue": capture("error_queue_full"),
    "a web page": whole(b"<html>Sign in</html>"),
    "other JSON": whole(b'{"status":"ok"}'),
    "an error with status 200": whole(ERROR),
    "an aborted answer": whole(b'{"choices":[{"finish_reason":"abort"}]}'),
    "no HTTP": b"\x00\xffgarbage\r\n\r\n",
    "garbage events": STREAM_HEAD + chunk(b"data: \xff\xfe\n\n" + DONE) + END,
    "an empty stream": STREAM_HEAD + chunk(DONE) + END,
    "an error event": STREAM_HEAD + chunk(event(error={"code": 500}) + DONE) + END,
    "a closed connection": None,
}


@pytest.fixture
async def rig(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    return rig


async def played(rig, answers, body=None, **options):
    """Sends a request, and answers each attempt by its engine's name. Returns the response and the engines tried."""
    body, tried = body or chat(), []
    good = GOOD_STREAM if body.get("stream") else whole(ANSWER)

    async def play():
        while True:
            tried.append((call := await rig.calls.get()).engine)
            call.leave() if (answer := answers.get(call.engine, good)) is None else call.send(answer)

    playing = asyncio.create_task(play())
    try:
        return await rig.ask(body, **options), tried
    finally:
        playing.cancel()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", BAD)
async def test_a_bad_replica_fails_no_request_is_shunned_and_gets_its_traffic_back(rig, fault, stream):
    tries = []
    for _ in range(60):
        response, tried = await played(rig, {"a": BAD[fault]}, chat(stream=stream))
        assert (response.status, response.headers["x-pool-replica"], b"error" in response.body) == (200, "GPU-b", False)
        tries += set(tried)
        await rig.advance(1)
    load = (await rig.report()).replicas["a"]
    assert (tries.count("a") <= 9, load.circuit != "closed", load.faults) == (True, True, tries.count("a"))
    assert (load.failing_s > 20) == (fault not in ("429", "a full queue"))  # a busy engine must not be restarted

    await rig.advance(16)
    assert sorted([(await played(rig, {}, chat(stream=stream)))[1][0] for _ in range(4)]) == list("aabb")
    assert {record.outcome for record in await rig.records(64)} == {"completed"}


@pytest.mark.parametrize(
    "answer", [BAD["500"], BAD["404"], BAD["429"], capture("error_context_too_long_stream")], ids=range(4)
)
async def test_a_request_that_fails_everywhere_harms_no_replicas_standing(rig, answer):
    for _ in range(10):
        assert (await played(rig, {"a": answer, "b": answer}))[0].status >= 400
    assert rig.circuit("a") == rig.circuit("b") == "closed"
    assert sorted([(await played(rig, {}))[1][0] for _ in range(12)]) == list("aaaaaabbbbbb")


async def test_a_callers_error_is_not_tried_again(rig):
    assert (await played(rig, dict.fromkeys("ab", whole(ERROR, 422))))[1] == ["a"]


async def test_the_pools_own_credentials_are_never_the_callers_problem(rig):
    response, _ = await played(rig, dict.fromkeys("ab", BAD["401"]))
    assert (response.status, b"api_key_env" in response.body, b"sk-secret" in response.body) == (502, True, False)


async def test_every_replica_is_tried_and_a_busy_one_makes_the_error_a_429(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b, await rig.engine("c"), await rig.engine("d"))))
    answers = {"a": BAD["502"], "b": BAD["429"], "c": BAD["401"]}
    assert (await played(rig, answers))[1] == list("abcd")
    response, _ = await played(rig, answers | {"d": BAD["503"]})
    assert (response.status, response.error["code"], response.headers["retry-after"]) == (429, "overloaded", "1")
    assert [(each.retries, each.lost_replica) for each in await rig.records(2)] == [(3, "GPU-a")] * 2


@pytest.mark.parametrize("go_down", [True, False])
async def test_a_request_crashes_two_engines_at_most_however_often_it_is_sent(rig, go_down):
    c, d = await rig.engine("c"), await rig.engine("d")
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b, c, d)))
    response, tried = await played(rig, dict.fromkeys("abcd"), chat("poison"))
    assert (response.status, response.headers["x-should-retry"], tried) == (502, "false", ["a", "b"])
    if go_down:
        await rig.serve(ModelSpec("m", replicas=(c, d)))
    assert (await played(rig, {}, chat("poison")))[0].status == (400 if go_down else 200)
    assert (await played(rig, {}, chat("potion")))[0].status == 200
    await rig.advance(poison.REFUSED_FOR_S)
    assert (await played(rig, {}, chat("poison")))[0].status == 200


@pytest.mark.parametrize("is_vllm", [False, True])
@pytest.mark.parametrize("fields", [{"stream": True}, {"max_tokens": 20}])
async def test_a_request_leaves_a_replica_that_answers_nothing_but_not_the_last_one(rig, fields, is_vllm):
    await rig.serve(ModelSpec("m", replicas=(replace(rig.a, is_vllm=is_vllm), rig.b)))
    client, silent = await rig.send(chat(**fields))
    await rig.advance(4)
    assert rig.calls.empty()
    await rig.advance(4)
    second = await rig.call()
    assert (await silent.is_closed(), second.engine) == (True, "b")
    await rig.advance(600)
    second.send(GOOD_STREAM if "stream" in fields else whole(ANSWER))
    assert (await client.response()).status == 200


async def test_a_long_unstreamed_answer_stays_until_the_control_plane_finds_its_engine_stuck(rig):
    client, first = await rig.send(chat())
    await rig.advance(600)
    await rig.report()
    assert rig.calls.empty()
    await rig.serve(ModelSpec("m", replicas=(replace(rig.a, routable=False, is_stuck=True), rig.b)))
    await rig.advance(1)
    (await rig.call()).send(whole(ANSWER))
    assert ((await client.response()).status, await first.is_closed()) == (200, True)


async def test_a_later_turn_waits_out_an_engines_full_queue(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2)
    headers = "x-session-id: run\r\n"
    first = await rig.relay(chat(stream=True), GOOD_STREAM, headers=headers)
    client = await rig.connect(post(chat("more", stream=True), headers=headers))
    for _ in range(3):
        (await rig.call()).send(BAD["a full queue"])
        await until(lambda: rig.admission.waiting)
        await rig.advance(0.5)
        assert rig.admission.waiting
        await rig.advance(0.5)
    (await rig.call()).send(GOOD_STREAM)
    assert first.status == (await client.response()).status == 200


async def test_a_failed_response_with_status_200_is_tried_again(rig):
    answers = {"a": whole(b'{"status":"failed","error":{"message":"x"},"output":[]}'), "b": whole(b'{"output":[]}')}
    assert (await played(rig, answers, {"model": "m", "input": "Hi"}, path="/v1/responses"))[1] == ["a", "b"]


async def test_a_replica_that_breaks_streams_which_cannot_move_is_shunned_but_never_restarted(rig):
    broken, tries = STREAM_HEAD + chunk(delta(content="x")) + END, []
    for _ in range(60):
        tries += (await played(rig, {"a": broken}, chat(stream=True, logprobs=True)))[1]
        await rig.advance(1)
    load = (await rig.report()).replicas["a"]
    assert (tries.count("a") <= 9, load.circuit != "closed", load.failing_s) == (True, True, 0)
    await rig.advance(16)
    _, trial, response = await rig.streaming()
    assert (trial.engine, rig.circuit("a")) == ("a", "open")
    trial.finish()
    await response.read_body()
    await until(lambda: rig.circuit("a") == "closed")


async def test_an_engine_that_lacks_one_route_keeps_its_standing_for_the_others(rig):
    assert (await played(rig, {}))[1] == ["a"]
    answers, body = {"a": BAD["404"], "b": whole(b'{"output":[]}')}, {"model": "m", "input": "Hi"}
    for _ in range(10):
        assert (await played(rig, answers, body, path="/v1/responses"))[0].status == 200
    assert rig.circuit("a") == "closed"


@pytest.mark.parametrize(("second_takes_s", "circuit"), [(0, "open"), (9, "closed")])
async def test_a_silence_is_blamed_only_if_another_replica_is_quicker(rig, second_takes_s, circuit):
    clients = [await rig.connect(post(chat(stream=True))) for _ in range(6)]
    calls = [await rig.call() for _ in clients]
    for call in (it for it in calls if it.engine == "b"):
        call.send(GOOD_STREAM)
    await until(lambda: len(rig.worker.state.exchanges) == 3)
    await rig.advance(8)
    retries = [await rig.call() for _ in range(3)]
    await rig.advance(second_takes_s)
    for call in retries:
        call.send(GOOD_STREAM)
    await rig.records(6)
    assert rig.circuit("a") == circuit


@pytest.mark.parametrize("went_down", [False, True])
async def test_a_silence_after_a_crash_moves_the_request_unless_that_engine_really_went_down(rig, went_down):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b, c := await rig.engine("c"))))
    client, first = await rig.send(chat(stream=True))
    first.send(BAD["500"])
    silent = await rig.call()
    if went_down:
        await rig.serve(ModelSpec("m", replicas=(rig.b, c)))
    await rig.advance(20)
    await rig.report()
    assert rig.calls.empty()
    await rig.advance(20)
    assert await silent.is_closed()
    if not went_down:
        (await rig.call()).send(GOOD_STREAM)
    assert (await client.response()).status == (502 if went_down else 200)


async def test_a_request_that_crashed_the_engines_of_other_pools_goes_no_further(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b, await rig.engine("c"))))
    crashed = BAD["502"].replace(b"\r\n", b"\r\nx-should-retry: false\r\n", 1)
    response, tried = await played(rig, dict.fromkeys("abc", crashed))
    assert (tried, response.headers["x-should-retry"]) == (["a", "b"], "false")
