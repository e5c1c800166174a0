"""Tracks how far one replica has got with its prefills and its decode steps.

A streamed request shows the end of its prefill by its first token, and the steps by its chunks. An unstreamed request
shows nothing until it ends, so without a sentinel stream the progress is estimated from the cost model.
"""

import math
from collections.abc import Callable

from router.admission import tuning
from router.admission.estimate.meter import Meter
from router.admission.profile import Profile
from router.admission.replica.contention import Contention
from router.admission.replica.decoding import Decoding
from router.admission.replica.flight import Flight
from router.protocol import Capacity


class ReplicaProgress:
    def __init__(self, profile: Profile, contention: Contention, capacity: Capacity) -> None:
        self.meter = Meter(profile.costs)
        self.decoding = Decoding()
        self.prefilling: list[Flight] = []  # in the order sent, which is the order in which the engine serves them
        self.free_at = 0.0  # when all those prefills should be done
        self.ended_at = -math.inf
        self._profile, self._costs, self._stats = profile, profile.costs, profile.stats
        self._slice_overrun_s = 0.0  # how long the running slice would go on if it were cut now; 0 if there is none
        self._sliced_until = -math.inf
        self._contention = contention
        self._has_known_slots = bool(capacity.streams)
        self._step_tokens = capacity.step_tokens
        self._line_step = 0.0  # the step, with its fraction, in which the latest line's prefill ended
        self._at = self._moved_at = self._forecast_at = 0.0
        self._prefill_step = -1.0
        self._delayed: set[Flight] = set()  # streams excluded from timing, whose prefill may run at any time
        self._estimated_step_at = self._corrected_at = -math.inf
        self._checkpoint()

    @property
    def is_unobserved(self) -> bool:
        """Whether no running or prefilling request will show the replica's progress."""
        return not (
            self.decoding.sentinels or any(flight.is_timed and flight.streams == 1 for flight in self.prefilling)
        )

    @property
    def is_slicing(self) -> bool:
        return bool(self._slice_overrun_s)

    def is_disturbed(self, since: float) -> bool:
        """Returns whether a slice, whose work is not counted, has run at any time from `since` on."""
        return self._slice_overrun_s > 0 or since < self._sliced_until

    def step_s(self) -> float:
        context = self.decoding.context(self._stats.tokens_per_step)
        return self.meter.slowdown * self._contention.likely * self._costs.step.likely_s(self.decoding.streams, context)

    def backlog_s(self, now: float) -> float:
        """Returns the prefill time still to run. An overdue prefill is expected to need as long again as it is late."""
        if self.prefilling:
            return max(self.free_at - now, now - self.prefilling[0].due_at, 0)
        return max(self._slice_overrun_s, self._sliced_until - now)

    def is_stuck(self, now: float) -> bool:
        """Returns whether the oldest prefill is far overdue, and nothing has shown that the engine is at work."""
        if not self.prefilling or not (first := self.prefilling[0]).is_timed:
            return False
        return now > first.due_at + first.prefill_s + tuning.WITHHELD_S

    def write_off_first(self) -> None:
        if self.prefilling:
            self.prefilling[0].overtaken = True

    def begin_slice(self, overrun_s: float, now: float) -> None:
        self.advance(now)
        self._checkpoint()
        self.meter.discard_window()
        self._slice_overrun_s = overrun_s

    def end_slice(self, now: float, was_cut: bool) -> None:
        self.advance(now)
        self.free_at = self._sliced_until = now + self._slice_overrun_s * was_cut
        self._slice_overrun_s = 0

    def note_cut(self, overrun_s: float, now: float) -> None:
        """Records that the engine goes on for a while with a prefill that was preempted."""
        self._sliced_until = max(self._sliced_until, now + overrun_s)
        self.free_at = max(self.free_at, now) + overrun_s
        for flight in self.prefilling:
            flight.due_at += overrun_s

    def has_queued(self, flight: Flight, now: float) -> bool:
        """Returns whether a request whose first token has just come had to wait for a free slot in the engine.

        The signs are that the token was overdue while other streams decoded, and came just after one of them ended.
        """
        overdue_at = flight.due_at + tuning.OVERDUE_SHARE * self._profile.sla.ttft_s
        if not (now > overdue_at and flight.is_timed and flight.streams):
            return False
        just_now = max(flight.due_at, now - 2 * flight.prefill_s - 3 * self.step_s())
        return self.ended_at > just_now and not flight.overtaken and self._decodes_past(flight, now)

    def send(self, flight: Flight, now: float) -> None:
        self.advance(now)
        if self.decoding.flights and not self.prefilling:
            self._checkpoint()
        flight.sent_step = self.decoding.steps
        flight.is_delayed |= self.is_disturbed(now)
        if not flight.demand.shows_first_token:
            flight.sent_mark = self.meter.mark(self.backlog_s(now))
        elif flight.is_delayed:
            self._delayed.add(flight)
        self.free_at = max(self.free_at, now) + flight.prefill_s
        self._forecast_at = flight.due_at = self.free_at + self._lead_in_s()
        self.prefilling.append(flight)

    def first_token(self, flight: Flight, chunks: Callable[[], int | None], now: float) -> None:
        flight.chunks = chunks
        if flight.is_timed:
            self._count_steps(now, self.decoding.observed_steps())
            for earlier in self.prefilling[: self.prefilling.index(flight)]:
                earlier.overtaken = True
                self._check_withheld(earlier, now)
                if not earlier.is_timed:
                    self._start(earlier, now)
            self._start(flight, now)
            self._requeue(now)
            self._checkpoint()
        else:
            self.advance(now)
            if not flight.is_decoding:
                self._start(flight, now)
                self._requeue(now)
            self.decoding.leave(flight)  # rejoin, to replace the estimated start with the true one
            self._join(flight, now)
            self._delayed.discard(flight)
            self.meter.discard_window()
        self.decoding.watch(flight)

    def end(self, flight: Flight, now: float, completed: bool) -> None:
        self.advance(now)
        if not flight.is_decoding and completed:
            self._start(flight, now)
            self._requeue(now)
        if not flight.is_decoding:
            self.prefilling.remove(flight)
            self._requeue(now)
            self.meter.discard_window()
        else:
            self.decoding.leave(flight)
        if flight in self._delayed:
            self._delayed.remove(flight)
            self.meter.discard_window()
        self.ended_at = now
        if not (self.prefilling or self.decoding.flights):
            self._checkpoint()

    def tick(self, now: float) -> None:
        self.advance(now)
        if self.prefilling:
            self._check_withheld(self.prefilling[0], now)
        if not self.prefilling and self._moved_at == now:
            self._checkpoint()

    def correct(self, flight: Flight, steps: float, late_s: float, now: float) -> None:
        """Corrects the estimates for the running requests from one unstreamed answer that has ended.

        That answer made `steps` more steps than estimated, and its first token came `late_s` later than forecast.
        """
        if flight.sent_at > self._corrected_at:  # otherwise an earlier correction already covered this error
            self._corrected_at = now
            self.decoding.steps += min(steps, 0) / 2
            if late_s > 0 and self.prefilling:
                self.free_at += late_s
                for queued in self.prefilling:
                    queued.due_at += late_s

    def advance(self, now: float) -> None:
        """Brings the progress up to `now`.

        An unstreamed prefill ends when it is due, unless the sentinels are stalled.
        """
        if self._slice_overrun_s:
            self.free_at = now
        if not (self.prefilling or self.decoding.flights):
            self._at = self._moved_at = now
            return
        estimated_from = max(self._at, self.free_at)
        seen = self.decoding.observed_steps()
        silent_since = max(self._moved_at, self.free_at + self._stats.overlap_s)  # a remote engine stalls later
        if seen != 0:
            self._moved_at = now
        elif self._is_buffered(now - silent_since):
            self.decoding.drop_sentinels()
            seen, estimated_from = None, silent_since
        if seen is not None:
            self._count_steps(now, seen)
        while self.prefilling and not (flight := self.prefilling[0]).is_timed and seen != 0:
            if seen and flight.demand.is_batch and self._step_tokens:
                if self._start_line(flight, self._step_tokens, now):
                    continue
                break
            ends_at = flight.due_at if seen else flight.due_at - self._lead_in_s()
            if ends_at > now:
                break
            # Count a step for this prefill, unless it was sent in time to share the previous prefill's step.
            if seen is None and flight.sent_at >= self._estimated_step_at:
                self._estimated_step_at = ends_at - flight.prefill_s
                self._step(1, seen=False)
            self._start(flight, now if seen else ends_at)
        if seen is None:
            self._pass_time(now)
            if self.decoding.streams:
                self._step(self._stats.trust * max(now - estimated_from, 0) / self.step_s(), seen=False)

    def _start_line(self, flight: Flight, step_tokens: int, now: float) -> bool:
        """Ends a line's prefill if the steps that were seen have had room for its tokens. Returns whether they have.

        Lines follow each other with no pause, so errors of a forecast would add up to idle time or a hidden backlog.
        """
        tokens = flight.tokens - flight.cached
        steps = flight.demand.unseen_margin(tokens) * tokens / max(step_tokens - self.decoding.streams, step_tokens / 2)
        if (last_step := max(self._line_step, flight.sent_step + 1) + steps) > self.decoding.steps:
            return False
        self._line_step = last_step
        self._start(flight, now)
        self._requeue(now)
        return True

    def _decodes_past(self, flight: Flight, now: float) -> bool:
        """Returns whether the engine has spent its time decoding other streams instead of on this overdue prefill."""
        decoded_s = (self.decoding.steps - flight.sent_step) * self.step_s()
        return decoded_s > 0.75 * (now - flight.sent_at)

    def _check_withheld(self, flight: Flight, now: float) -> None:
        """Stops timing a first token that is late for a reason other than backlog, such as a tool parser's buffer."""
        if not flight.is_timed or now < flight.sent_at + self._stats.overlap_s + flight.prefill_s + tuning.WITHHELD_S:
            return
        if flight.overtaken or (self._has_known_slots and self.decoding.sentinels and self._decodes_past(flight, now)):
            flight.is_delayed = True
            self._delayed.add(flight)

    def _is_buffered(self, silent_s: float) -> bool:
        """Returns whether silent sentinels are probably buffered by a tool parser, as no prefill is stalling them."""
        is_silent = silent_s > tuning.BUFFERED_S and silent_s > tuning.BUFFERED_STEPS * self.step_s()
        return is_silent and not any(flight.is_timed for flight in self.prefilling)

    def _count_steps(self, now: float, seen: float | None) -> None:
        if seen is not None:
            self._step(seen, seen=True)
        elif self.decoding.streams:
            self._step(1 + max(now - max(self._at, self.free_at), 0) / self.step_s(), seen=False)
        self._pass_time(now)

    def _step(self, steps: float, seen: bool) -> None:
        decoding = self.decoding
        if decoding.streams:
            self.meter.count_steps(steps, decoding.streams, decoding.context(self._stats.tokens_per_step), seen)
            decoding.steps += steps
        elif not seen:
            self.meter.discard_window()

    def _pass_time(self, now: float) -> None:
        """Counts the time as busy, unless every request is still on its way to the engine."""
        arrived_at = self.prefilling[0].sent_at + self._stats.overlap_s if self.prefilling else self._at
        busy_s = max(now - (self._at if self.decoding.flights else max(self._at, arrived_at)), 0)
        self.meter.busy_s += busy_s / self._contention.current
        self._at = now

    def _start(self, flight: Flight, now: float) -> None:
        self.prefilling.remove(flight)
        in_counted_step = bool(self.decoding.streams) and self.decoding.steps > self._prefill_step
        self.meter.count_prefill(*flight.prefill_work, in_counted_step)
        if flight.may_hit_more:
            self.meter.discard_window()
        self._prefill_step = self.decoding.steps
        flight.is_decoding, flight.forecast_at = True, self._forecast_at
        self._join(flight, now)

    def _join(self, flight: Flight, now: float) -> None:
        flight.first_at, flight.first_step = now, self.decoding.steps
        self.decoding.join(flight)

    def _requeue(self, now: float) -> None:
        """Recomputes when each remaining prefill is due, with the first one starting now."""
        self.free_at, lead_in_s = now - self._stats.latency_s, self._lead_in_s() if self.prefilling else 0
        for flight in self.prefilling:
            self.free_at = max(self.free_at, flight.sent_at) + flight.prefill_s
            flight.due_at = self.free_at + lead_in_s

    def _lead_in_s(self) -> float:
        """Returns the delay before a prefill starts: the fixed latency, plus the step that is already running."""
        return self._stats.latency_s + (self.step_s() if self.decoding.streams else 0)

    def _checkpoint(self) -> None:
        if not (self._delayed or self.is_disturbed(self._at)):
            self.meter.checkpoint(self.prefilling[0].prefill_s if self.prefilling else 0)
