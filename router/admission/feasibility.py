"""Whether one more request on a replica keeps the promise, to itself and to those already there.

Every prefill stalls every stream on its replica. A stream can afford that only out of its credit: the part of its
grace that may be spent, and its lead over the pace. A step that is slower than the pace draws on the same credit.
"""

import math
from bisect import bisect

from router.admission.estimate.cost import SHORTEST_STEP_S, CostModel
from router.admission.estimate.statistics import WorkloadStats
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Ticket
from router.protocol import Sla

BACKLOG_SHARE = 0.25  # of the TTFT target. Beyond it a request waits here, where it can still go to another replica
UNTRUSTED_TOKENS = 2048  # of backlog, until some prefill has been timed
IDLE_MARGIN = 1.25  # the most that is added to a forecast when nothing else runs
HEALTHY_SLOWDOWN = 1.2  # against the fastest replica
STEP_MARGIN = 1.01
FLEX_SHARE = 0.9  # of the room for streams, so that a standard request finds some left
KV_SHARE = 0.9
LEAST_SPARE_SHARE = 1 / 6
SPARE_SHARE = 0.7  # of the allowance

_LATE = "the prompt could no longer have started in time"
_BACKLOG = "it had a backlog of prompts, which this one would have made late or stalled"


class Feasibility:
    def __init__(self, costs: CostModel, stats: WorkloadStats) -> None:
        self.sla = Sla()
        self.context_length = math.inf
        self.fastest: ReplicaState | None = None
        self.reserved: ReplicaState | None = None  # for the long prompts of modest callers
        self.best_slowdown = 1.0  # its slowness at the last fit
        self.least_room_s = 0.0  # that a busy replica must have to take any prompt
        self._costs = costs
        self._stats = stats

    @property
    def tpot_unreachable(self) -> bool:
        """One stream alone cannot keep the pace, so no refusal would help."""
        return self._stats.solo_token_s * self.sla.tokens_per_s > 1

    @property
    def tpot_target_s(self) -> float:
        """The longest step that keeps the pace."""
        if not self.sla.tokens_per_s or self.tpot_unreachable:
            return math.inf
        return self._stats.fewest_tokens_per_step / self.sla.tokens_per_s

    def is_healthy(self, replica: ReplicaState) -> bool:
        return replica is self.fastest or replica.meter.slowdown <= HEALTHY_SLOWDOWN * self.best_slowdown

    def idle_ttft_s(self, prefill_s: float) -> float:
        """With its margin, on a healthy replica that has nothing else to do."""
        stats = self._stats
        return min(stats.margin, IDLE_MARGIN) * (self.best_slowdown * prefill_s + stats.latency_s)

    def is_long(self, uncached_tokens: float, idle_ttft_s: float) -> bool:
        """What was seen outranks a forecast, which load may have misled."""
        return idle_ttft_s > self.sla.ttft_s and uncached_tokens > self._stats.proven_tokens

    def longest_prompt(self) -> int:
        """The most uncached tokens that a standard request can have, to the nearest hundred."""

        def ttft_s(tokens: int) -> float:
            return self.idle_ttft_s(self._costs.prompt_s(tokens))

        return 100 * bisect(range(100, 10**8, 100), self.sla.ttft_s, key=ttft_s)

    def work_s(self, ticket: Ticket, prefill_s: float, output_tokens: float | None = None) -> float:
        """The replica time that it takes from others. Streams on pace leave only a share of that time to spare."""
        stats, step = self._stats, self._costs.step
        empty_s = step.likely_s(0, 0)
        spare = max(1 - empty_s / self.tpot_target_s, LEAST_SPARE_SHARE)
        if output_tokens is None:
            output_tokens = ticket.demand.streams * min(ticket.length, stats.mean_length)
        steps = output_tokens / stats.tokens_per_step
        decode_s = steps * (step.likely_s(1, ticket.tokens) - empty_s)
        alone = prefill_s > stats.allowance_s  # no stream could bear it, so it runs on a drained replica
        return (prefill_s if alone else prefill_s / spare) + decode_s / spare

    def room_s(self, replica: ReplicaState, now: float) -> float:
        """The longest prefill that the replica could take now. `obstacle` has the last word."""
        if not replica.in_flight:
            return math.inf
        backlog_s, ttft_s, stats = replica.progress.backlog_s(now), self.sla.ttft_s, self._stats
        # An engine that is far away takes that long however little it has to do.
        backed_up = backlog_s > BACKLOG_SHARE * ttft_s and backlog_s > 1.25 * stats.quickest_s
        if backed_up or replica.streams >= replica.slots.count:
            return -math.inf
        room_s = math.inf
        if (tpot_target_s := self.tpot_target_s) < math.inf:
            room_s = stats.allowance_s + replica.batch.lead_s(tpot_target_s, now) - backlog_s
        wait_s = backlog_s + stats.latency_s + replica.progress.step_s() if replica.prefilling else 0
        for ticket in replica.prefilling:
            if ticket.prefill_s > ttft_s:  # the error of so long a forecast is too large to queue behind
                return -math.inf
            if not ticket.flex:
                # A newcomer may share this one's step and delay its first token, or follow it and stall its stream.
                room_s = min(room_s, (ticket.start_by - now) / stats.margin - wait_s)
                if tpot_target_s < math.inf and ticket.demand.streams:
                    room_s = min(room_s, stats.allowance_s - max(replica.progress.free_at - ticket.due_at, 0))
        return room_s

    def reject_reason(self, replica: ReplicaState, ticket: Ticket, cached: float, now: float) -> str | None:
        """What keeps it off this replica, if anything does."""
        stats, slowdown, work = self._stats, replica.meter.slowdown, ticket.prefill_work(cached)
        # A load from a slower tier stalls no stream, but this prompt waits for it.
        start_by = ticket.start_by - replica.tiers.load_s(ticket, now) if replica.tiers else ticket.start_by
        if not replica.in_flight and (ticket.flex or self.is_healthy(replica)):
            return None if now + self.idle_ttft_s(self._costs.prefill.likely_s(*work)) <= start_by else _LATE
        if not self._costs.trusted and _exceeds_untrusted_backlog(replica, ticket):
            return "it had a backlog of prompts, whose cost was not yet known"

        step_s = 0.0
        if added := ticket.demand.streams:
            streams, context = replica.streams + added, replica.peak_context + added * (ticket.tokens + ticket.length)
            step_s = slowdown * self._costs.step.at_most_s(streams, context)
            if replica.in_flight and not self._has_capacity(replica, ticket, streams, context, step_s):
                return "it had no slot or KV cache to spare for another stream"

        prefill_s = slowdown * self._costs.prefill.at_most_s(*work)
        # vLLM schedules one step ahead, so a prompt waits for two.
        forecast_s = stats.latency_s + self._wait_s(replica, now) + prefill_s + 2 * step_s
        # A prompt that needs most of the target could never have more than the margin that made it standard.
        is_large = prefill_s > self.sla.ttft_s / 2 and not replica.prefilling
        if now + (min(stats.margin, IDLE_MARGIN) if is_large else stats.margin) * forecast_s > start_by:
            return _LATE

        debt_s = self._debt_s(replica, ticket, step_s)
        if debt_s > stats.allowance_s and not ticket.flex:
            return "one more stream would have slowed all of its streams below the pace"
        needed_s, room_s = max(prefill_s, self.least_room_s) + debt_s, self.room_s(replica, now)
        if needed_s + self._spare_s(replica, ticket) <= room_s:
            return None
        if needed_s <= room_s:
            return "its room was kept for keys that had had less than their share"
        return _BACKLOG if replica.prefilling else "this prompt's prefill would have stalled its streams below the pace"

    def _wait_s(self, replica: ReplicaState, now: float) -> float:
        """The backlog was booked at its likely cost. While that is rough, its errors add up beyond any margin."""
        if not replica.prefilling:
            return 0
        last, line = replica.prefilling[-1], self._costs.prefill
        work = last.prefill_work(last.cached)
        # Where replicas seem fast, some cost may still be too high, and it may not be that of prompts.
        booked_s = min(replica.meter.slowdown, replica.meter.typical_slowdown, 1) * line.likely_s(*work)
        uncertainty = line.at_most_s(*work) / max(booked_s, SHORTEST_STEP_S) / self._stats.margin
        return max(uncertainty, 1) * replica.progress.backlog_s(now)

    def _spare_s(self, replica: ReplicaState, ticket: Ticket) -> float:
        """Room for a prompt that no new stream could bear costs most of a replica, so only one is kept like that."""
        return (
            ticket.spare_s if replica is self.reserved else min(ticket.spare_s, SPARE_SHARE * self._stats.allowance_s)
        )

    def _has_capacity(self, replica: ReplicaState, ticket: Ticket, streams: int, context: float, step_s: float) -> bool:
        """Whether there are slots and KV cache for that many streams. Flex leaves some of each, and of the pace."""
        share = FLEX_SHARE if ticket.flex else 1
        if ticket.flex and replica.streams > 1:
            empty_s = replica.meter.slowdown * self._costs.step.likely_s(0, 0)
            if empty_s + (step_s - empty_s) / share > self.tpot_target_s:
                return False
        kv_tokens = replica.capacity.kv_tokens or math.inf
        return streams <= max(share * replica.slots.count, 1) and context <= share * KV_SHARE * kv_tokens

    def _debt_s(self, replica: ReplicaState, ticket: Ticket, step_s: float) -> float:
        """What steps that are slower than the pace will cost a stream, until the answers end."""
        deficit_s = STEP_MARGIN * step_s - self.tpot_target_s
        if deficit_s <= 0:
            return 0
        length = max(ticket.length, replica.answer_tokens / max(replica.streams, 1))
        debt_s = deficit_s * length
        if (tokens_after := length - (ticket.demand.max_tokens or length)) > 0:  # its own weight is gone by then
            without_s = replica.meter.slowdown * self._costs.step.at_most_s(replica.streams, replica.peak_context)
            debt_s -= tokens_after * min(STEP_MARGIN * (step_s - without_s), deficit_s)
        return debt_s / self._stats.tokens_per_step


def _exceeds_untrusted_backlog(replica: ReplicaState, ticket: Ticket) -> bool:
    backlog = sum(queued.tokens - queued.cached for queued in replica.prefilling)
    return bool(replica.prefilling) and backlog + ticket.tokens > UNTRUSTED_TOKENS
