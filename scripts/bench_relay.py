#!/usr/bin/env python3
"""Measures what relaying costs: gpu-pool beside vllm-router and nginx, each alone on one core.

    .venv/bin/python scripts/bench_relay.py [--vllm-router PATH] [--nginx PATH] [--baseline CHECKOUT] [--runs 3]

firehose.c plays 30 engines and all clients on another core. gpu-pool runs as `pool up` with admission, a key,
quotas, the ledger and metrics on. Its control plane shares the router's core and counts towards its CPU.
Linux only, and loopback only.
Exits 1 if a target is missed, or could not be judged because a peer is absent.
"""

import argparse
import json
import os
import resource
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, fields, replace
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from urllib.request import urlopen

import psutil

PORT, OPS_PORT, FIRST_ENGINE_PORT, ENGINES = 19000, 19001, 19100, 30
URLS = [f"http://127.0.0.1:{FIRST_ENGINE_PORT + index}" for index in range(ENGINES)]
TOKEN_MS = 28.8  # 4,653 tokens/s from one GPU's 128 streams
OURS, BASELINE, VLLM_ROUTER, NGINX = "gpu-pool", "baseline", "vllm-router", "nginx"
PEERS = VLLM_ROUTER, NGINX
LARGE_PROMPT = b"some text " * 40_000
CORES = sorted(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Load:
    streams: int
    tokens_per_write: int = 1
    tokens: int = 512
    prompt_bytes: int = 512
    beside_large: bool = False  # adds ten requests a second, each with a unique prompt of 400 kB


LOADS = {
    "30-gpus": Load(3840, tokens_per_write=4),
    "10-gpus": Load(1280),
    "1-gpu": Load(128),
    "one-token": Load(32, tokens=1, prompt_bytes=4096),
}
LOADS |= {f"{name}+large": replace(load, beside_large=True) for name, load in LOADS.items() if load.tokens > 1}


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    requests_per_s: float
    failed: float
    ttft_ms_p99: float
    delay_ms_p99: float
    cores: float
    rss_mb: float


Results = dict[str, Result]  # by router
TARGETS: dict[str, dict[str, Callable[[Results], bool]]] = {
    "30-gpus": {
        "at least 130,000 tokens/s": lambda r: r[OURS].tokens_per_s >= 130_000,
        "at least 2.4 times vllm-router": lambda r: r[OURS].tokens_per_s >= 2.4 * r[VLLM_ROUTER].tokens_per_s,
        "P99 added TTFT at most 25 ms": lambda r: r[OURS].ttft_ms_p99 <= 25,
        "P99 token delay at most 300 ms": lambda r: r[OURS].delay_ms_p99 <= 300,
        "RSS at most 400 MB": lambda r: r[OURS].rss_mb <= 400,
    },
    "10-gpus": {
        "all 44,000 tokens/s": lambda r: r[OURS].tokens_per_s >= 44_000,
        "less CPU than both peers": lambda r: all(r[OURS].cores < r[peer].cores for peer in PEERS),
        "lower P99 TTFT than both": lambda r: all(r[OURS].ttft_ms_p99 < r[peer].ttft_ms_p99 for peer in PEERS),
    },
    "1-gpu": {"P99 token delay at most 5 ms": lambda r: r[OURS].delay_ms_p99 <= 5},
    "one-token": {
        "at least half of vllm-router's rate": lambda r: r[OURS].requests_per_s >= r[VLLM_ROUTER].requests_per_s / 2
    },
}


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
        return ["env", f"PYTHONPATH={program}", sys.executable, "-P", "-m", "pool", *up]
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
def running(command: list[str], core: int, scratch: Path) -> Iterator[psutil.Process]:
    env = os.environ | {"POOL_STATE_DIR": str(scratch / "state"), "POOL_DRAIN_S": "0"}
    pinned = ["taskset", "-c", str(core), *command]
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


def measure(command: list[str], load: Load, seconds: int, scratch: Path) -> Result:
    router_core, firehose_core = CORES[:2]
    firehose = str(scratch / "firehose")
    engines = [firehose, "engine", *map(str, (FIRST_ENGINE_PORT, ENGINES, TOKEN_MS, "m", load.tokens_per_write))]
    clients = [firehose, "client", *map(str, (PORT, load.streams, load.tokens, seconds, "m", load.prompt_bytes))]
    with running(engines, firehose_core, scratch), running(command, router_core, scratch) as router:
        wait_until_serving()
        if load.beside_large:
            is_answered(LARGE_PROMPT)  # lets a router that learns costs see one large prompt before the load starts
        family = [router, *router.children(recursive=True)]
        with (
            watched(sys.executable in command),
            large_prompts(load.beside_large) as answers,
            subprocess.Popen(clients, stdout=subprocess.PIPE) as client,
        ):
            assert client.stdout
            client.stdout.readline()  # "start": the ramp is over
            before = sum(sum(each.cpu_times()[:2]) for each in family)
            figures = json.loads(client.stdout.readline())
            figures["cores"] = (sum(sum(each.cpu_times()[:2]) for each in family) - before) / seconds
            figures["rss_mb"] = sum(each.memory_info().rss for each in family) / 1e6
        figures["failed"] += sum(not each.result() for each in answers)
    return Result(*(figures[field.name] for field in fields(Result)))


def summarize(runs: list[Result]) -> Result:
    """Returns the median of each figure over the runs, except failures, which are summed."""
    medians = {field.name: statistics.median(getattr(run, field.name) for run in runs) for field in fields(Result)}
    return Result(**medians | {"failed": sum(run.failed for run in runs)})


def report(name: str, results: Results) -> bool:
    print(f"\n{name}: {LOADS[name]}")
    print("| Router | Tokens/s | Requests/s | Failed | P99 TTFT, ms | P99 token delay, ms | Cores | RSS, MB |")
    for router, result in results.items():
        print(
            "| {} | {:,.0f} | {:,.0f} | {:.0f} | {:,.1f} | {:,.1f} | {:.2f} | {:.0f} |".format(
                router, *asdict(result).values()
            )
        )
    if BASELINE in results:
        ours, base = asdict(results[OURS]), asdict(results[BASELINE])
        print("  Of the baseline:", ", ".join(f"{name} {ours[name] / base[name]:.0%}" for name in base if base[name]))
    verdicts = []
    for target, holds in {
        **TARGETS[name.removesuffix("+large")],
        "no failed request": lambda r: not r[OURS].failed,
    }.items():
        try:
            verdicts.append("met" if holds(results) else "MISSED")
        except KeyError as absent:
            verdicts.append(f"NOT JUDGED without {absent}")
        print(f"  {verdicts[-1]}: {target}", flush=True)
    return set(verdicts) == {"met"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm-router", default="vllm-router", help="its command, from an environment of its own")
    parser.add_argument("--nginx", default="nginx")
    parser.add_argument("--baseline", type=os.path.abspath, help="another checkout of gpu-pool to compare with")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--seconds", type=int, choices=range(1, 61), metavar="1..60", default=10)
    options = parser.parse_args()
    if len(CORES) < 2:
        sys.exit("The benchmark needs two cores.")
    os.sched_setaffinity(0, CORES[1:2])  # this script shares the clients' core
    programs = {
        OURS: str(Path(__file__).resolve().parent.parent),
        BASELINE: options.baseline,
        VLLM_ROUTER: shutil.which(options.vllm_router),
        NGINX: shutil.which(options.nginx),
    }
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    passed = True
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        subprocess.run(["cc", "-O2", "-o", scratch / "firehose", Path(__file__).with_name("firehose.c")], check=True)
        os.environ["FIREHOSE_KEY"] = create_key(scratch)
        commands = {router: command_for(router, program, scratch) for router, program in programs.items() if program}
        for name in options.loads:
            # The routers take turns, so that a slow minute of the host falls on all of them.
            rounds = [
                {
                    router: measure(command, LOADS[name], options.seconds, scratch)
                    for router, command in commands.items()
                }
                for _ in range(options.runs)
            ]
            passed &= report(name, {router: summarize([each[router] for each in rounds]) for router in commands})
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
