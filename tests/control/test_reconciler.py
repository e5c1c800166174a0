"""A replica's life: its states, backoff, load slots, and failures that must stay its own."""

import asyncio
import itertools
from collections import Counter
from unittest.mock import Mock

import pytest

from pool.control.operations.messages import RemoveGpu, Restart
from pool.control.snapshot import model_specs
from pool.domain.backend import Backend
from pool.domain.deployment import Exit
from pool.domain.replica import TRANSITIONS, Event, State
from pool.scheduling.load_order import SLOT_S, Waiting, grant_slots
from router.protocol import ReplicaLoad
from tests.control.fakes import FakeClient, gpu_id
from tests.control.harness import catalog, eventually
from tests.hub import CONFIG


def test_every_state_is_reachable_and_leads_to_stopped():
    def reachable(start):
        found = {start}
        while more := {after for state in found for after in TRANSITIONS[state].values()} - found:
            found |= more
        return found

    assert reachable(State.PENDING) == set(State)
    assert all(State.STOPPED in reachable(state) for state in State)


async def test_an_illegal_transition_names_the_state_and_the_event_and_changes_nothing(up):
    (replica,) = (await up(catalog(a=""), 1)).state.replicas.values()
    with pytest.raises(ValueError, match=r"is ready.*LAUNCHED"):
        replica.apply(Event.LAUNCHED)
    assert replica.state is State.READY


@pytest.mark.parametrize(("fault", "what"), [("fails", "failed to start"), ("crashes", "crashed soon after its start")])
async def test_an_engine_that_keeps_failing_is_backed_off_and_the_others_serve(up, fault, what):
    def prepare(pool):
        pool.launcher.fault = lambda engine: fault if engine.spec.model == "bad" else None

    pool = await up(catalog(good="", bad=""), 2, wait=False, prepare=prepare)
    for delay_s in (5, 10, 20, 40, 80, 160, 300):
        await eventually(lambda delay_s=delay_s: f"{what}, next try after {delay_s} s" in pool.details()[1])
    assert (pool.gpus()[0], pool.model("bad").ready_replicas) == ("good", 0)
    times = [engine.launched_at for engine in pool.launcher.launched if engine.spec.model == "bad"]
    assert all(after - before > 5 * 2**index for index, (before, after) in enumerate(itertools.pairwise(times)))


@pytest.mark.parametrize(("was_killed", "uptime_s"), [(True, 15), (False, 130)])
async def test_an_engine_that_exits_now_and_then_is_restarted_at_once(up, was_killed, uptime_s):
    pool = await up(catalog(a=""), 1)
    for _ in range(5):
        await asyncio.sleep(uptime_s)
        pid = pool.pids()
        pool.launcher.on(0).end(was_killed)
        await eventually(lambda pid=pid: pool.gpus() == ["a"] and pool.pids() != pid, timeout_s=7)
    assert len(pool.launcher.launched) == 1


async def test_an_engine_that_hangs_leaves_the_routing_and_is_then_replaced(up):
    pool = await up(catalog(a=""), 1)
    before, pool.launcher.on(0).answers = pool.pids(), False
    await eventually(lambda: pool.gpus() == ["checking"], timeout_s=2)
    await eventually(lambda: pool.gpus() == ["a"] and pool.pids() != before, timeout_s=60)


async def test_an_engine_at_a_url_may_come_late_and_go_and_come_back(up):
    pool = await up(
        catalog(m='urls = ["http://m"]'), 0, wait=False, prepare=lambda it: it.launcher.down_urls.add("http://m")
    )
    for _ in range(2):
        await asyncio.sleep(400)
        assert (pool.urls(), pool.router.serves("m")) == ([("http://m", False)], False)
        pool.launcher.down_urls.clear()
        await eventually(lambda: pool.urls() == [("http://m", True)] and pool.router.serves("m"), timeout_s=3)
        pool.launcher.down_urls.add("http://m")


async def test_an_engine_whose_answer_breaks_the_parser_is_only_not_ready(up, monkeypatch):
    async def served(self, names):
        if names[0] == "deep":
            raise RecursionError("maximum recursion depth exceeded")
        return await original(self, names)

    original = FakeClient.served
    monkeypatch.setattr(FakeClient, "served", served)
    pool = await up(catalog(deep='urls = ["http://deep"]', a=""), 1, wait=False)
    await eventually(lambda: pool.gpus() == ["a"])
    assert pool.urls() == [("http://deep", False)]


async def test_a_launch_that_raises_fails_the_operation(up):
    pool = await up(catalog(a=""), 2)
    pool.launcher.launch = lambda *args: 1 / 0
    assert "could not be launched: division by zero" in await pool.refused(Restart())
    assert pool.gpus() == ["starting", "a"]


async def test_a_replica_that_cannot_be_observed_can_still_be_removed(up):
    pool = await up(catalog(a=""), 2)
    pool.launcher.connect = lambda *args: 1 / 0
    pool.launcher.on(0).end()
    await eventually(lambda: pool.plane.supervisor.problems)
    await pool.do(RemoveGpu(gpu="0"))
    assert pool.gpus() == ["free", "a"]


async def test_a_replica_whose_counters_stall_gets_no_requests_while_another_can_take_them(up):
    pool = await up(catalog(a=""), 2)
    for index, routable in enumerate(([False, True], [True, True])):
        replica = next(iter(pool.state.replicas_on(gpu_id(index))), None)
        replica.monitor = Mock(stalled=True, health=replica.health, served=replica.monitor.served)
        assert [it.routable for it in model_specs(pool.state)[0].replicas] == routable


async def test_a_replica_or_a_loop_that_raises_fails_alone_and_is_named_until_it_works_again(up, monkeypatch):
    pool = await up(catalog(bad="", good=""), 2)
    monkeypatch.setattr(pool.launcher, "connect", lambda *args: 1 / 0)
    pool.launcher.on(0).end()
    monkeypatch.setattr(pool.host, "ecc", lambda gpu: open("/nowhere/ecc"))  # noqa: SIM115
    await eventually(lambda: len(pool.plane.supervisor.problems) == 2 and pool.gpus() == ["starting", "good"])
    first, second = sorted(pool.plane.supervisor.problems.values())
    assert "A replica of bad" in first and "ZeroDivisionError" in first and "Reading ECC errors is failing" in second
    monkeypatch.undo()
    await eventually(lambda: pool.gpus() == ["bad", "good"] and not pool.plane.supervisor.problems)


def slots(waiting, held_s=(), started="", limit=9):
    """A waiting replica is its model's letter and a digit, with ! after a failed start."""
    replicas = [Waiting(each[:2], each[0], "!" in each) for each in waiting.split()]
    return " ".join(grant_slots(replicas, held_s, Counter(started), "abc", limit))


def test_first_replicas_come_first_in_catalog_order_and_retries_last():
    assert slots("c1 c2 b1 a1 a2 a3") == "a1 b1 c1 a2 c2 a3"
    assert slots("a2 b2 c1", started="ab") == "c1 a2 b2"
    assert slots("a1! a2 b1 b2") == "a2 b1 b2 a1"


def test_only_free_slots_are_given_and_a_hung_load_loses_its_own():
    assert slots("a1 b1", [5], limit=2) == "a1"
    assert slots("a1 b1", [5, 5, 5], limit=2) == ""
    assert slots("a1 b1", [SLOT_S, 5], limit=2) == "a1"


@pytest.fixture
def one_slot(up, tmp_path):
    """Starts GPUs for a, b and a, with one load slot among them and engines that never finish loading."""
    (tmp_path / "config.json").write_bytes(CONFIG)
    (tmp_path / "model.safetensors").write_bytes(bytes(100))
    toml = catalog('vllm = "true"\nparallel_loads = 1', a=f'source = "{tmp_path}"', b=f'source = "{tmp_path}"')

    def prepare(pool):
        pool.launcher.fault = lambda engine: "hangs"

    return lambda backend: up(toml, 3, backend=backend, wait=False, prepare=prepare)


async def launched(pool, after_s):
    await asyncio.sleep(after_s)
    return [engine.spec.model for engine in pool.launcher.running]


async def test_a_slot_passes_on_once_the_weights_are_read_or_the_load_is_overdue(one_slot):
    pool = await one_slot(Backend.GPU)
    assert await launched(pool, 10) == ["a"]
    assert pool.details()[1] == "waiting for its turn to read weights"
    pool.launcher.on(0).has_read_weights = True
    assert await launched(pool, 10) == ["a", "b"]
    assert await launched(pool, SLOT_S) == ["a", "b", "a"]


async def test_a_crashed_engine_waits_for_no_slot(one_slot):
    pool = await one_slot(Backend.GPU)
    pool.launcher.fault = lambda engine: "crashes" if engine.spec.model == "a" else "hangs"
    await asyncio.sleep(20)
    assert [engine.spec.model for engine in pool.launcher.launched] == ["a", "b", "a"]
    assert pool.launcher.launched[2].gpus == [gpu_id(0)]


async def test_stub_engines_need_no_slot(one_slot):
    assert await launched(await one_slot(Backend.STUB), 1) == ["a", "b", "a"]


async def test_the_pool_is_not_reported_ready_if_an_engine_exits_while_the_router_is_asked(up):
    pool = await up(catalog(a=""), 2)
    assert await pool.plane.confirm_ready() == (True, True)

    async def slow_sync():
        pool.launcher.on(0).end()
        return await asyncio.sleep(0.5, True)

    pool.router.sync = slow_sync
    assert await pool.plane.confirm_ready() == (False, True)


@pytest.mark.parametrize(
    ("bad_answer", "failing_s", "is_restarted"), [("it answers 500", 0, True), ("", 60, True), ("", 0, False)]
)
async def test_an_engine_that_stays_bad_is_restarted_but_not_for_a_callers_faults(
    up, bad_answer, failing_s, is_restarted
):
    pool = await up(catalog(a=""), 2)
    await asyncio.sleep(200)
    before, engine = pool.pids(), pool.launcher.on(0)
    engine.bad_answer, bad_id = bad_answer, engine.instance.id
    pool.router.loads[bad_id] = ReplicaLoad(0, silent_s=9, faults=50, failing_s=failing_s)
    await asyncio.sleep(15)
    if bad_answer:
        assert (pool.gpus(), pool.pids()) == (["checking", "a"], before)
        assert "circuit open: it answers 500" in pool.details()[0] and not pool.router.replicas[bad_id].routable
    await asyncio.sleep(30)
    assert pool.gpus() == ["a", "a"]
    assert [old != new for old, new in zip(before, pool.pids(), strict=True)] == [is_restarted, False]


async def test_a_replica_whose_whole_deployment_has_ended_is_launched_again(up):
    pool = await up(catalog(a=""), 1)
    await asyncio.sleep(200)
    (engine := pool.launcher.on(0)).stop()
    engine.exit = Exit(False, "the pool could not watch the engine", is_final=True)
    await eventually(lambda: len(pool.launcher.launched) == 2 and pool.gpus() == ["a"], 60)
