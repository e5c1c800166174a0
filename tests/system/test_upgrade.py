"""`pool upgrade` and the router's processes in a running pool. tests/system/test_ray.py upgrades one that runs Ray."""

import json
import os
import shutil
import signal
import sqlite3

import psutil
import pytest

from pool.admin.client import AdminClient
from pool.control.operations.messages import Upgrade
from pool.store.folder import StateFolder
from tests.running import HELLO, ROOT, Pool, eventually, steady_load, stream_of, stub_engine, survivors

CATALOG = '[sla]\nenforce = false\n[models.m]\nurls = ["{}"]\n'


class Installation:
    """A copy of the code that hides the real installation, so that a test can play `pip install`."""

    def __init__(self, folder):
        self.folder = folder
        for package in ("pool", "router"):
            shutil.copytree(ROOT / package, folder / package)
        shutil.copy(ROOT / "models.toml", folder)
        (folder / "gpu_pool-0.dist-info").mkdir()
        self._broken = None
        self.install("1.0")

    def install(self, version, broken_file=None, appended=""):
        (self.folder / "gpu_pool-0.dist-info/METADATA").write_text(f"Name: gpu-pool\nVersion: {version}\n")
        for file in filter(None, (self._broken, broken_file)):
            (self.folder / file).write_text((ROOT / file).read_text() + appended * (file == broken_file))
        self._broken = broken_file


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder, installation = tmp_path_factory.mktemp("pool"), Installation(tmp_path_factory.mktemp("site"))
    with stub_engine(folder, "m") as (url, _):
        pool = Pool(folder, CATALOG.format(url), ray=True, PYTHONPATH=str(installation.folder))
        pool.install = installation.install
        with pool.up():
            yield pool


def serving(pool):
    status = pool.status()
    return [status["router_pid"], *(it["pid"] for it in status["router"]["workers"] if not it["retiring"])]


def test_an_upgrade_replaces_the_router_while_a_stream_and_a_connection_go_on(pool):
    client, before, catalog = pool.client(), serving(pool), pool.folder / "models.toml"
    stream, text = stream_of(pool.client(), "m", 30_000), catalog.read_text()
    catalog.write_text("not applied, and not valid")
    stored = client.responses.create(model="m", input="Hello", max_output_tokens=1)
    pool.install("2.0")
    with steady_load(pool, "m"):
        assert pool.status()["version"] == "1.0"
        assert "Upgraded from 1.0 to 2.0" in json.loads(pool.do("upgrade", "--json"))["message"]
    catalog.write_text(text)
    status = pool.status()
    assert (status["version"], status["pid"], status["ready"]) == ("2.0", pool.process.pid, True)
    assert not set(serving(pool)) & set(before) and survivors(before) == before[1:]
    assert client.chat.completions.create(model="m", messages=HELLO, max_tokens=1).usage.completion_tokens == 1
    assert client.responses.retrieve(stored.id) == stored
    assert next(stream).choices and pool.model("m")["in_flight"] == 1
    stream.close()
    eventually(lambda: not survivors(before))
    (total,) = json.loads(pool.do("usage", "--by", "model", "--json"))["rows"]
    with sqlite3.connect(pool.state / "ledger.db") as ledger:
        outcomes = dict(ledger.execute("SELECT outcome, count(*) FROM requests GROUP BY 1"))
    assert outcomes == {"completed": total["requests"] - 1, "abandoned": 1}


@pytest.mark.parametrize(
    ("file", "fault", "rehearse", "said"),
    [
        ("router/messages.py", "PROTOCOL += 1", True, "cannot be taken up in place"),
        ("pool/control/router/router.py", "del Router.adopt", True, "has no attribute 'adopt'"),
        ("pool/control/upgrade/facts.py", "del adopt_replicas", False, "has no attribute 'adopt_replicas'"),
        ("router/authority/memory.py", "del restore", False, "has no attribute 'restore'"),
    ],
)
def test_a_version_that_fails_at_any_step_leaves_the_old_one_serving(pool, file, fault, rehearse, said):
    (_, worker), version = serving(pool), pool.status()["version"]
    pool.install("3.0", file, fault)
    with steady_load(pool, "m"):
        *_, outcome = AdminClient(StateFolder(pool.state)).follow(Upgrade(rehearse=rehearse))
    assert outcome.exit_status == 1 and said in outcome.error
    pool.until_ready()
    assert (pool.status()["version"], serving(pool)[1:]) == (version, [worker])


def test_an_upgrade_is_refused_while_a_file_would_keep_the_next_version_from_starting(pool):
    pool.install("3.0")
    (pool.state / "keys.json").write_text("{broken")
    result = pool.run("upgrade")
    (pool.state / "keys.json").unlink()
    assert result.returncode == 1 and "keys.json" in result.stderr and "was not changed" in result.stderr


def test_a_worker_that_is_killed_after_a_broken_install_returns_as_the_running_version(pool):
    pool.install("3.0", "router/worker/server.py", "import planted")
    os.kill(worker := serving(pool)[1], signal.SIGKILL)
    eventually(lambda: worker not in serving(pool) and pool.status()["ready"])
    assert pool.client().chat.completions.create(model="m", messages=HELLO, max_tokens=1).choices


def test_apply_changes_the_number_of_workers_and_fails_no_request(pool):
    text = (catalog := pool.folder / "models.toml").read_text()
    with steady_load(pool, "m", "m"):
        for count in (3, 1):
            catalog.write_text(f"[pool]\nrouter_workers = {count}\n{text}")
            pool.do("apply")
            eventually(lambda count=count: len(pool.status()["router"]["workers"]) == count)


def test_upgrades_leak_no_descriptor_and_no_zombie_and_the_pool_still_stops_cleanly(pool):
    process = psutil.Process(pool.process.pid)
    eventually(lambda: sorted(child.pid for child in process.children()) == sorted(serving(pool)))
    links = [os.readlink(path) for path in os.scandir(f"/proc/{process.pid}/fd") if int(path.name) > 2]
    assert len([link for link in links if link.startswith("pipe:")]) == 2 * len(serving(pool))
    assert len([link for link in links if link.endswith("locks/pool")]) == 1
    started, run = pool.descendants(), (pool.state / "run").resolve()
    pool.process.terminate()
    assert (pool.process.wait(30), run.exists()) == (0, False)
    eventually(lambda: not survivors(started))
