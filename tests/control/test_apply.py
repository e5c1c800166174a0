"""`pool apply`, and the room that KV tiers need on the host."""

import pytest

from pool.control import resolver
from pool.control.operations.messages import AddGpu, Apply, Restart
from pool.domain.host_budget import HostBudget
from pool.domain.vllm_build import Build
from pool.errors import PoolError
from router.protocol import Outcome
from tests.control.fakes import gpu_id
from tests.control.harness import catalog, ended, eventually, said

NEW_FLAGS = 'vllm_args = ["--new"]'
OLD, NEW, DEAD = (f'urls = ["http://{name}"]' for name in ("old", "new", "dead"))


def is_new(engine):
    return "--new" in engine.spec.arguments


async def test_a_new_vllm_replaces_the_engines_and_one_that_has_stopped_answering_does_not(up, monkeypatch):
    build = Build("0.19.1")
    monkeypatch.setattr(resolver, "_build_of", lambda *_: build)
    pool = await up(catalog(a=""), 2)
    before, build = pool.pids(), Build()
    assert "no longer tells its version" in said(await pool.run(Apply()))
    assert pool.pids() == before
    build = Build("0.32.0")
    assert "vLLM 0.19.1 -> 0.32.0" in said(await pool.do(Apply()))
    assert pool.pids() != before


async def test_only_the_changed_model_is_restarted_and_a_dry_run_restarts_nothing(up):
    pool = await up(catalog(a="", b=""), 3)
    before, pool.toml = pool.pids(), catalog(a=NEW_FLAGS, b="")
    assert said(await pool.do(Apply(dry_run=True))).count("restart a") == 2
    assert pool.pids() == before
    with pool.serving_throughout("a", "b"):
        await pool.do(Apply())
    assert [is_new(pool.launcher.on(index)) for index in range(3)] == [True, False, True]
    assert pool.pids()[1] == before[1]


async def test_a_model_that_does_not_fit_changes_nothing(up):
    pool = await up(catalog(a=""), 1)
    before, pool.toml = pool.pids(), catalog(a='source = "x-480b-fp8"')
    assert "does not fit" in await pool.refused(Apply())
    assert pool.pids() == before


async def test_a_rollout_that_fails_midway_restores_the_old_engines(up):
    pool = await up(catalog(a="", b=""), 3)
    stored, pool.toml = pool.disk.load(), catalog(a=NEW_FLAGS, b="")
    pool.launcher.fault = lambda engine: "fails" if is_new(engine) and engine.gpus == [gpu_id(2)] else None
    with pool.serving_throughout("a", "b"):
        assert "no kernel\nThe pool is as it was." in await pool.refused(Apply())
    assert (pool.gpus(), any(map(is_new, pool.launcher.running)), pool.disk.load()) == (["a", "b", "a"], False, stored)
    assert not pool.state.config.models["a"].vllm_args


async def test_a_new_engine_keeps_serving_until_an_old_one_comes_back(up):
    pool = await up(catalog(a=""), 2)
    pool.toml = catalog(a=NEW_FLAGS)
    pool.launcher.fault = lambda engine: None if is_new(engine) and engine.gpus == [gpu_id(0)] else "fails"
    with pool.serving_throughout("a"):
        assert "keeps serving a" in await pool.refused(Apply())
        assert (pool.gpus(), pool.state.is_ready) == (["a", "starting"], False)
        pool.launcher.fault = lambda engine: None
        await pool.until_ready()
    assert not any(map(is_new, pool.launcher.running))


async def test_an_alias_is_not_moved_to_a_model_that_has_no_gpu(up):
    pool = await up(catalog(a="", b='aliases = ["best"]'), 3)
    pool.toml = catalog(a="min_gpus = 2", b="", c='aliases = ["best"]')
    text = await pool.refused(Apply())
    assert "best would move to c" in text and "c waits for a GPU" in text


async def test_an_alias_moves_to_a_new_model_with_no_request_lost(up):
    pool = await up(catalog(a="", b='aliases = ["best"]'), 4)
    pool.toml = catalog(a="", c='aliases = ["best"]')
    with pool.serving_throughout("best", "a"):
        await pool.do(Apply())
    assert (sorted(pool.gpus()), pool.router.listed()) == (["a", "a", "c", "c"], ["a", "c"])


async def test_urls_are_swapped_with_no_request_lost_and_only_for_ones_that_answer(up):
    pool = await up(catalog(m=OLD), 0)
    pool.launcher.down_urls.add("http://dead")
    with pool.serving_throughout("m"):
        pool.toml = catalog(m=DEAD)
        assert "None of the new urls" in await pool.refused(Apply())
        assert pool.urls() == [("http://old", True)]
        pool.toml = catalog(m=NEW)
        await pool.do(Apply())
    assert pool.urls() == [("http://new", True)]


@pytest.mark.parametrize("old_is_gone", [False, True])
async def test_cancelling_the_last_step_of_apply_restores_the_old_urls(up, old_is_gone):
    pool = await up(catalog(m=OLD), 0)
    pool.toml, sync = catalog(m=NEW), pool.router.sync

    async def cancel_at_the_last_sync():
        pool.plane.queue.cancel(operation)
        return await sync()

    with pool.serving_throughout("m"):
        operation = await pool.begin(Apply(), until="draining")
        if old_is_gone:
            pool.router.sync = cancel_at_the_last_sync
        else:
            pool.plane.queue.cancel(operation)
        assert "The pool is as it was." in said(await ended(operation))
    assert (pool.urls(), pool.state.config.models["m"].urls) == ([("http://old", True)], ["http://old"])


async def test_an_unservable_model_holds_no_gpu_but_gets_it_once_it_is_fixed(up):
    pool = await up(catalog(big='source = "x-480b-fp8"', small=""), 2)
    assert pool.gpus() == ["small", "small"] and "does not fit" in pool.model("big").detail
    pool.toml = catalog(big="", small="")
    await pool.restart()
    assert pool.gpus() == ["big", "small"]


def tiers(memory_gb, least=1, most=1):
    return f"kv_tiers.memory_gb = {memory_gb}\nmin_gpus = {least}\nmax_gpus = {most}"


def with_20_gb_for_tiers(pool):
    pool.budget = HostBudget(memory_bytes=25e9)


async def test_a_pool_whose_tiers_do_not_fit_does_not_start(up):
    with pytest.raises(PoolError, match=r"need 24\.0 GB"):
        await up(catalog(a=tiers(12, most=2)), 2, prepare=with_20_gb_for_tiers)


async def test_commands_heed_the_room_for_tiers(up):
    on_demand = {"x": tiers(12, least=0), "y": tiers(2, least=0)}
    pool = await up(catalog(a=tiers(6), b=tiers(12, most=2), **on_demand), 2, prepare=with_20_gb_for_tiers)
    pool.host.order = [0, 1, 2]
    await eventually(lambda: len(pool.gpus()) == 3)
    assert "need 30.0 GB" in pool.model("x").detail
    assert "no room for its KV tiers" in await pool.refused(Restart(model="b"))
    assert "need 30.0 GB" in await pool.refused(AddGpu(model="b"))
    assert "x cannot take the GPU" in said(await pool.do(AddGpu()))
    assert pool.gpus() == ["a", "b", "y"]

    pool.toml = catalog(a=tiers(12), b=tiers(6, most=2), **on_demand)
    steps = said(await pool.do(Apply(dry_run=True)))
    assert steps.index("restart b") < steps.index("restart a")


async def test_the_pools_own_moves_pass_over_a_model_whose_tiers_do_not_fit(up):
    pool = await up(catalog(a=tiers(6, most=2)), 2, prepare=with_20_gb_for_tiers)
    pool.toml = catalog(a=tiers(6, most=2), large=tiers(16, least=0), small=tiers(2, least=0))
    await pool.do(Apply())
    for model in ("large", "small"):
        pool.call(model, Outcome.UNAVAILABLE)
    await eventually(lambda: sorted(pool.gpus()) == ["a", "small"])
    assert "no room" in pool.model("large").detail
    assert "large" not in [engine.spec.model for engine in pool.launcher.launched]


async def test_ray_is_wanted_as_soon_as_a_urls_model_begins_to_load_on_a_gpu(up):
    pool = await up(catalog(m=OLD), 1)
    assert not pool.state.has_managed_models
    pool.toml = catalog(m="")
    await pool.begin(Apply(), until="loading")
    assert pool.state.has_managed_models


async def test_tiers_that_fit_at_the_end_of_a_change_must_also_fit_during_it(up):
    pool = await up(catalog(a=tiers(6), b=tiers(12)), 2, prepare=with_20_gb_for_tiers)
    pool.toml = catalog(a=tiers(12), c=tiers(2))
    assert "only while the change is under way" in await pool.refused(Apply(force=True))


async def test_a_setting_that_deletes_data_counts_only_once_the_apply_can_no_longer_be_rolled_back(up):
    pool = await up(catalog("ledger_days = 35", a="", b=""), 2)
    pool.toml, pool.router.in_flight[pool.launcher.on(1).gpus[0]] = catalog("ledger_days = 1", a="max_gpus = 1"), 1
    operation = await pool.begin(Apply(), until="draining")
    assert (pool.state.config.pool.ledger_days, pool.state.committed_config.pool.ledger_days) == (1, 35)
    pool.router.in_flight.clear()
    await operation.ended.wait()
    assert pool.state.committed_config.pool.ledger_days == 1
