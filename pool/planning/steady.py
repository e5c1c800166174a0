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
    context_tokens: float  # of the streams, and of the agent runs that are between two turns
    requests_per_s: float

    @classmethod
    def of(cls, jobs: Sequence[Job], replicas: int, timing: Timing) -> "SteadyState":
        """Iterates to the steady state: longer steps keep more requests open, which in turn lengthens the steps."""
        state = cls(timing.step_s(Work(1, 1, streams=1)), 0, 0, 0)
        for _ in range(ROUNDS):
            streams = context = paused = kv_bytes = prompts = prompt_tokens = pairs = 0.0
            for job in jobs:
                request = job.request
                own = (job.users or job.requests_per_s * request.output_tokens * state.step_s) / replicas
                length, starting = request.prompt_tokens + request.output_tokens // 2, own / request.output_tokens
                streams += own
                context += own * length
                paused += job.requests_per_s / replicas * request.pause_s * length
                kv_bytes += own * timing.shape.kv_bytes(length)
                prompts += starting
                prompt_tokens += starting * request.new_tokens
                pairs += starting * request.new_tokens * (request.prompt_tokens - request.new_tokens / 2)
            totals = streams, max(streams + prompt_tokens, 1), kv_bytes, pairs, streams, context, prompts
            step_s = min(timing.step_s(Work(*map(int, totals))), LONGEST_STEP_S)
            state = cls(step_s, streams, context + paused, prompts / state.step_s)
        return state

    def is_within(self, limits: Limits, step_s: float) -> bool:
        return self.step_s <= step_s and self.streams <= limits.sequences and self.context_tokens <= limits.kv_tokens
