"""What admission has learned about one kind of replica, which is one engine spec on one GPU type, and its forecasts."""

import math
from bisect import bisect

import msgspec

from router.admission import tuning
from router.admission.estimate.cost import CostModel
from router.admission.estimate.statistics import Lengths, WorkloadStats
from router.admission.estimate.tokens import TokenCounter
from router.admission.ticket import Demand
from router.protocol import Sla


class _Saved(msgspec.Struct):
    stats: WorkloadStats
    costs: list[list[float]]
    timed_tokens: float
    tokens: list[list[float]]


class Profile:
    def __init__(self, saved: bytes | None = None) -> None:
        self.costs = CostModel()
        self.tokens = TokenCounter()
        self.stats = WorkloadStats()
        self.sla = Sla()
        self.context_length = math.inf
        self.best_slowdown = 1.0  # the fastest replica's slowdown at the last fit
        if saved:
            before = msgspec.msgpack.decode(saved, type=_Saved)
            self.stats, self.costs.timed_tokens = before.stats, before.timed_tokens
            self.costs.regression.restore(before.costs)
            self.tokens.regression.restore(before.tokens)
            self.costs.adopt()

    def save(self) -> bytes:
        costs, tokens = self.costs, self.tokens
        return msgspec.msgpack.encode(
            _Saved(self.stats, costs.regression.save(), costs.timed_tokens, tokens.regression.save())
        )

    def fit(self) -> None:
        if self.costs.regression.fit():
            self.costs.adopt()
        self.tokens.regression.fit()

    @property
    def has_enough_samples(self) -> bool:
        """Whether more answers have ended since the last fit than it can use, which takes hundreds a second."""
        return self.tokens.regression.is_full

    @property
    def tpot_unreachable(self) -> bool:
        """Whether even a lone stream misses the TPOT target. No refusal would help then, so the target is dropped."""
        return self.stats.solo_token_s * self.sla.tokens_per_s > 1

    @property
    def tpot_target_s(self) -> float:
        """The longest engine step that meets the TPOT target, or infinity if no target applies."""
        stats, pace = self.stats, self.sla.tokens_per_s
        return stats.fewest_tokens_per_step / pace if pace and stats.solo_token_s * pace <= 1 else math.inf

    def lengths(self, demand: Demand, is_turn: bool) -> Lengths:
        """Returns the lengths of recent answers to requests of this kind."""
        return self.stats.line_lengths if demand.is_batch else self.stats.lengths(is_turn)

    def length(self, demand: Demand, is_turn: bool) -> float:
        """Returns the answer length to plan for."""
        return self._within_limits(demand, self.lengths(demand, is_turn).planned)

    def mean_length(self, demand: Demand, is_turn: bool = False) -> float:
        return self._within_limits(demand, self.lengths(demand, is_turn).mean)

    def cached(self, demand: Demand, tokens: float, blocks: int) -> float:
        """Returns the tokens expected from `blocks` cached blocks. The 0.5 stands for the last, partial block."""
        return self.stats.cache_trust * tokens * blocks / (len(demand.blocks) + 0.5)

    def prefill_s(self, demand: Demand, tokens: float, cached: float) -> float:
        """Returns the likely prefill time on a typical replica."""
        return self.costs.prefill.likely_s(*demand.prefill_work(tokens, cached))

    def idle_ttft_s(self, prefill_s: float) -> float:
        """Returns the TTFT forecast for a prefill on an idle, healthy replica, including the safety margin."""
        return min(self.stats.margin, tuning.IDLE_MARGIN) * (self.best_slowdown * prefill_s + self.stats.latency_s)

    def is_long(self, demand: Demand, tokens: float, cached: float) -> bool:
        """Returns whether a prompt would miss the TTFT target even on an idle replica.

        A length that was seen to start in time is never long, because load may have distorted the forecast.
        """
        if tokens - cached <= self.stats.proven_tokens and cached < tokens / 2:
            return False
        return self.idle_ttft_s(self.prefill_s(demand, tokens, cached)) > self.sla.ttft_s

    def longest_prompt(self) -> int:
        """Returns the most uncached tokens that a standard request can have, rounded down to a hundred."""

        def ttft_s(tokens: int) -> float:
            return self.idle_ttft_s(self.costs.prompt_s(tokens))

        return 100 * bisect(range(100, 10**8, 100), self.sla.ttft_s, key=ttft_s)

    def work_s(self, tokens: float, prefill_s: float, output_tokens: float) -> float:
        """Returns the replica time that a request with `tokens` in its prompt takes away from other requests.

        Reading the weights takes part of every step, so the cost is divided by the share of the TPOT target left over.
        """
        stats, step = self.stats, self.costs.step
        empty_s = step.likely_s(0, 0)
        spare = max(1 - empty_s / self.tpot_target_s, tuning.LEAST_SPARE_SHARE)
        decode_s = output_tokens / stats.tokens_per_step * (step.likely_s(1, tokens) - empty_s)
        alone = prefill_s > stats.allowance_s  # no stream could absorb this stall, so it runs on a drained replica
        return (prefill_s if alone else prefill_s / spare) + decode_s / spare

    def _within_limits(self, demand: Demand, length: float) -> float:
        return min(max(length, demand.min_tokens), demand.max_tokens or math.inf, self.context_length)
