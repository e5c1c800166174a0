"""The summary of agent runs. A turn is timed from its first try, and a turn that was never served misses everything."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from pool.bench.agents import AgentRun, RunState
from pool.bench.results import Percentiles, Sample, SampleStatus, Source, commonest_errors, percentiles
from router.protocol import Sla

LONG_TURN_TOKENS = 4000  # about the most new tokens that a 70B model can start in 2 s at the end of a long context
# The limits within which a pool carries its agents. The last two are shares of the short later turns.
MAX_DIED_SHARE, MAX_REFUSED_RUNS_SHARE, LEAST_IN_TIME, LEAST_ON_PACE = 0.01, 0.02, 0.99, 0.95


class Turns(Struct):
    count: int
    never_served: int
    in_time: float  # the share whose first token came within the TTFT target
    on_pace: float
    ttft_s: Percentiles | None  # infinite, which JSON writes as null, where a turn was never served


class AgentSummary(Struct):
    label: str
    runs_per_minute: float
    offered: int
    finished: int
    refused: int  # at their first turn
    died: int  # at a later turn
    unfinished: int  # still going when the benchmark had to stop
    first_turns: Turns | None  # of the runs that were not refused
    short_turns: Turns | None
    long_turns: Turns | None
    cached_share: float
    errors: dict[str, int]

    @property
    def is_carried(self) -> bool:
        short = self.short_turns
        return (
            self.died + self.unfinished <= MAX_DIED_SHARE * self.offered
            and self.refused <= MAX_REFUSED_RUNS_SHARE * self.offered
            and (short is None or (short.in_time >= LEAST_IN_TIME and short.on_pace >= LEAST_ON_PACE))
        )


class AgentReport(Struct):
    """The output of `pool bench agents --json`. Programs rely on these fields."""

    source: Source
    model: str
    replicas: int | None  # set only in a simulation
    ttft_target_s: float
    tokens_per_s: float
    seconds: float  # how long new runs arrived for
    most_turns: int
    scale: float  # the factor on every count of tokens
    loads: list[AgentSummary]
    long_turn_tokens: int = LONG_TURN_TOKENS


def summarize_runs(
    label: str, runs: Sequence[AgentRun], per_minute: float, sla: Sla, start: float = 0, end: float = math.inf
) -> AgentSummary:
    """Summarizes the runs that had not ended by `start`, and their turns that began from `start` to `end`."""
    runs = [run for run in runs if run.state is RunState.RUNNING or run.tries[-1][-1].sent_at >= start]
    states = Counter(run.state for run in runs)
    first, short, long = list[list[Sample]](), list[list[Sample]](), list[list[Sample]]()
    for run in runs:
        for number, (turn, tries) in enumerate(zip(run.turns, run.tries, strict=False)):
            if run.state is not RunState.REFUSED and tries and start <= tries[0].sent_at < end:
                (first if not number else long if turn.new_tokens > LONG_TURN_TOKENS else short).append(tries)
    samples = [sample for run in runs for sample in run.samples]
    return AgentSummary(
        label=label,
        runs_per_minute=per_minute,
        offered=len(runs),
        finished=states[RunState.FINISHED],
        refused=states[RunState.REFUSED],
        died=states[RunState.DIED],
        unfinished=states[RunState.RUNNING],
        first_turns=_turns(first, sla),
        short_turns=_turns(short, sla),
        long_turns=_turns(long, sla),
        cached_share=sum(it.cached_tokens for it in samples) / max(sum(it.prompt_tokens for it in samples), 1),
        errors=commonest_errors(samples),
    )


def _turns(turns: list[list[Sample]], sla: Sla) -> Turns | None:
    if not turns:
        return None
    served = [(tries[0], tries[-1]) for tries in turns if tries[-1].status is SampleStatus.SERVED]
    waits_s = [last.sent_at - first.sent_at + last.waited_s for first, last in served]
    never_served = len(turns) - len(served)
    return Turns(
        count=len(turns),
        never_served=never_served,
        in_time=sum(each <= sla.ttft_s for each in waits_s) / len(turns),
        on_pace=sum(last.is_on_pace(sla) for _, last in served) / len(turns),
        ttft_s=percentiles(waits_s + [math.inf] * never_served),
    )
