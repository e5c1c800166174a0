"""Several workers act as one router, and the loss of a worker or of the authority costs no more than it must."""

import asyncio
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from router.body import reader
from router.link import MAX_OUTAGE_S
from router.protocol import Capacity, ModelSpec, Outcome, Price, Stop
from tests.router.conftest import bearer, chat, key, settle
from tests.wire import ANSWER, DONE, delta, post, until, usage, whole

PROMPT = "word " * 5000
A = bearer("a")


@pytest.fixture
async def rig(rig):
    rig.other = await rig.add_worker()
    return rig


async def pulses(rig):
    for _ in range(2):
        for worker in rig.workers:
            worker.pulse()
        await settle()


async def test_a_keys_requests_a_minute_are_the_pools(rig):
    await rig.allow(key("a", rpm=2))
    answers = [await rig.relay(chat(), whole(ANSWER), to=worker, headers=A) for worker in rig.workers]
    assert [answer.headers["x-ratelimit-remaining-requests"] for answer in answers] == ["1", "0"]
    assert [(await rig.ask(chat(), worker, headers=A)).status for worker in rig.workers] == [429, 429]
    await rig.records(4)


async def test_a_concurrency_of_one_holds_across_workers(rig):
    await rig.allow(key("a", concurrency=1))
    clients = [await rig.connect(post(chat(), headers=A), worker) for worker in rig.workers * 4]
    call = await rig.call()
    answers = [asyncio.ensure_future(client.response()) for client in clients]
    await until(lambda: sum(answer.done() for answer in answers) == 7)
    assert rig.calls.empty()
    call.send(whole(ANSWER))
    assert sorted(answer.status for answer in await asyncio.gather(*answers)) == [200] + [429] * 7
    await rig.records(8)


async def test_a_key_is_not_refused_for_a_request_whose_end_another_worker_has_yet_to_report(rig):
    await rig.allow(key("a", concurrency=1))
    client, call = await rig.send(chat(), headers=A)
    (link := rig.authority.workers[0].channel.transport).pause_reading()
    call.send(whole(ANSWER))
    await client.response()
    client = await rig.connect(post(chat(), headers=A), rig.other)
    await until(lambda: rig.other.link.sessions)
    await settle()
    link.resume_reading()
    (await rig.call()).send(whole(ANSWER))
    assert (await client.response()).status == 200


async def test_admission_counts_the_requests_of_every_worker(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2)
    await rig.send(chat(PROMPT, stream=True))
    client = await rig.connect(post(chat("other " + PROMPT)), rig.other)
    await until(lambda: rig.admission.waiting)
    await rig.advance(1.9)
    assert (await client.response()).status == 429


async def test_the_limit_on_held_bodies_is_the_pools(rig, monkeypatch):
    monkeypatch.setattr(reader, "MAX_HELD_BYTES", 3 * reader.ALWAYS_TAKEN_BYTES)
    large = chat("x" * 2 * reader.ALWAYS_TAKEN_BYTES)
    await rig.connect(post(large)[:-1])
    await until(lambda: rig.worker.state.body_budget.held_bytes > 2 * reader.ALWAYS_TAKEN_BYTES)
    await pulses(rig)
    assert "request bodies" in (await rig.ask(large, rig.other)).error["message"]


def test_a_prompt_has_the_same_hashes_in_every_process():
    script = """
import asyncio, json
from router.dialects.requests import BY_PATH
messages = [{"content": None}, {"role": "user", "content": [{"type": "text", "text": "word " * 300}]}]
body = json.dumps({"model": "m", "messages": messages, "response_format": {"type": "json_object"}})
demand = asyncio.run(BY_PATH["/v1/chat/completions"].parse(bytearray(body.encode()), "key")).demand
print(demand.blocks[-1], demand.history[-1], demand.schema)
"""
    first, second, other_pool = (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}).split()
        for seed in "112"
    )
    assert first == second and not set(first) & set(other_pool)


async def test_a_retiring_worker_finishes_its_stream_and_passes_on_its_connections(rig):
    idle = await rig.connect()
    client, call, response = await rig.streaming()
    rig.worker.handle(Stop(600, has_successor=True))
    await until(lambda: len(rig.other.listener.connections) == 1)
    call.finish(delta(content="last"))
    assert (await response.read_body()).body == delta(content="last") + DONE
    await asyncio.wait_for(rig.running, 20)
    await until(lambda: len(rig.other.listener.connections) == 2)
    await rig.advance(600)
    for connection in (idle, client):
        connection.send(post(chat()))
        (await rig.call()).send(whole(ANSWER))
        assert (await connection.response()).status == 200


async def test_a_crowded_worker_passes_connections_on_between_two_requests(rig):
    clients = [await rig.connect() for _ in range(20)]
    await until(lambda: len(rig.worker.listener.connections) == 20)
    await pulses(rig)
    for client in clients * 2:
        client.send(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
        assert (await client.response()).status == 200
    assert [len(worker.listener.connections) for worker in rig.workers] == [12, 8]


async def test_a_lost_worker_costs_only_its_own_requests_and_each_open_one_gets_a_record(rig):
    await rig.allow(key("a", concurrency=2))
    _, call, response = await rig.streaming(headers=A)
    *_, lost = await rig.streaming(rig.other, headers=A)
    rig.workers.remove(rig.other)
    rig.other.running.cancel()
    rig.other.link.close()
    assert (await rig.relay(chat(), whole(ANSWER), headers=A)).status == 200
    call.finish(delta(content="last"))
    assert (await response.read_body()).body.endswith(DONE)
    (record,) = (record for record in await rig.records(3) if record.outcome is not Outcome.COMPLETED)
    assert (record.id, record.code, record.key) == (lost.headers["x-request-id"], "router_failed", "a")


async def test_streams_go_on_with_no_authority_and_the_next_one_counts_them(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=Price(10**6, 0, 10**6)))
    await rig.allow(key("a", concurrency=2))
    streams = [await rig.streaming(worker, headers=A) for worker in rig.workers]
    await rig.kill_authority()
    for _, call, response in streams:
        call.emit(delta(content="more"))
        assert await response.read_chunk() == delta(content="more")
    third = await rig.connect(post(chat(), headers=A))
    await rig.start_authority(expected=[os.getpid(), -1])  # a worker that is slow to rejoin may hold requests too
    await rig.advance(2)
    assert (await third.response()).error["code"] == "rate_limit_exceeded"
    assert (await rig.report()).replicas["a"].in_flight == 2
    for _, call, _ in streams:
        call.finish(usage(10, 2))
    assert sorted(record.cost_nano for record in await rig.records(3)) == [0, 12, 12]


async def test_a_request_that_ends_with_no_authority_is_recorded_once(rig):
    _, call, response = await rig.streaming()
    await rig.kill_authority()
    call.finish()
    await response.read_body()
    await rig.start_authority()
    assert (await rig.records(1))[0].outcome is Outcome.COMPLETED


async def test_a_waiting_request_is_admitted_by_the_next_authority(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2)
    _, first = await rig.send(chat(PROMPT, stream=True))
    client = await rig.connect(post(chat("other " + PROMPT, service_tier="flex")), rig.other)
    await until(lambda: rig.admission.waiting)
    await rig.kill_authority()
    first.begin()
    first.finish(delta(content="x"))
    await rig.start_authority()
    await rig.advance(1)
    (await rig.call()).send(whole(ANSWER))
    assert (await client.response()).status == 200
    await rig.records(2)


@pytest.mark.parametrize("late_bytes", [0, 10])  # with part of its body to come, a request waits before it is submitted
async def test_the_wait_for_a_new_authority_is_no_reason_for_a_429_but_counts_as_late(rig, late_bytes):
    await rig.serve(ModelSpec("m", replicas=(rig.a,)), ttft_s=2, tokens_per_s=0)
    await rig.kill_authority()
    request = post(chat("Hi", stream=True))
    cut = len(request) - late_bytes
    clients = [await rig.connect(request[:cut]) for _ in range(3)]
    await until(lambda: len(rig.worker.link.sessions) == 3)
    for client in clients:
        client.send(request[cut:])
    await settle()
    rig.now += 3
    await rig.start_authority()
    for _ in clients:
        await rig.advance(0.01)
        (call := await rig.call()).begin()
        call.finish(delta(content="x"))
    assert [(await client.response()).status for client in clients] == [200] * 3
    assert [record.in_time for record in await rig.records(3)] == [False] * 3


async def test_a_client_that_leaves_during_an_outage_is_not_counted_as_late(rig):
    client, call = await rig.send(chat())
    await rig.kill_authority()
    client.leave()
    assert await call.is_closed()
    rig.now += 10
    await rig.start_authority()
    (record,) = await rig.records(1)
    assert (record.outcome, record.duration_s, record.in_time) == (Outcome.ABANDONED, 0, None)


async def test_a_slice_ends_with_its_authority_and_the_request_is_still_served(rig):
    await rig.serve(
        ModelSpec("m", replicas=(replace(rig.a, id="sliced", capacity=Capacity(step_tokens=1024)),)), ttft_s=2
    )
    client, first = await rig.send(chat("long " * 40_000))
    await rig.kill_authority()
    assert await first.is_closed()
    await rig.start_authority()
    (second := await rig.call()).begin()
    second.finish(delta(content="x"), usage(40_000, 1))
    (await rig.call()).send(whole(ANSWER))
    assert (await client.response()).status == 200
    await rig.records(1)


async def test_a_long_outage_of_the_authority_is_a_503_and_still_cuts_no_stream(rig):
    _, call, response = await rig.streaming()
    await rig.kill_authority()
    waiting = await rig.connect(post(chat()))
    await until(lambda: len(rig.worker.link.sessions) == 2)
    rig.now += MAX_OUTAGE_S
    call.emit(delta(content="more"))
    assert await response.read_chunk() == delta(content="more")
    await rig.worker.check(rig.now)
    refusals = await waiting.response(), await rig.ask(chat())
    assert {(it.status, it.error["code"]) for it in refusals} == {(503, "router_unavailable")}


async def test_an_upgraded_authority_remembers_limits_prefixes_and_conversations(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)), ttft_s=2)
    await rig.allow(key("a", rpm=10))
    messages = [{"role": "user", "content": "word " * 400}]
    first = await rig.relay({"model": "m", "messages": messages}, whole(ANSWER), headers=A)
    await rig.records(1)
    await rig.renew_authority()
    messages += [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}]
    second = await rig.relay({"model": "m", "messages": messages}, whole(ANSWER), to=rig.other, headers=A)
    one, two = await rig.records(2)
    assert second.headers["x-pool-replica"] == first.headers["x-pool-replica"] and two.predicted_cached_tokens > 300
    assert (two.conversation, two.turn, second.headers["x-ratelimit-remaining-requests"]) == (one.conversation, 2, "8")


async def test_an_authority_that_cannot_read_its_predecessors_memory_starts_afresh(rig):
    await rig.kill_authority()
    await rig.start_authority(memory=b"of another version")
    assert (await rig.relay(chat(), whole(ANSWER))).status == 200
