"""The admission study, in virtual time: python scripts/study TRACES_FOLDER [--parts PART...]

Prints Markdown tables. Exits 1 if a target is missed. docs/admission-study.md has the method and names the traces.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import TypeVar

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import day
import measures
from baselines import Cap, QueuedTokens
from contests import Contest
from scenarios import SCENARIOS, Run, good_rate

from pool.bench.results import Summary
from router.admission.ticket import Caller

T = TypeVar("T")

LOADS = (0.3, 1, 3, 10)
FIVE = list(SCENARIOS)[:5]
CONDITIONS = {
    "warm": {},
    "cold": {"cold": True},
    "one replica at half speed": {"slow_from": 0},
    "one replica turns slow": {"slow_from": 1 / 3},
    "a single replica, cold": {"replicas": 1, "cold": True},
    "all unstreamed, cold": {"unstreamed": 1, "cold": True},
    "all unstreamed, one at half speed": {"unstreamed": 1, "slow_from": 0},
    "steps jump with batch size": {"engine": "jumpy"},
    "2 to 3 tokens a step": {"engine": "speculative"},
    "all unstreamed, cold, with no sentinel": {"unstreamed": 1, "cold": True, "urls": True},
}


class Study:
    def __init__(self, folder: Path, workers: ProcessPoolExecutor) -> None:
        self.missed: list[str] = []
        self._folder, self._workers = folder, workers
        sweeps = {
            name: {users: workers.submit(good_rate, name, users, folder) for users in scenario.users}
            for name, scenario in SCENARIOS.items()
        }
        self._capacity = {name: max(each.result() for each in sweep.values()) for name, sweep in sweeps.items()}
        _table(
            ["Scenario", *SCENARIOS],
            [["Capacity, requests/s a replica", *map("{:.2f}".format, self._capacity.values())]],
        )

    def promise(self) -> None:
        """Prints TTFT and TPOT under each condition. Each cell shows the worst result over the loads."""
        rows = []
        for condition, options in CONDITIONS.items():
            runs = [self._run(name, load, **options) for name, load in product(SCENARIOS, LOADS)]
            results = list(zip(runs, self._map(measures.outcome, runs), strict=True))
            least = 0.95 if options.get("unstreamed") else 0.99
            for run, (summary, long_share) in results:
                where = f"{run.scenario} at {run.rate / self._capacity[run.scenario]:.1f}x, {condition}"
                self._expect(summary.ttft_s.p99 <= 2, f"{where}: P99 TTFT {summary.ttft_s.p99:.2f} s")
                self._expect(summary.on_pace >= least, f"{where}: {summary.on_pace:.1%} on pace")
                self._expect(long_share <= 0.01, f"{where}: {long_share:.1%} of short prompts taken for long")
            cells = [[summary for run, (summary, _) in results if run.scenario == name] for name in SCENARIOS]
            worst = [
                f"{max(it.ttft_s.p99 for it in cell):.2f} s, {min(it.on_pace for it in cell):.1%}" for cell in cells
            ]
            rows.append([condition, *worst, f"{max(share for _, (_, share) in results):.2%}"])
        _table(["Condition", *SCENARIOS, "Taken for long"], rows)

    def goodput(self) -> None:
        rows, ratios = [], []
        for name in FIVE:
            run, scenario = self._run(name, 2), SCENARIOS[name]
            limits = {Cap: scenario.caps, QueuedTokens: (1, 2000, 8000, 32_000)}
            ours = next(self._map(measures.outcome, [run]))[0]
            row = [name, f"{ours.good_requests_per_s:.1f}, {ours.good_tokens_per_s:,.0f}", _refusals(ours)]
            for rule, values in limits.items():
                tunings = [
                    (rule, *it, scenario.longest_prompt)
                    for it in product(values, (0.25, 0.5, 1, 1.5) if rule is Cap else (0.25, 1))
                ]
                tried = list(self._map(measures.baseline, [run] * len(tunings), tunings))
                # Two things favour a baseline: only 95% must meet the TPOT target, and it is tuned for each measure
                # separately.
                kept = [it for it in tried if it.ttft_s.p99 <= 2 and it.on_pace >= 0.95]
                requests = ours.good_requests_per_s / max(it.good_requests_per_s for it in kept or tried)
                tokens = ours.good_tokens_per_s / max(it.good_tokens_per_s for it in kept or tried)
                row.append(f"{requests:.2f}, {tokens:.2f}" + ("" if kept else " (never meets the SLA)"))
                ratios += [(requests, tokens)] if rule is Cap else []
            rows.append(row)
        requests, tokens = map(geometric_mean, zip(*ratios, strict=True))
        rows.append(["Geometric mean", "", "", f"{requests:.2f}, {tokens:.2f}", ""])
        _table(
            ["At 2x", "Good requests/s, tokens/s", "Refused; flex", "Times a tuned cap", "Times queued tokens"], rows
        )
        self._expect(requests >= 1.4 and tokens >= 1.1, f"goodput: {requests:.2f} and {tokens:.2f} times the cap")
        self._expect(min(map(min, ratios)) >= 0.95, f"goodput: {min(map(min, ratios)):.2f} times the cap at worst")

    def light(self) -> None:
        runs = [self._run(name, 0.3, poisson=True, cold=cold) for cold in (False, True) for name in SCENARIOS]
        shares = [it.refused / it.sent for it, _ in self._map(measures.outcome, runs)]
        worst = list(map(max, shares[: len(SCENARIOS)], shares[len(SCENARIOS) :]))
        _table(["Poisson at 0.3x", *SCENARIOS], [["Refused", *map("{:.2%}".format, worst)]])
        self._expect(max(worst) <= 0.005, f"light load: {max(worst):.2%} refused")

    def flex(self) -> None:
        cases = {"2% of prompts at 30,000 tokens": {"long_share": 0.02}}
        cases |= {f"A flood of {tokens:,}-token flex": {"flood": tokens} for tokens in (1000, 30_000)}
        runs = [self._run("72B-conv", 0.5, replicas=count, **it) for it in cases.values() for count in (4, 1)]
        names = [case for case in cases for _ in range(2)]
        rows = []
        for case, run, (summary, started, kept) in zip(names, runs, self._map(measures.flex, runs), strict=True):
            shown = f"{started:.1%}" if run.long_share else ""
            rows.append(
                [case, run.replicas, shown, f"{summary.ttft_s.p99:.2f} s, {summary.on_pace:.1%}", f"{kept:.1%}"]
            )
            enough = kept >= 0.85 and started >= 0.95 if run.long_share else kept >= 0.75
            self._expect(enough and summary.promise_kept, f"flex: {rows[-1]}")
        _table(["72B-conv at 0.5x", "Replicas", "Started in 60 s", "The others' SLA", "Their goodput"], rows)

    def cache(self) -> None:
        ours, pooled = next(self._map(measures.cache_hits, [self._run("7B-moon", 0.5)]))
        _table(
            ["Mooncake at 0.5x", "Cached", "One pooled cache", "Ratio"],
            [["Prompt tokens", *map("{:.1%}".format, (ours, pooled, ours / pooled))]],
        )
        self._expect(ours >= 0.9 * pooled, f"cache: {ours / pooled:.1%} of a pooled cache's hits")

    def fairness(self) -> None:
        """Tests fair sharing: a key at 10 times capacity beside one at 0.2, then two at 3 with weights 3 and 1."""
        rows = []
        for name, replicas in product(FIVE[:4], (4, 1)):
            loads = {Caller("flood"): 10, Caller("modest"): 0.2}, {Caller("heavy", 3): 3, Caller("light"): 3}
            rates = [{caller: load * self._capacity[name] for caller, load in each.items()} for each in loads]
            runs = [self._workers.submit(Contest(name, replicas, each).outcome, self._folder) for each in rates]
            ((flood, _), (small, _)), ((_, heavy_s), (_, light_s)) = (run.result() for run in runs)
            refused, ratio, where = small.refused / small.sent, heavy_s / light_s, f"{name} on {replicas}"
            self._expect(refused <= 0.02, f"{where}: {refused:.1%} of the small key's requests refused")
            self._expect(flood.promise_kept and small.promise_kept, f"{where}: the SLA was missed")
            self._expect(2.7 <= ratio <= 3.3, f"{where}: work in the ratio {ratio:.2f}")
            p99_s = max(flood.ttft_s.p99, small.ttft_s.p99)
            rows.append([name, replicas, f"{refused:.1%}", f"{p99_s:.2f} s", f"{ratio:.2f}"])
        _table(["Scenario", "Replicas", "Small key refused", "Worse P99 TTFT", "Work at weights 3 and 1"], rows)

    def rebalancing(self) -> None:
        runs = [
            self._workers.submit(day.rebalanced, each, self._folder) for each in (day.MOVING, day.STEADY, day.LOPSIDED)
        ]
        cells = list(product(set(day.MODELS.values()), range(1, 6), set(day.PEAK)))
        rates = [self._workers.submit(day.held, *cell, self._folder) for cell in cells]
        fixed_tokens, split = day.best_fixed({cell: rate.result() for cell, rate in zip(cells, rates, strict=True)})
        moving, steady, lopsided = (run.result() for run in runs)
        self._expect(moving.good_tokens >= 1.3 * fixed_tokens, "rebalancing gains too little")
        self._expect(not steady.moves, f"under steady demand it moved {steady.moves}")
        rows: list[list[object]] = [
            [f"The best fixed split, {split}", f"{fixed_tokens / 1e6:,.0f}", "1.00", "", "", "", 0]
        ]
        for name, it in (("Rebalanced", moving), ("3 steady hours", steady), ("3 steady hours, lopsided", lopsided)):
            self._expect(max(it.late, it.off_pace) <= 0.01 * it.standard, f"{name}: the SLA was missed")
            shares = it.refused / it.sent, 1 - it.late / it.standard, 1 - it.off_pace / it.standard
            ratio = f"{it.good_tokens / fixed_tokens:.2f}" if it is moving else ""
            rows.append([name, f"{it.good_tokens / 1e6:,.0f}", ratio, *map("{:.2%}".format, shares), len(it.moves)])
        _table(["", "Good tokens, millions", "Ratio", "Refused", "In time", "On pace", "Moves"], rows)

    def _run(self, name: str, load: float, **options: object) -> Run:
        return replace(Run(name, load * self._capacity[name]), **options)

    def _map(self, measure: Callable[..., T], runs: list[Run], *more: Iterable[object]) -> Iterator[T]:
        return self._workers.map(measure, runs, [self._folder] * len(runs), *more)

    def _expect(self, met: bool, otherwise: str) -> None:
        if not met:
            self.missed.append(otherwise)
            print(f"MISSED {otherwise}", file=sys.stderr, flush=True)


def _refusals(summary: Summary) -> str:
    bands = " / ".join(f"{band.refused / band.sent:.0%}" for band in summary.refusals_by_length)
    return f"{summary.refused / summary.sent:.0%} ({bands}); {summary.flex / summary.sent:.0%}"


def _table(header: list[str], rows: list[list[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def main() -> None:
    parts = ["goodput", "light", "flex", "cache", "fairness", "promise", "rebalancing"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    with ProcessPoolExecutor() as workers:
        study = Study(options.traces, workers)
        for part in options.parts:
            getattr(study, part)()
    sys.exit(f"{len(study.missed)} targets were missed." if study.missed else 0)


if __name__ == "__main__":
    main()
