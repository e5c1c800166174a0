"""What the pool does by itself: repair, loading on demand and rebalancing."""

import asyncio
from dataclasses import replace

import pytest

from pool.control.controllers.repair import EccTrend
from pool.control.operations import queue
from pool.control.operations.messages import AddGpu, Apply, Options, RemoveGpu, Restart
from pool.control.resolver import CannotPlaceError, resolve_in
from pool.domain.gpu import Errors
from pool.store.audit import THE_POOL
from router.protocol import Outcome, Usage
from tests.control.fakes import gpu_id, now
from tests.control.harness import catalog, eventually

ON_DEMAND = "min_gpus = 0"


def on_first_gpu(fault):
    def prepare(pool):
        pool.launcher.fault = lambda engine: fault if engine.gpus == [gpu_id(0)] else None

    return prepare


@pytest.mark.parametrize(("fault", "cause"), [("fails", "no kernel"), ("crashes", "Segm"), ("is killed", "Segm")])
async def test_a_gpu_on_which_the_engine_keeps_failing_is_replaced_by_a_spare(up, fault, cause):
    pool = await up(catalog(m="max_gpus = 2"), 3, wait=False, prepare=on_first_gpu(fault))
    await eventually(lambda: pool.gpus() == ["quarantined", "m", "m"])
    assert cause in pool.details()[0]


@pytest.mark.parametrize("fault", ["fails", "crashes"])
async def test_a_model_that_fails_everywhere_costs_no_gpu(up, fault):
    def prepare(pool):
        pool.launcher.fault = lambda engine: fault

    pool = await up(catalog(m="max_gpus = 1"), 2, wait=False, prepare=prepare)
    await asyncio.sleep(400)
    assert [gpu_id(1)] in [engine.gpus for engine in pool.launcher.launched]
    assert not pool.state.desired.quarantined


async def test_a_spare_is_released_when_the_first_replica_recovers(up):
    pool = await up(catalog(m="max_gpus = 1"), 2, wait=False, prepare=on_first_gpu("crashes"))
    await eventually(lambda: pool.gpus()[1] == "m")
    pool.launcher.fault = lambda engine: None
    await eventually(lambda: pool.gpus() == ["m", "free"])


async def test_bad_gpus_leave_and_come_back_and_all_of_it_survives_renumbering(up):
    pool = await up(catalog(m="max_gpus = 2"), 3, wait=False, prepare=on_first_gpu("fails"))
    await eventually(lambda: pool.gpus() == ["quarantined", "m", "m"])
    pool.host.order = [3, 0, 1, 2]
    await eventually(lambda: pool.gpus() == ["free", "quarantined", "m", "m"])
    with pool.serving_throughout("m"):
        pool.host.errors[gpu_id(1)] = Errors(0, 1)
        await eventually(lambda: pool.gpus() == ["free", "quarantined", "quarantined", "m"])  # A new GPU is no spare.
        assert "1 uncorrectable" in await pool.refused(AddGpu(gpu="0000:02:00.0"))
        pool.launcher.fault = lambda engine: None
        await pool.do(AddGpu(gpu=gpu_id(0)))
    await pool.do(RemoveGpu(gpu="0"))
    pool.host.order = [1, 0, 3]
    await pool.restart()
    assert pool.gpus() == ["quarantined", "m", "free"]


async def test_a_spare_takes_over_after_ecc_errors_once_the_disk_has_room(up):
    pool = await up(catalog(m="max_gpus = 1"), 2)
    pool.disk.fails, pool.host.errors[gpu_id(0)] = lambda: True, Errors(0, 1)
    await asyncio.sleep(20)
    pool.disk.fails = lambda: False
    await eventually(lambda: pool.gpus() == ["quarantined", "m"])


async def test_a_gpu_that_leaves_the_host_is_dropped_and_keeps_its_model_for_the_next_start(up):
    pool = await up(catalog(a="", b=""), 2)
    pool.host.order, pool.launcher.fault = [1], lambda engine: "fails"
    await asyncio.sleep(60)
    assert pool.gpus() == ["b", "a"]  # A scan can miss a GPU whose engine works.
    pool.launcher.on(0).end()
    await eventually(lambda: pool.gpus() == ["b"])
    pool.host.order, pool.launcher.fault = [1, 0], lambda engine: None
    await pool.restart()
    assert pool.gpus() == ["b", "a"]


def test_corrected_errors_raise_the_alarm_only_when_they_come_quickly():
    trend = EccTrend()
    assert not any(trend.alarm(Errors(5000 + minute, 0), 60 * minute) for minute in range(600))
    assert not trend.alarm(Errors(0, 0), 36_000)  # The GPU was reset.
    assert "rose by 100" in trend.alarm(Errors(100, 0), 36_060)
    assert "1 uncorrectable" in EccTrend().alarm(Errors(0, 1), 0)


async def test_two_gpus_serve_three_models_in_turn_and_an_idle_one_gives_its_gpu_back(up):
    huge = f'{ON_DEMAND}\nsource = "x-480b"'
    pool = await up(catalog("idle_s = 60", steady="", x=ON_DEMAND, y=ON_DEMAND, huge=huge), 2)
    with pool.serving_throughout("steady"):
        assert pool.router.listed() == ["steady", "x", "y", "huge"]
        pool.call("huge", Outcome.UNAVAILABLE)
        await eventually(lambda: "does not fit" in pool.model("huge").detail and len(pool.router.listed()) == 3)
        assert [pool.model(name).recent.verdict for name in ("huge", "y")] == ["down", "waiting"]
        assert "starts loading when it is called" in pool.model("y").detail
        for model in ("y", "x"):
            pool.call(model, Outcome.UNAVAILABLE)
            await eventually(lambda model=model: sorted(pool.gpus()) == ["steady", model])
        await eventually(lambda: pool.gpus() == ["steady"] * 2)


async def test_a_model_that_fails_to_load_on_demand_is_paused_and_force_cancels_the_pools_own_move(up):
    pool = await up(catalog(steady="max_gpus = 2"), 2)
    pool.toml = catalog(steady="max_gpus = 2", bad=ON_DEMAND, slow=ON_DEMAND)
    await pool.do(Apply())
    pool.launcher.fault = lambda engine: {"bad": "fails", "slow": "hangs"}.get(engine.spec.model)
    pool.call("bad", Outcome.UNAVAILABLE)
    await eventually(lambda: "may try again after 60 s" in pool.model("bad").detail)
    assert pool.gpus() == ["steady"] * 2
    pool.call("slow", Outcome.UNAVAILABLE)
    await asyncio.sleep(30)
    await asyncio.wait_for(pool.do(Restart(gpu="1", force=True)), 60)
    assert pool.gpus() == ["steady"] * 2


async def test_a_gpu_is_advised_and_then_moved_to_the_model_that_refuses_with_no_request_failed(up):
    async def traffic(seconds):
        for _ in range(seconds):
            pool.call("calm", work_s=0.05, usage=Usage(0, 0, 10), cost_nano=10_000)
            pool.call("hot", work_s=0.8, usage=Usage(0, 0, 200), cost_nano=200_000)
            pool.call("hot", Outcome.REFUSED, refused_work_s=1.0)
            await asyncio.sleep(1)

    models = {"calm": "price.output = 1", "hot": "price.output = 1"}
    pool = await up(catalog(**models), 3)
    assert pool.plane.rebalancer.adviser.advise(now()).move is None
    with pool.serving_throughout("calm", "hot"):
        await traffic(200)
        advice = pool.plane.rebalancer.adviser.advise(now())
        assert (advice.move.from_model, advice.next_card.model) == ("calm", "hot") and advice.next_card.usd_per_day > 0
        assert pool.gpus().count("hot") == 1
        pool.toml = catalog("rebalance = true", **models)
        await pool.do(Apply())
        await traffic(140)
    assert pool.gpus().count("hot") == 2


async def test_a_spare_that_the_operator_has_made_permanent_is_not_released(up):
    pool = await up(catalog(m="max_gpus = 1"), 2, wait=False, prepare=on_first_gpu("crashes"))
    await eventually(lambda: pool.gpus()[1] == "m")
    pool.launcher.fault, pool.toml = lambda engine: None, catalog(m="min_gpus = 2")
    await pool.do(Apply())
    await asyncio.sleep(300)
    assert pool.gpus() == ["m", "m"]


async def test_a_repair_that_waited_past_its_deadline_is_tried_again(up, monkeypatch):
    monkeypatch.setattr(queue, "BACKGROUND", short := Options(deadline_s=30))
    monkeypatch.setattr(queue.OperationQueue.submit, "__defaults__", (short, THE_POOL))
    pool = await up(catalog(a="max_gpus = 1", b="min_gpus = 2\nmax_gpus = 2"), 4)
    pool.router.in_flight[gpu_id(1)] = 1
    await pool.begin(Restart(gpu="1", drain_s=100), until="draining")
    pool.host.errors[gpu_id(0)] = Errors(0, 1)
    await eventually(lambda: pool.gpus() == ["quarantined", "b", "b", "a"])


async def test_a_replica_that_started_before_the_failures_began_condemns_no_gpu(up):
    pool = await up(catalog(m=""), 2)
    await asyncio.sleep(10)
    pool.launcher.fault = lambda engine: "fails"  # As if the weights had been damaged since.
    pool.launcher.on(0).end()
    await asyncio.sleep(300)
    assert pool.gpus() == ["starting", "m"]


async def test_the_controllers_end_when_the_pool_begins_to_stop(up):
    pool = await up(catalog(a="", x=ON_DEMAND, y=ON_DEMAND), 2)
    await pool.plane.stop_changing()
    await asyncio.sleep(10)
    pool.call("y", Outcome.UNAVAILABLE)
    await asyncio.sleep(3)
    assert pool.plane.supervisor.problems == {}


async def test_a_batch_calls_a_model_on_demand_only_with_a_gpu_that_live_traffic_leaves(up):
    pool = await up(catalog(live="", night=ON_DEMAND), 2)

    async def both_call(seconds, outcome):
        for _ in range(seconds // 5):
            pool.call("night", Outcome.COMPLETED if "night" in pool.gpus() else Outcome.UNAVAILABLE, batch="b")
            pool.call("live", outcome, work_s=0.1)
            await asyncio.sleep(5)
        return sorted(pool.gpus())

    pool.call("live", Outcome.REFUSED)
    assert await both_call(100, Outcome.REFUSED) == ["live", "live"]
    assert await both_call(1200, Outcome.COMPLETED) == ["live", "night"]
    assert await both_call(100, Outcome.REFUSED) == ["live", "live"]
    assert pool.plane.traffic.models["night"].total().admitted == 0


async def test_a_repair_waits_for_the_free_gpu_that_a_restart_has_borrowed(up):
    pool = await up(catalog(a="max_gpus = 1", b="max_gpus = 1"), 3)
    restart = await pool.begin(Restart(model="b"), until=gpu_id(2))
    pool.host.errors[gpu_id(0)] = Errors(0, 1)
    await restart.ended.wait()
    await eventually(lambda: pool.gpus() == ["quarantined", "b", "a"], 60)


async def test_a_small_gpu_does_not_make_a_model_unservable_on_the_others(up):
    pool = await up(catalog(a="max_gpus = 1", big='source = "m-70b-fp8"\nmin_gpus = 0'), 1)
    small = replace(pool.state.gpus[gpu_id(0)], id="small", memory_bytes=16 << 30)
    with pytest.raises(CannotPlaceError):
        await resolve_in(pool.state, "big", small)
    assert not pool.state.desired.catalog.unservable
