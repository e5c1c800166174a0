"""pool bench agents"""

import math
import random
from dataclasses import dataclass

import uvloop

from pool.bench import live
from pool.bench.agent_results import AgentReport, AgentSummary, Turns, summarize_runs
from pool.bench.agents import AgentRun
from pool.bench.results import Source
from pool.bench.sessions import FULL_CONTEXT, LEAST_CONTEXT, MOST_TURNS, Agents
from pool.bench.simulation import Simulation
from pool.cli import bench_subject
from pool.cli.bench_options import BenchOptions, numbers
from pool.cli.bench_progress import Bars
from pool.cli.bench_report import Column, say_columns, title_of
from pool.cli.output import say, say_json
from pool.errors import PoolError, UsageError

MAX_PER_MINUTE, MAX_RUNS = 1000, 2000
# A run of 20 turns lasts about 10 minutes, so a live benchmark has shorter runs by default.
LIVE_PER_MINUTE, LIVE_S, LIVE_TURNS = 5.0, 90.0, 5
SIMULATED_PER_REPLICA, SIMULATED_S = 0.25, 1800.0
DRAIN_S_PER_TURN = 60.0  # about twice what a turn and its pause take at the usual pace


@dataclass(frozen=True)
class _Arrivals:
    rates: list[float]  # runs a minute
    seconds: float
    turns: int
    seed: int

    def runs(self, agents: Agents, rate: float) -> list[AgentRun]:
        if runs := agents.runs(rate, self.seconds, random.Random(self.seed)):
            return runs
        raise UsageError(
            f"No run begins in {self.seconds:g} s at {_label(rate)}. Raise --seconds or --runs-per-minute."
        )


def bench_agents(options: BenchOptions) -> None:
    arrivals = _arrivals(options)
    report = _simulate(options, arrivals) if options.simulate else uvloop.run(_send(options, arrivals))
    (say_json if options.as_json else _say_text)(report)
    if any(load.errors and load.refused == load.offered for load in report.loads):
        raise PoolError("No turn was served. The report gives the causes.")


def _arrivals(options: BenchOptions) -> _Arrivals:
    simulated = SIMULATED_PER_REPLICA * options.stub_replicas, SIMULATED_S, MOST_TURNS
    rate, seconds, turns = simulated if options.simulate else (LIVE_PER_MINUTE, LIVE_S, LIVE_TURNS)
    given = options.runs_per_minute
    rates = [rate] if given is None else numbers("--runs-per-minute", given, MAX_PER_MINUTE, False)
    arrivals = _Arrivals(rates, options.seconds or seconds, options.turns or turns, options.seed)
    if max(rates) * arrivals.seconds / 60 > MAX_RUNS:
        raise UsageError(f"A load may have {MAX_RUNS:,} agent runs. Set a lower --runs-per-minute or --seconds.")
    return arrivals


def _agents(options: BenchOptions, turns: int, context_tokens: int | None) -> Agents:
    """Returns the kind of run that fits the model's context, which is None if the server does not list it."""
    if context_tokens and context_tokens < (needed := min(options.context or LEAST_CONTEXT, FULL_CONTEXT)):
        cure = "Lower or leave out --context" if context_tokens >= LEAST_CONTEXT else "Name another --model"
        raise UsageError(f"The runs need a context of {needed:,} tokens, and the model has {context_tokens:,}. {cure}.")
    if not (context_tokens or options.context):
        say(f"The model's context is not listed. If it is under {FULL_CONTEXT:,} tokens, set --context.", aside=True)
    return Agents(turns, options.context or context_tokens or FULL_CONTEXT)


def _simulate(options: BenchOptions, arrivals: _Arrivals) -> AgentReport:
    stubs, loads = bench_subject.stubs(options), []
    agents, sla = _agents(options, arrivals.turns, stubs.context_tokens), stubs.sla
    for rate, runs in [(rate, arrivals.runs(agents, rate)) for rate in arrivals.rates]:
        say(f"{_label(rate)}: simulating {len(runs)} runs", aside=True)
        Simulation(stubs.engines(), sla, seed=options.seed).run_agents(runs)
        loads.append(summarize_runs(_label(rate), runs, rate, sla))
    setting = sla.ttft_s, sla.tokens_per_s, arrivals.seconds, agents.most_turns, agents.scale
    return AgentReport(Source.SIMULATED, stubs.model, stubs.replicas, *setting, loads)


async def _send(options: BenchOptions, arrivals: _Arrivals) -> AgentReport:
    servers, loads = await bench_subject.servers(options), []
    context_tokens = min(filter(None, (each.context_tokens for each in servers.targets)), default=None)
    agents, sla = _agents(options, arrivals.turns, context_tokens), servers.sla
    drain_s = DRAIN_S_PER_TURN * agents.most_turns
    planned = [(target, rate, arrivals.runs(agents, rate)) for target in servers.targets for rate in arrivals.rates]
    with Bars() as bars:
        for target, rate, runs in planned:
            label = f"{target.url}, {_label(rate)}" if len(servers.targets) > 1 else _label(rate)
            await live.run_agents(target, runs, arrivals.seconds, drain_s, bars.follow(label))
            loads.append(summarize_runs(label, runs, rate, sla))
    setting = sla.ttft_s, sla.tokens_per_s, arrivals.seconds, agents.most_turns, agents.scale
    return AgentReport(servers.source, servers.model, None, *setting, loads)


def _label(rate: float) -> str:
    return f"{rate:g} runs/min"


def _say_text(report: AgentReport) -> None:
    scaled = f", with {report.scale:.0%} of their tokens to fit the context" * (report.scale < 1)
    say(title_of(report))
    say(f"Runs began for {report.seconds:,g} s and had up to {report.most_turns} turns{scaled}.")
    say_columns([Column(load.label, _figures(load), load.errors) for load in report.loads])
    say(
        f"\nA later turn is long if it has over {report.long_turn_tokens:,} new tokens. TTFT counts from its first try."
    )


def _figures(load: AgentSummary) -> dict[str, str | None]:
    def runs(count: int) -> str:
        return f"{count:,} ({count / load.offered:.0%})"

    return {
        "Runs offered": f"{load.offered:,}",
        "  finished": runs(load.finished),
        "  refused at the first turn": runs(load.refused),
        "  died midway": runs(load.died),
        "  still going at the end": runs(load.unfinished),
        **_turn_figures("Short turns", load.short_turns),
        **_turn_figures("Long turns", load.long_turns),
        **_turn_figures("First turns", load.first_turns),
        "Prompt tokens cached": f"{load.cached_share:.1%}",
    }


def _turn_figures(kind: str, turns: Turns | None) -> dict[str, str | None]:
    names = f"{kind}, sent / never served", f"{kind}, in time / on pace", f"{kind}, TTFT P50 / P90 / P99, s"
    if not (turns and (ttft_s := turns.ttft_s)):
        return dict.fromkeys(names)
    waits = ("never" if math.isinf(each) else f"{each:.2f}" for each in (ttft_s.p50, ttft_s.p90, ttft_s.p99))
    values = (
        f"{turns.count:,} / {turns.never_served:,}",
        f"{turns.in_time:.1%} / {turns.on_pace:.1%}",
        " / ".join(waits),
    )
    return dict(zip(names, values, strict=True))
