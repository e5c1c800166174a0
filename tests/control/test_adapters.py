"""LoRA adapters, which run on their base's replicas."""

import asyncio

from pool.control.operations.messages import AddGpu, Apply, Move, Restart
from router.protocol import Outcome
from tests.control.fakes import gpu_id
from tests.control.harness import catalog, eventually, said

OF_A = 'base = "a"\n'


def loaded(pool):
    return [sorted(path for path in engine.adapters.values()) for engine in pool.launcher.running]


async def test_apply_adds_replaces_and_drops_adapters_with_no_engine_restarted(up):
    pool = await up(catalog(a="", x=OF_A), 2)
    with pool.serving_throughout("a", "x"):
        pool.toml = catalog(a="", x=OF_A + 'revision = "v2"', y=OF_A)
        await pool.do(Apply())
    assert loaded(pool) == [["x@main", "x@v2", "y@main"]] * 2 and pool.router.serves("y")
    (spec,) = (it for it in pool.router.models if it.name == "x")
    assert pool.launcher.on(0).adapters[spec.adapter] == "x@v2"
    await asyncio.sleep(200)  # The old version stays only for the requests that may still wait for it.
    assert loaded(pool) == [["x@v2", "y@main"]] * 2
    for toml in (catalog(a=""), catalog(a="", z=OF_A)):  # Not even the last adapter's going restarts the engines.
        pool.toml = toml
        await pool.do(Apply())
        assert "Nothing to change" in said(await pool.do(Apply()))
    assert pool.router.listed() == ["a", "z"] and len(pool.launcher.launched) == 2


async def test_the_first_adapter_rolls_its_base_out_with_slots(up):
    pool = await up(catalog(a=""), 2)
    with pool.serving_throughout("a"):
        pool.toml = catalog(a="", x=OF_A)
        assert "restart a" in said(await pool.do(Apply()))
    assert pool.model("x").ready_replicas == 2
    assert {it.capacity.adapter_slots for it in pool.router.replicas.values()} == {32}


async def test_adapters_return_after_a_crash_a_restart_and_on_a_new_gpu(up):
    pool = await up(catalog(a="", x=OF_A, y=OF_A), 2)
    with pool.serving_throughout("x", "y"):
        pool.launcher.on(0).end()
        await eventually(lambda: not pool.state.is_ready)
        await pool.until_ready()
        await pool.do(Restart())
        await pool.do(AddGpu())
    await pool.restart()
    assert loaded(pool) == [["x@main", "y@main"]] * 3


async def test_an_adapter_that_an_engine_refuses_is_rolled_back_and_the_old_one_serves_on(up):
    pool = await up(catalog(a="", x=OF_A), 2)
    before = pool.state.desired.catalog.adapters["x"].engine_name
    pool.launcher.adapter_fault = lambda engine, name: "no such module" * (gpu_id(1) in engine.gpus)
    with pool.serving_throughout("x"):
        pool.toml = catalog(a="", x=OF_A + 'source = "other"')
        assert "a could not load x: no such module" in await pool.refused(Apply())
    await pool.until_ready()
    assert [it.adapter for it in pool.router.models] == ["", before]


async def test_a_broken_adapter_harms_neither_its_base_nor_the_others_and_is_tried_again(up):
    def break_x(pool):
        pool.launcher.adapter_fault = lambda engine, name: "bad tensor" * name.startswith("x@")

    pool = await up(catalog(a="", x=OF_A, y=OF_A, gone=OF_A + 'source = "/no/folder"'), 1, prepare=break_x, wait=False)
    await eventually(lambda: pool.router.serves("a") and pool.router.serves("y") and pool.state.serving())
    assert (pool.model("x").detail, pool.details(), pool.state.is_ready) == (
        "bad tensor",
        ["it could not load x"],
        False,
    )
    assert "/no/folder does not exist" in pool.model("gone").detail and "gone" not in pool.router.listed()
    pool.launcher.adapter_fault = lambda engine, name: ""
    await pool.until_ready()
    assert pool.router.serves("x")


async def test_a_model_becomes_an_adapter_and_back_with_no_request_lost(up):
    as_model = catalog(a="max_gpus = 2", x="max_gpus = 1")
    pool = await up(as_model, 3)
    pool.router.in_flight[gpu_id(1)] = 1
    with pool.serving_throughout("a", "x"):
        pool.toml = catalog(a="max_gpus = 2", x=OF_A)
        operation = await pool.begin(Apply(), until="x: draining: 1 in flight")
        pool.router.in_flight.clear()
        await operation.ended.wait()
        assert pool.gpus() == ["a", "free", "a"]
        pool.toml = as_model
        await pool.do(Apply())
    assert pool.gpus() == ["a", "x", "a"]


async def test_a_call_to_an_adapter_loads_its_base_on_demand(up):
    pool = await up(catalog(b="", a="min_gpus = 0\nmax_gpus = 1", x=OF_A), 1)
    await pool.do(AddGpu(model="b"))
    assert pool.model("x").on_demand
    pool.call("x", Outcome.UNAVAILABLE)
    await eventually(lambda: pool.router.serves("x"))


async def test_a_command_for_gpus_points_from_an_adapter_to_its_base(up):
    pool = await up(catalog(a="", x=OF_A), 1)
    assert "runs on the replicas of a. Name a instead" in await pool.refused(Move(gpu="0", model="x"))


async def test_while_a_base_changes_its_weights_each_engine_serves_the_adapter_made_for_its_own(up):
    pool, pairs = await up(catalog(a='source = "old"', x=OF_A + 'source = "for-old"'), 2), set()
    pool.toml = catalog(a='source = "new"', x=OF_A + 'source = "for-new"')
    with pool.serving_throughout("x"):
        operation = pool.plane.submit(Apply())
        while not operation.ended.is_set():
            pairs |= {(it.spec.source, path) for it in pool.launcher.running for path in it.adapters.values()}
            await asyncio.sleep(0.1)
    assert pairs == {("old", "for-old@main"), ("new", "for-new@main")} and "Applied" in said(operation)


async def test_a_rollout_stops_at_an_engine_that_refuses_an_adapter(up):
    pool = await up(catalog(a="", x=OF_A), 2)
    pool.launcher.adapter_fault = lambda engine, name: "no kernel" * (engine.spec.flag("--new") is not None)
    pool.toml = catalog(a='vllm_args = ["--new"]', x=OF_A)
    with pool.serving_throughout("x"):
        assert "could not load x: no kernel" in await pool.refused(Apply())


async def test_many_adapters_do_not_keep_the_only_replica_down(up):
    pool = await up(catalog(a="", **{f"x{number}": OF_A for number in range(60)}), 1)
    pool.launcher.on(0).end()
    await asyncio.sleep(20)
    assert pool.router.serves("a") and pool.router.serves("x0") and not pool.router.serves("x59")


async def test_the_slots_do_not_carry_over_to_another_source(up):
    pool = await up(catalog(a="", x=OF_A), 2)
    pool.toml = catalog(a='source = "other"')
    await pool.do(Apply())
    assert not any(engine.spec.adapter_slots for engine in pool.launcher.running)


async def test_a_new_version_waits_for_an_engine_that_is_loading_and_is_rolled_back_if_refused(up):
    pool = await up(catalog(a="", x=OF_A), 1)
    good = pool.state.desired.catalog.adapters["x"].engine_name
    pool.launcher.adapter_fault = lambda engine, name: "bad tensor" * (name != good)
    pool.launcher.on(0).end()
    await eventually(lambda: not pool.router.serves("a"))
    pool.toml = catalog(a="", x=OF_A + 'revision = "v2"')
    assert "could not load x: bad tensor" in await pool.refused(Apply())
    assert pool.router.serves("x")


async def test_a_call_to_an_unservable_adapter_takes_no_gpu_for_its_base(up):
    broken = OF_A + 'source = "/no/folder"'
    pool = await up(catalog("idle_s = 60", b="", a="min_gpus = 0\nmax_gpus = 1", x=broken), 2)
    await eventually(lambda: pool.gpus() == ["b", "b"])
    pool.call("x", Outcome.UNAVAILABLE)
    await asyncio.sleep(20)
    assert pool.gpus() == ["b", "b"]


async def test_apply_does_not_wait_for_a_base_that_cannot_start_or_call_its_adapter_loaded(up):
    pool = await up(catalog(a="", x=OF_A), 1)
    pool.launcher.fault = lambda engine: "fails"
    pool.launcher.on(0).end()
    await eventually(lambda: not pool.router.serves("a"))
    pool.toml = catalog(a="", x=OF_A + 'revision = "v2"')
    assert "x: it loads once a serves" in said(await pool.do(Apply()))
