"""Small models that share a GPU."""

import asyncio
import itertools
from dataclasses import replace

import pytest

from pool.control.operations.messages import AddGpu, Apply, Move, RemoveGpu, Restart
from pool.domain.gpu import Errors
from pool.errors import PoolError
from pool.sizing.engine_memory import fit_of
from router.protocol import Outcome
from tests.control.fakes import LOAD_S, gpu_id, now
from tests.control.harness import catalog, eventually

THIRD = "gpu_share = 0.3\nmax_gpus = 1"
THREE = {"embed": THIRD, "rerank": THIRD, "guard": THIRD}


def sharers(pool):
    return [sorted(it.split("+")) for it in pool.gpus()]


async def test_they_start_one_at_a_time_each_with_a_fixed_amount_of_memory(up):
    pool = await up(catalog(chat="", **THREE), 2)
    assert sharers(pool) == [["chat"], ["embed", "guard", "rerank"]]
    shared, gpu = [it for it in pool.launcher.launched if it.spec.share < 1], pool.state.gpus[gpu_id(1)]
    assert all(later.launched_at > earlier.launched_at + LOAD_S for earlier, later in itertools.pairwise(shared))
    for engine in shared:
        fit = fit_of(engine.spec.weights.shape, gpu.memory_bytes, engine.spec.arguments_on(gpu))
        assert (
            fit.utilization == 0.276 and 0 < fit.fixed_cache_bytes < 0.276 * gpu.memory_bytes - fit.shape.weight_bytes
        )
    assert {it.shared_gpu for it in pool.router.replicas.values()} == {"", gpu_id(1)}


async def test_a_crash_a_restart_or_a_change_of_one_leaves_its_neighbours_alone(up):
    pool = await up(catalog(**THREE), 1)
    embed, *neighbours = pool.launcher.running
    with pool.serving_throughout("rerank", "guard"):
        embed.end()
        await eventually(lambda: not pool.router.serves("embed"))
        await pool.until_ready()
        await pool.do(Restart(model="embed", force=True))
        pool.toml = catalog(rerank=THIRD, guard=THIRD, new="gpu_share = 0.4")
        await pool.do(Apply())
    assert sharers(pool) == [["guard", "new", "rerank"]] and pool.launcher.running[:2] == neighbours
    assert not pool.launcher.double_bookings


async def test_a_restart_uses_spare_room_on_the_same_gpu_to_stay_up(up):
    pool = await up(catalog(embed=THIRD, rerank=THIRD), 1)
    with pool.serving_throughout("embed", "rerank"):
        await pool.do(Restart())
    assert sharers(pool) == [["embed", "rerank"]]


async def test_one_added_gpu_starts_all_the_waiting_models_that_fit_it(up):
    pool = await up(catalog(chat="", **THREE), 1)
    await pool.do(AddGpu())
    assert sharers(pool) == [["chat"], ["embed", "guard", "rerank"]]


async def test_removing_a_shared_gpu_moves_all_of_its_models(up):
    pool = await up(catalog(**THREE), 2)
    with pool.serving_throughout(*THREE):
        await pool.do(RemoveGpu(gpu="0"))
    assert sharers(pool) == [["free"], ["embed", "guard", "rerank"]]


async def test_a_model_too_large_for_its_share_is_told_which_share_it_needs(up):
    pool = await up(catalog(chat="", large='source = "70b-fp8"\ngpu_share = 0.3'), 2)
    assert "raise gpu_share to 0.5" in pool.model("large").detail


@pytest.mark.parametrize("rebalance", ["false", "true"])
async def test_all_the_models_of_a_lost_gpu_come_back_on_one_that_another_model_spares(up, rebalance):
    pool = await up(catalog(f"rebalance = {rebalance}", chat="", embed=THIRD, rerank=THIRD), 3)
    pool.host.errors[gpu_id(sharers(pool).index(["embed", "rerank"]))] = Errors(0, 1)
    await asyncio.sleep(60)
    if rebalance == "false":
        advise = pool.plane.rebalancer.adviser.advise
        await pool.do(Move(gpu=advise(now()).move.gpu, model="embed"))
        room = advise(now()).next_card
        assert (room.model, room.gpus) == ("rerank", 0)
        assert f"`pool add-gpu {room.gpu} --model rerank`" in pool.model("rerank").detail
        await pool.do(AddGpu(gpu=room.gpu, model="rerank"))
    assert sorted(sharers(pool)) == [["chat"], ["embed", "rerank"], ["quarantined"]]


async def test_two_idle_models_give_their_gpu_back_together(up):
    on_demand = THIRD + "\nmin_gpus = 0"
    pool = await up(catalog("idle_s = 60", chat="", embed=on_demand, rerank=on_demand), 1)
    await pool.do(AddGpu(model="chat"))
    for name in ("embed", "rerank"):
        pool.call(name, Outcome.UNAVAILABLE)
        await eventually(lambda name=name: pool.router.serves(name))
    await eventually(lambda: pool.gpus() == ["chat", "chat"])


@pytest.mark.parametrize(("share", "is_listed"), [(0.4, True), (0.6, False)])
async def test_a_model_on_demand_is_listed_only_if_one_gpu_has_room_for_its_share(up, share, is_listed):
    pool = await up(catalog(a="gpu_share = 0.6", b="gpu_share = 0.6"), 2)
    pool.toml += f"[models.c]\ngpu_share = {share}\nmin_gpus = 0"
    await pool.do(Apply())
    assert pool.model("c").on_demand == ("c" in pool.router.listed()) == is_listed


async def test_each_share_is_stored_and_a_full_gpu_takes_no_further_replica(up):
    pool = await up(catalog(**THREE), 1)
    assert [(len(it.gpus), it.share) for it in pool.disk.load().replicas] == [(1, 0.3)] * 3
    with pytest.raises(PoolError, match="already has"):
        pool.state.desired.with_replica(replace(pool.state.desired.replicas[0], id="fourth"))
