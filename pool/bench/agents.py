"""The agent workload: runs of many turns, each of which resends the whole conversation so far.

An `AgentRun` does no I/O. Its driver, live or simulated, sends `request()` and passes the outcome to `after`.
"""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from pool.bench.results import Sample, SampleStatus
from pool.bench.workload import PART_TOKENS, RequestSpec
from router.admission.ticket import Caller

SHARED_TOKENS = 23 * PART_TOKENS  # the tools and the system prompt, with which every run begins
RETRIES = 2  # as in the openai and anthropic SDKs
BACKOFF_S = 0.5  # the SDKs' first wait when a refusal has no Retry-After; each further wait is twice as long


@dataclass(frozen=True, slots=True)
class Turn:
    pause_s: float  # from the end of the previous answer
    prompt_tokens: int
    new_tokens: int  # the end of the prompt, which no earlier turn has sent
    output_tokens: int
    extends: bool = True  # false if the agent rewrote its history, as it does to compact it


class RunState(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    REFUSED = "refused"  # its first turn was never served
    DIED = "died"  # a later turn was never served, so the earlier work was wasted


@dataclass(eq=False)
class AgentRun:
    id: int
    at: float
    turns: Sequence[Turn]
    sends_id: bool = True  # whether it names its conversation in a header, as coding agents do
    caller: Caller | None = None
    shared_tokens: int = SHARED_TOKENS
    state: RunState = RunState.RUNNING
    tries: list[list[Sample]] = field(default_factory=lambda: [[]])  # the samples of each turn that has begun

    @property
    def samples(self) -> list[Sample]:
        return [sample for tries in self.tries for sample in tries]

    def request(self) -> RequestSpec:
        """Returns the request of the current turn."""
        parts, history = [0] * (self.shared_tokens // PART_TOKENS), list[int]()
        for number, turn in enumerate(self.turns[: len(self.tries)]):
            if not turn.extends:
                kept = max(turn.prompt_tokens - turn.new_tokens, self.shared_tokens)
                parts, history = parts[: kept // PART_TOKENS], []
            history.append(message := hash((self.id, number)))
            parts += [message] * (math.ceil(turn.prompt_tokens / PART_TOKENS) - len(parts))
        return RequestSpec(
            turn.prompt_tokens,
            turn.output_tokens,
            parts=tuple(parts),
            caller=self.caller,
            history=tuple(history),
            conversation_id=f"run-{self.id}" if self.sends_id else None,
        )

    def after(self, sample: Sample) -> float | None:
        """Records how a request ended. Returns the seconds until the next request, or None if the run is over."""
        tries = self.tries[-1]
        tries.append(sample)
        if sample.status is SampleStatus.SERVED:
            if len(self.tries) < len(self.turns):
                self.tries.append([])
                return self.turns[len(self.tries) - 1].pause_s
            self.state = RunState.FINISHED
        elif len(tries) <= RETRIES:
            return sample.retry_after_s or BACKOFF_S * 2 ** (len(tries) - 1)
        else:
            self.state = RunState.DIED if len(self.tries) > 1 else RunState.REFUSED
        return None


def arrivals(
    sessions: Sequence[Sequence[Turn]], per_minute: float, seconds: float, rng: random.Random
) -> Iterator[AgentRun]:
    """Yields runs of randomly chosen sessions, which begin at Poisson times."""
    times = itertools.accumulate(rng.expovariate(per_minute / 60) for _ in itertools.count())
    for at in itertools.takewhile(lambda at: at < seconds, times):
        yield AgentRun(rng.getrandbits(48), at, rng.choice(sessions))
