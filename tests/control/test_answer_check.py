"""Replicas whose answers are wrong, in a whole control plane."""

import asyncio

from pool.control.operations.messages import AddGpu, Apply
from tests.control.fakes import gpu_id
from tests.control.harness import catalog, eventually
from tests.pool.test_answers import NONSENSE, RIGHT, texts

GARBAGE = texts("!" * 24)


def answering(answers_of):
    def prepare(pool):
        pool.launcher.answers_of, pool.launcher.answer_s = answers_of, 3

    return prepare


async def routed_within(pool, seconds):
    """Returns the label of each replica that could get a request at any time."""
    labels = set()
    for _ in range(10 * seconds):
        labels |= {it.label for it in pool.router.replicas.values() if it.routable}
        await asyncio.sleep(0.1)
    return labels


def on_gpu(index, answers, others):
    return answering(lambda engine: answers if gpu_id(index) in engine.gpus else others)


async def test_garbage_never_gets_a_request_and_a_gpu_that_alone_gives_it_is_quarantined(up):
    pool = await up(catalog(a=""), 2, wait=False, prepare=on_gpu(1, GARBAGE, texts(*RIGHT)))
    await eventually(lambda: pool.details()[1] == "checking its answers")
    assert await routed_within(pool, 90) == {gpu_id(0)}
    assert pool.gpus() == ["a", "quarantined"]
    assert "garbage, such as '!!!" in pool.details()[1]


async def test_garbage_on_every_gpu_is_the_models_fault_and_can_be_accepted(up):
    pool = await up(catalog(a=""), 2, wait=False, prepare=answering(lambda engine: GARBAGE))
    assert await routed_within(pool, 120) == set()
    assert pool.gpus() == ["starting"] * 2 and "check_answers = false" in pool.details()[0]
    pool.toml = catalog(a="check_answers = false")
    await pool.do(Apply())
    assert pool.gpus() == ["a", "a"]


async def test_a_rollout_stops_at_the_first_wrong_answer(up):
    prepare = answering(lambda engine: GARBAGE if engine.spec.flag("--dtype") else texts(*RIGHT))
    pool = await up(catalog(a=""), 3, prepare=prepare)
    before, pool.toml = pool.pids(), catalog(a='vllm_args = ["--dtype", "half"]')
    with pool.serving_throughout("a"):
        assert "garbage" in await pool.refused(Apply())
    assert sum(bool(it.spec.flag("--dtype")) for it in pool.launcher.launched) == 1
    assert (pool.gpus(), len(set(before) & set(pool.pids()))) == (["a"] * 3, 2)


async def test_a_models_only_replica_is_compared_with_the_one_before_it(up):
    prepare = answering(lambda engine: texts(*(NONSENSE if engine.spec.flag("--dtype") else RIGHT)))
    pool = await up(catalog(a=""), 1, prepare=prepare)
    pool.toml = catalog(a='vllm_args = ["--dtype", "half"]')
    assert "nothing in common" in await pool.refused(Apply(force=True))
    pool.toml = catalog(a='vllm_args = ["--dtype", "half"]\nsource = "other-weights"')
    await pool.do(Apply(force=True))


async def test_fluent_nonsense_is_found_out_once_another_replica_knows_better(up):
    pool = await up(catalog(a=""), 1, prepare=on_gpu(0, texts(*NONSENSE), texts(*RIGHT)))
    await asyncio.sleep(600)
    await pool.do(AddGpu())
    await asyncio.sleep(1)
    assert await routed_within(pool, 90) == {gpu_id(1)}
    assert pool.gpus() == ["quarantined", "a"]


async def test_a_disagreement_that_nothing_decides_quarantines_no_gpu(up):
    pool = await up(catalog(a=""), 2, wait=False, prepare=on_gpu(1, texts("unsafe"), texts("safe")))
    assert await routed_within(pool, 120) == {gpu_id(0)}
    assert pool.gpus() == ["a", "starting"] and "nothing in common" in pool.details()[1]


async def test_a_first_answer_may_take_as_long_as_a_kernel_takes_to_compile(up):
    def prepare(pool):
        pool.launcher.answer_s = 200

    assert len((await up(catalog(a=""), 1, prepare=prepare)).launcher.launched) == 1
    impatient = await up(catalog("hang_timeout_s = 100", a=""), 1, wait=False, prepare=prepare)
    await eventually(lambda: "within the 100 s of hang_timeout_s" in impatient.details()[0])


async def test_an_engine_at_a_url_is_checked_only_if_its_table_asks_for_that(up):
    toml = catalog(a='urls = ["http://a"]', b='urls = ["http://b"]\ncheck_answers = true')
    pool = await up(toml, 0, wait=False, prepare=answering(lambda engine: GARBAGE))
    await asyncio.sleep(30)
    assert pool.urls() == [("http://a", True), ("http://b", False)]
    pool.launcher.answers_of = lambda engine: texts(*RIGHT)
    await pool.until_ready()
