"""Tracks how far one replica has got with its prefills and its decode steps.

A streamed request shows the end of its prefill by its first token, and the steps by its chunks. An unstreamed request
shows nothing until it ends, so without a sentinel stream the progress is estimated from the cost model.
"""

import math

from router.admission.estimate.cost import CostModel
from router.admission.estimate.meter import Meter
from router.admission.estimate.statistics import WorkloadStats
from router.admission.replica.batch import Batch
from router.admission.ticket import Stage, Ticket

SILENT_S, SILENT_STEPS = 0.6, 8
HELD_BACK_S = 0.3
OVERDUE_SHARE = 0.2  # a first token is overdue when it is late by this share of the TTFT target
# The margin on an unstreamed prefill, whose end is never confirmed, so that errors do not add up to a hidden backlog.
UNSEEN_MARGIN = 1.1


class ReplicaProgress:
    def __init__(self, costs: CostModel, stats: WorkloadStats, has_known_slots: bool) -> None:
        self.meter = Meter(costs)
        self.batch = Batch()
        self.prefilling: list[Ticket] = []  # in the order sent, which is the order in which the engine serves them
        self.free_at = 0.0  # when all those prefills should be done
        self.ended_at = -math.inf
        self._costs = costs
        self._stats = stats
        self._has_known_slots = has_known_slots
        self._at = self._moved_at = self._forecast_at = 0.0
        self._prefill_step = -1.0
        self._delayed: set[Ticket] = set()  # streams excluded from timing, whose prefill may run at any time
        self._estimated_step_at = self._corrected_at = -math.inf
        self._checkpoint()

    @property
    def is_unobserved(self) -> bool:
        """Whether no running or prefilling request will show the replica's progress."""
        return not (
            self.batch.sentinels or any(ticket.is_timed and ticket.demand.streams == 1 for ticket in self.prefilling)
        )

    def step_s(self) -> float:
        context = self.batch.context(self._stats.tokens_per_step)
        return self.meter.slowdown * self._costs.step.likely_s(self.batch.streams, context)

    def backlog_s(self, now: float) -> float:
        """Returns the prefill time still to run. An overdue prefill is expected to need as long again as it is late."""
        return max(self.free_at - now, now - self.prefilling[0].due_at, 0) if self.prefilling else 0

    def has_queued(self, ticket: Ticket, target_s: float, now: float) -> bool:
        """Returns whether a request whose first token has just come had to wait for a free slot in the engine.

        The signs are that the token was overdue while other streams decoded, and came just after one of them ended.
        """
        if not (now > ticket.due_at + OVERDUE_SHARE * target_s and ticket.is_timed and ticket.demand.streams):
            return False
        just_now = max(ticket.due_at, now - 2 * ticket.prefill_s - 3 * self.step_s())
        return self.ended_at > just_now and not ticket.overtaken and self._decodes_past(ticket, now)

    def send(self, ticket: Ticket, now: float) -> None:
        self._advance(now)
        if self.batch.tickets and not self.prefilling:
            self._checkpoint()
        ticket.stage, ticket.sent_at, ticket.sent_step = Stage.PREFILLING, now, self.batch.steps
        if not ticket.demand.shows_first_token:
            if ticket.flex:  # it may be far longer than any timed prefill, and an overrun would not show
                at_most_s = self._costs.prefill.at_most_s(*ticket.prefill_work(ticket.cached))
                ticket.prefill_s = max(ticket.prefill_s, at_most_s)
            ticket.prefill_s *= UNSEEN_MARGIN
            ticket.sent_mark = self.meter.mark(self.backlog_s(now))
        elif ticket.exclude_from_timing:
            self._delayed.add(ticket)
        self.free_at = max(self.free_at, now) + ticket.prefill_s
        self._forecast_at = ticket.due_at = self.free_at + self._lead_in_s()
        self.prefilling.append(ticket)

    def first_token(self, ticket: Ticket, now: float) -> None:
        if ticket.is_timed:
            self._count_steps(now, self.batch.observed_steps())
            for earlier in self.prefilling[: self.prefilling.index(ticket)]:
                earlier.overtaken = True
                if not earlier.is_timed:
                    self._start(earlier, now)
            self._start(ticket, now)
            self._requeue(now)
            self._checkpoint()
        else:
            self._advance(now)
            if ticket.stage is Stage.PREFILLING:
                self._start(ticket, now)
                self._requeue(now)
            self.batch.leave(ticket)  # rejoin, to replace the estimated start with the true one
            self.batch.join(ticket, now)
            self._delayed.discard(ticket)
            self.meter.discard_window()
        self.batch.watch(ticket)

    def end(self, ticket: Ticket, now: float, completed: bool) -> None:
        self._advance(now)
        if ticket.stage is Stage.PREFILLING and completed:
            self._start(ticket, now)
            self._requeue(now)
        if ticket.stage is Stage.PREFILLING:
            self.prefilling.remove(ticket)
            self._requeue(now)
            self.meter.discard_window()
        else:
            self.batch.leave(ticket)
        if ticket in self._delayed:
            self._delayed.remove(ticket)
            self.meter.discard_window()
        self.ended_at = now
        if not (self.prefilling or self.batch.tickets):
            self._checkpoint()

    def tick(self, now: float) -> None:
        self._advance(now)
        if self.prefilling and self._is_held_back(first := self.prefilling[0], now):
            first.exclude_from_timing = True
            self._delayed.add(first)
        if not self.prefilling and self._moved_at == now:
            self._checkpoint()

    def correct(self, ticket: Ticket, steps: float, late_s: float, now: float) -> None:
        """Corrects the estimates for the running requests from one unstreamed answer that has ended.

        That answer made `steps` more steps than estimated, and its first token came `late_s` later than forecast.
        """
        if ticket.sent_at > self._corrected_at:  # otherwise an earlier correction already covered this error
            self._corrected_at = now
            self.batch.steps += min(steps, 0) / 2
            if late_s > 0 and self.prefilling:
                self.free_at += late_s
                for queued in self.prefilling:
                    queued.due_at += late_s

    def _advance(self, now: float) -> None:
        """Brings the progress up to `now`.

        An unstreamed prefill ends when it is due, unless the sentinels are stalled.
        """
        if not (self.prefilling or self.batch.tickets):
            self._at = self._moved_at = now
            return
        estimated_from = max(self._at, self.free_at)
        seen = self.batch.observed_steps()
        if seen != 0:
            self._moved_at = now
        elif now > (since := max(self._moved_at, self.free_at)) + SILENT_S and self._is_buffered(now - since):
            self.batch.drop_sentinels()
            seen, estimated_from = None, since
        if seen is not None:
            self._count_steps(now, seen)
        while self.prefilling and not (ticket := self.prefilling[0]).is_timed and seen != 0:
            ends_at = ticket.due_at if seen else ticket.due_at - self._lead_in_s()
            if ends_at > now:
                break
            # Count a step for this prefill, unless it was sent in time to share the previous prefill's step.
            if seen is None and ticket.sent_at >= self._estimated_step_at:
                self._estimated_step_at = ends_at - ticket.prefill_s
                self._step(1, seen=False)
            self._start(ticket, now if seen else ends_at)
        if seen is None:
            self._pass_time(now)
            if self.batch.streams:
                self._step(self._stats.trust * max(now - estimated_from, 0) / self.step_s(), seen=False)

    def _decodes_past(self, ticket: Ticket, now: float) -> bool:
        """Returns whether the engine has spent its time decoding other streams instead of on this overdue prefill."""
        decoded_s = (self.batch.steps - ticket.sent_step) * self.step_s()
        return decoded_s > 0.75 * (now - ticket.sent_at)

    def _is_held_back(self, ticket: Ticket, now: float) -> bool:
        """Returns whether a first token is late for a reason other than backlog, such as a tool parser buffering it."""
        if not ticket.is_timed or now < ticket.sent_at + ticket.prefill_s + HELD_BACK_S:
            return False
        return ticket.overtaken or (
            self._has_known_slots and bool(self.batch.sentinels) and self._decodes_past(ticket, now)
        )

    def _is_buffered(self, silent_s: float) -> bool:
        """Returns whether silent sentinels are probably buffered by a tool parser, as no prefill is stalling them."""
        return silent_s > SILENT_STEPS * self.step_s() and not any(ticket.is_timed for ticket in self.prefilling)

    def _count_steps(self, now: float, seen: float | None) -> None:
        if seen is not None:
            self._step(seen, seen=True)
        elif self.batch.streams:
            self._step(1 + max(now - max(self._at, self.free_at), 0) / self.step_s(), seen=False)
        self._pass_time(now)

    def _step(self, steps: float, seen: bool) -> None:
        batch = self.batch
        if batch.streams:
            self.meter.count_steps(steps, batch.streams, batch.context(self._stats.tokens_per_step), seen)
            batch.steps += steps
        elif not seen:
            self.meter.discard_window()

    def _pass_time(self, now: float) -> None:
        self.meter.busy_s += now - self._at
        self._at = now

    def _start(self, ticket: Ticket, now: float) -> None:
        self.prefilling.remove(ticket)
        in_counted_step = bool(self.batch.streams) and self.batch.steps > self._prefill_step
        self.meter.count_prefill(*ticket.prefill_work(ticket.cached), in_counted_step)
        if ticket.may_hit_more:
            self.meter.discard_window()
        self._prefill_step = self.batch.steps
        ticket.stage, ticket.forecast_at = Stage.DECODING, self._forecast_at
        self.batch.join(ticket, now)

    def _requeue(self, now: float) -> None:
        """Recomputes when each remaining prefill is due, with the first one starting now."""
        self.free_at, lead_in_s = now, self._lead_in_s() if self.prefilling else 0
        for ticket in self.prefilling:
            self.free_at += ticket.prefill_s
            ticket.due_at = self.free_at + lead_in_s

    def _lead_in_s(self) -> float:
        """Returns the delay before a prefill starts: the fixed latency, plus the step that is already running."""
        return self._stats.latency_s + (self.step_s() if self.batch.streams else 0)

    def _checkpoint(self) -> None:
        if not self._delayed:
            self.meter.checkpoint(self.prefilling[0].prefill_s if self.prefilling else 0)
