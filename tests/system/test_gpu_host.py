"""`pool up` on a made-up GPU host, with a made-up hub, and a `vllm` that is the stub."""

import os
import signal
import socket
import sys

import psutil
import pytest

from pool.interpreter import python_module
from pool.node.child import Child
from tests import hub
from tests.running import Pool, eventually
from tests.sysfs import add_gpu

HELLO = [{"role": "user", "content": "Hello"}]
CPU = max(os.sched_getaffinity(0)) if sys.platform == "linux" else None


@pytest.fixture
def host(tmp_path):
    add_gpu(tmp_path / "sys", 1, unique_id=0xA1, bus=1, numa_node=0, local_cpulist="" if CPU is None else CPU)
    add_gpu(tmp_path / "sys", 2, unique_id=0xA2, bus=2)
    vllm = tmp_path / "my vllm"
    vllm.write_text(
        f'#!/bin/sh\n[ -z "$FAIL" ] || {{ echo "ValueError: $FAIL"; exit 1; }}\n'
        f'exec "{sys.executable}" -m pool.engines.stub "$@"\n'
    )
    vllm.chmod(0o755)
    with hub.serving(tmp_path / "hf") as server:
        env = server.env | {"POOL_SYSFS": str(tmp_path / "sys"), "POOL_VLLM": str(vllm)}
        server.pool = lambda catalog, **more: Pool(tmp_path, catalog, **env | more)
        yield server


def weights_fetched(server):
    return [path for method, path in server.asked if method == "GET" and path.endswith((".safetensors", ".bin"))]


def test_refused_models_hold_no_gpu_until_their_fix_is_applied(host):
    catalog = '[models."org/gated"]\n[models."org/small"]\n[models."org/huge"]\n'
    catalog += '[bmc]\nurl = "http://127.0.0.1:1"\nuser = "reader"\npassword_env = "BMC_PASSWORD"\n'
    with host.pool(catalog, BMC_PASSWORD="secret").up() as pool:
        gpus = pool.status()["gpus"]
        assert [gpu["model"] for gpu in gpus] == ["org/small"] * 2
        assert pool.client().chat.completions.create(model="org/small", messages=HELLO).choices
        engine = psutil.Process(gpus[0]["engine_pid"])
        assert engine.environ()["ROCR_VISIBLE_DEVICES"] == gpus[0]["id"] == "GPU-00000000000000a1"
        assert "BMC_PASSWORD" not in engine.environ()
        assert CPU is None or engine.cpu_affinity() == [CPU]
        assert "HF_TOKEN" in pool.model("org/gated")["detail"]
        assert "450.0 GB of weights" in pool.model("org/huge")["detail"]
        assert "tools are off" in pool.run("status").stdout
        assert pool.output.index("To download into") < pool.output.index("org/small: ready")
    assert [path.rpartition("/resolve/")[2].partition("/")[2] for path in weights_fetched(host)] == [
        "model.safetensors"
    ]

    host.asked.clear()
    with host.pool(catalog, HF_TOKEN=hub.TOKEN).up() as pool:
        assert [gpu["model"] for gpu in pool.status()["gpus"]] == ["org/gated", "org/small"]
    assert not [path for _, path in host.asked if "org/small" in path]


def test_a_model_that_fails_to_start_says_why_and_the_others_serve(host, tmp_path):
    add_gpu(tmp_path / "sys", 3, unique_id=0xA3, bus=3)
    catalog = '[models."org/small"]\n[models.bad]\nsource = "org/small"\nenv = { FAIL = "[bold]no kernel" }\n'
    with host.pool(catalog).up(wait_s=0) as pool:
        eventually(lambda: "Partly ready" in pool.output)
        assert "ValueError: [bold]no kernel" in pool.output
        assert pool.client().chat.completions.create(model="org/small", messages=HELLO).choices
        assert pool.run("status", "--wait", "0").returncode == 1
        sound = [gpu for gpu in pool.status()["gpus"] if gpu["model"] == "org/small"]
        # SIGTERM makes the engine exit with status 0, as vLLM does when its core dies.
        for gpu, signum in zip(sound, (signal.SIGTERM, signal.SIGSEGV), strict=True):
            os.kill(gpu["engine_pid"], signum)
            said = f"{gpu['id']}  org/small: crashed soon after its start, next try after 5 s"
            eventually(lambda said=said: said in pool.output)


@pytest.mark.parametrize(
    ("catalog", "env", "args", "status", "said"),
    [
        (None, {"POOL_SYSFS": "/nowhere"}, [], 1, ["No AMD GPU", "pool up --stub 4"]),
        (None, {"POOL_VLLM": "no-vllm"}, [], 1, ["'no-vllm'", "pip install vllm", "POOL_VLLM"]),
        (None, {"POOL_VLLM": "no-vllm"}, ["--cpu", "1"], 1, ["CPU build"]),
        (None, {"POOL_CONFIG": "absent.toml"}, [], 2, ["absent.toml", "No such file"]),
        (None, {}, ["--stub", "1", "--cpu", "1"], 2, ["not both"]),
        (None, {}, ["--stub", "0"], 2, ["--stub"]),
        (None, {}, ["--port", "70000"], 2, ["--port = 70000"]),
        (None, {}, ["--host", "0.0.0.0"], 2, ["--allow-anonymous"]),
        ('[models.a]\ntask = "x"', {}, [], 2, ['models.a.task = "x"']),
        ('[models."org/gated"]', {}, [], 1, ["HF_TOKEN", "huggingface.co/org/gated"]),
        ('[models."org/typo"]', {}, [], 1, ["neither a folder nor a model"]),
        ('[models."org/gguf"]', {}, [], 1, ["no safetensors"]),
        ('[models."org/small"]', {"HF_HUB_OFFLINE": "1"}, [], 1, ["HF_HUB_OFFLINE"]),
        ('[models."org/small"]', {"HF_ENDPOINT": "http://127.0.0.1:1"}, [], 1, ["check the network"]),
        ('[models.a]\nsource = "./weights"', {}, [], 1, ["weights does not exist"]),
        ("[models.a-480b-fp8]", {}, ["--stub", "1"], 1, ["does not fit", "144 GiB"]),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and value else "",
)
def test_what_cannot_work_is_said_before_anything_starts(host, catalog, env, args, status, said):
    pool = host.pool(catalog, **env)
    # The Hub's client reads its variables when it is imported, so a catalog on the Hub needs a new process.
    result = (pool.spawn if "org/" in (catalog or "") else pool.run)("up", *args)
    output = result.stdout + result.stderr
    assert (result.returncode, [part for part in said if part not in output]) == (status, []), output
    assert "Traceback" not in output and "Retrying" not in output
    assert not list(pool.state.glob("logs/*")) and not weights_fetched(host)


def test_a_download_that_would_fill_the_disk_is_refused_with_the_sizes(host, tmp_path):
    (tmp_path / "site").mkdir()
    small_disk = "import shutil; real = shutil.disk_usage; shutil.disk_usage = lambda p: real(p)._replace(free=60e9)"
    (tmp_path / "site/sitecustomize.py").write_text(small_disk)
    result = host.pool('[models."org/large"]', PYTHONPATH=str(tmp_path / "site")).spawn("up")
    assert result.returncode == 1
    assert all(part in result.stdout for part in ("needs 70.0 GB", "60.0 GB free", "HF_HOME"))
    assert not weights_fetched(host)


def test_urls_engines_need_no_gpu_and_no_ray_and_may_come_late(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    pool = Pool(tmp_path, f'[models.legacy]\nurls = ["http://127.0.0.1:{port}/v1"]\n', POOL_SYSFS="/nowhere")
    with pool.up(wait_s=0):
        eventually(lambda: "legacy: down" in pool.output)
        assert pool.client().models.list().data == []
        engine = Child.start(
            [*python_module("pool.engines.stub"), "serve", "its-own-1m", "--port", str(port)], tmp_path / "log"
        )
        try:
            assert pool.run("status", "--wait", "60").returncode == 0
            raw = pool.client().chat.completions.with_raw_response.create(model="legacy", messages=HELLO)
            assert raw.headers["x-pool-replica"] == "url-1"
            assert len(pool.descendants()) == 4  # the authority and one worker, each with its lifeline
        finally:
            engine.signal(9)
        eventually(lambda: pool.model("legacy")["ready_replicas"] == 0)
