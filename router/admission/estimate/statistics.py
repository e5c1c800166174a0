"""What admission has learned of one model besides its costs: its traffic, and how far to trust its own forecasts."""

import math

from msgspec import Struct

GRACE_S = 1.0  # by which a stream may fall behind its pace
MARGIN = (1.15, 2.0)
LATE_SHARE = 0.015  # of forecasts that the margin may fail to cover; few of those are close enough to miss the target
ALLOWANCE_S = (0.3 * GRACE_S, 0.98 * GRACE_S)
TPOT_MISS_SHARE = 0.004
PRIOR_LENGTH, PRIOR_MEAN_LENGTH = 4096.0, 256.0
LENGTH_MEMORY = 0.995


class WorkloadStats(Struct):
    margin: float = 1.3  # times a forecast of the first token
    latency_s: float = 0.0  # that every first token takes on top of the work, such as tokenizing or a network
    quickest_s: float = 0.0  # of recent first tokens
    allowance_s: float = ALLOWANCE_S[1]  # how much of a stream's grace may be spent on others' prefill
    tokens_per_step: float = 1.0  # more with speculative decoding
    tokens_per_step_spread: float = 0.0  # between answers
    proven_tokens: float = 0.0  # the most uncached tokens that were seen to start in good time
    solo_token_s: float = 0.0  # what a token takes when nothing else runs
    cache_trust: float = 1.0  # the share of expected cache hits that came true
    answers: float = 0.0  # three sums over recent answers
    answer_tokens: float = 0.0
    answer_squares: float = 0.0
    inexperience: float = 1.0  # the weight that FIRST_LENGTH still has
    tightened_at: float = -math.inf

    @property
    def fewest_tokens_per_step(self) -> float:
        """The pace is promised to the unlucky answers too."""
        return max(self.tokens_per_step - 2 * self.tokens_per_step_spread, 1)

    @property
    def trust(self) -> float:
        """The share of reckoned steps that is believed. It shrinks with the allowance, when streams miss pace."""
        return 0.5 + 0.5 * self.allowance_s / GRACE_S

    @property
    def mean_length(self) -> float:
        return self.answer_tokens / self.answers if self.answers else PRIOR_MEAN_LENGTH

    @property
    def length(self) -> float:
        """Long answers count for more, because they stay longer."""
        guess = self.inexperience * PRIOR_LENGTH
        return (self.answer_squares + guess * PRIOR_LENGTH) / (self.answer_tokens + guess)

    def note_first_token(self, forecast_s: float, took_s: float, target_s: float) -> None:
        self.quickest_s = min((self.quickest_s or target_s) + 0.02 * target_s, took_s, target_s)
        # Steps of a bounded size follow a quantile, so one outlier moves them little.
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
        elif now > self.tightened_at + GRACE_S:  # one stall fails many streams, and is one lesson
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
        elif alone:  # it takes several slow answers in a row
            self.solo_token_s = min(token_s, 1.08 * self.solo_token_s)

    def note_cache(self, expected: float, found: int) -> None:
        self.cache_trust += 0.05 * ((found >= 0.6 * expected) - self.cache_trust)
