"""Replicas that span several GPUs."""

import asyncio

import pytest

from pool.control.operations.messages import AddGpu, Apply, Move, RemoveGpu, Restart
from pool.domain.gpu import Errors
from router.protocol import Outcome
from tests.control.fakes import gpu_id, now
from tests.control.harness import catalog, eventually, said

PAIR = "gpus_per_replica = 2\n"
ON_DEMAND = "min_gpus = 0\nmax_gpus = 1"


def groups(pool, model="big"):
    return sorted([int(gpu[-4:], 16) for gpu in it.gpus] for it in pool.launcher.running if it.spec.model == model)


async def test_one_engine_gets_all_the_gpus_of_a_group_and_keeps_them_over_a_restart(up):
    pool = await up(catalog(small="max_gpus = 1", big=PAIR + "max_gpus = 4"), 5)
    assert (groups(pool), pool.model("big").ready_replicas) == ([[0, 2], [1, 3]], 2)
    assert pool.launcher.on(1).spec.flag("--tensor-parallel-size") == "2"
    await pool.restart()
    assert groups(pool) == [[0, 2], [1, 3]]


@pytest.mark.parametrize("fault", ["corrupt-copies", "hanging-collective"])
@pytest.mark.parametrize("pair", [(0, 2), (0, 4), (2, 6), (1, 7)])
async def test_no_group_spans_a_fault_of_the_fabric(up, fault, pair):
    pool = await up(catalog(big="gpus_per_replica = 4\nmax_gpus = 4"), 10, f"{pair[0]},{pair[1]}={fault}")
    (group,) = groups(pool)
    assert not set(pair) <= set(group) and len({index % 2 for index in group}) == 1


async def test_the_loss_of_a_gpu_drains_its_group_and_the_next_gpu_completes_another(up):
    pool = await up(catalog(big="gpus_per_replica = 4\nmin_gpus = 8\nmax_gpus = 8", small="max_gpus = 1"), 9)
    hit = groups(pool)[0]
    untouched = [it for it in pool.launcher.running if gpu_id(hit[0]) not in it.gpus]
    with pool.serving_throughout("big", "small"):
        pool.host.errors[gpu_id(hit[1])] = Errors(0, 1)
        await eventually(lambda: [pool.gpus()[index] for index in hit] == ["free", "quarantined", "free", "free"])
        await pool.do(AddGpu())
    assert [hit[0], *hit[2:], 9] in groups(pool) and all(it in pool.launcher.running for it in untouched)


async def test_add_gpu_says_how_many_more_are_needed_and_the_last_one_starts_the_model(up):
    pool = await up(catalog(small="", big="gpus_per_replica = 4"), 2)
    assert "big needs 2 more GPUs for a replica of 4" in said(await pool.do(AddGpu()))
    await pool.restart()  # The GPU that waits is not given to another model.
    assert "big needs 1 more GPU for" in said(await pool.do(AddGpu()))
    assert "serves big" in said(await pool.do(AddGpu()))
    assert pool.gpus() == ["small"] + ["big"] * 4


async def test_a_gpu_that_fails_beside_the_others_completes_no_group(up):
    pool = await up(catalog(small="max_gpus = 1", big=PAIR), 2, "1,2=corrupt-copies")
    assert "failed the fabric's checks together" in said(await pool.do(AddGpu()))
    await pool.do(AddGpu())
    assert groups(pool) == [[1, 3]] or groups(pool) == [[2, 3]]


async def test_moves_and_removals_take_whole_replicas(up):
    pool = await up(catalog(big=PAIR + "min_gpus = 4", small=""), 5)
    with pool.serving_throughout("big", "small"):
        assert "given up its whole replica" in said(await pool.do(Move(gpu=str(groups(pool)[0][0]), model="small")))
        assert sorted(pool.gpus()) == ["big", "big", "free", "small", "small"]
        await pool.do(Move(gpu=str(pool.gpus().index("small")), model="big"))
        assert sorted(pool.gpus()) == ["big"] * 4 + ["small"]
        await pool.do(RemoveGpu(gpu=str(pool.gpus().index("big"))))
    assert len(groups(pool)) == 1
    last = str(groups(pool)[0][0])
    assert "no group of free GPUs can stand in" in await pool.refused(RemoveGpu(gpu=last))


async def test_a_rollout_keeps_a_group_serving_with_a_surge_group(up):
    pool = await up(catalog(big=PAIR + "max_gpus = 2"), 4)
    with pool.serving_throughout("big"):
        await pool.do(Restart(model="big"))
        pool.toml = catalog(big=PAIR + 'max_gpus = 2\nvllm_args = ["--new"]')
        await pool.do(Apply())
    assert [it.spec.flag("--new") for it in pool.launcher.running] == [""]


async def test_apply_changes_the_size_of_the_replicas_with_no_outage(up):
    pool = await up(catalog(big=""), 4)
    with pool.serving_throughout("big"):
        for size, expected in ((2, [[0, 2], [1, 3]]), (1, [[0], [1], [2], [3]])):
            pool.toml = catalog(big=f"gpus_per_replica = {size}")
            await pool.do(Apply())
            assert groups(pool) == expected


async def test_a_group_on_demand_takes_several_gpus_and_gives_all_of_them_back(up):
    pool = await up(catalog("idle_s = 60", small="", big=PAIR + "min_gpus = 0\nmax_gpus = 2"), 1)
    for _ in range(2):
        await pool.do(AddGpu(model="small"))
    with pool.serving_throughout("small"):
        pool.call("big", Outcome.UNAVAILABLE)
        await eventually(lambda: sorted(pool.gpus()) == ["big", "big", "small"])
        await asyncio.sleep(60)
        await eventually(lambda: pool.gpus() == ["small"] * 3)


async def test_a_group_that_cannot_be_formed_is_an_outage_and_leaves_no_old_replica_running(up):
    pool = await up(catalog(big="max_gpus = 1"), 2)
    pool.toml = catalog(big="gpus_per_replica = 4")
    assert "would answer 503" in await pool.refused(Apply())
    assert "waits for a group of 4" in said(await pool.do(Apply(force=True))) and not pool.launcher.running


async def test_apply_follows_its_own_skip_checks(up):
    pool = await up(catalog(small="max_gpus = 1"), 3, "1,2=corrupt-copies")
    pool.toml = catalog('skip_checks = ["peer", "collective"]', small="max_gpus = 1", big=PAIR)
    await pool.do(Apply())
    assert groups(pool) == [[1, 2]]


@pytest.mark.parametrize("rebalance", ["false", "true"])
async def test_a_model_that_has_lost_its_group_is_offered_what_another_can_spare(up, rebalance):
    pool = await up(catalog(f"rebalance = {rebalance}", big=PAIR + "max_gpus = 2", small=""), 5)
    with pool.serving_throughout("small"):
        pool.host.errors[gpu_id(groups(pool)[0][0])] = Errors(0, 1)
        await asyncio.sleep(30)
        if rebalance == "false":
            advice = pool.plane.rebalancer.adviser.advise(now())
            assert "that small can spare" in pool.model("big").detail and advice.next_card.gpus == 1
            assert f"`pool move {advice.move.gpu} big`" in pool.model("big").detail
            await pool.do(Move(gpu=advice.move.gpu, model="big"))
    assert pool.router.serves("big")


async def test_no_gpu_is_kept_for_a_group_that_the_heads_do_not_allow(up):
    pool = await up(catalog(small="", big="gpus_per_replica = 6"), 3)
    assert pool.gpus() == ["small"] * 3 and "cannot divide its 32 attention heads" in pool.model("big").detail


async def test_a_group_that_loses_a_removed_gpu_loads_again_with_a_spare(up):
    pool = await up(catalog(big="gpus_per_replica = 4"), 5)
    await pool.do(RemoveGpu(gpu=str(gone := groups(pool)[0][0]), force=True))
    assert groups(pool) == [sorted({0, 1, 2, 3, 4} - {gone})] and pool.router.serves("big")


@pytest.mark.parametrize("rebalance", ["false", "true"])
async def test_a_lost_group_is_made_again_from_what_two_models_can_spare(up, rebalance):
    pool = await up(catalog(f"rebalance = {rebalance}", big="gpus_per_replica = 4\nmax_gpus = 4", a="", b=""), 8)
    with pool.serving_throughout("a", "b"):
        for index in (removed := groups(pool)[0][:2]):
            await pool.do(RemoveGpu(gpu=str(index), force=True))
        await asyncio.sleep(30)
        if rebalance == "false":
            move = pool.plane.rebalancer.adviser.advise(now()).move
            assert sorted(move.donors) == ["a", "b"] and f"`pool move {move.gpu} big`" in pool.model("big").detail
            await pool.do(Move(gpu=move.gpu, model="big"))
    assert sorted(pool.gpus()) == ["a", "b", *["big"] * 4, "free", "free"]
    assert [pool.gpus()[index] for index in removed] == ["free", "free"]


async def test_two_idle_models_give_a_group_its_gpus_back_together(up):
    pool = await up(catalog("idle_s = 60", big=PAIR, c=ON_DEMAND, d=ON_DEMAND), 2)
    for _ in range(2):
        await pool.do(AddGpu(model="big"))
    for name in "cd":
        pool.call(name, Outcome.UNAVAILABLE)
        await eventually(lambda name=name: pool.router.serves(name))
    await eventually(lambda: pool.gpus() == ["big"] * 4)


async def test_a_gpu_that_a_model_on_demand_borrowed_goes_back_to_the_waiting_group(up):
    pool = await up(catalog("idle_s = 60", small="", big="gpus_per_replica = 4", c=ON_DEMAND), 4)
    pool.call("c", Outcome.UNAVAILABLE)
    await eventually(lambda: pool.router.serves("c"))
    await asyncio.sleep(100)
    await pool.do(AddGpu())
    await eventually(lambda: pool.gpus() == ["small"] + ["big"] * 4)


async def test_no_spare_replaces_a_replica_that_a_rollback_has_dropped(up):
    pool = await up(catalog(big=PAIR + "max_gpus = 2"), 6)
    (kept,), pool.toml = groups(pool), catalog(big=PAIR)
    operation = await pool.begin(Apply(), until="loading")
    pool.host.errors[gpu_id(next(it for it in groups(pool) if it != kept)[0])] = Errors(0, 1)
    await asyncio.sleep(100)
    assert "dropped out" in said(operation) and groups(pool) == [kept]
