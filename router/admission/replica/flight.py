"""One request's stay on one replica."""

import math
from collections.abc import Callable

from msgspec import Struct

from router.admission.estimate.meter import Mark
from router.admission.ticket import Demand
from router.protocol import Choice


class Flight(Struct, eq=False):
    # The plan, which the rule checks before the request is sent. It does not change.
    demand: Demand
    tokens: float
    length: float  # the most tokens that the answer is expected to have
    streams: int
    start_by: float
    is_paced: bool  # the SLA covers the pace of its streams
    is_probe: bool
    is_held: bool  # its conversation has a hold, so the budget has already allowed for the other conversations
    cached_blocks: int
    cached: float  # the prompt tokens expected to be cached
    may_hit_more: bool  # more may be cached than expected, so its time says nothing about prefill cost
    prefill_s: float
    load_s: float  # the time to load its prefix from slower KV tiers
    load_tier: int  # the slowest tier in that load
    sent_at: float
    streams_at_send: int  # the streams already on the replica
    choice: Choice | None

    # Its progress, which only progress.py writes.
    is_delayed: bool  # it waits for something unrelated to the replica's speed, such as a schema compile
    is_decoding: bool = False
    overtaken: bool = False  # a later request got its first token first
    sent_step: float = 0.0
    sent_mark: Mark | None = None
    due_at: float = 0.0  # when the prefill should end
    forecast_at: float = 0.0  # the same, counting later prefills that may have shared its step
    first_at: float = math.nan  # the time of the first token; estimated for an unstreamed request
    first_step: float = 0.0
    # Returns how many chunks the stream has delivered, or None once that count no longer keeps up with the engine.
    chunks: Callable[[], int | None] | None = None

    @property
    def is_timed(self) -> bool:
        """Whether the request's first token shows when its prefill ended."""
        return self.demand.shows_first_token and not self.is_delayed

    @property
    def planned_context(self) -> float:
        return self.streams * (self.tokens + self.length)

    @property
    def prefill_work(self) -> tuple[float, float]:
        return self.demand.prefill_work(self.tokens, self.cached)
