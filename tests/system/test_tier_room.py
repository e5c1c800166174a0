"""Room for KV tiers in a running pool, on a made-up GPU host whose `vllm` is the stub."""

import openai
import pytest

from tests.running import Pool, eventually
from tests.sysfs import attach, write
from tests.system.test_balancing import HELLO
from tests.system.test_healing import PROBE, VLLM

# Tiers may take 20 GB of it.
HOST = """
import shutil, pool.node.host_budget
pool.node.host_budget.host_memory_bytes = lambda: 25e9
real = shutil.disk_usage
shutil.disk_usage = lambda path: real(path)._replace(total=1e12)
"""


def catalog(**models):
    return "".join(f'[models.{name}]\nsource = "./m-32b"\n{lines}\n' for name, lines in models.items())


def tiers(memory_gb, least=1, most=1):
    return f"kv_tiers.memory_gb = {memory_gb}\nmin_gpus = {least}\nmax_gpus = {most}"


@pytest.fixture
def pool(tmp_path):
    """With two cards, and not yet up."""
    for name, text in {"python": PROBE, "vllm": VLLM, "m-32b/config.json": "{}", "m-32b/model.safetensors": ""}.items():
        write(tmp_path / name, text)
        (tmp_path / name).chmod(0o755)
    write(tmp_path / "site/sitecustomize.py", HOST)
    for node in (1, 2):
        attach(tmp_path / "sys", node, unique_id=node, bus=0x10 * node + 3)
    env = {"POOL_SYSFS": tmp_path / "sys", "POOL_VLLM": tmp_path / "vllm", "PYTHONPATH": tmp_path / "site"}
    return Pool(tmp_path, "", **{name: str(path) for name, path in env.items()})


def test_commands_heed_the_room_for_tiers(pool, tmp_path):
    write(tmp_path / "models.toml", catalog(a=tiers(12, most=2)))
    assert "need 24.0 GB" in pool.do("check") and "need 24.0 GB" in pool.run("up").stderr

    on_demand = {"x": tiers(12, least=0), "y": tiers(2, least=0)}
    write(tmp_path / "models.toml", catalog(a=tiers(6), b=tiers(12, most=2), **on_demand))
    with pool.up():
        attach(tmp_path / "sys", 3, unique_id=3, bus=0x33)
        eventually(lambda: len(pool.cards("id")) == 3)
        assert "need 30.0 GB" in pool.model("x")["detail"]
        refused = pool.run("restart", "--model", "b")
        assert (refused.returncode, "no room for its KV tiers" in refused.stderr) == (1, True)
        assert "need 30.0 GB" in pool.run("add-gpu", "--model", "b").stderr
        assert "x cannot take the card" in pool.do("add-gpu")
        assert pool.cards("model") == ["a", "b", "y"]

        write(tmp_path / "models.toml", catalog(a=tiers(12), b=tiers(6, most=2), **on_demand))
        steps = pool.do("apply", "--dry-run")
        assert steps.index("restart b") < steps.index("restart a")


def test_the_pools_own_moves_pass_over_a_model_whose_tiers_do_not_fit(pool, tmp_path):
    write(tmp_path / "models.toml", catalog(a=tiers(6, most=2)))
    with pool.up():
        write(tmp_path / "models.toml", catalog(a=tiers(6, most=2), large=tiers(16, least=0), small=tiers(2, least=0)))
        pool.do("apply")
        for model in ("large", "small"):
            with pytest.raises(openai.InternalServerError):
                pool.client().chat.completions.create(model=model, messages=HELLO)
        eventually(lambda: sorted(pool.cards("model", "state")) == [("a", "ready"), ("small", "ready")])
        assert "no room" in pool.model("large")["detail"]
        assert "goes to small" in pool.output and "goes to large" not in pool.output
