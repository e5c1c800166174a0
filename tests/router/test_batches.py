"""The batch runner beside a worker, with engines that the test plays."""

import asyncio
import json
import socket

import pytest

from router.batches import runner as runner_module
from router.batches.objects import Batch, File, Status
from router.batches.store import BatchStore
from router.channel import channel_pair
from router.protocol import Capacity, Credit, ModelSpec, Price, Storage, WorkerCommand, WorkerReport
from tests.batches.conftest import CHAT, jsonl, line
from tests.router.conftest import bearer, chat, key, replace, settle
from tests.wire import until, whole

ANSWER = whole(b'{"choices": [],\n"usage": {"prompt_tokens": 10, "completion_tokens": 10}}')
PRICE = Price(10**6, 10**6, 10**6, flex_discount=0.5)  # so that a line costs 10 nano-dollars


class Batches:
    def __init__(self, rig, store, runner):
        self.rig, self.store, self.runner = rig, store, runner

    def submit(self, count, owner="a", **body):
        data, digest = jsonl(line(n, **body) for n in range(count)), key(owner).digest
        self.store.path_of(f"file-{owner}").write_bytes(data)
        self.store.add_file(digest, File(f"file-{owner}", "", "batch", len(data), 0, 2**40), 10**9)
        self.store.add_batch(digest, Batch(f"batch_{owner * 32}", CHAT, f"file-{owner}", None, 0, 2**40), 3600)

    def batch(self, owner="a"):
        return self.store.batch(key(owner).digest, f"batch_{owner * 32}")

    async def ended(self):
        await until(lambda: not self.store.unfinished())
        return self.batch()

    def errors(self):
        lines = self.store.path_of(self.batch().error_file_id).read_bytes().splitlines()
        return [(it["error"] or it["response"]["body"]["error"])["code"] for it in map(json.loads, lines)]


@pytest.fixture
async def batches(rig, tmp_path, monkeypatch):
    async def dial():
        await rig._has_authority.wait()
        ours, theirs = map(rig._stack.enter_context, socket.socketpair())
        await rig.authority.attach(theirs)
        return ours

    monkeypatch.setattr(runner_module, "POLL_S", 0.01)
    await rig._publish(storage=Storage(str(tmp_path), 10**6))
    await rig.allow(key("a", rpm=1, concurrency=1, tpm=1), key("b"))
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=PRICE, fallbacks=("paid",)), ModelSpec("paid"))
    control, channel = await channel_pair(WorkerReport, WorkerCommand)
    running = asyncio.create_task((runner := runner_module.BatchRunner(channel, dial, lambda: rig.now)).run())
    yield Batches(rig, BatchStore(tmp_path), runner)
    runner._steering.cancel()
    await asyncio.wait([runner._steering])
    for cleanup in (running.cancel, runner.link.close, control.close, channel.close):
        cleanup()


async def test_lines_use_none_of_their_keys_rate_limits_and_cost_the_discounted_price(rig, batches):
    batches.submit(3)
    calls = [await rig.call() for _ in range(3)]
    client, live = await rig.send(chat(), headers=bearer("a"))
    assert live.request.json["cache_salt"] == calls[0].request.json["cache_salt"]
    for call in (*calls, live):
        call.send(ANSWER)
    assert (await client.response()).status == 200 and (await batches.ended()).request_counts.completed == 3
    assert [(it.tier, it.cost_nano) for it in batches.store.charges(9)[0]] == [("batch", 10)] * 3
    assert batches.store.path_of(batches.batch().output_file_id).read_bytes().count(b"\n") == 3


async def test_a_batch_stops_within_a_line_of_the_keys_credit(rig, batches, monkeypatch):
    monkeypatch.setattr("router.errors.retry_headers", lambda _: [(b"retry-after-ms", b"1")])
    await rig.allow(key("a"), credit={"a": Credit(limit_nano=135, spent_nano=100)})
    batches.submit(20, max_tokens=20)
    for _ in range(4):
        (await rig.call()).send(ANSWER)
    batch = await batches.ended()
    assert (batch.status, batch.errors.data[0].code) == (Status.COMPLETED, "insufficient_quota")
    assert batches.errors() == ["insufficient_quota"] * 16


@pytest.mark.parametrize("cause", ["expired", "revoked", "quota"])
async def test_a_batch_that_cannot_go_on_keeps_its_results_and_ends_its_running_lines(rig, batches, tmp_path, cause):
    await rig.serve(ModelSpec("m", replicas=(replace(rig.a, id="small", capacity=Capacity(streams=1)),)))
    batches.submit(100)
    (await rig.call()).send(ANSWER)
    call = await rig.call()
    if cause == "quota":
        await rig._publish(storage=Storage(str(tmp_path), 1))
    await settle()
    rig.now += 1
    await until(lambda: batches.batch().request_counts.completed)
    if cause == "expired":
        batches.runner.state.date = lambda: 2**40
    elif cause == "revoked":
        await rig.allow(key("b"))
    status, code = {
        "expired": (Status.EXPIRED, "batch_expired"),
        "revoked": (Status.CANCELLED, "batch_cancelled"),
        "quota": (Status.COMPLETED, "storage_quota_exceeded"),
    }[cause]
    assert ((await batches.ended()).status, batches.errors()) == (status, [code] * 99)
    assert await call.is_closed() and len(batches.store.charges(9)[0]) == 1


async def test_a_line_outlives_the_authority(rig, batches):
    batches.submit(1)
    call = await rig.call()
    await rig.kill_authority()
    await rig.start_authority()
    await until(lambda: rig.authority.state.models.by_name["m"].lines)
    call.send(ANSWER)
    assert (await batches.ended()).request_counts.completed == 1 and rig.calls.empty()
