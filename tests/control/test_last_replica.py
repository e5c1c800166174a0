"""A model keeps its last ready replica, whatever happens to the operation that was changing it."""

import asyncio

import pytest

from pool.control.operations.messages import AddGpu, Apply, Move, Phase, RemoveGpu, Restart
from pool.domain.gpu import Errors
from tests.control.fakes import gpu_id
from tests.control.harness import catalog, ended, eventually, said

NEW_FLAGS = 'vllm_args = ["--new"]'


def stored(pool):
    return [(replica.model, *replica.gpus) for replica in pool.disk.load().replicas]


@pytest.fixture
async def held(up):
    """A pool whose model no longer starts on GPU 0, and is served by the surge replica of a failed restart."""
    pool = await up(catalog(a="max_gpus = 1"), 2)
    pool.launcher.fault = lambda engine: "fails" if engine.gpus == [gpu_id(0)] else None
    assert "keeps serving a" in await pool.refused(Restart())
    return pool


@pytest.mark.parametrize("force", [False, True])
async def test_a_held_replica_becomes_the_models_own_when_the_failing_gpu_is_removed(held, force):
    with held.serving_throughout("a"):
        await held.do(RemoveGpu(gpu="0", force=force))
        await held.until_ready()
    assert (held.gpus(), stored(held)) == (["free", "a"], [("a", gpu_id(1))])


async def test_a_held_replica_is_restarted_and_leaves_only_by_force(held):
    held.launcher.on(1).end()
    await eventually(lambda: not held.router.serves("a"))
    await eventually(lambda: held.router.serves("a"))
    assert "--force" in await held.refused(RemoveGpu(gpu="1"))
    await held.do(RemoveGpu(gpu="1", force=True))
    assert held.gpus()[1] == "free"


async def test_a_surge_replica_stays_when_the_first_gpu_is_quarantined_during_a_restart(up):
    pool = await up(catalog(a=""), 2)
    await pool.do(RemoveGpu(gpu="1"))
    with pool.serving_throughout("a"):
        operation = await pool.begin(Restart(), until="draining")
        pool.host.errors[gpu_id(0)] = Errors(0, 1)
        assert (await ended(operation)).phase is Phase.FAILED
        await pool.until_ready()
    assert (pool.gpus(), stored(pool)) == (["quarantined", "a"], [("a", gpu_id(1))])


async def test_a_surge_replica_of_a_failed_apply_is_adopted_with_the_old_settings(up):
    pool = await up(catalog(a="max_gpus = 1"), 2)
    pool.toml = catalog(a=f"max_gpus = 1\n{NEW_FLAGS}")
    operation = await pool.begin(Apply(), until="draining")
    pool.host.errors[gpu_id(0)] = Errors(0, 1)
    await ended(operation)
    await pool.until_ready()
    assert (pool.gpus(), "--new" in pool.launcher.on(1).spec.arguments) == (["quarantined", "a"], False)


async def test_a_cancelled_add_keeps_no_replica_of_a_model_that_had_none(up):
    pool = await up(catalog(a="max_gpus = 1", b="min_gpus = 0"), 2)
    await pool.do(RemoveGpu(gpu="1", force=True))
    operation = pool.plane.submit(AddGpu(gpu="1", model="b"))
    while not pool.state.serving_counts()["b"]:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    pool.plane.queue.cancel(operation)
    assert (await ended(operation)).phase is Phase.CANCELLED
    assert pool.gpus() == ["a", "free"]


async def test_a_rollback_that_is_cut_short_still_keeps_every_model_served(up):
    pool = await up(catalog(a="min_gpus = 3\nmax_gpus = 3", b="min_gpus = 2"), 5)
    pool.toml = catalog(a=f"min_gpus = 3\nmax_gpus = 3\n{NEW_FLAGS}", b=f"min_gpus = 2\n{NEW_FLAGS}")
    pool.launcher.fault = lambda it: "hangs" if "--new" in it.spec.arguments and it.gpus == [gpu_id(4)] else None
    with pool.serving_throughout("a", "b"):
        operation = await pool.begin(Apply(), until=f"{gpu_id(4)}  b: loading")
        pool.plane.queue.cancel(operation)
        await pool.do(Move(gpu="0", model="a", force=True))
        assert "still going back" in said(operation) or "did not come back" in said(operation)
        await pool.until_ready()
    assert not any("--new" in engine.spec.arguments for engine in pool.launcher.running)


async def test_a_step_is_refused_if_the_other_replica_has_crashed_since_it_was_planned(up):
    pool = await up(catalog(a="", b=""), 4)
    operation = await pool.begin(Restart(), until="loading")
    pool.launcher.fault = lambda engine: "hangs" if engine.gpus == [gpu_id(3)] else None
    pool.launcher.on(3).end()
    with pool.serving_throughout("a", "b"):
        assert f"{gpu_id(1)} has become the only ready replica of b" in said(await ended(operation))
