"""Streams that outlive their engines. The stub writes each answer, and the test decides how much of it arrives."""

import asyncio
import json
import random
import re
from itertools import count, pairwise

import pytest
from aiohttp.test_utils import TestClient, TestServer
from msgspec.structs import replace

from pool.engines.stub.answers import ServedModel
from pool.engines.stub.api import Api
from pool.engines.stub.engine import Engine
from pool.engines.stub.scheduler import Limits, Scheduler
from pool.sizing.shape import from_name
from pool.testing.server import _Instant
from router.answers import transcript
from router.memory import Budget
from router.protocol import ModelSpec, Software, Usage
from tests.router.conftest import chat
from tests.wire import END, chunk, delta, event, events_of, post, until, usage
from tests.wire import whole as whole_response

CHAT, COMPLETIONS, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
WITH_USAGE = {"stream_options": {"include_usage": True}}
BODIES = {
    CHAT: chat(**WITH_USAGE),
    COMPLETIONS: {"model": "m", "prompt": "Say:", **WITH_USAGE},
    RESPONSES: {"model": "m", "input": "Hi"},
    MESSAGES: chat(max_tokens=99),
}
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}}}}
VARYING = re.compile(rb'[0-9a-f]{32}|,"created(_at)?":\d+|,"metrics":\{[^}]*\}')
FINISH = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])


class Player:
    """Plays three replicas with one stub."""

    def __init__(self, rig, stubs):
        self.rig, self._stubs, self._serials = rig, stubs, count()
        self.engines, self.requests, self.ended = [rig.a, rig.b], [], 0

    async def serve(self, **traits):
        """Gives the model new replicas, which have no failures on their record."""
        serial, traits = next(self._serials), traits or {"is_vllm": True, "software": Software.VLLM}
        await self.rig.serve(
            ModelSpec("m", replicas=tuple(replace(it, id=f"{it.id}{serial}", **traits) for it in self.engines))
        )

    async def answer(self, call, reasons=False):
        self.requests.append(call.request)
        headers = {"x-request-id": call.request.headers["x-request-id"]}
        response = await self._stubs[reasons].post(
            call.request.start.split()[1], data=call.request.body, headers=headers
        )
        head = b"HTTP/1.1 %d X\r\ncontent-type: %b\r\n" % (response.status, response.content_type.encode())
        return head + b"transfer-encoding: chunked\r\n\r\n" + chunk(await response.read()) + END

    async def run(self, path, body, breaks=(), rng=None, reasons=False):
        """Returns the client's bytes and the record. Each of `breaks` gives how much of one attempt's answer comes."""
        breaks = iter(breaks)

        async def play():
            while True:
                sent = await self.answer(call := await self.rig.calls.get(), reasons)
                end = keep(sent) if (keep := next(breaks, None)) else len(sent)
                for start, stop in pairwise([0, *sorted(rng.choices(range(end + 1), k=8) if rng else ()), end]):
                    if not call.writer.is_closing():
                        call.send(sent[start:stop])
                    await asyncio.sleep(0)
                if keep:
                    call.writer.close()

        playing = asyncio.create_task(play())
        try:
            response = await self.rig.ask({"stream": True} | body, path=path)
        finally:
            playing.cancel()
        self.ended += 1
        return VARYING.sub(b"", response.body), (await self.rig.records(self.ended))[-1]


@pytest.fixture
async def player(rig):
    engine = Engine(Scheduler(_Instant(from_name("stub")), Limits(kv_tokens=1 << 20)), "stub")
    engine.scheduler.add = without_cache(engine.scheduler.add)
    running = asyncio.create_task(engine.run())
    apps = [Api(engine, ServedModel("served", "stub", 4096, 8, True, it, False)).application() for it in (False, True)]
    async with TestClient(TestServer(apps[0])) as plain, TestClient(TestServer(apps[1])) as reasoning:
        player = Player(rig, [plain, reasoning])
        player.engines.append(await rig.engine("c"))
        await player.serve()
        yield player
    running.cancel()


def without_cache(add):
    """Makes every run of a request cost the same."""

    def uncached(sequence):
        sequence.hashes = []
        add(sequence)

    return uncached


def after(text):
    return lambda sent: sent.index(b"\n\n", sent.index(text.encode())) + 2


def text_of(body):
    choices = [choice for each in events_of(body)[:-1] for choice in each["choices"]]
    return "".join(choice.get("delta", {}).get("content") or choice.get("text") or "" for choice in choices)


def counts(record):
    return record.outcome, replace(record.usage, estimated=False)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", BODIES)
async def test_however_an_answer_is_cut_or_broken_off_the_bytes_the_outcome_and_the_bill_are_those_of_the_whole(
    player, path, stream
):
    moves = 0
    for seed in range(60 if stream else 10):
        rng = random.Random(f"{path}{seed}")
        limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": rng.choice([2, 9, 30, 99])}
        body = BODIES[path] | limit | {"stream": stream, "seed": seed}
        traits = rng.choice([{}, {}, {"software": Software.VLLM}, {"software": Software.UNKNOWN}])
        await player.serve(**traits)
        expected, whole = await player.run(path, body)

        def anywhere(sent, rng=rng):
            return rng.randrange(len(sent)) if rng.random() < 0.8 else len(sent) - rng.randint(1, 400)

        got, record = await player.run(path, body, [anywhere] * (seed % 6 > 0), rng)
        assert (got, counts(record)) == (expected, counts(whole)), seed
        assert not record.usage.estimated or traits or path == RESPONSES
        moves += record.moves
    assert moves >= 20 if stream else not moves


@pytest.mark.parametrize("path", BODIES)
async def test_a_stream_outlives_two_engines_but_not_three(player, path):
    body = BODIES[path] | ({"max_tokens": 99} if path == COMPLETIONS else {})
    expected, whole = await player.run(path, body)
    got, record = await player.run(path, body, [after(" stub"), after(" real")])
    assert (got, counts(record), record.moves) == (expected, counts(whole), 2)
    await player.serve()
    got, record = await player.run(path, body, [after(" stub"), after(" real"), after(" Then")])
    assert (b"engine_failed" in got, record.outcome, record.usage) == (True, "failed", None)


async def test_a_completion_keeps_its_default_limit(player):
    expected, _ = await player.run(COMPLETIONS, BODIES[COMPLETIONS])
    got, record = await player.run(COMPLETIONS, BODIES[COMPLETIONS], [after(" stub")])
    assert (got, record.usage.completion_tokens) == (expected, 16)


async def test_the_client_never_sees_the_token_ids_and_the_next_engine_gets_them(player):
    got, _ = await player.run(CHAT, chat(max_tokens=30, min_tokens=20), [after(" stub")])
    first, second = (each.json for each in player.requests)
    assert (b"token_ids" in got, first["return_token_ids"]) == (False, True)
    assert (second["max_tokens"], second["min_tokens"], len(second["kv_transfer_params"]["prompt_token_ids"])) == (
        26,
        16,
        8,
    )


@pytest.mark.parametrize("events", range(3, 16))
async def test_a_stop_string_is_found_wherever_the_stream_broke(player, events):
    body = chat(stop=["a real model"], **WITH_USAGE)
    expected, whole = await player.run(CHAT, body)
    got, record = await player.run(CHAT, body, [lambda sent: [*re.finditer(b"\n\n", sent)][events].end()])
    assert (text_of(got), counts(record)) == (text_of(expected), counts(whole))
    assert text_of(got).endswith("not from ")


async def test_text_that_follows_reasoning_goes_on_where_no_parser_can_misread_it(player):
    expected, whole = await player.run(CHAT, BODIES[CHAT], reasons=True)
    got, record = await player.run(CHAT, BODIES[CHAT], [after(" real")], reasons=True)
    assert player.requests[-1].start.split()[1] == COMPLETIONS
    assert (text_of(got), record.usage) == (text_of(expected), whole.usage)
    assert (got.count(b'"chat.completion.chunk"'), b'"text"' in got) == (got.count(b"data: {"), False)


@pytest.mark.parametrize(
    ("fields", "where", "reasons"),
    [
        ({}, " nothin", True),
        ({"tools": [TOOL]}, "arguments", False),
        ({"n": 2}, " stub", False),
        ({"response_format": {"type": "json_object"}}, '"content":"{', False),
        ({"logprobs": True}, " stub", False),
    ],
    ids=["reasoning", "a tool call", "two answers", "a grammar", "logprobs"],
)
async def test_where_no_continuation_can_be_valid_the_client_gets_an_error_event(player, fields, where, reasons):
    got, record = await player.run(CHAT, chat(**fields), [after(where)], reasons=reasons)
    assert (events_of(got)[-1]["error"]["code"], record.outcome) == ("engine_failed", "failed")
    assert len(player.requests) == 1


async def test_an_engine_that_starts_another_answer_is_never_spliced_on(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    _, call, response = await rig.streaming()
    call.emit(*[delta(content=" and more")] * 5)
    call.writer.close()
    for _ in ("with part of the text", "from the start"):
        (call := await rig.call()).begin(delta(content="Something else"))
        assert await call.is_closed()
    *tokens, last = events_of((await response.read_body()).body)
    assert (len(tokens), last["error"]["code"], rig.circuit("b")) == (5, "engine_failed", "closed")


async def moved(rig, response):
    """Answers the continuation of "first" on the other replica, and checks the client's stream."""
    call = await rig.call()
    assert (call.engine, call.request.json["messages"][-1]) == ("b", {"role": "assistant", "content": "first"})
    call.begin(delta(role="assistant"), delta(content=" second"))
    call.finish(FINISH, usage(11, 1))
    assert text_of((await response.read_body()).body) == " second"


@pytest.fixture
async def pair(rig):
    rig.a, rig.b = (replace(it, software=Software.SGLANG) for it in (rig.a, rig.b))
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    return rig


async def test_a_moved_stream_is_billed_for_the_cached_share_of_its_real_prompt(pair):
    await pair.serve(ModelSpec("m", replicas=(pair.a, pair.b)), ttft_s=2)
    for is_lost in (False, True):
        _, call, response = await pair.streaming(content="word " * 1000)
        call.writer.close() if is_lost else call.finish(FINISH)
        if is_lost:
            (call := await pair.call()).begin(delta(content=" second"))
            call.finish(FINISH, usage(3001, 1))
        await response.read_body()
    billed = (await pair.records(2))[1].usage
    assert (billed.prompt_tokens, billed.cached_tokens > 2800, billed.estimated) == (3000, True, True)


async def test_a_drain_that_reaches_its_deadline_moves_its_streams(pair):
    _, call, response = await pair.streaming()
    await pair.serve(ModelSpec("m", replicas=(replace(pair.a, routable=False), pair.b)))
    await pair.serve(ModelSpec("m", replicas=(pair.b,)))
    await moved(pair, response)
    (record,) = await pair.records()
    assert (record.usage, record.replica, record.lost_replica) == (Usage(10, 0, 2, estimated=True), "GPU-b", "GPU-a")
    assert await call.is_closed()


async def test_a_stream_leaves_an_engine_that_hangs(pair):
    _, _, response = await pair.streaming()
    for seconds in (0, 4):
        await pair.advance(seconds)
    await pair.report()
    assert pair.calls.empty()
    await pair.advance(1)
    await moved(pair, response)


async def test_a_stream_leaves_a_replica_that_has_turned_slow(pair):
    await pair.serve(ModelSpec("m", replicas=(pair.a, pair.b)), ttft_s=2)
    _, call, _ = await pair.streaming()
    (exchange,) = pair.worker.state.exchanges
    for sent in range(2, 60):
        call.emit(delta(content=" x"))
        await until(lambda sent=sent: exchange.answer.chunks == sent)
        await pair.advance(0.5)
        if exchange._ended.done():
            break
    assert (await pair.call()).engine == "b"
    assert pair.circuit("a") == "closed"


async def test_a_moved_stream_waits_for_room_and_goes_ahead_of_newcomers(pair):
    small = [replace(it, id=f"small-{it.id}", capacity=replace(it.capacity, streams=1)) for it in (pair.a, pair.b)]
    await pair.serve(ModelSpec("m", replicas=tuple(small)), ttft_s=2)
    _, lost, response = await pair.streaming()
    _, other, _ = await pair.streaming(n=1, logprobs=True)
    await pair.serve(ModelSpec("m", replicas=(small[1],)), ttft_s=2)
    await until(lambda: pair.admission.waiting)
    for _ in range(10):
        other.emit(delta(content="x"))
        await pair.advance(1)
    await pair.connect(post(chat("new", stream=True)))
    await until(lambda: pair.admission.waiting == 2)
    other.finish()
    await moved(pair, response)
    assert await lost.is_closed()


async def test_a_moved_stream_waits_for_busy_engines_only_so_long(pair):
    await pair.serve(ModelSpec("m", replicas=(pair.a, pair.b)), flex_wait_s=10)
    _, call, response = await pair.streaming()
    call.writer.close()
    while pair.worker.link.sessions and pair.now < 1060:
        await until(lambda: pair.admission.waiting or not pair.calls.empty() or not pair.worker.link.sessions)
        await pair.advance(1) if pair.calls.empty() else pair.calls.get_nowait().send(whole_response(b"{}", 429))
    assert events_of((await response.read_body()).body)[-1]["error"]["code"] == "overloaded"


async def test_an_engine_that_fails_one_way_of_continuing_is_asked_in_the_next(pair):
    _, call, response = await pair.streaming()
    call.writer.close()
    (await pair.call()).send(whole_response(b"no prefill", 500))
    (call := await pair.call()).begin(delta(content="first second"))
    call.finish(FINISH)
    assert text_of((await response.read_body()).body) == " second"


async def test_a_request_that_crashes_engines_in_mid_stream_is_refused_next_time(pair):
    _, call, response = await pair.streaming()
    call.writer.close()
    (await pair.call()).writer.close()
    await response.read_body()
    await pair.serve(ModelSpec("m", replicas=(await pair.engine("c"),)))
    assert (await pair.ask(chat(stream=True))).error["code"] == "request_crashes_engine"


async def test_a_field_that_cannot_be_read_for_a_move_fails_only_its_own_request(pair):
    await pair.serve(ModelSpec("m", replicas=tuple(replace(it, is_vllm=True) for it in (pair.a, pair.b))))
    client, call = await pair.send(b'{"model":"m","messages":[],"stream":true,"stop":[1e999]}')
    call.begin(event(choices=[{"delta": {"content": "first"}, "token_ids": [2]}], prompt_token_ids=[1]))
    response = await client.head()
    for seconds in (0, 5):
        await pair.advance(seconds)
    assert "error" in events_of((await response.read_body()).body)[-1]


async def test_a_kept_body_counts_whole_and_large_ones_leave_room_for_others(pair, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_KEPT_BYTES", 4 << 20)
    for _ in range(2):
        client, call = await pair.send(chat(stream=True, priority="x" * (3 << 19)))  # this field is never forwarded
        call.begin(delta(content="first"))
        await client.head()
    assert pair.worker.state.transcript_budget.held_bytes // (1 << 19) == 3


async def test_a_stream_that_finds_no_memory_is_served_but_cannot_move(pair, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_KEPT_BYTES", 50_000)
    _, call, response = await pair.streaming(content="x" * 40_000)
    budget, noise = pair.worker.state.transcript_budget, random.Random(0)
    call.emit(*[delta(content=noise.randbytes(1000).hex()) for _ in range(20)])
    (exchange,) = pair.worker.state.exchanges
    await until(lambda: exchange.answer.chunks == 21)
    assert 40_000 < budget.held_bytes < 41_000
    call.writer.close()
    *tokens, last = events_of((await response.read_body()).body)
    assert (len(tokens), last["error"]["code"]) == (20, "engine_failed")


def test_a_transcript_keeps_a_token_in_under_thirty_bytes():
    kept, rng = transcript.Transcript(budget := Budget()), random.Random(0)
    envelope = {"id": f"chatcmpl-{rng.getrandbits(128):x}", "object": "chat.completion.chunk", "model": "m" * 30}
    choices = ({"delta": {"content": rng.randbytes(2).hex()}, "token_ids": [rng.randrange(10**5)]} for _ in range(999))
    events = [b"data: %b\n\n" % json.dumps(envelope | {"choices": [each]}).encode() for each in choices]
    for each in events:
        kept.add(each)
    assert (kept.events(), budget.held_bytes < 30 * len(events)) == (b"".join(events), True)
