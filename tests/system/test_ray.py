"""What only real Ray can show: its processes, its restarts, and that nothing of it outlives the pool."""

import contextlib
import ipaddress
import json
import os
import signal
import stat

import psutil
import pytest

from tests.running import Pool, eventually, stream_of, survivors


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ray")
    (folder / "router.py").write_text("raise SystemExit('a file of the user was imported')")
    with contextlib.ExitStack() as running:
        yield Pool(folder, "[models.m-32b-fp8]\n", ray=True, RAY_ADDRESS="someone-elses:6379"), running


@pytest.fixture
def pool(shared):
    """A ready pool with two GPUs. It is started again only if an earlier test ended it."""
    pool, running = shared
    if pool.process is None or pool.process.poll() is not None:
        running.enter_context(pool.up("--stub", "2"))
    pool.until_ready()
    return pool


def helper(pool, module):
    children = psutil.Process(pool.process.pid).children()
    return next(child for child in children if child.status() != psutil.STATUS_ZOMBIE and module in child.cmdline())


def until_replaced(pool, old_pid):
    eventually(lambda: not survivors([old_pid]) and old_pid not in pool.gpus("engine_pid"))
    pool.until_ready()


def test_each_engine_runs_below_its_serve_replica_with_the_environment_of_pool_up(pool):
    for gpu in pool.status()["gpus"]:
        engine = psutil.Process(gpu["engine_pid"])
        assert (gpu["state"], engine.ppid(), engine.nice()) == ("ready", gpu["replica_pid"], psutil.Process().nice())
        assert (engine.environ()["ROCR_VISIBLE_DEVICES"], engine.environ()["HOME"]) == (gpu["id"], os.environ["HOME"])


def test_only_its_owner_can_reach_its_sockets_and_it_talks_only_to_this_host(pool):
    assert stat.S_IMODE((pool.state / "run").stat().st_mode) == 0o700
    processes = [psutil.Process(pid) for pid in survivors([pool.process.pid, *pool.descendants()])]
    peers = {each.raddr.ip.removeprefix("::ffff:") for it in processes for each in it.net_connections() if each.raddr}
    assert peers and all(ipaddress.ip_address(peer).is_loopback for peer in peers)
    ray = psutil.Process(pool.gpus("replica_pid")[0]).parent().environ()
    assert (ray["RAY_AUTH_MODE"], ray["RAY_USAGE_STATS_ENABLED"]) == ("token", "0")
    assert os.path.exists(f"{ray['HOME']}/ray_bootstrap_config.yaml")


@pytest.mark.parametrize("victim", ["engine_pid", "replica_pid"])
def test_a_killed_engine_or_serve_replica_is_replaced_and_its_stream_goes_on(pool, victim):
    stream = stream_of(pool.client(), "m-32b-fp8", 150)
    lost, other = sorted(pool.status()["gpus"], key=lambda gpu: gpu["id"] != stream.response.headers["x-pool-replica"])
    os.kill(lost[victim], signal.SIGKILL)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert f"after {lost['id']} failed it" in pool.do("why", stream.response.headers["x-request-id"])
    until_replaced(pool, lost["engine_pid"])
    assert other["engine_pid"] in pool.gpus("engine_pid")
    assert pool.model("m-32b-fp8")["in_flight"] == 0


def test_an_upgrade_keeps_ray_and_every_engine_and_the_later_tests_run_on_the_upgraded_pool(pool):
    before, head = pool.status(), helper(pool, "pool.serve.head")
    stream = stream_of(pool.client(), "m-32b-fp8", 5000)
    pool.do("upgrade")
    after = pool.status()
    assert after["ready"] and after["router_pid"] != before["router_pid"] and helper(pool, "pool.serve.head") == head
    assert ([it | {"in_flight": 0} for it in after["replicas"]], sum(pool.gpus("in_flight"))) == (before["replicas"], 1)
    assert not json.loads(pool.do("apply", "--dry-run", "--json"))["differences"]
    stream.close()


def test_a_killed_driver_touches_no_engine_and_its_successor_carries_on(pool):
    before = pool.gpus("engine_pid")
    helper(pool, "pool.serve.driver").kill()
    pool.do("restart", "0")
    assert [old == new for old, new in zip(before, pool.gpus("engine_pid"), strict=True)] == [False, True]
    assert not pool.status()["problems"]


def test_a_ray_that_has_lost_its_raylet_is_named_in_the_status_and_started_afresh(pool):
    before = pool.status()["gpus"][0]
    psutil.Process(before["replica_pid"]).parent().kill()
    (problem,) = eventually(lambda: [each for each in pool.status()["problems"] if "Ray head" in each])
    assert "lost its raylet" in problem and "`pool logs ray`" in problem
    until_replaced(pool, before["engine_pid"])
    assert not survivors([before["replica_pid"]]) and not pool.status()["problems"]


def test_sigkill_of_the_pool_leaves_no_process(pool):
    started = pool.descendants()
    pool.process.kill()
    eventually(lambda: not survivors(started))
    assert pool.run("status").returncode == 1
