"""What one caller's conversations are like: whether they go on, how soon, and how fast they grow."""

from dataclasses import dataclass

from router.admission import tuning


@dataclass(slots=True)
class _Chance:
    """The recent share of answers that were followed by another turn."""

    returns: float
    answers: float

    def note_answer(self) -> None:
        # An answer counts against the chance until its next turn comes, so a caller who never returns is found at once.
        self.returns, self.answers = tuning.HABIT_MEMORY * self.returns, tuning.HABIT_MEMORY * self.answers + 1


@dataclass(slots=True)
class _Mean:
    """A mean that starts from a prior, which weighs as much as a few samples, and forgets old samples."""

    value: float
    weight: float = tuning.PRIOR_TURNS
    prior_share: float = 1.0

    def add(self, sample: float) -> None:
        self.weight = tuning.HABIT_MEMORY * self.weight + 1
        self.value += (sample - self.value) / self.weight
        self.prior_share -= self.prior_share / self.weight


class Habit:
    def __init__(self, looks_like_agent: bool) -> None:
        self.looks_like_agent = looks_like_agent
        self.pause_s = _Mean(tuning.PRIOR_PAUSE_S)
        self.answer_tokens = _Mean(tuning.PRIOR_TURN_TOKENS)
        self._growth = _Mean(0)
        self._longest_pause_s = tuning.PRIOR_LONGEST_PAUSE_S
        self._after_first = _Chance(2 * looks_like_agent, 2)
        self._after_later = _Chance(9, 10)

    @property
    def hold_s(self) -> float:
        """How long after an answer the next turn is still expected."""
        return min(tuning.HOLD_MARGIN * self._longest_pause_s + 1, tuning.LONGEST_HOLD_S)

    def chance(self, turn: int) -> float:
        """Returns the chance that a turn with this number is followed by another, or 0 if that is unlikely."""
        recent = self._after_first if turn == 1 else self._after_later
        chance = recent.returns / recent.answers
        return min(chance, 1) if chance >= tuning.LIKELY_RETURN else 0

    def growth(self, tokens: float) -> float:
        """Returns the tokens that a turn is likely to add to a prompt of this size."""
        prior = min(tuning.PRIOR_GROWTH_SHARE * tokens, tuning.MOST_PRIOR_GROWTH)
        return self._growth.value + self._growth.prior_share * prior

    def note_growth(self, tokens: float) -> None:
        self._growth.add(tokens)

    def note_answer(self, turn: int, tokens: float) -> None:
        self._after(turn).note_answer()
        self.answer_tokens.add(tokens)

    def note_return(self, after_turn: int, pause_s: float) -> None:
        self._after(after_turn).returns += 1
        self.pause_s.add(pause_s)
        self._longest_pause_s = max(pause_s, tuning.HABIT_MEMORY * self._longest_pause_s)

    def _after(self, turn: int) -> _Chance:
        return self._after_first if turn == 1 else self._after_later
