"""The time and KV cache that one replica holds for the turns that its live conversations will send.

A conversation decodes for part of the time and pauses for the rest. While it decodes, it makes every step longer in
proportion to its context. So the step time is a sum of independent parts that are on or off, and the replica holds
that sum's mean and some multiple of its standard deviation. A few large conversations then need more spare time than
many small ones, which even each other out.
"""

import math
from typing import NamedTuple

from msgspec import Struct

from router.admission import tuning
from router.admission.estimate.habits import Habit
from router.admission.profile import Profile
from router.admission.replica.contention import Contention
from router.admission.ticket import Caller
from router.protocol import Capacity

MAX_PRICED_PER_S = 100  # a replica with more holds than this prices them less often
ROUNDING_S = 1e-12


class Outlook(Struct, frozen=True, gc=False):
    """What is known about a conversation's future."""

    caller: Caller | None
    habit: Habit
    turn: int  # the number of its latest turn
    tokens: float  # that turn's prompt
    shared_tokens: float  # the start of the prompt, which other conversations also keep in the cache
    paused_at: float | None = None  # None while the turn runs


class _Hold(NamedTuple):
    step_s: float = 0.0  # the mean time that is added to a step, by decoding and by prefills
    variance: float = 0.0
    kv_tokens: float = 0.0
    streams: float = 0.0

    def plus(self, other: "_Hold", sign: int = 1) -> "_Hold":
        return _Hold(*[mine + sign * theirs for mine, theirs in zip(self, other, strict=True)])

    @property
    def peak_step_s(self) -> float:
        return self.step_s + tuning.HOLD_DEVIATIONS * math.sqrt(max(self.variance, 0))


class Holds:
    def __init__(self, profile: Profile, capacity: Capacity, contention: Contention) -> None:
        self.outlooks: dict[object, Outlook] = {}  # by conversation
        self.load = 0.0  # the share of the replica that is held
        self.coming_step_s = 0.0  # the time that the paused conversations may add to each step
        self.coming_prefill_s = 0.0  # the room that a paused conversation's next prompt needs
        self._profile = profile
        self._capacity = capacity
        self._contention = contention
        self._holds: dict[object, _Hold] = {}
        self._all = self._paused = _Hold()
        self._callers_step_s: dict[Caller | None, float] = {}
        self._renew_at = -math.inf

    def has_room_for(self, outlook: Outlook, shortage: float) -> bool:
        """Returns whether a new conversation fits, given how short of room the model has been, from 0 to 1.

        With no shortage, a brief peak may overbook the time, as the SLA allows a few answers off pace. In a shortage
        some time stays unheld, and the conversation needs its cache several times over, so that the last room goes to
        small conversations.
        """
        hold, copies = self._hold(outlook), 1 + shortage * tuning.HEADROOM_SHARE * len(self.outlooks)
        total = self._all.plus(hold._replace(kv_tokens=copies * hold.kv_tokens))
        time_fill = tuning.PEAK_FILL + shortage * (tuning.SHORTAGE_FILL - tuning.PEAK_FILL)
        return not self.outlooks or self._load(total, time_fill) <= 1

    def load_with(self, outlook: Outlook) -> float:
        return self._load(self._all.plus(self._hold(outlook)))

    def load_of(self, caller: Caller | None) -> float:
        """Returns the part of `load` that is held for one caller."""
        own_s = self._callers_step_s.get(caller, 0)
        return self.load * own_s / self._all.step_s if own_s > ROUNDING_S else 0

    def put(self, conversation: object, outlook: Outlook) -> None:
        self.drop(conversation)
        if outlook.habit.chance(outlook.turn):
            self.outlooks[conversation], self._holds[conversation] = outlook, self._hold(outlook)
            self._add(conversation, 1)

    def drop(self, conversation: object) -> None:
        if conversation in self.outlooks:
            self._add(conversation, -1)
            del self.outlooks[conversation], self._holds[conversation]

    def tick(self, now: float) -> None:
        """Drops the holds whose next turn is overdue, and prices the rest with what has been learned since."""
        if now >= self._renew_at:
            outlooks = self.outlooks
            self._renew_at = now + max(tuning.FORECAST_S, len(outlooks) / MAX_PRICED_PER_S)
            self.outlooks, self._holds, self._callers_step_s = {}, {}, {}
            self._all = self._paused = _Hold()
            self.load = self.coming_step_s = self.coming_prefill_s = 0
            for conversation, outlook in outlooks.items():
                if outlook.paused_at is None or now < outlook.paused_at + outlook.habit.hold_s:
                    self.put(conversation, outlook)

    def _add(self, conversation: object, sign: int) -> None:
        outlook, hold = self.outlooks[conversation], self._holds[conversation]
        self._all = self._all.plus(hold, sign)
        self._callers_step_s[outlook.caller] = self._callers_step_s.get(outlook.caller, 0) + sign * hold.step_s
        self.load = self._load(self._all)
        if outlook.paused_at is not None:
            self._paused = self._paused.plus(hold, sign)
            self.coming_step_s = self._paused.peak_step_s
            most_s = tuning.MOST_RESERVED * self._profile.stats.allowance_s
            habit, tokens = outlook.habit, outlook.tokens
            prefill_s = habit.chance(outlook.turn) * self._prefill_s(habit.growth(tokens), tokens)
            self.coming_prefill_s = max(self.coming_prefill_s, min(prefill_s, most_s))

    def _hold(self, outlook: Outlook) -> _Hold:
        profile, habit, pace_s = self._profile, outlook.habit, self._pace_s
        chance, growth, step = habit.chance(outlook.turn), habit.growth(outlook.tokens), profile.costs.step
        context = min(outlook.tokens + max(tuning.HORIZON_TURNS - outlook.turn, 0) * growth, profile.context_length)
        typical_step_s = pace_s - tuning.TYPICAL_SPARE * max(pace_s - self._slowdown * step.likely_s(0, 0), 0)
        answer_s = habit.answer_tokens.value / profile.stats.tokens_per_step * typical_step_s
        turns_per_s = chance / (answer_s + habit.pause_s.value)
        decoding = turns_per_s * answer_s
        stream_s = self._slowdown * (step.likely_s(1, context) - step.likely_s(0, 0))
        prefills_s = turns_per_s * self._prefill_s(growth, context) * pace_s
        # A context that can be computed again in time needs no place in the cache.
        is_precious = profile.idle_ttft_s(profile.costs.prompt_s(context)) > profile.sla.ttft_s / 2
        kv_tokens = (context - outlook.shared_tokens) * (chance if is_precious else decoding)
        return _Hold(decoding * stream_s + prefills_s, decoding * (1 - decoding) * stream_s**2, kv_tokens, decoding)

    def _load(self, hold: _Hold, time_fill: float = 1) -> float:
        profile, capacity = self._profile, self._capacity
        stats, empty_s = profile.stats, self._slowdown * profile.costs.step.likely_s(0, 0)
        grace_s = stats.tokens_per_step * tuning.HOLD_GRACE_S / stats.turn_lengths.mean
        spare_s = max(self._pace_s - empty_s, tuning.LEAST_SPARE_SHARE * self._pace_s) + grace_s
        # A KV tier is not counted, because a prefix that it has to load starts late when many do so at once.
        kv_tokens = capacity.kv_tokens or math.inf
        slots = tuning.HOLD_SLOT_FILL * (capacity.streams or math.inf)
        return max(hold.peak_step_s / spare_s / time_fill, hold.kv_tokens / kv_tokens, hold.streams / slots)

    def _prefill_s(self, new_tokens: float, context: float) -> float:
        return self._slowdown * self._profile.costs.prefill.likely_s(new_tokens, new_tokens * context)

    @property
    def _slowdown(self) -> float:
        return self._profile.best_slowdown * self._contention.planned

    @property
    def _pace_s(self) -> float:
        """The step time to budget for. With no TPOT target, steps may take a few times as long as an empty step."""
        profile = self._profile
        if profile.tpot_target_s < math.inf:
            return profile.tpot_target_s
        return tuning.UNPACED_STEPS * self._slowdown * profile.costs.step.likely_s(0, 0)
