"""What reaches an engine, and what the router rejects before sending anything."""

import gzip
import json

import pytest
import zstandard

from router.body import reader
from router.protocol import ModelSpec, ReplicaSpec
from tests.router.conftest import chat
from tests.wire import ANSWER, chunk, post, until, whole

MESSAGES = b'"messages":[{"role":"user","content":"Hi"}]'


@pytest.mark.parametrize("padding", [0, 100_000, 3_000_000])
async def test_unknown_fields_key_order_and_numbers_reach_the_engine_as_sent(rig, padding):
    rest = (
        b'"z":{"b":1.10,"a":1e400,"n":123456789012345678901234567890},'
        b'"messages":[ {"role":"user","content":"\\u00e9\xc3\xa9 \\"}],\\\\%b"} ],"a":null}' % (b"x" * padding)
    )
    _, call = await rig.send(b'{"model":"m",' + rest)
    assert call.request.body == b'{"model":"served",' + rest


async def test_a_caller_cannot_steer_the_engine_by_field_or_header(rig):
    steering = {"priority": -9, "vllm_xargs": {}, "kv_transfer_params": {}, "ec_transfer_params": {}}
    body = json.dumps(chat(service_tier="flex", stream_interval=50, **steering)).encode()
    body = body[:-1] + b',"pr\\u0069ority":-9}'
    headers = "x-vllm-priority: -9\r\nx-data-parallel-rank: 1\r\nauthorization: Bearer mine\r\nx-request-id: mine\r\n"
    _, call = await rig.send(body, headers=headers)
    assert call.request.json == chat(model="served")
    assert set(call.request.headers) == {"host", "content-type", "accept-encoding", "content-length", "x-request-id"}
    assert call.request.headers["x-request-id"] != "mine"


async def test_a_callers_cache_salt_still_separates_caches_but_is_not_the_engines(rig):
    salts = [(await rig.send(chat(cache_salt=salt)))[1].request.json["cache_salt"] for salt in ("a/b", "a/b", "c")]
    assert salts[0] == salts[1] != salts[2]
    assert all(salt.isalnum() and len(salt) <= 128 for salt in salts)


async def test_a_urls_engine_gets_its_own_key_and_path(rig):
    await rig.serve(ModelSpec("m", replicas=(ReplicaSpec("u", "url-1", f"{rig.a.address}/team", "served", "secret"),)))
    _, call = await rig.send(chat())
    assert call.request.start == "POST /team/v1/chat/completions HTTP/1.1"
    assert call.request.headers["authorization"] == "Bearer secret"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b"[1]", "must start with '{'"),
        (b"model=m", "must start with '{'"),
        (b'{"model": "m", ', "ends too soon"),
        (b'{"model": "m",}', "trailing comma"),
        (b'{"model": "m", "t": NaN}', "byte 20"),
        (b'{"model": "m"} x', "trailing characters"),
        (b'{"model": "caf\xe9"}', "not UTF-8 (byte 14)"),
        ('{"model": "m"}'.encode("utf-16"), "UTF-16"),
        (b'{"model": "m", "messages": ["\\ud83d"]}', "middle of an emoji"),
        (b"{%b}" % MESSAGES, "'model' is required"),
        (b'{"model": 7, %b}' % MESSAGES, "'model' must be a string; got a number"),
        (b'{"model": "%b"}' % (b"m" * 5000), "at most 4096 bytes"),
        (b'{"model": "m"}', "needs 'messages' as an array; got nothing"),
        (b'{"model": "m", "messages": "Hi"}', "got a string"),
        (b'{"model": "m", "stream": "yes", %b}' % MESSAGES, "'stream' must be true or false"),
        (b'{"model": "m", "stream_options": [], %b}' % MESSAGES, "'stream_options' must be"),
        (b'{"model": "m", "x": %b%b}' % (b"[" * 128, b"]" * 128), "more than 128 levels"),
        (b'{"model": "m", "x": %b' % (b"[" * 5_000_000), "more than 128 levels"),
        (b"{%b}" % b",".join(b'"k%d":0' % i for i in range(257)), "more than 256 top-level"),
        (b"{%b}" % b",".join(b'"k%d":0' % i for i in range(200_000)), "more than 256 top-level"),
        (b'{"model": "m", "messages": ["%b' % (b"x" * 1_000_000), "never closed"),
        (b'{"model": "m", "messages": ["%b"], "t": nope}' % (b"x" * 1_000_000), "counting from byte 1000"),
        (b'{"model": "m", "messages": ["%b"]}{}' % (b"x" * 1_000_000), "closing brace"),
        (b'{"model": "m", "messages": ["%b"],}' % (b"x" * 1_000_000), "name was expected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_body_gets_a_400_that_names_the_cause(rig, body, cause):
    response = await rig.ask(body)
    assert response.status == 400
    assert cause in response.error["message"]
    assert rig.calls.empty()
    assert (await rig.records())[0].outcome == "invalid"


async def test_the_deepest_allowed_body_and_a_bom_are_taken(rig):
    deep = b"[" * 127 + b"]" * 127
    _, call = await rig.send(b'\xef\xbb\xbf\r\n {"model": "m", %b, "x": %b}\r\n' % (MESSAGES, deep))
    assert call.request.body.endswith(deep + b"}")


async def test_curls_form_type_expect_header_and_chunked_upload_work(rig):
    body = json.dumps(chat()).encode()
    client = await rig.connect(
        b"POST /v1/chat/completions?beta=true HTTP/1.1\r\ncontent-type: application/x-www-form-urlencoded\r\n"
        b"expect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n"
    )
    assert (await client.head()).status == 100
    client.send(chunk(body[:9]) + chunk(body[9:]) + chunk(b""))
    assert (await rig.call()).request.json == chat(model="served")


async def test_javas_offer_of_http2_is_declined_and_the_body_kept(rig):
    offer = "connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAEAAEAA\r\n"
    client, call = await rig.send(chat(), headers=offer)
    assert call.request.json == chat(model="served")
    call.send(whole(ANSWER))
    assert (await client.response()).status == 200


async def test_an_announced_oversized_body_is_refused_before_it_is_sent(rig):
    client = await rig.connect(
        b"POST /v1/embeddings HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 33554433\r\n\r\n"
    )
    response = await client.response()
    assert (response.status, response.error["code"]) == (413, "request_too_large")
    assert "32 MiB" in response.error["message"]


@pytest.mark.parametrize("framing", ["content-length: 41943040", "transfer-encoding: chunked"])
async def test_a_client_that_sends_all_of_an_oversized_body_first_still_gets_the_413(rig, framing):
    client = await rig.connect(f"POST /v1/embeddings HTTP/1.1\r\nconnection: close\r\n{framing}\r\n\r\n".encode())
    for _ in range(40):
        client.send(chunk(bytes(1 << 20)) if "chunked" in framing else bytes(1 << 20))
        await client.writer.drain()
    assert (await client.response()).status == 413
    await rig.records()


async def test_held_bodies_are_bounded_but_lock_no_small_request_out(rig, monkeypatch):
    monkeypatch.setattr(reader, "MAX_HELD_BYTES", 1 << 20)
    hog = await rig.connect(post(bytes((1 << 20) + 1))[:-1])
    await until(lambda: rig.worker.state.body_budget.held_bytes == 1 << 20)
    refused = await rig.ask(chat("x" * 100_000))
    assert (refused.status, refused.error["code"], refused.headers["retry-after"]) == (429, "overloaded", "1")
    client, call = await rig.send(chat())
    call.send(whole(ANSWER))
    assert (await client.response()).status == 200
    hog.leave()
    await rig.records(3)


async def test_a_body_is_released_at_the_first_token(rig):
    await rig.streaming(content="x" * 1_000_000)
    assert rig.worker.state.body_budget.held_bytes == 0


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("ZSTD", zstandard.compress)])
async def test_a_compressed_body_is_read_within_the_limit(rig, monkeypatch, encoding, compress):
    monkeypatch.setattr(reader, "MAX_BODY_BYTES", 4 << 20)
    headers, packed = f"content-encoding: {encoding}\r\n", compress(json.dumps(chat()).encode())
    client, call = await rig.send(packed, headers=headers)
    assert call.request.json == chat(model="served")
    client.leave()
    bodies = compress(bytes(5 << 20)), packed[:-9], b"{}"
    assert [(await rig.ask(body, headers=headers)).status for body in bodies] == [413, 400, 400]
    await rig.records(4)


async def test_another_encoding_is_refused_with_the_cure(rig):
    response = await rig.ask(b"x", headers="content-encoding: br\r\n")
    assert (response.status, "gzip or zstd" in response.error["message"]) == (415, True)


async def test_a_websocket_is_declined_with_the_status_that_makes_codex_fall_back(rig):
    assert (await rig.get("/v1/responses", headers="connection: Upgrade\r\nupgrade: websocket\r\n")).status == 426
