"""Simulates long sessions with and without KV tiers: python scripts/bench_tiers.py

Prints a Markdown table. Exits 1 if the SLA is missed. docs/benchmarks.md has the method.
"""

import argparse
import os
import sys
from dataclasses import replace

os.environ["OPENBLAS_NUM_THREADS"] = "1"

from sessions import Sessions

from pool.bench.results import Summary, summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import Load
from pool.domain.kv_tiers import KvTiers
from pool.engines.stub.scheduler import Scheduler
from pool.engines.stub.setup import hardware, parse_flags
from pool.engines.vllm.command import batch_budget
from pool.sizing.shape import from_name
from router.protocol import KvTier, Sla

MODEL = "llama-3.3-70b"
SECONDS, WARM_S = 4000, 2000
CASES = {  # the tiers, and how many times slower they are than the router is told
    "None": (KvTiers(0), 1),
    "128 GB of memory": (KvTiers(128 * 10**9), 1),
    "64 GB, and 500 GB of disk": (KvTiers(64 * 10**9, 500 * 10**9), 1),
    "The same, at a third of the speed": (KvTiers(64 * 10**9, 500 * 10**9), 3),
}


def engine(tiers: KvTiers, slowdown: float) -> Engine:
    budget = str(batch_budget(from_name(MODEL)))
    flags = ["serve", MODEL, "--kv-cache-dtype", "fp8", "--max-num-batched-tokens", budget]
    timing, limits = hardware(parse_flags(flags))
    it = Engine(timing, replace(limits, tiers=tiers.in_tokens(timing.shape)))
    slower = tuple(KvTier(tier.tokens, slowdown * tier.token_s) for tier in it.limits.tiers)
    it.scheduler = Scheduler(timing, replace(limits, tiers=slower))
    return it


def row(it: Summary) -> list[str]:
    return [
        f"{it.ttft_s.p50:.2f} s, {it.ttft_s.p99:.2f} s",
        f"{it.on_pace:.1%}",
        f"{it.ttft_p99_all_s:.1f} s",
        *(f"{share:.1%}" for share in (it.refused / it.sent, it.flex / it.sent, it.cached_share)),
        f"{it.good_requests_per_s:.2f}, {it.good_tokens_per_s:,.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--users", type=int, default=70)
    parser.add_argument("--seed", type=int, default=0)
    options, missed = parser.parse_args(), []
    header = ["Tiers of each replica", "TTFT P50, P99", "On pace", "P99 with flex", "Refused", "Flex", "Cached"]
    print("|", " | ".join([*header, "Good requests/s, tokens/s"]), "|\n|" + "---|" * (len(header) + 1))
    for name, case in CASES.items():
        simulation = Simulation([engine(*case) for _ in range(options.replicas)], Sla(), seed=options.seed)
        samples = simulation.run(Load(Sessions(options.users).requests(options.seed), SECONDS))
        summary = summarize(name, samples, Sla(), WARM_S, SECONDS)
        print("|", " | ".join([name, *row(summary)]), "|", flush=True)
        missed += [] if summary.promise_kept else [name]
    sys.exit(f"The SLA was missed with: {'; '.join(missed)}." if missed else 0)


if __name__ == "__main__":
    main()
