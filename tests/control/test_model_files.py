"""What the pool reads from a model's files reaches the router, and a new revision is rolled out."""

from pool.control.operations.messages import Apply
from pool.control.snapshot import model_specs
from tests.control.harness import catalog, said
from tests.models.folders import write


def offered(pool):
    return {spec.name: (spec.task, spec.tools) for spec in model_specs(pool.state)}


async def test_the_router_learns_the_task_of_a_model_that_runs_and_of_one_on_demand(up, tmp_path):
    source = f'source = "{write(tmp_path / "m", "BertModel", modules=["Pooling"])}"'
    pool = await up(catalog(chat="", runs=source, waits=f"{source}\nmin_gpus = 0"), 2)
    assert offered(pool) == {"chat": ("generate", True), "runs": ("embed", None), "waits": ("embed", None)}


async def test_a_new_model_has_its_task_while_the_old_catalog_is_still_in_force(up, tmp_path):
    pool = await up(catalog(chat="max_gpus = 1"), 2)
    pool.toml += f'[models.new]\nsource = "{write(tmp_path / "m", "BertModel", modules=["Pooling"])}"'
    seen, route = set(), pool.router.route

    def watch(specs):
        seen.update(spec.task for spec in specs if spec.name == "new" and spec.replicas)
        return route(specs)

    pool.router.route = watch
    await pool.do(Apply())
    assert seen == {"embed"}


async def test_a_new_revision_replaces_only_that_models_engines(up):
    pool = await up(catalog(a='revision = "v1"\nmin_gpus = 2', b=""), 3)
    before, pool.toml = pool.pids(), pool.toml.replace("v1", "v2")
    with pool.serving_throughout("a", "b"):
        assert 'a: revision "v1" -> "v2"' in said(await pool.do(Apply()))
    assert [old != new for old, new in zip(before, pool.pids(), strict=True)] == [it == "a" for it in pool.gpus()]
