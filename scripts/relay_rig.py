"""Runs one router between firehose's engines and clients, and measures it. bench_relay.py says what to measure."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.request import urlopen

import psutil

PORT, OPS_PORT, FIRST_ENGINE_PORT, ENGINES = 19000, 19001, 19100, 30
URLS = [f"http://127.0.0.1:{FIRST_ENGINE_PORT + index}" for index in range(ENGINES)]
TOKEN_MS = 28.8  # 4,653 tokens/s from one GPU's 128 streams
OURS, BASELINE, VLLM_ROUTER, NGINX = "gpu-pool", "baseline", "vllm-router", "nginx"
LARGE_PROMPT = b"some text " * 40_000
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Load:
    streams: int
    tokens_per_write: int = 1
    tokens: int = 512
    prompt_bytes: int = 512
    beside_large: bool = False  # adds ten requests a second, each with a unique prompt of 400 kB
    rate: float = 0  # if set, this many requests are sent each second, and `streams` only bounds the connections
    token_ms: float = TOKEN_MS
    tokens_per_event: int = 1
    workers: int = 1
    cores_each: float = 0  # if set, each router process is held to this share of a core, and no process is pinned


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    requests_per_s: float
    refused_per_s: float
    failed: float
    ttft_ms_p99: float
    delay_ms_p99: float
    cores: float
    pss_mb: float
    deciding_cores: float  # the authority's, or the whole router's in a gpu-pool from before there were workers
    busiest_worker: float

    @property
    def deciding_us(self) -> float:
        """The CPU time that each request takes in the one process that every request must pass."""
        return 1e6 * self.deciding_cores / max(self.requests_per_s + self.refused_per_s, 1e-9)


def create_key(scratch: Path) -> str:
    """Creates and returns an API key that has every quota, each too high to be reached."""
    quotas = [f"--{name}=1000000000" for name in ("rpm", "tpm", "concurrency", "budget")]
    env = os.environ | {"POOL_STATE_DIR": str(scratch / "state"), "POOL_CONFIG": str(scratch / "models.toml")}
    command = [sys.executable, "-m", "pool", "keys", "create", "bench", "--json", *quotas]
    return json.loads(subprocess.check_output(command, env=env))["key"]


def command_for(router: str, program: str, scratch: Path) -> list[str]:
    if router in (OURS, BASELINE):
        (scratch / "models.toml").write_text(f"[models.m]\nurls = {json.dumps(URLS)}\nprice.input = 0.1\n")
        up = ["up", f"--port={PORT}", f"--ops-port={OPS_PORT}", f"--config={scratch}/models.toml"]
        state = shutil.copytree(scratch / "state", scratch / f"state of {router}")  # their formats may differ
        return ["env", f"PYTHONPATH={program}", f"POOL_STATE_DIR={state}", sys.executable, "-P", "-m", "pool", *up]
    if router == VLLM_ROUTER:
        quiet = ["--prometheus-host", "127.0.0.1", "--log-level", "error", "--policy", "round_robin"]
        return [program, "--host", "127.0.0.1", "--port", str(PORT), *quiet, "--worker-urls", *URLS]
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in URLS)
    folders = " ".join(f"{kind}_temp_path {scratch};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (scratch / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {scratch}/nginx.pid;
        events {{ worker_connections 16384; }}
        http {{
            access_log off; client_body_buffer_size 1m; keepalive_requests 1000000; {folders}
            upstream engines {{ {servers} keepalive 4096; keepalive_requests 1000000; }}
            server {{
                listen 127.0.0.1:{PORT} backlog=4096;
                location / {{
                    proxy_pass http://engines; proxy_http_version 1.1; proxy_buffering off;
                    proxy_set_header Connection "";
                }}
            }}
        }}""")
    return [program, "-e", "stderr", "-c", str(scratch / "nginx.conf")]


@contextmanager
def running(command: list[str], cores: list[int], **settings: str) -> Iterator[psutil.Process]:
    env = os.environ | {"POOL_DRAIN_S": "0"} | settings
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *command]
    with subprocess.Popen(pinned, stdout=subprocess.DEVNULL, env=env, start_new_session=True) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def is_answered(prompt: bytes) -> bool:
    body = b'{"model":"m","stream":true,"max_tokens":1,"messages":[{"role":"user","content":"%b"}]}' % prompt
    key = {"x-api-key": os.environ["FIREHOSE_KEY"]}
    with closing(HTTPConnection("127.0.0.1", PORT, timeout=10)) as connection:
        try:
            connection.request("POST", "/v1/chat/completions", body, {"content-type": "application/json"} | key)
            return b"[DONE]" in connection.getresponse().read()
        except (OSError, HTTPException):
            return False


def wait_until_serving() -> None:
    for _ in range(150):
        if is_answered(b"Hi"):
            return
        time.sleep(0.2)
    sys.exit(f"Nothing served on port {PORT} within 30 s.")


@contextmanager
def large_prompts(wanted: bool) -> Iterator[list[Future[bool]]]:
    """Sends ten large prompts a second in the background, and yields futures of whether each was answered."""
    answers: list[Future[bool]] = []
    stop = threading.Event()

    def send() -> None:
        began_at = time.monotonic()
        while wanted and not stop.wait(began_at + len(answers) / 10 - time.monotonic()):
            answers.append(threads.submit(is_answered, b"%d %b" % (len(answers), LARGE_PROMPT)))

    with ThreadPoolExecutor(128) as threads:
        threads.submit(send)
        try:
            yield answers
        finally:
            stop.set()


@contextmanager
def watched(wanted: bool) -> Iterator[None]:
    """Polls /view as often as an open dashboard does, and scrapes the metrics at the same rate."""
    stop = threading.Event()

    def watch() -> None:
        while wanted and not stop.wait(2):
            for path in ("/view", "/metrics"):
                with urlopen(f"http://127.0.0.1:{OPS_PORT}{path}") as response:
                    response.read()

    with ThreadPoolExecutor(1) as threads:
        watching = threads.submit(watch)
        try:
            yield
        finally:
            stop.set()
        watching.result()


def router_pids(workers: int) -> list[int]:
    """Returns the pids of a gpu-pool's router, the authority's first, once all its workers serve."""
    for _ in range(150):
        with urlopen(f"http://127.0.0.1:{OPS_PORT}/status") as response:
            status = json.load(response)
        if "router" not in status or len(status["router"]["workers"]) == workers:
            return status["router_pids"]
        time.sleep(0.2)
    sys.exit("The router's workers did not start within 30 s.")


def cpu_s(processes: list[psutil.Process]) -> dict[int, float]:
    return {each.pid: sum(each.cpu_times()[:2]) for each in processes}


def measure(command: list[str], load: Load, seconds: int, scratch: Path) -> Result:
    """The router gets a core for each worker, and firehose gets two others, as far as the host has them."""
    firehose_cores = CORES[-2:] if len(CORES) > 2 else CORES[1:]
    router_cores = CORES[: -len(firehose_cores)][: load.workers + 2 * (load.workers > 1)]
    if load.cores_each:
        router_cores = firehose_cores = CORES
    firehose, is_pool = str(scratch / "firehose"), sys.executable in command
    engines = [firehose, "engine", *map(str, (FIRST_ENGINE_PORT, ENGINES, load.token_ms, "m"))]
    engines += map(str, (load.tokens_per_write, load.tokens_per_event))
    clients = ["taskset", "-c", ",".join(map(str, firehose_cores)), firehose, "client"]
    clients += map(str, (PORT, load.streams, load.tokens, seconds, "m", load.prompt_bytes, load.rate))
    with ExitStack() as stack:
        stack.enter_context(running(engines, firehose_cores))
        router = stack.enter_context(running(command, router_cores, POOL_ROUTER_WORKERS=str(load.workers)))
        wait_until_serving()
        if load.beside_large:
            is_answered(LARGE_PROMPT)  # lets a router that learns costs see one large prompt before the load starts
        pids = router_pids(load.workers) if is_pool else [router.pid]
        family = [router, *router.children(recursive=True)]
        if load.cores_each:
            stack.enter_context(running([firehose, "throttle", *map(str, (load.cores_each, *pids))], CORES))
        stack.enter_context(watched(is_pool))
        with large_prompts(load.beside_large) as answers, subprocess.Popen(clients, stdout=subprocess.PIPE) as client:
            assert client.stdout
            client.stdout.readline()  # "start": the ramp is over
            before, began_at = cpu_s(family), time.monotonic()
            figures = json.loads(client.stdout.readline())
            took_s = time.monotonic() - began_at  # a client whose own core is full ends late
            cores = {pid: (after - before[pid]) / took_s for pid, after in cpu_s(family).items()}
            figures["pss_mb"] = sum(each.memory_full_info().pss for each in family) / 1e6
        figures["failed"] += sum(not each.result() for each in answers)
    figures |= {"cores": sum(cores.values()), "deciding_cores": cores[pids[0]]}
    figures["busiest_worker"] = max(cores[pid] for pid in pids[1:] or pids)
    return Result(*(figures[field.name] for field in fields(Result)))
