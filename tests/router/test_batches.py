"""The batch runner beside a worker, with engines that the test plays."""

import asyncio
import json
import socket

import msgspec
import pytest
from msgspec.structs import replace

from pool.telemetry.metrics import Metrics
from router.batches import runner as runner_module
from router.batches.objects import Batch, File, Status
from router.batches.store import BatchStore
from router.channel import channel_pair
from router.protocol import Capacity, Credit, ModelSpec, Price, Storage, Sync, WorkerCommand, WorkerReport
from router.questions import Reply, Spent
from tests.batches.conftest import CHAT, jsonl, line
from tests.router.conftest import bearer, chat, key
from tests.wire import until, whole

ANSWER = whole(b'{"choices": [],\n"usage": {"prompt_tokens": 10, "completion_tokens": 10}}')
PRICE = Price(10**6, 10**6, 10**6, flex_discount=0.5)  # so that a line costs 10 nano-dollars


def with_one_slot(replica):
    return replace(replica, id="small", capacity=Capacity(streams=1))


class Batches:
    def __init__(self, rig, store, runner):
        self.rig, self.store, self.runner = rig, store, runner
        self.credit_nano, self.records = None, []

    async def play_control_plane(self, control):
        async for report in control:
            self.records += report.records
            if report.ask:
                spent = sum(it.cost_nano for it in self.store.charges(999)[0])
                answer = Spent(spent, self.credit_nano and self.credit_nano - spent)
                control.send(Reply(report.ask.serial, msgspec.msgpack.encode(answer)))

    def submit(self, count, name="a", **body):
        data, digest = jsonl(line(n, **body) for n in range(count)), key("a").digest
        self.store.path_of(f"file-{name}").write_bytes(data)
        self.store.add_file(digest, File(f"file-{name}", "", "batch", len(data), 0, 2**40), 10**9)
        self.store.add_batch(digest, Batch(f"batch_{name * 32}", CHAT, f"file-{name}", None, 0, 2**40), 3600, 10**9)

    def batch(self, name="a"):
        return self.store.batch(key("a").digest, f"batch_{name * 32}")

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
    monkeypatch.setattr("router.errors.retry_headers", lambda _: [(b"retry-after", b"0"), (b"retry-after-ms", b"1")])
    await rig._publish(storage=Storage(str(tmp_path), 10**6))
    await rig.allow(key("a", rpm=1, concurrency=1, tpm=1), key("b"))
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=PRICE, fallbacks=("paid",)), ModelSpec("paid"))
    control, channel = await channel_pair(WorkerReport, WorkerCommand)
    running = asyncio.create_task((runner := runner_module.BatchRunner(channel, dial, lambda: rig.now)).run())
    answering = asyncio.create_task((batches := Batches(rig, BatchStore(tmp_path), runner)).play_control_plane(control))
    yield batches
    runner._steering.cancel()
    await asyncio.wait([runner._steering])
    for cleanup in (running.cancel, answering.cancel, runner.link.close, control.close, channel.close):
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


async def test_a_batch_stops_within_a_line_of_the_keys_credit_and_holds_up_none_of_its_live_requests(rig, batches):
    await rig.allow(key("a"), credit={"a": Credit(limit_nano=135, spent_nano=100)})
    batches.credit_nano = 35
    batches.submit(20)
    first, _ = await rig.call(), await rig.send(chat(), headers=bearer("a"))
    first.send(ANSWER)
    for _ in range(3):
        (await rig.call()).send(ANSWER)
    batch = await batches.ended()
    assert (batch.status, batch.errors.data[0].code) == (Status.COMPLETED, "insufficient_quota")
    assert batches.errors() == ["insufficient_quota"] * 16


async def test_a_batch_that_waits_for_a_replica_does_not_keep_the_keys_money_from_another(rig, batches):
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=PRICE), ModelSpec("unloaded", price=PRICE))
    batches.credit_nano = 200  # a line of the first batch may cost more, and both of the second cost less
    batches.submit(5, "b", model="unloaded")
    await until(lambda: batches.records)
    batches.submit(2, max_tokens=10)
    for call in [await rig.call() for _ in range(2)]:
        call.send(ANSWER)
    await until(lambda: batches.batch().status is Status.COMPLETED)
    assert (batches.batch().request_counts.completed, batches.batch("b").status) == (2, Status.IN_PROGRESS)


async def test_a_line_that_its_engine_always_turns_away_ends_in_the_error_file(rig, batches):
    batches.submit(1)
    for _ in range(10):
        (await rig.call()).send(whole(b'{"error": {"message": "Busy."}}', 429))
    assert (await batches.ended()).request_counts.failed == 1 and batches.errors() == ["overloaded"]


@pytest.mark.parametrize("lost", ["file-a", f"file-{'a' * 32}-output"])
async def test_a_file_that_was_removed_by_hand_fails_its_batch(rig, batches, lost):
    batches.submit(1)
    if lost != "file-a":
        (await rig.call()).send(ANSWER)
    batches.store.path_of(lost).unlink()
    assert ((await batches.ended()).status, batches.batch().errors.data[0].code) == (Status.FAILED, "file_lost")


async def with_one_result(rig, batches):
    """Returns the engine's call for the second line of a hundred, once the first is stored."""
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),)))
    batches.submit(100)
    (await rig.call()).send(ANSWER)
    call = await rig.call()
    rig.now += 1
    await until(lambda: batches.batch().request_counts.completed)
    return call


@pytest.mark.parametrize("status", [Status.EXPIRED, Status.CANCELLED])
async def test_expiry_and_revocation_keep_the_results_and_end_the_running_lines(rig, batches, status):
    call = await with_one_result(rig, batches)
    if status is Status.EXPIRED:
        batches.runner.state.date = lambda: 2**40
    else:
        await rig.allow(key("b"))
    assert ((await batches.ended()).status, batches.errors()) == (status, [f"batch_{status}"] * 99)
    assert await call.is_closed() and len(batches.store.charges(9)[0]) == 1


async def test_results_that_fill_the_keys_storage_stop_the_lines_that_have_not_begun(rig, batches, tmp_path):
    await rig._publish(storage=Storage(str(tmp_path), len(jsonl(map(line, range(100)))) + 1))
    call = await with_one_result(rig, batches)
    await until(lambda: len(batches.runner.link.sessions) == 1)
    call.send(ANSWER)
    assert (await batches.ended()).request_counts.completed == 2
    assert batches.errors() == ["storage_quota_exceeded"] * 98


@pytest.mark.parametrize("is_adopted", [False, True])
async def test_a_line_gives_its_slot_to_a_live_request_and_is_billed_only_for_its_next_run(rig, batches, is_adopted):
    await rig.serve(ModelSpec("m", replicas=(with_one_slot(rig.a),), price=PRICE), ttft_s=2)
    batches.submit(1)
    cut = await rig.call()
    assert (await rig.report()).replicas["small"].runs_only_lines
    if is_adopted:
        await rig.kill_authority()
        await rig.start_authority()
        await until(lambda: rig.authority.state.models.by_name["m"].lines and len(rig.authority.workers) == 2)
    client, live = await rig.send(chat("live"), headers=bearer("b"))
    assert await cut.is_closed() and live.request.json["messages"][0]["content"] == "live"
    assert not (await rig.report()).replicas["small"].runs_only_lines
    live.send(ANSWER)
    assert (await client.response()).status == 200
    await rig.advance(30)
    (await rig.call()).send(ANSWER)
    assert (await batches.ended()).request_counts.completed == 1
    assert [it.cost_nano for it in batches.store.charges(9)[0]] == [10]
    batches.runner.handle(Sync(1))
    await until(lambda: len(batches.records) > 1)
    (metrics := Metrics()).count(batches.records)
    assert {it.name: it.values for it in metrics._of_requests()}["pool.preempted_lines"] == {("m",): 1}
