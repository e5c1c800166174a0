"""Generates the sessions of a coding agent.

The distributions are fitted to the Claude Code sessions in WEKA's kv-cache-tester (Apache-2.0), cut to the limits
below. Each value is drawn independently of the others.
"""

import random
from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pool.bench.agents import SHARED_TOKENS, AgentRun, Turn, arrivals

FEWEST_TURNS, MOST_TURNS = 5, 20
LONGEST_PROMPT, LONGEST_ANSWER = 120_000, 4000
REWRITE_SHARE = 0.015
STOP_SHARE = 0.005  # the chance that a session ends by itself after a turn
SESSIONS = 500  # the sessions from which runs are drawn

FULL_CONTEXT, LEAST_CONTEXT = 131_072, 2048
TEMPLATE_TOKENS = 512  # what a chat template adds to the messages of a whole run
CONTEXT_SHARE = 0.96  # the rest is for words that take more than one token

# The means of the generated sessions, for estimates that come before a simulation.
MEAN_TURNS, MEAN_TURN = 18, Turn(pause_s=19, prompt_tokens=54_000, new_tokens=4200, output_tokens=455)

# Each table maps a percentile to its value.
_FIRST_PROMPT = {0: 12_250, 10: 16_100, 25: 18_100, 50: 21_000, 75: 57_000, 90: 92_000, 99: 114_000, 100: 116_000}
_NEW_TOKENS = {0: 60, 10: 220, 25: 370, 50: 770, 75: 1950, 90: 5300, 97: 14_000, 99: 30_000, 100: 95_000}
_ANSWER = {0: 40, 10: 103, 25: 137, 50: 223, 75: 445, 90: 970, 97: 2400, 99: LONGEST_ANSWER, 100: LONGEST_ANSWER}
_PAUSE_S = {0: 2, 10: 4, 25: 5, 50: 8, 75: 24, 86: 60, 100: 60}


@dataclass(frozen=True)
class Agents:
    """A kind of agent run: how many turns it may have, and the context that it must fit."""

    most_turns: int = MOST_TURNS
    context_tokens: int = FULL_CONTEXT

    @property
    def scale(self) -> float:
        """The factor on every count of tokens that makes the longest turn fit the context."""
        return min(CONTEXT_SHARE * (self.context_tokens - TEMPLATE_TOKENS) / (LONGEST_PROMPT + LONGEST_ANSWER), 1)

    @property
    def longest_tokens(self) -> int:
        return int(self.scale * (LONGEST_PROMPT + LONGEST_ANSWER))

    @property
    def mean_turn(self) -> Turn:
        return _scaled(MEAN_TURN, self.scale)

    def sessions(self, rng: random.Random) -> list[list[Turn]]:
        return [[_scaled(turn, self.scale) for turn in _session(rng)[: self.most_turns]] for _ in range(SESSIONS)]

    def runs(self, per_minute: float, seconds: float, rng: random.Random) -> list[AgentRun]:
        """Returns the runs that begin within `seconds`, at Poisson times."""
        runs = arrivals(self.sessions(rng), per_minute, seconds, rng)
        return [replace(run, shared_tokens=int(self.scale * SHARED_TOKENS)) for run in runs]


def _session(rng: random.Random) -> list[Turn]:
    """Returns the turns of one session, which ends before its prompt would outgrow LONGEST_PROMPT."""
    prompt_tokens = round(_draw(_FIRST_PROMPT, rng))
    turns = [Turn(0, prompt_tokens, prompt_tokens - SHARED_TOKENS, round(_draw(_ANSWER, rng)))]
    while len(turns) < MOST_TURNS and rng.random() >= STOP_SHARE:
        if extends := rng.random() >= REWRITE_SHARE:
            prompt_tokens += (new_tokens := round(_draw(_NEW_TOKENS, rng)))
        else:  # a rewritten history is as long as before, and only its shared beginning is unchanged
            new_tokens = prompt_tokens - SHARED_TOKENS
        if prompt_tokens > LONGEST_PROMPT:
            break
        turns.append(Turn(_draw(_PAUSE_S, rng), prompt_tokens, new_tokens, round(_draw(_ANSWER, rng)), extends))
    return turns if len(turns) >= FEWEST_TURNS else _session(rng)


def _draw(table: Mapping[int, int], rng: random.Random) -> float:
    """Returns a random value. It interpolates geometrically, because the values span orders of magnitude."""
    ranks, rank = list(table), 100 * rng.random()
    above = bisect(ranks, rank)
    low, high = ranks[above - 1], ranks[above]
    return float(table[low] * (table[high] / table[low]) ** ((rank - low) / (high - low)))


def _scaled(turn: Turn, scale: float) -> Turn:
    counts = (max(int(scale * each), 1) for each in (turn.prompt_tokens, turn.new_tokens, turn.output_tokens))
    prompt_tokens, new_tokens, output_tokens = counts
    return Turn(turn.pause_s, prompt_tokens, new_tokens, output_tokens, turn.extends)
