"""add-gpu, remove-gpu, move and restart, and what every operation guarantees."""

import asyncio
import json
from unittest.mock import Mock

import pytest

from pool.admin.operation_routes import operation_routes
from pool.control.operations.messages import AddGpu, Apply, Check, Move, Phase, RemoveGpu, Restart
from pool.control.operations.queue import MAX_OPERATIONS
from pool.domain.desired import Drain, Quarantine
from pool.domain.gpu import Errors
from pool.errors import PoolError
from pool.store.audit import THE_POOL
from tests.control.fakes import gpu_id, now
from tests.control.harness import catalog, ended, eventually, said

AB = catalog(a="", b='aliases = ["best"]')


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (Restart(gpu="0"), 1, "a would answer 503 while it loads again"),
        (RemoveGpu(gpu="02:00.0"), 1, "--force"),
        (Move(gpu="7", model="a"), 2, "no GPU '7'"),
        (AddGpu(model="bset"), 2, "Did you mean best?"),
        (AddGpu(gpu="0"), 1, "pool move"),
    ],
)
async def test_what_cannot_be_done_is_refused_with_the_fix(up, command, status, message):
    pool = await up(AB, 2)
    error = (await pool.run(command)).error
    assert (error.exit_status, message in str(error), pool.gpus()) == (status, True, ["a", "b"])


async def test_a_cancelled_add_leaves_the_pool_as_it_was_and_a_second_command_waits_its_turn(up):
    pool = await up(AB, 2)
    before = pool.pids(), pool.disk.load()
    first = await pool.begin(AddGpu(), until="loading")
    second = await pool.begin(Apply(), until="Waiting for `pool add-gpu`")
    pool.plane.queue.cancel(first)
    assert "Nothing to change" in said(await ended(second))
    assert (first.phase, str(first.error)) == (Phase.CANCELLED, "It was called off.\nThe pool is as it was.")
    assert (pool.pids(), pool.disk.load()) == before


async def test_a_good_gpu_is_added_and_a_bad_one_quarantined_with_no_request_lost(up):
    pool = await up(AB, 2, "3=corrupt-copies")
    before = pool.pids()
    with pool.serving_throughout("a", "best"):
        assert (await pool.do(AddGpu())).result.model == "a"
        assert "fabric is unchecked" in pool.state.warnings[gpu_id(2)][0]
        assert (await pool.refused(AddGpu())).count("drained meanwhile") == 2
    assert (pool.gpus(), pool.pids()[:2]) == (["a", "b", "a", "quarantined"], before)
    assert pool.disk.load().quarantined[gpu_id(3)].must_pass == ("peer",)
    await pool.restart()
    assert pool.gpus() == ["a", "b", "a", "quarantined"]


async def test_a_gpu_leaves_quarantine_only_by_passing_the_probe_that_it_failed(up):
    pool = await up(catalog(a=""), 1)
    await pool.plane.context.checks.quarantine(gpu_id(0), "wrong copies", ("peer",))
    with pytest.raises(PoolError, match="wrong copies"):
        await pool.restart()
    pool.host.order = [0, 1]
    await pool.restart()
    assert "stays in quarantine until it passes the peer check" in await pool.refused(AddGpu(gpu="0"))
    pool.host.order = [0, 1, 2]
    await pool.do(AddGpu(gpu="0"))
    assert (pool.gpus(), pool.disk.load().quarantined) == (["a", "a", "free"], {})


async def test_a_check_quarantines_a_free_gpu_that_fails(up):
    pool = await up(catalog(a="max_gpus = 1"), 2)
    pool.host.errors[gpu_id(1)] = Errors(0, 1)
    assert not (await pool.do(Check())).report.ok
    assert pool.gpus() == ["a", "quarantined"]


async def test_a_drain_waits_for_running_requests_until_its_deadline(up):
    pool = await up(catalog(a=""), 3)
    pool.router.in_flight.update([gpu_id(0), gpu_id(1)])
    patient = await pool.begin(RemoveGpu(gpu="0"), until="draining: 1 in flight")
    await asyncio.sleep(100)
    del pool.router.in_flight[gpu_id(0)]
    assert "Detaching" in said(await ended(patient)) and not pool.router.cut
    started_at = now()
    await pool.do(RemoveGpu(gpu="1", drain_s=20))
    assert (pool.router.cut, round(now() - started_at, -1)) == ([gpu_id(1)], 20)


async def test_a_removed_gpu_runs_a_surge_replica_and_is_free_again_afterwards(up):
    pool = await up(AB, 3)
    await pool.do(RemoveGpu(gpu="0"))
    before = pool.pids(), pool.disk.load()
    with pool.serving_throughout("b"):
        await pool.do(Restart(model="best"))
    assert [old == new for old, new in zip(before[0], pool.pids(), strict=True)] == [True, False, True]
    assert (pool.gpus(), pool.disk.load()) == (["free", "b", "a"], before[1])


async def test_a_model_moves_to_a_free_gpu_before_it_gives_up_its_last(up):
    pool = await up(catalog(a="max_gpus = 1", b="max_gpus = 1"), 3)
    with pool.serving_throughout("a", "b"):
        await pool.do(RemoveGpu(gpu="0"))
    assert pool.gpus() == ["free", "b", "a"]


async def test_cancelling_during_a_drain_keeps_the_same_engine(up):
    pool = await up(catalog(a=""), 2)
    before, pool.router.in_flight[gpu_id(0)] = pool.pids(), 1
    pool.plane.queue.cancel(restart := await pool.begin(Restart(gpu="0"), until="draining"))
    await ended(restart)
    assert (pool.gpus(), pool.pids()) == (["a", "a"], before)


async def test_a_pool_that_is_killed_in_a_change_starts_as_it_was_before_it(up):
    pool = await up(AB, 3)
    await pool.do(Move(gpu="1", model="a", force=True))
    await pool.do(RemoveGpu(gpu="0"))
    stored = pool.disk.load()
    moving = await pool.begin(Move(gpu="1", model="b"), until="loading")
    assert pool.disk.load().pending.replicas[0].model == "b"
    await pool.restart()
    assert "The pool stopped before `pool move` was done" in said(moving)
    assert (pool.gpus(), pool.disk.load()) == (["free", "a", "a"], stored)


@pytest.mark.parametrize("good_saves", [0, 1, 2])
async def test_a_removal_that_cannot_be_saved_leaves_the_pool_as_it_was(up, good_saves):
    pool = await up(catalog(a=""), 3)
    stored, pids, saves = pool.disk.load(), pool.pids(), iter(range(1000))
    pool.disk.fails = lambda: next(saves) >= good_saves
    assert "No space left" in await pool.refused(RemoveGpu(gpu="0"))
    assert (pool.gpus(), pool.disk.committed()) == (["a"] * 3, stored)
    assert (pool.pids() == pids) is (good_saves == 0)  # Nothing takes effect before it is saved.
    pool.disk.fails = lambda: False
    await pool.do(RemoveGpu(gpu="1"))
    assert pool.disk.load().removed == {gpu_id(1)}


async def test_a_quarantine_takes_effect_on_a_full_disk_and_is_saved_later(up):
    pool = await up(catalog(a=""), 2)
    pool.disk.fails = lambda: True
    await pool.plane.context.checks.quarantine(gpu_id(0), "it smokes")
    await eventually(lambda: pool.gpus() == ["quarantined", "a"] and pool.plane.supervisor.problems)
    pool.disk.fails = lambda: False
    await eventually(lambda: not pool.plane.supervisor.problems)
    assert pool.disk.load().quarantined == {gpu_id(0): Quarantine("it smokes")}


async def test_a_save_that_hangs_fails_the_operation_and_stops_no_restart(up):
    pool = await up(catalog(a=""), 2)
    save, pool.plane.context.writer._save = pool.disk.save, lambda stored: asyncio.Event().wait()
    pool.launcher.on(1).end()
    assert "Check its disk" in await pool.refused(RemoveGpu(gpu="0"))
    assert pool.gpus() == ["a", "a"]
    pool.plane.context.writer._save = save
    await eventually(lambda: not pool.plane.supervisor.problems)


async def test_an_operation_that_misses_its_deadline_is_rolled_back(up):
    pool = await up(AB, 3)
    pool.launcher.fault = lambda engine: "hangs" if engine.spec.model == "b" else None
    assert "deadline of 60 s.\nThe pool is as it was." in await pool.refused(Move(gpu="2", model="b", deadline_s=60))
    assert pool.gpus() == ["a", "b", "a"]


@pytest.mark.parametrize(("force", "limit_s"), [(False, 700), (True, 30)])
async def test_a_rollback_whose_old_engine_hangs_in_loading_has_a_deadline(up, force, limit_s):
    pool = await up(AB, 3)
    pool.launcher.fault = lambda engine: {"a": "hangs", "b": "fails"}[engine.spec.model]
    move = await pool.begin(Move(gpu="2", model="b", drain_s=10), until="Undoing")
    await asyncio.wait_for(pool.do(RemoveGpu(gpu="2", force=force)), limit_s)
    assert "A replica of a did not come back" in str(move.error)


async def test_the_queue_is_bounded_and_a_queued_operation_can_be_cancelled(up):
    pool = await up(AB, 2)
    operations = [pool.plane.submit(AddGpu()) for _ in range(MAX_OPERATIONS)]
    with pytest.raises(PoolError, match="already waiting"):
        pool.plane.submit(Check())
    for operation in operations[1:]:
        pool.plane.queue.cancel(operation)
    await ended(operations[0])
    await pool.do(Check())
    assert (pool.gpus(), len(pool.plane.queue.operations)) == (["a", "b", "a"], MAX_OPERATIONS)
    assert {operation.phase for operation in operations[1:]} == {Phase.CANCELLED}


async def test_removing_a_quarantined_gpu_waits_for_its_engine_which_gets_only_the_pools_drain_time(up):
    pool = await up(catalog(a=""), 2)
    pool.router.in_flight[gpu_id(0)], pool.host.errors[gpu_id(0)] = 1, Errors(0, 1)
    await eventually(lambda: pool.gpus()[0] == "draining")
    started = now()
    await pool.do(RemoveGpu(gpu="0"))
    assert [engine.gpus for engine in pool.launcher.running] == [[gpu_id(1)]]
    assert now() - started == pytest.approx(pool.state.config.pool.drain_s, abs=3)


async def test_a_forced_command_sets_the_drain_time_of_a_replica_that_a_rollback_left_draining(up):
    pool = await up(catalog(a="", b=""), 3)
    pool.toml = catalog(a='vllm_args = ["--new"]', b="")
    operation = await pool.begin(Apply(), until=f"{gpu_id(2)}  a: loading")
    pool.router.in_flight[gpu_id(0)] = 1
    pool.plane.queue.cancel(operation)
    await pool.begin(Apply(dry_run=True, force=True), until="Waiting")
    await asyncio.sleep(60)
    assert operation.phase is Phase.ROLLING_BACK  # A dry run hurries nothing.
    started = now()
    await pool.do(Move(gpu="0", model="b", force=True, drain_s=0))
    assert now() - started < 30


async def test_the_drain_time_of_a_cancelled_command_ends_with_its_rollback(up):
    pool = await up(catalog(a=""), 2)
    pool.plane.queue.cancel(operation := await pool.begin(Restart(gpu="0", drain_s=0), until="loading"))
    await ended(operation)
    assert pool.state.desired.drain == Drain()


async def test_no_rollback_undoes_a_quarantine(up):
    pool = await up(catalog(a=""), 3)
    operation = await pool.begin(Restart(gpu="0"), until="loading")
    pool.host.errors[gpu_id(2)] = Errors(0, 1)
    await eventually(lambda: gpu_id(2) in pool.state.desired.quarantined)
    pool.host.errors.clear()
    pool.plane.queue.cancel(operation)
    assert (await ended(operation)).phase is Phase.CANCELLED
    assert list(pool.disk.load().quarantined) == [gpu_id(2)]


async def test_a_restart_that_fails_halfway_keeps_the_engines_that_it_has_restarted(up):
    pool = await up(catalog(a=""), 3)
    operation = await pool.begin(Restart(), until=f"{gpu_id(1)}  a: loading")
    restarted = pool.pids()[0]
    assert len(pool.state.earlier) == 1
    pool.plane.queue.cancel(operation)
    await ended(operation)
    assert pool.pids()[0] == restarted


async def test_a_removed_gpu_is_checked_before_it_runs_a_surge_replica(up):
    pool = await up(catalog(a=""), 2)
    await pool.do(RemoveGpu(gpu="1"))
    launches, pool.host.errors[gpu_id(1)] = len(pool.launcher.launched), Errors(0, 1)
    assert "is quarantined" in await pool.refused(Restart())
    assert len(pool.launcher.launched) == launches


async def test_a_waiting_command_is_told_which_operation_is_ahead_of_it_now(up):
    pool = await up(catalog(a=""), 2)
    *_, last = map(pool.plane.submit, [Check(), Restart(), Move(gpu="0", model="a")])
    waits = [line.text for line in (await ended(last)).progress]
    assert waits == ["Waiting for `pool check` to finish.", "Waiting for `pool restart` to finish."]


async def test_a_slow_reader_of_an_operation_misses_no_line(up):
    pool, numbers = await up(catalog(a=""), 2), []
    response = await operation_routes(pool.plane, Mock()).routes[0].endpoint(THE_POOL, Restart(), follow=True)
    async for update in response.body_iterator:
        numbers += [line["number"] for line in json.loads(update)["progress"]]
        await asyncio.sleep(3)
    assert numbers == list(range(1, len(numbers) + 1)) and len(numbers) > 5


async def test_each_gpu_keeps_its_model_when_the_pool_restarts_with_a_reordered_catalog(up):
    pool = await up(catalog(a="", b=""), 3)
    before, pool.toml = pool.gpus(), catalog(b="", a="")
    await pool.restart()
    assert pool.gpus() == before != (await up(pool.toml, 3)).gpus()
