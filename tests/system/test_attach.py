"""`pool add-gpu --attach` on a made-up GPU host, with a mock of LIQID's director, and a `vllm` that acts as 0.19.1."""

import json
import os

import pytest

from pool.domain.vllm_versions import SHARED_CACHE
from tests import liqid, sysfs
from tests.liqid import STEPS, at
from tests.models import folders
from tests.models.vllm_releases import write_command
from tests.running import HELLO, Pool, eventually

# Each kill takes a start of the pool, so by default only one is tried. tests/pool/test_liqid.py imitates them all.
KILLS = [(moment, step) for step in STEPS for moment in ("before", "after")]
KILLS = KILLS if os.environ.get("KILL_AT_EVERY_STEP") else [("after", "relate/gpu")]
CLOSED = [("before", "edit"), ("after", "done"), ("after", "reprogram")]


@pytest.fixture
def director():
    with liqid.serving(gpus=3) as director:
        yield director


@pytest.fixture
def pool(tmp_path, director):
    sysfs.attach(tmp_path / "sys", 1, 0xA1, bus=0x13)
    model = folders.write(tmp_path / "model", "LlamaForCausalLM")
    catalog = f'{director.table}wait_s = 1\n[models.m]\nsource = "{model}"\nmax_gpus = 2\n'
    env = {"POOL_SYSFS": str(tmp_path / "sys"), "POOL_VLLM": str(write_command(tmp_path / "vllm", "0.19.1"))}
    return Pool(tmp_path, catalog, LIQID=liqid.CREDENTIALS, POOL_SKIP_CHECKS="compute,peer,collective", **env)


def test_an_attach_ends_in_a_serving_gpu(pool, director, tmp_path):
    with pool.up():
        eventually(lambda: SHARED_CACHE in pool.output)
        assert SHARED_CACHE in pool.do("status")
        assert "connecting gpu0 to the machine host-a" in pool.do("add-gpu", "--attach", "--dry-run")
        assert director.posted == []

        unseen = pool.run("add-gpu", "--attach")
        assert "has not seen gpu0 after 1 s" in unseen.stderr and "gpu0 stays attached" in unseen.stderr
        assert (tmp_path / "sys/bus/pci/rescan").read_text() == "1"

        def give_to_the_neighbour():
            director.places["gpu1"] = "neighbour"
            raise liqid.RuleError("another edit is open")

        director.before = at("pool/edit", give_to_the_neighbour)
        refused = pool.run("add-gpu", "--attach").stderr
        assert "whether gpu1 is still free" in refused and "stays attached" not in refused
        director.before, director.places["gpu1"] = lambda _: None, "free"

        director.after = at("fabric/reprogram", ConnectionError)
        unanswered = pool.run("add-gpu", "--attach").stderr
        assert "gpu1 stays attached" in unanswered and "cancelled" not in unanswered

        director.posted.clear()
        director.after = at("fabric/reprogram", lambda: director.machines[1].update(p2p="off"))
        director.on_attached = lambda name: sysfs.attach(tmp_path / "sys", 2, 0xA2, bus=0x23)
        added = pool.run("add-gpu", "--attach", "--json")
        assert (json.loads(added.stdout)["id"], "P2P setting is off" in added.stderr) == ("GPU-00000000000000a2", True)
        assert pool.gpus("model", "state") == [("m", "ready")] * 2
        assert pool.client().chat.completions.create(model="m", messages=HELLO).choices

        assert "No model can take another GPU" in pool.run("add-gpu", "--attach").stderr
        assert director.posted == STEPS
        assert SHARED_CACHE in pool.run("keys", "create", "acme").stderr


@pytest.mark.parametrize(("moment", "step"), KILLS)
def test_sigkill_leaves_no_edit_open_after_the_next_start(pool, director, moment, step):
    def kill():
        pool.process.kill()
        pool.process.wait()
        raise ConnectionError

    with pool.up():
        setattr(director, moment, at(step, kill))
        assert pool.run("add-gpu", "--attach").returncode == 1
    director.before = director.after = lambda _: None
    assert bool(director.edits) == ((moment, step.partition("/")[2]) not in CLOSED)
    with pool.up():
        eventually(lambda: not (pool.state / "fabric-edit.json").exists())
        assert (director.edits, pool.status()["problems"]) == ({}, [])
