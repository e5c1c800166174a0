#!/usr/bin/env python3
"""Measures what relaying costs: gpu-pool beside vllm-router and nginx, each alone on one core.

    .venv/bin/python scripts/bench_relay.py [--vllm-router PATH] [--nginx PATH] [--baseline CHECKOUT] [--runs 3]

firehose.c plays 30 engines and all clients on another core. gpu-pool runs as `pool up` with admission, a key,
quotas, the ledger and metrics on. Its control plane shares the router's core and counts towards its CPU.
Linux only, and loopback only.
Exits 1 if a target is missed, or could not be judged because a peer is absent.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, fields, replace
from pathlib import Path

from relay_rig import BASELINE, CORES, NGINX, OURS, VLLM_ROUTER, Load, Result, command_for, create_key, measure

PEERS = VLLM_ROUTER, NGINX
MAX_CONNECTIONS = 15_000
REAL = Load(1280, tokens=200, prompt_bytes=4000)  # 1,000 tokens in and 200 out, at one token a write

LOADS = {
    "30-gpus": Load(3840, tokens_per_write=4),
    "10-gpus": Load(1280),
    "4-gpus": Load(512),
    "1-gpu": Load(128),
    "one-token": Load(32, tokens=1, prompt_bytes=4096),
    "real-10-gpus": REAL,
    "real-30-gpus": replace(REAL, streams=3840),
}
LOADS |= {f"{name}+large": replace(LOADS[name], beside_large=True) for name in ("30-gpus", "10-gpus", "1-gpu")}

Results = dict[str, Result]  # by router, or by the variant of a load
Targets = dict[str, Callable[[Results], bool]]

_EVERY_LOAD: Targets = {
    "no failed request": lambda r: not r[OURS].failed,
    "P99 token delay at most 50 ms, or a worker over 70% busy": lambda r: (
        r[OURS].delay_ms_p99 <= 50 or r[OURS].busiest_worker > 0.7
    ),
}
_WITH_BASELINE: Targets = {
    "at least 90% of the baseline's tokens": lambda r: r[OURS].tokens_per_s >= 0.9 * r[BASELINE].tokens_per_s
}
TARGETS: dict[str, Targets] = {
    "30-gpus": {
        "at least 130,000 tokens/s": lambda r: r[OURS].tokens_per_s >= 130_000,
        "at least 2.4 times vllm-router": lambda r: r[OURS].tokens_per_s >= 2.4 * r[VLLM_ROUTER].tokens_per_s,
        "P99 added TTFT at most 25 ms": lambda r: r[OURS].ttft_ms_p99 <= 25,
        "P99 token delay at most 300 ms": lambda r: r[OURS].delay_ms_p99 <= 300,
        "at most 400 MB": lambda r: r[OURS].pss_mb <= 400,
    },
    "10-gpus": {
        "all 44,000 tokens/s": lambda r: r[OURS].tokens_per_s >= 44_000,
        "less CPU than both peers": lambda r: all(r[OURS].cores < r[peer].cores for peer in PEERS),
        "lower P99 TTFT than both": lambda r: all(r[OURS].ttft_ms_p99 < r[peer].ttft_ms_p99 for peer in PEERS),
    },
    "1-gpu": {"P99 token delay at most 5 ms": lambda r: r[OURS].delay_ms_p99 <= 5},
    "one-token": {
        "at least half of vllm-router's rate": lambda r: r[OURS].requests_per_s >= r[VLLM_ROUTER].requests_per_s / 2,
    },
}


class Bench:
    def __init__(self, commands: dict[str, list[str]], runs: int, seconds: int, scratch: Path) -> None:
        self._commands, self._runs, self._seconds, self._scratch = commands, runs, seconds, scratch

    def compare(self, name: str) -> bool:
        targets = TARGETS.get(name.removesuffix("+large"), {}) | _EVERY_LOAD
        targets |= _WITH_BASELINE if BASELINE in self._commands else {}
        return report(f"{name}: {LOADS[name]}", self._on_every_router(LOADS[name]), targets)

    def overload(self) -> bool:
        """Offers every router twice the requests that gpu-pool carries when it is sent as many as it takes."""
        targets: Targets = {
            "P99 TTFT of the admitted at most 2 s": lambda r: r[OURS].ttft_ms_p99 <= 2000,
            "P99 token delay at most 1 s": lambda r: r[OURS].delay_ms_p99 <= 1000,
            "the rest get 429": lambda r: r[OURS].refused_per_s > 0 and not r[OURS].failed,
        }
        passed = True
        for name in ("real-30-gpus", "one-token"):
            carried = self._variants({name: LOADS[name]})[name].tokens_per_s / LOADS[name].tokens
            load = replace(LOADS[name], streams=MAX_CONNECTIONS, rate=round(2 * carried))
            passed &= report(f"overload, as {name}: {load}", self._on_every_router(load), targets)
        return passed

    def authority(self) -> bool:
        """Four times the tokens come once in as many streams, and once in four times as many."""
        few = replace(REAL, streams=MAX_CONNECTIONS, tokens=50, rate=100)
        faster, longer = replace(few, tokens=200, token_ms=few.token_ms / 4), replace(few, tokens=200)
        loads = {"50 tokens": few, "200 tokens, faster": faster, "200 tokens, for longer": longer}
        targets: Targets = {
            f"{name}: at most a fifth more CPU in the authority": lambda r, name=name: (
                r[name].deciding_cores <= 1.2 * r["50 tokens"].deciding_cores
            )
            for name in list(loads)[1:]
        }
        return report("authority: 100 requests a second", self._variants(loads), targets)

    def scaling(self) -> bool:
        """Each worker is offered the streams of 8 GPUs, which is more than a fifth of a core carries."""
        loads = {f"{n} workers": replace(REAL, streams=n * 1024, workers=n, cores_each=0.2) for n in (1, 2, 4)}
        targets: Targets = {
            f"{name} carry at least {gain} times the tokens of one": lambda r, name=name, gain=gain: (
                r[name].tokens_per_s >= gain * r["1 workers"].tokens_per_s
            )
            for name, gain in (("2 workers", 1.8), ("4 workers", 3.2))
        }
        targets["one worker is full"] = lambda r: r["1 workers"].refused_per_s > 0
        return report("scaling, emulated: each router process has a fifth of a core", self._variants(loads), targets)

    def stream_interval(self) -> bool:
        """With --stream-interval N, vLLM sends a stream's tokens in one event for every N of them."""
        loads = {f"interval {n}": replace(REAL, tokens_per_write=n, tokens_per_event=n) for n in (1, 2, 4)}
        targets: Targets = {
            "no request fails or is refused": lambda r: not any(it.failed + it.refused_per_s for it in r.values())
        }
        return report("stream-interval", self._variants(loads), targets)

    def full_pool(self) -> bool:
        if len(CORES) < 12:
            print("\nfull-pool: NOT RUN, as it needs 12 cores")
            return True
        results = self._variants({OURS: replace(LOADS["real-30-gpus"], workers=8)})
        return report("full-pool", results, {"at least 130,000 tokens/s": lambda r: r[OURS].tokens_per_s >= 130_000})

    def _on_every_router(self, load: Load) -> Results:
        return self._in_turns({router: (command, load) for router, command in self._commands.items()})

    def _variants(self, loads: dict[str, Load]) -> Results:
        return self._in_turns({name: (self._commands[OURS], load) for name, load in loads.items()})

    def _in_turns(self, cases: dict[str, tuple[list[str], Load]]) -> Results:
        """The cases take turns, so that a slow minute of the host falls on all of them."""
        rounds = [
            {name: measure(*case, self._seconds, self._scratch) for name, case in cases.items()}
            for _ in range(self._runs)
        ]
        return {name: summarize([each[name] for each in rounds]) for name in cases}


EXPERIMENTS = {
    "overload": Bench.overload,
    "authority": Bench.authority,
    "scaling": Bench.scaling,
    "stream-interval": Bench.stream_interval,
    "full-pool": Bench.full_pool,
}


def summarize(runs: list[Result]) -> Result:
    """Returns the median of each figure over the runs, except failures, which are summed."""
    medians = {field.name: statistics.median(getattr(run, field.name) for run in runs) for field in fields(Result)}
    return Result(**medians | {"failed": sum(run.failed for run in runs)})


def report(title: str, results: Results, targets: Targets) -> bool:
    print(f"\n{title}")
    print(
        "| Router | Tokens/s | Requests/s | 429s/s | Failed | P99 TTFT, ms | P99 token delay, ms | Cores | PSS, MB "
        "| Deciding process, cores | Busiest worker | Deciding process, µs a request |"
    )
    row = "| {} |" + " {:,.0f} |" * 4 + " {:,.1f} | {:,.1f} | {:.2f} | {:.0f} | {:.3f} | {:.2f} | {:,.0f} |"
    for router, result in results.items():
        print(row.format(router, *asdict(result).values(), result.deciding_us))
    if BASELINE in results:
        ours, base = asdict(results[OURS]), asdict(results[BASELINE])
        print("  Of the baseline:", ", ".join(f"{name} {ours[name] / base[name]:.0%}" for name in base if base[name]))
    verdicts = []
    for target, holds in targets.items():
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
    parser.add_argument("--loads", nargs="+", choices=[*LOADS, *EXPERIMENTS], default=[*LOADS, *EXPERIMENTS])
    parser.add_argument("--runs", type=int, choices=range(1, 10), default=3)
    parser.add_argument("--seconds", type=int, choices=range(1, 61), metavar="1..60", default=10)
    options = parser.parse_args()
    if len(CORES) < 2:
        sys.exit("The benchmark needs two cores.")
    os.sched_setaffinity(0, CORES[-1:])  # this script shares the clients' core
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
        bench = Bench(commands, options.runs, options.seconds, scratch)
        for name in options.loads:
            passed &= EXPERIMENTS[name](bench) if name in EXPERIMENTS else bench.compare(name)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
