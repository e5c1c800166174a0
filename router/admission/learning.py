"""Holds all that admission learns about one model, and updates it from each request's timings."""

import msgspec

from router.admission.estimate.cost import CostModel, Work
from router.admission.estimate.meter import WINDOW_S
from router.admission.estimate.statistics import GRACE_S, WorkloadStats
from router.admission.estimate.tokens import TokenCounter
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Result, Ticket
from router.protocol import Sla

MIN_TIMED_TOKENS = 8  # a shorter answer says nothing reliable about TPOT
MIN_ESTIMATED_TOKENS = 64  # the same limit for an answer whose first-token time is only estimated
OVERRUN = 1.3  # a prefill has overrun if it takes this many times its forecast
MIN_CROWD = 4  # with fewer streams running, a late answer is not blamed on a stream limit
MIN_CHECKED_HIT = 512  # tokens; the engine's own block size blurs a smaller cache hit


class _Saved(msgspec.Struct):
    stats: WorkloadStats
    costs: list[list[float]]
    timed_tokens: float
    tokens: list[list[float]]


class Learning:
    def __init__(self, saved: bytes | None = None) -> None:
        self.costs = CostModel()
        self.tokens = TokenCounter()
        self.stats = WorkloadStats()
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

    def from_first_token(self, ticket: Ticket, took_s: float, sla: Sla) -> None:
        if ticket.load_s and ticket.replica and ticket.replica.tiers:
            ticket.replica.tiers.note_first_token(ticket, took_s)
        if not (ticket.exclude_from_timing or ticket.may_hit_more) and ticket.replica:
            self.stats.note_prompt(ticket.tokens - ticket.cached, took_s / sla.ttft_s, ticket.replica.solo is ticket)
        if not ticket.exclude_from_timing and self.costs.trusted and not ticket.probe:
            self.stats.note_first_token(ticket.forecast_at - ticket.sent_at, took_s, sla.ttft_s)

    def from_running(self, solo: Ticket, sla: Sla, now: float) -> None:
        """Detects an unreachable TPOT target before any answer has ended.

        The evidence is a stream that has its replica to itself and still takes over twice the target per token.
        """
        chunks = solo.chunks and solo.chunks()
        if not self.stats.solo_token_s and chunks and chunks > 2 and now > solo.first_at + GRACE_S / 2:
            chunk_s = (now - solo.first_at) / chunks
            if chunk_s * sla.tokens_per_s > 2:
                self.stats.note_token_time(chunk_s, alone=True)

    def from_result(self, ticket: Ticket, result: Result, sla: Sla, alone: bool, now: float) -> None:
        """Learns from a completed request, which its replica has already released.

        `alone` says that the request had a healthy replica to itself.
        """
        stats, demand, replica = self.stats, ticket.demand, ticket.replica
        assert replica
        if result.prompt_tokens:
            self.tokens.observe(demand.text, result.prompt_tokens, demand.caller)
        if result.cached_tokens is not None and ticket.cached_blocks:
            expected = result.prompt_tokens * ticket.cached_blocks / (len(demand.blocks) + 1)
            if expected >= MIN_CHECKED_HIT:
                stats.note_cache(expected, result.cached_tokens)
        if not demand.streams or not result.completion_tokens:
            return
        tokens = result.completion_tokens / demand.streams
        if not ticket.probe:
            stats.note_answer(tokens)

        first_at = ticket.first_at
        if not demand.shows_first_token:
            if not replica.capacity.streams and _note_crowding(ticket, replica, result, sla, now):
                return
            self._from_unstreamed(ticket, replica, tokens, result.ttft_s, now)
            if result.ttft_s is not None:
                first_at = ticket.sent_at + result.ttft_s
                self.from_first_token(ticket, result.ttft_s, sla)
                self._from_long_prefill(ticket, replica, result.ttft_s)
            elif ticket.exclude_from_timing or tokens < MIN_ESTIMATED_TOKENS:
                return
        elif not ticket.chunks or ticket.chunks() is None:  # a slow client limited the stream, so its timing is useless
            return
        if demand.streams > 1 or tokens < MIN_TIMED_TOKENS:
            return
        if demand.shows_first_token and (steps := replica.batch.steps - ticket.first_step) >= 1:
            stats.note_steps(tokens - 1, steps)
        token_s = (now - first_at) / (tokens - 1)
        if alone:  # leave out the cost of this request's own context, which other requests would not pay
            token_s *= self.costs.step.likely_s(1, 0) / self.costs.step.likely_s(1, ticket.tokens)
        if alone or token_s * sla.tokens_per_s <= 1:
            stats.note_token_time(token_s, alone)
        if sla.tokens_per_s and not ticket.flex and not ticket.probe:
            stats.note_tpot(now - first_at - (tokens - 1) / sla.tokens_per_s, now)

    def _from_long_prefill(self, ticket: Ticket, replica: ReplicaState, ttft_s: float) -> None:
        """Learns from a long unstreamed prefill that overran its forecast.

        Such a prefill is assumed to end when it is due, so only the TTFT that the engine reports can show an overrun.
        """
        assert ticket.sent_mark
        took_s, waited_s = ttft_s - self.stats.latency_s, ticket.sent_mark.uncertain_s
        if not ticket.exclude_from_timing and waited_s < WINDOW_S < ticket.prefill_s < (took_s - waited_s) / OVERRUN:
            work, meter = Work(0, 0, 0, 1, *ticket.prefill_work(ticket.cached)), replica.meter
            seconds = (took_s - waited_s) * meter.typical_slowdown / meter.slowdown
            self.costs.observe(work, seconds, self.costs.noise_s(work, seconds))

    def _from_unstreamed(
        self, ticket: Ticket, replica: ReplicaState, tokens: float, ttft_s: float | None, now: float
    ) -> None:
        """Corrects the estimated step count from the true length of an unstreamed answer."""
        assert ticket.sent_mark
        before, after = ticket.sent_mark, replica.meter.mark()
        estimated = replica.batch.steps - ticket.first_step
        if ticket.exclude_from_timing or after.estimated_steps - before.estimated_steps < estimated / 2:
            return
        work = after.work.since(before.work)
        more = max(tokens - 1, 0) / self.stats.tokens_per_step - estimated
        if work.steps >= 1:
            work = work.with_steps(work.steps + more)
        else:
            work = work._replace(steps=more, stream_steps=more, context_read=more * ticket.tokens)
        replica.meter.observe(work, after.busy_s - before.busy_s, before.uncertain_s)
        late_s = 0 if ttft_s is None else ticket.sent_at + ttft_s - ticket.forecast_at
        replica.progress.correct(ticket, more, late_s, now)


def _note_crowding(ticket: Ticket, replica: ReplicaState, result: Result, sla: Sla, now: float) -> bool:
    """Returns whether an unstreamed answer probably queued behind the engine's stream limit, and records that.

    The sign is an answer that was far too late while many other streams ran.
    """
    if result.ttft_s is not None:
        late = ticket.sent_at + result.ttft_s > ticket.forecast_at + sla.ttft_s / 2
    else:
        decode_s = result.completion_tokens / ticket.demand.streams * replica.progress.step_s()
        late = now > ticket.forecast_at + 1.5 * decode_s + sla.ttft_s
    queued = late and not ticket.exclude_from_timing and ticket.streams_at_send >= MIN_CROWD
    replica.slots.note_start(int(0.9 * ticket.streams_at_send) if queued else ticket.streams_at_send + 1, queued)
    return queued
