"""The verdict is green only while callers are served within the SLA, and its advice helps."""

import asyncio
import shlex

import pytest

from pool.admin.judging.pool import Parts
from pool.control.operations.messages import AddGpu, Move, RemoveGpu
from pool.domain.deployment import Exit
from router.protocol import Circuit, ModelLoad, Outcome, ReplicaLoad
from tests.control.fakes import gpu_id
from tests.control.harness import catalog, eventually

LATE = {"ttft_s": 5, "in_time": False}
URL = "http://engine.test:1"


def calls(pool, count, model="a", outcome=Outcome.COMPLETED, **fields):
    for _ in range(count):
        pool.call(model, outcome, **({"ttft_s": 0.1, "in_time": True} if outcome is Outcome.COMPLETED else {}) | fields)


def brief(pool, **parts):
    verdict = pool.verdict(Parts(**parts))
    return verdict.condition, verdict.severity


def told(pool):
    return "\n".join(map(str, pool.verdict().concerns))


async def follow_advice(pool):
    match shlex.split(command := pool.verdict().concerns[0].cure.command)[1:]:
        case ["move", gpu, model]:
            await pool.do(Move(gpu=gpu, model=model))
        case ["add-gpu", *gpu, "--model", model]:
            await pool.do(AddGpu(gpu=next(iter(gpu), None), model=model))
    return command


async def test_a_pool_is_starting_then_partly_ready_then_idle_and_green_only_after_an_answer(up):
    def hold(pool):
        pool.launcher.fault = lambda it: "hangs" if it is not pool.launcher.launched[0] else None

    pool = await up(catalog(a=""), 4, wait=False, prepare=hold)
    assert brief(pool) == ("starting", "neutral")
    await eventually(lambda: pool.model("a").ready_replicas)
    calls(pool, 5)
    assert (brief(pool), "1 of 4 replicas are ready" in told(pool)) == (("partly_ready", "warning"), True)

    pool = await up(catalog(a="", b=""), 1)
    assert (brief(pool), pool.model("b").verdict.condition) == (("idle", "neutral"), "waiting")
    calls(pool, 1)
    assert brief(pool) == ("kept", "good")
    await asyncio.sleep(310)
    assert brief(pool) == ("idle", "neutral")


async def test_a_model_that_never_starts_is_down_and_not_starting(up):
    pool = await up(catalog(a=""), 1, wait=False, prepare=lambda it: setattr(it.launcher, "fault", lambda _: "fails"))
    await eventually(lambda: brief(pool) == ("down", "critical"))
    assert "ValueError: no kernel" in told(pool) and "`pool logs GPU-" in told(pool)


async def test_engines_at_urls_that_do_not_answer(up):
    toml = catalog(a=f'urls = ["{URL}", "{URL}2"]')
    pool = await up(toml, 0, wait=False, prepare=lambda it: it.launcher.down_urls.update({URL, f"{URL}2"}))
    await eventually(lambda: brief(pool) == ("down", "critical"), 10)
    pool.launcher.down_urls.remove(URL)
    await eventually(lambda: brief(pool) == ("engine_down", "warning"), 10)
    assert f"{URL}2: connection refused" in told(pool)


async def test_quarantined_gpus_are_a_warning_with_their_cure(up):
    pool = await up(catalog(a=""), 6, *(f"{index}=narrow-link" for index in range(4)))
    calls(pool, 5)
    assert (pool.verdict().headline, pool.verdict().severity) == ("4 GPUs are quarantined", "warning")
    assert "reseat" in told(pool) and "`pool add-gpu GPU-57ab000000000003`" in told(pool)
    for index in range(4):
        await pool.do(RemoveGpu(gpu=str(index)))
    assert brief(pool) == ("kept", "good")


async def test_a_pool_with_no_gpu_left_is_down(up):
    pool = await up(catalog(a=""), 1)
    await pool.do(RemoveGpu(gpu="0", force=True))
    assert brief(pool) == ("down", "critical")
    await pool.restart()
    assert brief(pool) == ("down", "critical")


async def test_a_crash_is_named_to_the_operator_and_to_callers(up, caplog):
    pool = await up(catalog(a=""), 1)
    await asyncio.sleep(130)
    pool.launcher.on(0).end(was_killed=False, error_lines="HIP error: illegal memory access")
    await eventually(lambda: brief(pool) == ("down", "critical"), 1)
    assert "crashed (HIP error: illegal memory access)" in told(pool) and "illegal memory access" in caplog.text
    await pool.plane.sync_router()
    assert pool.router.models[0].unavailable_reason == "its engine has crashed, and is loading again"
    await pool.until_ready()
    assert (brief(pool), str(Exit(was_killed=True))) == (("idle", "neutral"), "its engine was killed")


async def test_an_open_circuit_is_a_warning(up):
    pool = await up(catalog(a=""), 2)
    calls(pool, 5)
    pool.router.loads[pool.launcher.on(1).instance.id] = ReplicaLoad(0, 0, circuit=Circuit.OPEN, last_fault="502")
    await eventually(lambda: brief(pool) == ("circuit_open", "warning"), 1)
    assert pool.verdict().concerns[0].gpu == "GPU-57ab000000000001"


@pytest.mark.parametrize(
    ("trouble", "condition"),
    [(LATE, "broken"), ({"on_pace": False}, "broken"), ({"outcome": Outcome.FAILED}, "failing")],
)
async def test_good_minutes_do_not_hide_a_new_trouble_and_an_old_one_says_its_age(up, trouble, condition):
    pool = await up(catalog(a=""), 1)
    calls(pool, 1000, on_pace=True)
    calls(pool, 2, **trouble)
    assert brief(pool) == ("kept", "good")
    await asyncio.sleep(60)
    calls(pool, 3, **trouble)
    assert (brief(pool), "3 of 3 " in told(pool)) == ((condition, "critical"), True)
    calls(pool, 20, **trouble)
    await asyncio.sleep(130)
    assert "25 of 1,025 " in told(pool) and "none in the last 2 min" in told(pool) and "`pool why id`" in told(pool)


async def test_open_requests_that_get_nothing_count_before_they_end(up):
    pool = await up(catalog(a=""), 1)
    calls(pool, 1000)
    pool.router.model_loads["a"] = ModelLoad(in_flight=100, stalled=1)
    assert brief(pool) == ("kept", "good")
    pool.router.model_loads["a"] = ModelLoad(in_flight=8, stalled=8)
    assert (brief(pool), pool.model("a").recent.verdict) == (("stalled", "critical"), "broken")


@pytest.mark.parametrize(
    ("model", "outcome", "code"),
    [
        (None, Outcome.UNAUTHORIZED, "invalid_api_key"),
        ("a", Outcome.LIMITED, "insufficient_quota"),
        ("a", Outcome.INVALID, "context_length_exceeded"),
        ("a", Outcome.ABANDONED, None),
    ],
)
async def test_it_is_not_green_while_every_caller_is_turned_away(up, model, outcome, code):
    pool = await up(catalog(a=""), 1)
    calls(pool, 100)
    calls(pool, 50, model, outcome, code=code)
    assert brief(pool) == ("kept", "good")  # One bad client among good ones is no concern.
    await asyncio.sleep(40)
    calls(pool, 3, model, outcome, code=code)
    assert (brief(pool), (code or "left by its client") in told(pool)) == (("rejecting", "warning"), True)


async def test_a_called_model_on_demand_that_cannot_load_yet_is_not_green(up):
    pool = await up(catalog(a="", b="min_gpus = 0", c="min_gpus = 0"), 2)
    calls(pool, 100)
    calls(pool, 1, "c", Outcome.UNAVAILABLE)
    assert (brief(pool), "c: its callers get 503" in told(pool)) == (("partly_ready", "warning"), True)


@pytest.mark.parametrize(
    ("gpus", "attached", "command"),
    [
        (3, 1, "pool add-gpu GPU-57ab000000000003 --model a"),
        (6, 0, "pool move GPU-57ab000000000001 a"),
        (3, 0, "pool add-gpu --model a"),
    ],
)
async def test_the_advice_for_an_overloaded_model_gives_that_model_a_replica(up, gpus, attached, command):
    pool = await up(catalog(a="", b="", c=""), gpus)
    pool.host.order = list(range(gpus + attached)) if attached else None
    await asyncio.sleep(20)
    before = pool.model("a").ready_replicas
    calls(pool, 40, work_s=1)
    calls(pool, 40, outcome=Outcome.REFUSED, refused_work_s=1)
    assert "40 of 80 requests found no room" in told(pool)
    assert (await follow_advice(pool), pool.model("a").ready_replicas) == (command, before + 1)
    assert "may be enough" in told(pool)


@pytest.mark.parametrize(
    ("settings", "refusal", "advice"),
    [
        ("max_gpus = 1", {}, "max_gpus"),
        (f'urls = ["{URL}"]', {}, "Add another engine to its urls"),
        ("gpus_per_replica = 2", {}, "It needs 2 more GPUs for a replica of 2, so do this once for each"),
        ("", {"code": "prompt_too_long"}, 'too long to start within 2 s. To serve them as flex, set long_prompts = "'),
        ("", {"shed": True}, "router_workers"),
    ],
)
async def test_each_cause_of_a_refusal_has_its_own_advice(up, settings, refusal, advice):
    pool = await up(catalog(a=settings), 2)
    calls(pool, 5, outcome=Outcome.REFUSED, **refusal)
    assert (pool.model("a").recent.verdict, advice in told(pool)) == ("refusing", True)
    assert ("no room" in told(pool)) == (not refusal)
    await asyncio.sleep(40)
    assert pool.verdict().concerns[0].cure is None  # The overload is over, so no GPU should be added for it.


async def test_the_pools_own_parts(up):
    pool = await up(catalog(a=""), 1)
    calls(pool, 5)
    assert brief(pool, router_outage="It is silent.") == ("router_down", "critical")
    assert brief(pool, router_restart="It was killed.") == ("router_restarted", "warning")
    assert brief(pool, problems=["No disk."]) == ("problem", "warning")
    assert brief(pool, bmc_problem="No BMC.") == ("kept", "good")
    assert brief(pool, is_stopping=True, router_outage="It has left.") == ("stopping", "neutral")
    pool.plane.traffic.count([], lost=3, now=asyncio.get_running_loop().time())
    assert brief(pool) == ("problem", "warning")


async def test_a_base_that_is_down_speaks_for_its_adapters(up):
    pool = await up(catalog(a="", x='base = "a"', y='base = "a"'), 1)
    pool.launcher.on(0).end()
    await eventually(lambda: brief(pool) == ("down", "critical"), 1)
    (concern,) = pool.verdict().concerns
    assert ("adapters (2)" in concern.text, concern.gpu, pool.model("x").recent.verdict) == (True, gpu_id(0), "down")


@pytest.mark.parametrize("settings", ["", "min_gpus = 0"])
async def test_the_503s_of_a_first_load_are_no_failures_but_those_of_a_crash_are(up, settings):
    pool = await up(catalog(a=settings), 1, wait=False)
    await asyncio.sleep(1)
    calls(pool, 5, outcome=Outcome.UNAVAILABLE)
    assert brief(pool) == ("starting", "warning")
    await pool.until_ready()
    calls(pool, 1)
    assert brief(pool) == ("kept", "good")
    await asyncio.sleep(20)
    pool.launcher.on(0).end()
    await eventually(lambda: not pool.state.is_ready)
    calls(pool, 5, outcome=Outcome.UNAVAILABLE)
    await pool.until_ready()
    assert (brief(pool), "5 of 6 requests failed" in told(pool)) == (("failing", "critical"), True)


async def test_callers_that_leave_a_silent_engine_before_the_target_are_not_hidden_by_those_that_still_wait(up):
    pool = await up(catalog(a=f'urls = ["{URL}"]'), 0)
    calls(pool, 100)
    await asyncio.sleep(40)
    calls(pool, 10, outcome=Outcome.ABANDONED)
    pool.router.model_loads["a"] = ModelLoad(in_flight=3)
    assert brief(pool) == ("kept", "good")  # Tokens flow.
    pool.router.loads = {replica: ReplicaLoad(3, silent_s=40) for replica in pool.router.replicas}
    await eventually(lambda: brief(pool) == ("rejecting", "warning"), 1)


async def test_a_batch_whose_every_line_fails_is_not_green(up):
    pool = await up(catalog(a=""), 1)
    calls(pool, 5)
    calls(pool, 5, outcome=Outcome.INVALID, batch="b")
    assert brief(pool) == ("rejecting", "warning")
    calls(pool, 1, batch="b")
    assert brief(pool) == ("kept", "good")


async def test_an_unused_gpu_is_offered_before_the_adviser_has_figures(up):
    pool = await up(catalog(a="", b=""), 4)
    calls(pool, 5, outcome=Outcome.REFUSED)
    assert (await follow_advice(pool)).startswith("pool move") and pool.model("a").ready_replicas == 3


async def test_a_called_model_for_which_the_minimums_leave_no_room_gets_its_own_command(up):
    pool = await up(catalog(a="", b="min_gpus = 0"), 1)
    calls(pool, 1, "b", Outcome.UNAVAILABLE)
    assert (await follow_advice(pool), pool.model("b").ready_replicas) == ("pool add-gpu --model b", 1)
