"""The admission study, in virtual time: python scripts/study TRACES_FOLDER [--parts PART...]

Prints Markdown tables. Exits 1 if a target is missed. docs/admission-study.md has the method and names the traces.
"""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any, TypeVar

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import batches
import catalog
import day
import measures
from baselines import OpenRequests, QueuedTokens
from batches import Beside
from contests import Contest
from runs import Agents, Mixed
from scenarios import SCENARIOS, Run, good_rate

from pool.bench.results import Summary
from router.admission.ticket import Caller

T = TypeVar("T")

LOADS = (0.3, 1, 3, 10)
SEEDS, BATCH_SEEDS = range(5), range(3)
# New runs a minute for each replica, at about 0.5, 1, 3 and 10 times what it can finish; then the rival's limits.
AGENT_LOADS = {
    "llama-3.3-70b": ((0.1, 0.25, 0.75, 2), (8, 7, 6, 5, 4, 3, 2, 1)),
    "gpt-oss-120b": ((1.8, 3.6, 11, 36), (42, 38, 34, 30, 26)),
}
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

    @cached_property
    def _capacity(self) -> dict[str, float]:
        sweeps = {
            name: {users: self._workers.submit(good_rate, name, users, self._folder) for users in scenario.users}
            for name, scenario in SCENARIOS.items()
        }
        capacity = {name: max(each.result() for each in sweep.values()) for name, sweep in sweeps.items()}
        _table(["Scenario", *SCENARIOS], [["Capacity, requests/s a replica", *map("{:.2f}".format, capacity.values())]])
        return capacity

    def agents(self) -> None:
        header = ["Model", "Replicas", "Runs a minute", "Offered", "Finished", "Died", "In time", "On pace"]
        _table([*header, "Long turns in time", "Rival: limit, finished, on pace", "Ratio"], self._agent_rows())

    def mixed(self) -> None:
        """Prints how a key that runs agents and a key that sends single prompts share 70B replicas."""
        header = ["Replicas", "Runs a minute", "Single prompts/s", "Runs finished, died", "Turns in time, on pace"]
        header += ["Single prompts: refused, P99 TTFT, on pace", "Agents' share of the work", "Runs, against alone"]
        _table(header, self._mixed_rows())

    def anonymous(self) -> None:
        """Prints how runs fare if they send no conversation id, so that only their messages link their turns."""
        header = ["Model", "Replicas", "Runs a minute", "Offered", "Finished", "Died (on a rewrite)"]
        _table([*header, "In time", "On pace"], self._anonymous_rows())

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
                self._expect(long_share <= 0.01, f"{where}: {long_share:.1%} of short prompts served as flex")
            cells = [[summary for run, (summary, _) in results if run.scenario == name] for name in SCENARIOS]
            worst = [
                f"{max(it.ttft_s.p99 for it in cell):.2f} s, {min(it.on_pace for it in cell):.1%}" for cell in cells
            ]
            rows.append([condition, *worst, f"{max(share for _, (_, share) in results):.2%}"])
        _table(["Condition", *SCENARIOS, "Wrongly flex"], rows)

    def goodput(self) -> None:
        rows, ratios = [], []
        for name in FIVE:
            run, scenario = self._run(name, 2), SCENARIOS[name]
            limits = {OpenRequests: scenario.caps, QueuedTokens: (1, 2000, 8000, 32_000)}
            ours = next(self._map(measures.outcome, [run]))[0]
            row = [name, f"{ours.good_requests_per_s:.1f}, {ours.good_tokens_per_s:,.0f}", _refusals(ours)]
            for rule, values in limits.items():
                tunings = [
                    (rule, *it, scenario.longest_prompt)
                    for it in product(values, (0.25, 0.5, 1, 1.5) if rule is OpenRequests else (0.25, 1))
                ]
                tried = list(self._map(measures.baseline, [run] * len(tunings), tunings))
                # Two things favour a baseline: only 95% must meet the TPOT target, and it is tuned for each measure
                # separately.
                kept = [it for it in tried if it.ttft_s.p99 <= 2 and it.on_pace >= 0.95]
                requests = ours.good_requests_per_s / max(it.good_requests_per_s for it in kept or tried)
                tokens = ours.good_tokens_per_s / max(it.good_tokens_per_s for it in kept or tried)
                row.append(f"{requests:.2f}, {tokens:.2f}" + ("" if kept else " (never meets the SLA)"))
                ratios += [(requests, tokens)] if rule is OpenRequests else []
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
            self._expect(refused <= 0.02, f"{where}: {refused:.1%} of the light key's requests refused")
            self._expect(flood.promise_kept and small.promise_kept, f"{where}: the SLA was missed")
            self._expect(2.7 <= ratio <= 3.3, f"{where}: work in the ratio {ratio:.2f}")
            p99_s = max(flood.ttft_s.p99, small.ttft_s.p99)
            rows.append([name, replicas, f"{refused:.1%}", f"{p99_s:.2f} s", f"{ratio:.2f}"])
        _table(["Scenario", "Replicas", "Light key refused", "Worse P99 TTFT", "Work at weights 3 and 1"], rows)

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

    def groups(self) -> None:
        rows = []
        for load, it in zip(LOADS, self._outcomes(map(catalog.Group, LOADS)), strict=True):
            self._expect(it.promise_kept, f"a group at {load}x: {_sla(it)}")
            rows.append([f"{load}x", _sla(it), f"{it.refused / it.sent:.1%}", f"{it.good_requests_per_s:.2f}"])
        _table(["Load", "P99 TTFT, on pace", "Refused", "Good requests/s"], rows)

    def sharing(self) -> None:
        """Prints the worst result over the loads, for each model that floods and each load of the other two."""
        rows = []
        for flooded, beside in product(catalog.SHARERS, (0.1, 1)):
            floods = [catalog.Flood(flooded, load, beside) for load in LOADS]
            aware = list(chain(*self._outcomes(floods)))
            unaware = chain(*self._outcomes(replace(flood, is_aware=False) for flood in floods))
            self._expect(all(it.promise_kept for it in aware), f"beside {flooded} at {beside}x: {_sla(*aware)}")
            refused = max(it.refused / it.sent for it in aware if it.label != flooded)
            rows.append([flooded, f"{beside}x", _sla(*aware), f"{refused:.1%}", _sla(*unaware)])
        _table(
            ["Floods", "The other two", "P99 TTFT, on pace", "The others refused", "If admission did not know"], rows
        )

    def adapters(self) -> None:
        cases, rows = [catalog.Adapters(*each) for each in product(("32 slots", "8 slots"), LOADS)], []
        unaware = self._outcomes(replace(case, is_aware=False) for case in cases)
        for case, (every, rare, passed_over), others in zip(cases, self._outcomes(cases), unaware, strict=True):
            self._expect(every.promise_kept and rare.promise_kept and not passed_over, f"{case}: {_sla(every, rare)}")
            refused = (f"{it.refused / it.sent:.1%}" for it in (every, rare))
            good = f"{every.good_requests_per_s:.1f}"
            rows.append([case.base, f"{case.load}x", _sla(every, rare), *refused, good, _sla(*others[:2])])
        header = ["Base", "Load", "Worst P99 TTFT, on pace", "Refused", "Of the 25 rarest", "Good requests/s"]
        _table([*header, "If admission did not know"], rows)

    def batches(self) -> None:
        """Prints how live traffic and the pool's work fare beside an endless batch."""
        header = ["Replicas", "P99 TTFT, on pace", "Goodput", "Work, against the batch alone", "Against flat out"]
        _table(["Scenario", *header, "Lines preempted"], map(self._batch_row, batches.TARGETED))
        rows = ([name, *self._batch_row(case)] for name, cases in batches.OTHERS.items() for case in cases)
        _table(["Case", "Scenario", *header, "Lines preempted"], rows)
        header = ["Model", "Replicas", "Runs a minute", "Runs finished", "Died", "Turns in time", "On pace"]
        _table([*header, "Prompt tokens cached", "The batch's work"], map(self._agents_beside_batch, batches.AGENTS))

    def _batch_row(self, case: Beside) -> list[object]:
        baselines = self._workers.submit(case.alone, self._folder)
        outcomes = self._outcomes(replace(case, seed=seed) for seed in BATCH_SEEDS)
        goodput = min(
            sum(getattr(it.live, rate) for it in outcomes) / sum(getattr(it.without, rate) for it in outcomes)
            for rate in ("good_requests_per_s", "good_tokens_per_s")
        )
        of_alone, of_flat_out = (fmean(it.work for it in outcomes) / each for each in baselines.result())
        sla = _sla(*(it.live for it in outcomes))
        self._expect(all(it.live.promise_kept for it in outcomes), f"{case}: {sla}")
        self._expect(goodput >= 0.97, f"{case}: {goodput:.1%} of the goodput")
        self._expect(of_alone >= 0.8 or case not in batches.TARGETED, f"{case}: {of_alone:.1%} of the work")
        shares = goodput, of_alone, of_flat_out, fmean(it.preempted for it in outcomes)
        return [case.scenario, case.replicas, sla, *map("{:.1%}".format, shares)]

    def _agents_beside_batch(self, cell: Agents) -> list[object]:
        """Returns a row whose figures in brackets are those with no batch."""
        outcomes = list(self._map(batches.agents_beside, [replace(cell, seed=seed) for seed in BATCH_SEEDS]))
        ours, without = (sum((each[index] for each in outcomes), Counter()) for index in (0, 1))
        shares, before = ([*_turn_shares(it)[:2], it["cached"] / it["prompts"]] for it in (ours, without))
        self._expect(not ours["died"] and shares[0] >= 0.99 and shares[1] >= 0.95, f"{cell}: missed beside a batch")
        return [
            *(cell.model, cell.replicas, cell.per_minute, f"{ours['finished']} ({without['finished']})", ours["died"]),
            *map("{:.1%} ({:.1%})".format, shares, before),
            f"{fmean(each[2] for each in outcomes):.0%}",
        ]

    def _outcomes(self, cases: Iterable[Any]) -> list[Any]:
        return [run.result() for run in [self._workers.submit(case.outcome, self._folder) for case in cases]]

    def _agent_rows(self) -> Iterator[list[object]]:
        for (model, (rates, limits)), replicas in product(AGENT_LOADS.items(), (1, 4)):
            for rate in rates:
                cell = Agents(model, replicas, rate * replicas)
                ours, where = self._over_seeds(cell), f"{model} on {replicas} at {cell.per_minute:g} runs a minute"
                limit, rival = self._best_rival(cell, limits)
                shares = _turn_shares(ours)
                ratio, least_ratio = ours["finished"] / rival["finished"], 1.2 if rate in rates[2:] else 1
                self._expect(ours["died"] <= 0.01 * (ours["died"] + ours["finished"]), f"{where}: runs died")
                self._expect(shares[0] >= 0.99 and min(shares) >= 0.95, f"{where}: its turns missed the SLA")
                self._expect(ratio >= least_ratio, f"{where}: {ratio:.2f} times the rival's finished runs")
                if cell == Agents("llama-3.3-70b", 4, 1):
                    self._expect(ours["finished"] >= 0.9 * ours["offered"], f"{where}: under 90% finished")
                yield [
                    *(model, replicas, f"{cell.per_minute:g}", ours["offered"], ours["finished"], ours["died"]),
                    *map("{:.1%}".format, shares),
                    f"{limit}, {rival['finished']}, {_turn_shares(rival)[1]:.0%}",
                    f"{ratio:.2f}",
                ]

    def _best_rival(self, cell: Agents, limits: Iterable[int]) -> tuple[int, Counter[str]]:
        """Returns the limit that finishes the most runs with 95% of short turns in time, searching downwards."""
        best = 0, Counter[str]()
        for limit in limits:
            rival = self._over_seeds(replace(cell, sticky_limit=limit))
            if rival["in_time"] >= 0.95 * rival["short"]:
                if rival["finished"] <= best[1]["finished"]:
                    break
                best = limit, rival
                if rival["finished"] == rival["offered"]:
                    break
        return best

    def _mixed_rows(self) -> Iterator[list[object]]:
        for replicas, per_second in ((4, 12), (4, 0.8), (1, 3)):
            agents, where = Agents("llama-3.3-70b", replicas, replicas), f"mixed on {replicas} at {per_second}/s"
            outcomes = list(self._map(Mixed.outcome, [Mixed(replace(agents, seed=it), per_second) for it in SEEDS]))
            runs, singles = sum((each[0] for each in outcomes), Counter()), [each[1] for each in outcomes]
            in_time, on_pace, _ = _turn_shares(runs)
            p99_s, single_pace = max(each.ttft_s.p99 for each in singles), fmean(each.on_pace for each in singles)
            kept = not runs["died"] and in_time >= 0.99 and on_pace >= 0.95 and p99_s <= 2 and single_pace >= 0.99
            self._expect(kept, f"{where}: the SLA was missed")
            work = runs["agents_s"] / (runs["agents_s"] + runs["single_s"])
            of_alone = runs["finished"] / self._over_seeds(agents)["finished"]
            self._expect(work >= 0.45, f"{where}: the agents got {work:.0%} of the work")
            self._expect(of_alone >= 0.45, f"{where}: the agents finished {of_alone:.0%} of what they do alone")
            yield [
                *(replicas, agents.per_minute, per_second, f"{runs['finished']}, {runs['died']}"),
                f"{in_time:.1%}, {on_pace:.1%}",
                f"{fmean(each.refused / each.sent for each in singles):.0%}, {p99_s:.2f} s, {single_pace:.1%}",
                *map("{:.0%}".format, (work, of_alone)),
            ]

    def _anonymous_rows(self) -> Iterator[list[object]]:
        for model, replicas, per_minute in (("llama-3.3-70b", 4, 1), ("llama-3.3-70b", 4, 3), ("gpt-oss-120b", 1, 11)):
            runs = self._over_seeds(Agents(model, replicas, per_minute, sends_ids=False))
            died, rewritten = runs["died"], runs["died_on_rewrite"]
            self._expect(died == rewritten, f"{model} with no ids: runs died on turns that extended their messages")
            shares = map("{:.1%}".format, _turn_shares(runs)[:2])
            yield [model, replicas, per_minute, runs["offered"], runs["finished"], f"{died} ({rewritten})", *shares]

    def _over_seeds(self, cell: Agents) -> Counter[str]:
        return sum(self._map(Agents.outcome, [replace(cell, seed=seed) for seed in SEEDS]), Counter())

    def _run(self, name: str, load: float, **options: object) -> Run:
        return replace(Run(name, load * self._capacity[name]), **options)

    def _map(self, measure: Callable[..., T], runs: list[Run], *more: Iterable[object]) -> Iterator[T]:
        return self._workers.map(measure, runs, [self._folder] * len(runs), *more)

    def _expect(self, met: bool, otherwise: str) -> None:
        if not met:
            self.missed.append(otherwise)
            print(f"MISSED {otherwise}", file=sys.stderr, flush=True)


def _turn_shares(counts: Counter[str]) -> tuple[float, float, float]:
    """Returns the shares of short turns that were in time and on pace, and of long turns that were in time."""
    short, long = counts["short"], counts["long"]
    return counts["in_time"] / short, counts["on_pace"] / short, counts["long_in_time"] / long if long else 1


def _sla(*summaries: Summary) -> str:
    on_pace = min(it.on_pace for it in summaries if it.on_pace is not None)
    return f"{max(it.ttft_s.p99 for it in summaries):.2f} s, {on_pace:.1%}"


def _refusals(summary: Summary) -> str:
    bands = " / ".join(f"{band.refused / band.sent:.0%}" for band in summary.refusals_by_length)
    return f"{summary.refused / summary.sent:.0%} ({bands}); {summary.flex / summary.sent:.0%}"


def _table(header: list[str], rows: Iterable[list[object]]) -> None:
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print(flush=True)


def main() -> None:
    parts = ["goodput", "light", "flex", "cache", "fairness", "promise", "rebalancing", "mixed", "agents", "anonymous"]
    parts += ["groups", "sharing", "adapters", "batches"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder with the traces that docs/admission-study.md names")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    with ProcessPoolExecutor() as workers:
        study = Study(options.traces, workers)
        for part in options.parts:
            getattr(study, part)()
    sys.exit(f"{len(study.missed)} targets were missed." if study.missed else 0)


if __name__ == "__main__":
    main()
