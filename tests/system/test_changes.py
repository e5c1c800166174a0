"""The commands that change a pool, and the admin API behind them. tests/control covers what the operations decide."""

import json
import signal
import subprocess
import sys

import httpx
import pytest

from tests.running import Pool, eventually, steady_load, stream_of

CATALOG = "[models.m-8b]\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Pool(tmp_path_factory.mktemp("changes"), CATALOG).up("--stub", "1") as pool:
        yield pool


@pytest.fixture
def pool(shared):
    """One GPU serves. Each test leaves it so, with any other GPU free."""
    yield shared
    (shared.folder / "models.toml").write_text(CATALOG)
    shared.do("apply")
    assert [state for state in shared.gpus("state") if state != "free"] == ["ready"]


@pytest.fixture
def admin(pool):
    transport = httpx.HTTPTransport(uds=str((pool.state / "run").resolve() / "admin.sock"))
    with httpx.Client(transport=transport, base_url="http://pool/admin/v1") as client:
        yield client


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (["remove-gpu", "m"], 2, "no GPU 'm'"),
        (["move", "0", "x"], 2, "no model 'x'"),
        (["restart", "--drain", "nan"], 2, "--drain"),
    ],
)
def test_a_refusal_gives_its_message_and_exit_status(pool, args, status, said):
    result = pool.run(*args)
    assert (result.returncode, said in result.stderr) == (status, True)


def test_a_file_with_a_mistake_changes_nothing(pool):
    (pool.folder / "models.toml").write_text(CATALOG + "min_gpus = -1")
    result = pool.run("apply")
    assert (result.returncode, "min_gpus" in result.stderr) == (2, True)


def test_a_failed_start_is_told_by_the_engines_own_words_and_rolled_back(pool):
    (pool.folder / "models.toml").write_text(CATALOG + 'vllm_args = ["--max-num-seqs", "0"]')
    result = pool.run("apply", "--force")
    assert (result.returncode, "must be at least 1" in result.stderr, "as it was" in result.stderr) == (1, True, True)


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_command_that_is_interrupted_or_killed_is_rolled_back(pool, admin, signum):
    before = pool.gpus("id", "engine_pid"), (pool.state / "target.json").read_text()
    command = pool.begin("add-gpu", until="waiting for Ray")
    command.send_signal(signum)
    output, _ = command.communicate()
    assert signum == signal.SIGKILL or ("The pool is as it was." in output and command.returncode == 1)
    eventually(lambda: admin.get("operations").json()["operations"][-1]["phase"] == "cancelled")
    assert (pool.gpus("id", "engine_pid"), (pool.state / "target.json").read_text()) == before


def test_a_gpu_is_added_and_another_removed_under_load_and_the_drain_waits_for_a_stream(pool):
    with steady_load(pool, "m-8b"):
        added = json.loads(pool.do("add-gpu", "--json"))
        assert (added["model"], added["id"]) in pool.gpus("model", "id") and "fabric is unchecked" in pool.do("status")
        stream = stream_of(pool.client(), "m-8b", 300)
        assert "Detaching" in pool.do("remove-gpu", stream.response.headers["x-pool-replica"])
        assert list(stream)[-1].choices[0].finish_reason == "length"


def test_an_operation_has_an_id_and_outlives_the_request_that_started_it(admin):
    started = admin.post("operations", json={"kind": "check", "deadline_s": 60})
    path = f"operations/{started.json()['id']}"
    assert (started.status_code, 0 < started.json()["seconds_left"] <= 60) == (202, True)
    ended = eventually(lambda: (found := admin.get(path).json())["phase"] == "succeeded" and found)
    assert ended["report"]["ok"] and admin.delete(path).json()["phase"] == "succeeded"
    assert admin.get("operations/op-0").status_code == 404
    for wrong in ({"kind": "explode"}, {"kind": "move"}, {"kind": "apply", "drain_s": -1}, {"kind": "apply", "x": 1}):
        assert admin.post("operations", json=wrong).status_code == 422
    for body in ('{"kind": "restart", "drain_s": NaN}', '{"kind": "check", "\\ud800": "\\ud800"}'):
        assert admin.post("operations", content=body, headers={"content-type": "application/json"}).status_code == 422
    assert "/admin/v1/operations/{operation_id}" in admin.get("openapi.json").json()["paths"]


def test_down_stops_a_pool_of_the_release_before_the_admin_api(tmp_path):
    (run := (pool := Pool(tmp_path)).state / "run").parent.mkdir()
    run.symlink_to(tmp_path)
    listen = "import socket; s = socket.socket(1); s.bind('control.sock'); s.listen(); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", listen], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as old:
        old.stdout.readline()
        assert "older version" in pool.run("status").stderr
        pool.do("down")
    assert old.returncode == -signal.SIGTERM
