"""Running statistics of one model's traffic, and the safety margins that admission learns from its own errors."""

import math

from msgspec import Struct

GRACE_S = 1.0  # how far a whole answer may fall behind the TPOT target and still meet the SLA
MARGIN = (1.15, 2.0)  # the bounds of `margin`
LATE_SHARE = 0.015  # the share of first tokens that may come later than the margin allows; few of these miss the target
ALLOWANCE_S = (0.3 * GRACE_S, 0.98 * GRACE_S)  # the bounds of `allowance_s`
TPOT_MISS_SHARE = 0.004  # the share of missed TPOT targets at which the allowance holds steady
PRIOR_LENGTH, PRIOR_MEAN_LENGTH = 4096.0, 256.0
LENGTH_MEMORY = 0.995


class WorkloadStats(Struct):
    margin: float = 1.3  # TTFT forecasts are multiplied by this
    latency_s: float = 0.0  # the fixed delay of every first token, such as tokenizing or the network
    quickest_s: float = 0.0  # the lowest recent TTFT
    allowance_s: float = ALLOWANCE_S[1]  # how much of a stream's grace other requests' prefills may use up
    tokens_per_step: float = 1.0  # above 1 with speculative decoding
    tokens_per_step_spread: float = 0.0  # the mean deviation between answers
    proven_tokens: float = 0.0  # the longest uncached prompt that was seen to start well within the target
    solo_token_s: float = 0.0  # the TPOT when nothing else runs
    cache_trust: float = 1.0  # the share of expected cache hits that the engine confirmed
    answers: float = 0.0  # this and the next two are decaying sums over recent answers
    answer_tokens: float = 0.0
    answer_squares: float = 0.0
    inexperience: float = 1.0  # the weight that PRIOR_LENGTH still has
    tightened_at: float = -math.inf

    @property
    def fewest_tokens_per_step(self) -> float:
        """A cautious value of tokens per step, because the TPOT target also covers answers below the mean."""
        return max(self.tokens_per_step - 2 * self.tokens_per_step_spread, 1)

    @property
    def trust(self) -> float:
        """The factor on a step count that is estimated and not observed. It falls when streams miss the TPOT target."""
        return 0.5 + 0.5 * self.allowance_s / GRACE_S

    @property
    def mean_length(self) -> float:
        return self.answer_tokens / self.answers if self.answers else PRIOR_MEAN_LENGTH

    @property
    def length(self) -> float:
        """The answer length to plan for: a mean weighted by length, because long answers stay on a replica longer."""
        guess = self.inexperience * PRIOR_LENGTH
        return (self.answer_squares + guess * PRIOR_LENGTH) / (self.answer_tokens + guess)

    def note_first_token(self, forecast_s: float, took_s: float, target_s: float) -> None:
        self.quickest_s = min((self.quickest_s or target_s) + 0.02 * target_s, took_s, target_s)
        # Bounded updates track a quantile, so one outlier changes the estimates little.
        error_s = min(max(took_s - forecast_s, -0.05 * target_s), 0.05 * target_s)
        self.latency_s = min(max(self.latency_s + 0.05 * error_s, 0), target_s / 2)
        if max(forecast_s, took_s) > 0.25 * target_s:
            late = took_s > self.margin * forecast_s
            self.margin = min(max(self.margin + 0.05 * (late - LATE_SHARE), MARGIN[0]), MARGIN[1])

    def note_prompt(self, tokens: float, share_of_target: float, alone: bool) -> None:
        if share_of_target <= 0.7:
            self.proven_tokens = max(self.proven_tokens, tokens)
        elif share_of_target > 1 and alone:
            self.proven_tokens *= 0.9 if tokens <= self.proven_tokens else 1

    def note_tpot(self, behind_s: float, now: float) -> None:
        if behind_s <= GRACE_S:
            self.allowance_s = min(self.allowance_s + 0.08 * TPOT_MISS_SHARE, ALLOWANCE_S[1])
        elif now > self.tightened_at + GRACE_S:  # one stall makes many streams miss, but should tighten only once
            too_much_s = min(behind_s - GRACE_S, 0.2) + 0.04
            self.allowance_s, self.tightened_at = max(self.allowance_s - too_much_s, ALLOWANCE_S[0]), now

    def note_answer(self, tokens: float) -> None:
        self.answers = LENGTH_MEMORY * self.answers + 1
        self.answer_tokens = LENGTH_MEMORY * self.answer_tokens + tokens
        self.answer_squares = LENGTH_MEMORY * self.answer_squares + tokens * tokens
        self.inexperience *= 0.7

    def note_steps(self, tokens: float, steps: float) -> None:
        weight = max(self.inexperience, 0.02)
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
