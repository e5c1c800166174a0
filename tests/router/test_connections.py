"""Clients and engines that leave, stall or misbehave."""

import asyncio
import gc
import random
import shutil
import socket
import ssl
import subprocess
import weakref

import pytest
from msgspec.structs import replace

from router import worker_core
from router.http import connection as limits
from router.protocol import ModelSpec, ReplicaSpec, Stop
from router.upstream import dialer
from tests.router.conftest import chat
from tests.wire import ANSWER, DONE, capture, delta, events_of, post, until, whole


async def answered(rig, sent=None):
    client, call = await rig.send(chat())
    call.send(sent or whole(ANSWER))
    return call, await client.response()


def congested(rig):
    return any(each.flow.write_paused for each in rig.worker.listener.connections)


async def fill(rig, call):
    """Sends tokens until the router stops reading them, and returns how many were sent."""
    count = 0
    while not congested(rig):
        call.emit(delta(content="x" * 60_000))
        count += 1
        await asyncio.sleep(0)
        await until(lambda: congested(rig) or not call.writer.transport.get_write_buffer_size())
    return count


@pytest.mark.parametrize("stage", ["queued", "prefill", "streaming", "unstreamed", "pipelined", "100 kB", "5 MB"])
async def test_a_client_that_leaves_frees_the_engine_at_once(rig, stage):
    client, call = await rig.send(chat(stream=stage != "unstreamed"))
    if stage == "prefill":
        call.begin()
    elif stage == "streaming":
        call.begin(delta(content="x"))
        await client.head()
    elif stage == "pipelined":
        client.send(post(chat()))
        await until(lambda: any(each.pipeline for each in rig.worker.listener.connections))
    elif stage.endswith("B"):
        client.send(post(chat("x" * (100_000 if stage == "100 kB" else 5_000_000))))
        client.writer.write_eof()
        assert await call.is_closed()
    client.leave()
    assert await call.is_closed()
    assert (await rig.records())[0].outcome == "abandoned"


async def test_a_client_that_never_reads_costs_bounded_memory_and_time_and_slows_nobody(rig):
    _, call, _ = await rig.streaming()
    await fill(rig, call)
    call.emit(*[delta(content="x" * 60_000)] * 300)
    _, other_call, other = await rig.streaming()
    other_call.finish()
    assert (await other.read_body()).body == DONE
    assert sum(each.transport.get_write_buffer_size() for each in rig.worker.listener.connections) < 256 << 10
    assert call.writer.transport.get_write_buffer_size() > 1 << 20

    await rig.advance(limits.WRITE_TIMEOUT_S + 1)
    assert await call.is_closed()
    assert sorted(record.outcome for record in await rig.records(2)) == ["abandoned", "completed"]


async def test_a_slow_reader_loses_nothing(rig):
    _, call, response = await rig.streaming()
    count = await fill(rig, call)
    await rig.advance(limits.WRITE_TIMEOUT_S - 1)
    call.finish()
    assert (await response.read_body()).body == delta(content="x" * 60_000) * count + DONE


@pytest.mark.parametrize("sent", [b"", b"POST /v1/chat/completions HTTP/1.1\r\nhost", post(chat())[:-5]])
async def test_a_request_that_arrives_too_slowly_is_ended(rig, sent):
    client = await rig.connect(sent)
    await until(lambda: rig.worker.listener.connections)
    assert (await rig.get("/health")).status == 200
    await rig.advance(limits.REQUEST_TIMEOUT_S - 1)
    client.send(b"a" if sent else b"\r\n")
    assert (await rig.get("/health")).status == 200
    await rig.advance(2)
    response = await client.response()
    assert (response.status, response.error["code"]) == (408, "request_timeout")
    await rig.records(1 if b"{" in sent else 0)


async def test_a_large_upload_earns_the_time_that_it_needs(rig):
    request = post(chat("x" * (20 * limits.MIN_BYTES_PER_S)))
    client = await rig.connect(request[:-1])
    await until(lambda: rig.worker.state.body_budget.held_bytes > 20 * limits.MIN_BYTES_PER_S)
    await rig.advance(limits.REQUEST_TIMEOUT_S + 19)
    client.send(request[-1:])
    assert (await rig.call()).request.json["model"] == "served"


async def test_neither_a_long_wait_nor_an_idle_spell_closes_a_clients_connection(rig):
    client = await rig.connect()
    for _ in range(2):
        client.send(post(chat()))
        call = await rig.call()
        await rig.advance(3600)
        call.send(whole(ANSWER))
        assert (await client.response()).status == 200
        await rig.advance(600)
    await rig.advance(limits.IDLE_TIMEOUT_S)
    assert await client.is_closed()


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"nonsense\r\n\r\n", 400),
        (b"\x16\x03\x01\x02\x00", 400),
        (b"POST /v1/rerank HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\n", 400),
        (b"POST /v1/rerank HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", 400),
        (b"CONNECT example.test:443 HTTP/1.1\r\n\r\n", 405),
        (b"GET /health HTTP/1.1\r\nx: " + b"y" * 66_000, 431),
        (b"GET /health HTTP/1.1\r\nx: " + b"y" * 66_000 + b"\r\n\r\n", 431),
        (b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * 200, 431),
        (b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * 200 + b"\r\n", 431),
    ],
    ids=range(9),
)
async def test_bad_http_gets_an_api_error(rig, sent, status):
    response = await (await rig.connect(sent)).response()
    assert (response.status, set(response.json)) == (status, {"error"})


async def test_an_http_1_0_client_gets_a_stream_without_chunks(rig):
    client, call = await rig.send(chat(stream=True), version="1.0")
    call.begin(delta(content="x"))
    call.finish()
    response = await client.response()
    assert "transfer-encoding" not in response.headers
    assert response.body == delta(content="x") + DONE


async def test_pipelined_requests_are_answered_in_order_up_to_a_limit(rig):
    client = await rig.connect(b"".join(post(chat(str(index))) for index in range(100)))
    for index in range(limits.MAX_PIPELINED + 1):
        call = await rig.call()
        call.send(whole(call.request.body.replace(b"messages", b"choices")))
        response = await client.response()
        assert response.json["choices"][0]["content"] == str(index)
    assert response.headers["connection"] == "close"


async def test_at_the_connection_limit_the_idle_make_way_and_the_served_stay(rig):
    rig.worker.listener.limit = 3
    _, call, response = await rig.streaming()
    oldest = await rig.connect()
    await until(lambda: len(rig.worker.listener.connections) == 2)
    await rig.advance(1)
    await rig.connect()
    assert (await rig.get("/health")).status == 200
    assert await oldest.is_closed()
    call.finish()
    assert (await response.read_body()).body == DONE


async def test_no_connection_pool_limits_requests(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    streams = [await rig.streaming() for _ in range(150)]
    assert (await rig.report()).replicas["a"].in_flight == 75
    for _, call, response in streams:
        call.finish()
        assert (await response.read_body()).body == DONE
    await rig.records(150)


async def test_an_engine_that_closes_an_idle_connection_as_it_is_reused_costs_nothing(rig):
    first, _ = await answered(rig)
    client, doomed = await rig.send(chat())
    assert doomed.writer is first.writer
    doomed.leave()
    (await rig.call()).send(whole(ANSWER))
    assert (await client.response()).status == 200
    assert not (await rig.report()).replicas["a"].faults


async def test_an_idle_connection_that_the_engine_closed_is_dropped(rig):
    call, _ = await answered(rig)
    call.writer.close()
    await until(lambda: not rig.worker.state.catalog.engines["a"].idle)
    assert (await answered(rig))[1].status == 200


async def test_an_unreachable_replica_costs_no_request_while_another_serves(rig):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = ReplicaSpec("dead", "GPU-dead", f"http://127.0.0.1:{unused.getsockname()[1]}", "served")
        await rig.serve(ModelSpec("m", replicas=(dead, rig.a)))
        assert [(await answered(rig))[1].headers["x-pool-replica"] for _ in range(3)] == ["GPU-a"] * 3
        await rig.serve(ModelSpec("m", replicas=(dead,)))
        assert (await rig.ask(chat())).error["code"] == "engine_failed"
    await rig.records(4)


async def test_a_reused_connection_that_drops_long_after_it_took_a_request_is_a_lost_attempt(rig):
    await answered(rig)
    client, call = await rig.send(chat())
    await rig.advance(120)
    call.leave()
    assert ((await client.response()).status, rig.calls.empty()) == (502, True)


async def test_an_engine_that_stalls_its_handshakes_delays_no_other(rig):
    with socket.create_server(("127.0.0.1", 0), backlog=128) as stalling:
        stalled = ReplicaSpec("s", "url-1", f"https://localhost:{stalling.getsockname()[1]}", "served")
        named = replace(rig.a, address=rig.a.address.replace("127.0.0.1", "localhost"))
        await rig.serve(ModelSpec("m", replicas=(named,)), ModelSpec("stalled", replicas=(stalled,)))
        for _ in range(64):
            await rig.connect(post(chat(model="stalled")))
        await until(lambda: len(rig.worker.state.exchanges) == 64)
        assert (await answered(rig))[1].status == 200
        assert len(rig.worker.state.exchanges) == 64


async def test_the_control_plane_hears_how_long_a_replica_has_been_silent(rig):
    _, call, response = await rig.streaming()
    await rig.advance(0)
    await rig.advance(12)
    assert (await rig.report()).replicas["a"].silent_s == 12
    call.emit(delta(content="x"))
    await response.read_chunk()
    await rig.advance(1)
    assert (await rig.report()).replicas["a"].silent_s == 0


async def test_a_replica_that_is_not_routable_finishes_its_streams(rig):
    _, call, response = await rig.streaming()
    await rig.serve(ModelSpec("m", replicas=(replace(rig.a, routable=False), rig.b)))
    assert (await answered(rig))[0].engine == "b"
    call.finish()
    assert (await response.read_body()).body == DONE
    await rig.records(2)


async def test_a_replica_that_leaves_ends_the_streams_that_cannot_move_and_hands_on_the_unstarted(rig):
    _, started, response = await rig.streaming(n=2)
    waiting, _ = await rig.send(chat())
    await rig.serve(ModelSpec("m", replicas=(rig.b,)))
    assert events_of((await response.read_body()).body)[0]["error"]["code"] == "engine_failed"
    assert await started.is_closed()
    (await rig.call()).send(whole(ANSWER))
    assert (await waiting.response()).headers["x-pool-replica"] == "GPU-b"
    await rig.records(2)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
async def test_an_https_engine_is_used_only_with_a_trusted_certificate(rig, tmp_path, monkeypatch):
    pem = tmp_path / "engine.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1"
    command += " -subj /CN=engine -addext subjectAltName=IP:127.0.0.1"
    await asyncio.to_thread(subprocess.run, [*command.split(), "-keyout", pem, "-out", pem], capture_output=True)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(pem)
    await rig.serve(ModelSpec("m", replicas=(await rig.engine("tls", ssl=server),)))
    assert "certificate" in (await rig.ask(chat())).error["message"]

    monkeypatch.setattr(dialer, "_tls", lambda: ssl.create_default_context(cafile=pem))
    _, call, response = await rig.streaming(content="x" * 2_000_000)
    call.finish(delta(content="y" * 300_000))
    assert (await response.read_body()).body == delta(content="y" * 300_000) + DONE


async def test_a_stop_refuses_the_new_and_lets_the_running_finish(rig, monkeypatch):
    monkeypatch.setattr(worker_core, "REPORT_S", 0)  # skips the real pause before the router exits
    _, call, response = await rig.streaming()
    rig.worker.handle(Stop(grace_s=30))
    assert (await rig.ask(chat())).status == (await rig.get("/ready")).status == 503
    call.finish()
    assert (await response.read_body()).body == DONE
    await rig.running


async def test_a_stream_that_outlasts_the_grace_is_told_so(rig):
    _, _, response = await rig.streaming()
    rig.worker.handle(Stop(grace_s=30))
    rig.now += 31
    assert events_of((await response.read_body()).body)[0]["error"]["code"] == "shutting_down"
    await rig.running


async def test_the_router_exits_when_the_control_plane_has_gone(rig, monkeypatch):
    monkeypatch.setattr(worker_core, "REPORT_S", 0)  # skips the real pause before the router exits
    _, call, _ = await rig.streaming()
    rig.control.close()
    await rig.running
    assert await call.is_closed()


async def test_records_that_cannot_be_sent_are_bounded_and_counted(rig, monkeypatch):
    monkeypatch.setattr(worker_core, "MAX_UNSENT_RECORDS", 2)
    monkeypatch.setattr(type(rig.control), "unsent_bytes", 1)
    for _ in range(5):
        await rig.ask(b"")
    report = await rig.report(rig.control)
    assert (len(report.records), report.lost_records) == (2, 3)


async def play_at_random(rig, rng, count):
    """Plays arrivals, tokens, endings, departures, engine failures and replica changes in random order."""
    clients, calls, started = [], [], set()
    for turn in range(count):
        clients.append(await rig.connect(post(chat("word " * rng.choice([1, 900, 5000]), stream=rng.random() < 0.7))))
        await until(lambda: any(each.response for each in rig.worker.listener.connections if each.active_at == rig.now))
        await rig.advance(0.1)
        while not rig.calls.empty():
            calls.append(rig.calls.get_nowait())
        call = rng.choice(calls) if calls else None
        match rng.randint(0, 6):
            case 0:
                rng.choice(clients).leave()
            case 1:
                await rig.serve(ModelSpec("m", replicas=(replace(rig.a, id=f"a{turn}"), rig.b)))
            case _ if not call or call.writer.is_closing():
                pass
            case 2:
                calls.remove(call)
                call.leave()
            case 3 | 4 if call not in started:
                started.add(call)
                call.begin(delta(content="x"))
            case _:
                calls.remove(call)
                call.finish() if call in started else call.send(capture("error_queue_full"))
    for client in clients:
        client.leave()
    return await rig.records(count)


@pytest.mark.parametrize("seed", range(5))
async def test_whatever_happens_every_request_ends_once_and_releases_everything(rig, seed):
    assert len({record.outcome for record in await play_at_random(rig, random.Random(seed), 120)}) >= 3


async def test_requests_leave_no_reference_cycles(rig, caplog):
    """The router avoids full garbage collections (gc_tuning.py), which is safe only if this holds."""
    caplog.set_level("ERROR")  # a captured warning would keep its exception alive
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        await play_at_random(rig, random.Random(0), 120)
        await until(lambda: not rig.worker.listener.connections)
        gc.collect()
        leaked = {type(each) for each in gc.garbage if type(each).__module__.startswith(("router.", "uvicorn."))}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not leaked


async def test_a_replaced_replica_does_not_keep_its_last_request_in_a_cycle(rig):
    _, call, _ = await rig.streaming()
    await rig.advance(0.1)
    call.finish()
    await rig.records(1)
    replica = weakref.ref(rig.admission.fleet.replicas[0])
    gc.disable()
    try:
        await rig.serve(ModelSpec("m", replicas=(rig.b,)))
        await rig.advance(1)
        assert replica() is None
    finally:
        gc.enable()
