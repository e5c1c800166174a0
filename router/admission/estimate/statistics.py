"""Running statistics of one model's traffic, and the safety margins that admission learns from its own errors."""

import math

from msgspec import Struct, field

from router.admission import tuning

GRACE_S = 1.0  # how far a whole answer may fall behind the TPOT target and still meet the SLA


class Lengths(Struct):
    """The lengths of recent answers."""

    answers: float = 0.0  # this and the next two are decaying sums
    tokens: float = 0.0
    squares: float = 0.0
    inexperience: float = 1.0  # the weight that the prior still has

    @property
    def mean(self) -> float:
        return self.tokens / self.answers if self.answers else tuning.PRIOR_MEAN_LENGTH

    @property
    def planned(self) -> float:
        """The length to plan for: a mean weighted by length, because long answers stay on a replica longer."""
        guess = self.inexperience * tuning.PRIOR_LENGTH
        return (self.squares + guess * tuning.PRIOR_LENGTH) / (self.tokens + guess)

    def add(self, tokens: float) -> None:
        self.answers = tuning.LENGTH_MEMORY * self.answers + 1
        self.tokens = tuning.LENGTH_MEMORY * self.tokens + tokens
        self.squares = tuning.LENGTH_MEMORY * self.squares + tokens * tokens
        self.inexperience *= 0.7


class WorkloadStats(Struct):
    margin: float = 1.3  # TTFT forecasts are multiplied by this
    latency_s: float = 0.0  # the fixed delay of every first token, such as tokenizing or the network
    overlap_s: float = 0.0  # the part of that delay that requests were seen to spend side by side
    quickest_s: float = 0.0  # the lowest recent TTFT
    allowance_s: float = (
        tuning.ALLOWANCE[1] * GRACE_S
    )  # how much of a stream's grace other requests' prefills may use up
    tokens_per_step: float = 1.0  # above 1 with speculative decoding
    tokens_per_step_spread: float = 0.0  # the mean deviation between answers
    proven_tokens: float = 0.0  # the longest uncached prompt that was seen to start well within the target
    solo_token_s: float = 0.0  # the TPOT when nothing else runs
    cache_trust: float = 1.0  # the share of expected cache hits that the engine confirmed
    single_lengths: Lengths = field(default_factory=Lengths)
    turn_lengths: Lengths = field(default_factory=Lengths)  # agents' answers are longer, and would skew the others
    line_lengths: Lengths = field(default_factory=Lengths)  # a batch's answers would skew them too
    lone_ttft_s: float = 0.0  # the lowest TTFT, which only a request to an idle replica can raise
    tightened_at: float = -math.inf

    @property
    def fewest_tokens_per_step(self) -> float:
        """A cautious value of tokens per step, because the TPOT target also covers answers below the mean."""
        return max(self.tokens_per_step - 2 * self.tokens_per_step_spread, 1)

    @property
    def trust(self) -> float:
        """The factor on a step count that is estimated and not observed. It falls when streams miss the TPOT target."""
        return 0.5 + 0.5 * self.allowance_s / GRACE_S

    def lengths(self, of_turns: bool) -> Lengths:
        return self.turn_lengths if of_turns else self.single_lengths

    def note_first_token(self, forecast_s: float, took_s: float, target_s: float) -> None:
        self.quickest_s = min((self.quickest_s or target_s) + 0.02 * target_s, took_s, target_s)
        # Bounded updates track a quantile, so one outlier changes the estimates little.
        error_s = min(max(took_s - forecast_s, -0.05 * target_s), 0.05 * target_s)
        # One quick first token disproves a long fixed latency, which would otherwise keep the replicas nearly idle.
        most_s = min(took_s + 0.05 * target_s, target_s / 2)
        self.latency_s = max(min(self.latency_s + 0.05 * error_s, most_s), self.overlap_s)
        if max(forecast_s, took_s) > 0.25 * target_s:
            late = took_s > self.margin * forecast_s
            self.margin = min(max(self.margin + 0.05 * (late - tuning.LATE_SHARE), tuning.MARGIN[0]), tuning.MARGIN[1])

    def note_overlap(self, took_s: float, overlap_s: float, was_idle: bool) -> None:
        """Notes a request that was open for `overlap_s` before the previous request got its first token.

        If it was as quick as any request all the same, then it did not wait for the other, and that time is latency.
        """
        self.lone_ttft_s = min((self.lone_ttft_s or took_s) * (tuning.AS_QUICK if was_idle else 1), took_s)
        if took_s <= tuning.AS_QUICK * self.lone_ttft_s:
            self.overlap_s = max(self.overlap_s, overlap_s)
        self.overlap_s = min(self.overlap_s, took_s)
        self.latency_s = max(self.latency_s, self.overlap_s)

    def note_prompt(self, tokens: float, share_of_target: float, alone: bool) -> None:
        if share_of_target <= 0.7:
            self.proven_tokens = max(self.proven_tokens, tokens)
        elif share_of_target > 1 and alone:
            self.proven_tokens *= 0.9 if tokens <= self.proven_tokens else 1

    def note_tpot(self, behind_s: float, now: float) -> None:
        if behind_s <= GRACE_S:
            self.allowance_s = min(self.allowance_s + 0.08 * tuning.TPOT_MISS_SHARE, tuning.ALLOWANCE[1] * GRACE_S)
        elif now > self.tightened_at + GRACE_S:  # one stall makes many streams miss, but should tighten only once
            too_much_s = min(behind_s - GRACE_S, 0.2) + 0.04
            self.allowance_s, self.tightened_at = max(self.allowance_s - too_much_s, tuning.ALLOWANCE[0] * GRACE_S), now

    def note_steps(self, tokens: float, steps: float, inexperience: float) -> None:
        weight = max(inexperience, 0.02)
        error = min(max(tokens / steps, 1), 16) - self.tokens_per_step
        self.tokens_per_step += weight * error
        self.tokens_per_step_spread += min(weight, 0.1) * (abs(error) - self.tokens_per_step_spread)

    def note_token_time(self, token_s: float, alone: bool) -> None:
        if not self.solo_token_s or token_s < self.solo_token_s:
            self.solo_token_s = token_s
        elif alone:  # raising the estimate takes several slow answers in a row
            self.solo_token_s = min(token_s, 1.08 * self.solo_token_s)

    def note_cache(self, expected: float, found: int) -> None:
        self.cache_trust += 0.05 * ((found >= 0.6 * expected) - self.cache_trust)
