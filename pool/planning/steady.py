"""A replica's steady state under perfectly even load. It sets where the search starts and how long a trial runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import Timing, Work
from pool.planning.jobs import Job

ROUNDS = 40
LONGEST_STEP_S = 60.0  # an overloaded replica has no steady state


@dataclass(frozen=True)
class SteadyState:
    step_s: float
    streams: float
    context_tokens: float
    requests_per_s: float

    @classmethod
    def of(cls, jobs: Sequence[Job], gpus: int, timing: Timing) -> "SteadyState":
        """Iterates to the steady state: longer steps keep more requests open, which in turn lengthens the steps."""
        state = cls(timing.step_s(Work(1, 1, streams=1)), 0, 0, 0)
        for _ in range(ROUNDS):
            streams = context = kv_bytes = prompts = prompt_tokens = pairs = 0.0
            for job in jobs:
                own = (job.users or (job.rate or 0) * job.answer_tokens * state.step_s) / gpus
                length, starting = job.prompt_tokens + job.answer_tokens // 2, own / job.answer_tokens
                streams += own
                context += own * length
                kv_bytes += own * timing.shape.kv_bytes(length)
                prompts += starting
                prompt_tokens += starting * job.prompt_tokens
                pairs += starting * job.prompt_tokens**2 / 2
            totals = streams, max(streams + prompt_tokens, 1), kv_bytes, pairs, streams, context, prompts
            step_s = min(timing.step_s(Work(*map(int, totals))), LONGEST_STEP_S)
            state = cls(step_s, streams, context, prompts / state.step_s)
        return state

    def is_within(self, limits: Limits, step_s: float) -> bool:
        return self.step_s <= step_s and self.streams <= limits.sequences and self.context_tokens <= limits.kv_tokens
