"""The study of agents: recorded Claude Code sessions, replayed on the pool and on a sticky rival."""

import functools
import json
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from contests import work_s
from scenarios import shapes_of

from pool.bench import agents, workload
from pool.bench.agents import SHARED_TOKENS, AgentRun, RunState, Turn
from pool.bench.results import SampleStatus, Summary, summarize
from pool.bench.simulation import Engine, Simulation
from pool.bench.workload import Load
from pool.engines.stub import setup
from pool.engines.stub.timing import Work
from pool.engines.vllm.command import batch_budget
from pool.sizing.shape import from_name
from router.admission.controller import Admission
from router.admission.probes import Probe
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Caller, Demand, Lane, Refusal, Result, Stage, Terms, Ticket
from router.protocol import Sla

SESSIONS = "weka_claude_code_sessions.jsonl"
MODELS = {
    "llama-3.3-70b": ("amd/Llama-3.3-70B-Instruct-FP8-KV", "--kv-cache-dtype", "fp8"),
    "gpt-oss-120b": ("openai/gpt-oss-120b",),
}
SECONDS, WARM_UP_S = 1500, 300
RIVAL_RETRY_AFTER_S = 30
SLA = Sla()


@functools.cache
def sessions(folder: Path, half: str) -> list[list[Turn]]:
    """Returns the sessions of the "tuning" half or of the "reporting" half, which alternate in the file."""
    found = []
    for line in (folder / SESSIONS).read_text().splitlines()[half == "reporting" :: 2]:
        turns: list[Turn] = []
        for _, pause_s, prompt, reusable, output, _ in json.loads(line)["turns"][:20]:
            if not 12_000 <= prompt <= 120_000:
                break
            before = turns[-1].prompt_tokens if turns else SHARED_TOKENS
            extends = not turns or (before <= prompt and reusable > before - 256)  # the trace counts in whole blocks
            new = prompt - (before if extends else max(reusable, SHARED_TOKENS))
            turns.append(Turn(min(pause_s or 0, 60), prompt, new, min(max(output, 1), 4000), extends))
        found += [turns] * (len(turns) >= 5)
    return found


def engine_of(model: str) -> Engine:
    source, *flags = MODELS[model]
    budget = ["--max-num-batched-tokens", str(tokens)] if (tokens := batch_budget(from_name(source))) else []
    return Engine(*setup.hardware(setup.parse_flags(["serve", source, "--max-num-seqs", "512", *budget, *flags])))


@functools.cache
def idle_ttft_s(model: str, turn: Turn) -> float:
    """Returns the time in which an idle replica that has the turn's prefix would start it."""
    engine, took_s = _idle_engine(model), 0.0
    for done in range(turn.prompt_tokens - max(turn.new_tokens, 1), turn.prompt_tokens, engine.limits.batched_tokens):
        tokens = min(turn.prompt_tokens - done, engine.limits.batched_tokens)
        took_s += engine.timing.step_s(
            Work(1, tokens, engine.timing.shape.kv_bytes(done), tokens * (done + tokens // 2))
        )
    return took_s


_idle_engine = functools.cache(engine_of)


def tally(model: str, runs: list[AgentRun]) -> Counter[str]:
    """Counts the runs offered after the warm-up, and their later turns. A turn that was never served is a miss."""
    counts: Counter[str] = Counter()
    for run in (run for run in runs if run.at >= WARM_UP_S):
        counts.update(["offered", run.state])
        counts.update(died_on_rewrite=run.state is RunState.DIED and not run.turns[len(run.tries) - 1].extends)
        for turn, tries in zip(run.turns[1:], run.tries[1:], strict=False):
            last, needed_s = tries[-1], idle_ttft_s(model, turn)
            is_served = last.status is SampleStatus.SERVED
            waited_s = last.sent_at + last.ttft_s - tries[0].sent_at if is_served else float("inf")
            if needed_s <= 0.7 * SLA.ttft_s:
                counts.update(short=1, in_time=waited_s <= SLA.ttft_s, on_pace=is_served and last.is_on_pace(SLA))
            else:
                counts.update(long=1, long_in_time=waited_s <= max(60, 3 * needed_s))
    return counts


@dataclass(frozen=True)
class Agents:
    model: str
    replicas: int
    per_minute: float
    seed: int = 0
    half: str = "reporting"
    sends_ids: bool = True
    sticky_limit: float | None = None  # runs the rival instead of the pool

    def runs(self, folder: Path) -> list[AgentRun]:
        arrivals = agents.arrivals(sessions(folder, self.half), self.per_minute, SECONDS, random.Random(self.seed))
        return [replace(run, sends_id=self.sends_ids) for run in arrivals]

    def simulation(self, runs: list[AgentRun]) -> Simulation:
        rival = Sticky(self.sticky_limit, runs) if self.sticky_limit else None
        engines = [engine_of(self.model) for _ in range(self.replicas)]
        return Simulation(engines, SLA, calibrate=not rival, admission=rival, seed=self.seed)

    def outcome(self, folder: Path) -> Counter[str]:
        runs = self.runs(folder)
        self.simulation(runs).run_agents(runs)
        return tally(self.model, runs)


class Sticky(Admission):
    """Gives a new run to the replica with the fewest, up to a limit, and sends it every turn at once.

    It is told when a run ends, which no real router is.
    """

    def __init__(self, limit: float, runs: list[AgentRun]) -> None:
        super().__init__()
        self._limit = limit
        self._runs = {f"run-{run.id}": run for run in runs}
        self._homes: dict[AgentRun, ReplicaState] = {}

    def submit(self, demand: Demand, now: float, arrived_at: float | None = None, on_change=None) -> Ticket:
        self._homes = {run: home for run, home in self._homes.items() if run.state is RunState.RUNNING}
        run, counts = self._runs[demand.conversation_id], Counter(self._homes.values())
        if (
            run not in self._homes
            and counts[emptiest := min(self.fleet.replicas, key=counts.__getitem__)] < self._limit
        ):
            self._homes[run] = emptiest
        ticket = Ticket(demand, now, 0, Terms(Lane.STANDARD))
        if run in self._homes:
            ticket.move(Stage.PLACED, self._homes[run])
        else:
            ticket.refuse(Refusal("", RIVAL_RETRY_AFTER_S))
        return ticket

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        pass

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        pass

    def tick(self, now: float) -> list[tuple[ReplicaState, Probe]]:
        return []


@dataclass(frozen=True)
class Mixed:
    """Two keys of equal weight, which each ask for more than their share: one runs agents, one sends single prompts."""

    agents: Agents
    per_second: float  # single prompts, from Azure's conversation trace

    def outcome(self, folder: Path) -> tuple[Counter[str], Summary]:
        """Returns the agents' counts and the summary of the single prompts."""
        runs = [replace(run, caller=Caller("agents")) for run in self.agents.runs(folder)]
        rng, shapes = random.Random(self.agents.seed), shapes_of("72B-conv", folder)
        own = [replace(request, caller=Caller("single")) for request in rng.sample(shapes, len(shapes))]
        load = Load(workload.poisson(own, self.per_second, rng), SECONDS)
        (samples,) = self.agents.simulation(runs).run_agents(runs, [load])
        counts, timing = tally(self.agents.model, runs), _idle_engine(self.agents.model).timing
        turns = [sample for run in runs for tries in run.tries for sample in tries]
        for key, own_samples in (("agents_s", turns), ("single_s", samples)):
            counts[key] = round(sum(work_s(it, timing) for it in own_samples if WARM_UP_S <= it.sent_at < SECONDS))
        return counts, summarize("", samples, SLA, WARM_UP_S, SECONDS)
