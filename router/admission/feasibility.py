"""Checks whether a replica can take one more request and still meet the SLA, for it and for those already running.

`Feasibility.reject_reason` is the check. A request that fails it on every replica waits, and the controller refuses the
request with a 429 when that wait runs out.

A prefill stalls every stream on its replica. A stream can absorb the stall out of its allowance (the usable part of its
grace) and its lead over the TPOT target. Steps that are slower than the target use up the same time, which is called
debt here. So, besides meeting its own TTFT target, a new request must satisfy:

    prefill + debt + reserve <= allowance + lead - backlog

The backlog is the prefill that the replica has yet to finish. The reserve is kept for keys under their fair share.
docs/admission.md calls allowance + lead the stream's credit.
"""

import math
from bisect import bisect

from router.admission.estimate.cost import SHORTEST_STEP_S, CostModel
from router.admission.estimate.statistics import WorkloadStats
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Ticket
from router.protocol import Sla

# With a backlog over this share of the TTFT target, a request waits in the router, where it can still go to another
# replica.
BACKLOG_SHARE = 0.25
UNTRUSTED_TOKENS = 2048  # the largest backlog allowed until some prefill has been timed
IDLE_MARGIN = 1.25  # the largest margin on a forecast when nothing else runs
HEALTHY_SLOWDOWN = 1.2  # the most that a healthy replica may be slower than the fastest
STEP_MARGIN = 1.01
FLEX_SHARE = 0.9  # flex may fill this share of a replica's capacity, so that a standard request finds some left
KV_SHARE = 0.9
LEAST_SPARE_SHARE = 1 / 6
SPARE_SHARE = 0.7  # the largest share of the allowance that is reserved on an ordinary replica

_LATE = "the prompt could no longer have started in time"
_BACKLOG = "it had a backlog of prompts, which this one would have made late or stalled"


class Feasibility:
    def __init__(self, costs: CostModel, stats: WorkloadStats) -> None:
        self.sla = Sla()
        self.context_length = math.inf
        self.fastest: ReplicaState | None = None
        self.reserved: ReplicaState | None = None  # keeps room for the long prompts of callers under their fair share
        self.best_slowdown = 1.0  # the fastest replica's slowdown at the last fit
        self.least_room_s = 0.0  # a busy replica with less room than this takes no prompt
        self._costs = costs
        self._stats = stats

    @property
    def tpot_unreachable(self) -> bool:
        """Whether even a lone stream misses the TPOT target. No refusal would help then, so the target is dropped."""
        return self._stats.solo_token_s * self.sla.tokens_per_s > 1

    @property
    def tpot_target_s(self) -> float:
        """The longest engine step that meets the TPOT target, or infinity if no target applies."""
        if not self.sla.tokens_per_s or self.tpot_unreachable:
            return math.inf
        return self._stats.fewest_tokens_per_step / self.sla.tokens_per_s

    def is_healthy(self, replica: ReplicaState) -> bool:
        return replica is self.fastest or replica.meter.slowdown <= HEALTHY_SLOWDOWN * self.best_slowdown

    def idle_ttft_s(self, prefill_s: float) -> float:
        """Returns the TTFT forecast for a prefill on an idle, healthy replica, including the safety margin."""
        stats = self._stats
        return min(stats.margin, IDLE_MARGIN) * (self.best_slowdown * prefill_s + stats.latency_s)

    def is_long(self, uncached_tokens: float, idle_ttft_s: float) -> bool:
        """Returns whether a prompt would miss the TTFT target even on an idle replica.

        A length that was seen to start in time is never long, because load may have distorted the forecast.
        """
        return idle_ttft_s > self.sla.ttft_s and uncached_tokens > self._stats.proven_tokens

    def longest_prompt(self) -> int:
        """Returns the most uncached tokens that a standard request can have, rounded down to a hundred."""

        def ttft_s(tokens: int) -> float:
            return self.idle_ttft_s(self._costs.prompt_s(tokens))

        return 100 * bisect(range(100, 10**8, 100), self.sla.ttft_s, key=ttft_s)

    def work_s(self, ticket: Ticket, prefill_s: float, output_tokens: float | None = None) -> float:
        """Returns the replica time that a request takes away from other requests.

        Reading the weights takes part of every step, so the cost is divided by the share of the TPOT target left over.
        """
        stats, step = self._stats, self._costs.step
        empty_s = step.likely_s(0, 0)
        spare = max(1 - empty_s / self.tpot_target_s, LEAST_SPARE_SHARE)
        if output_tokens is None:
            output_tokens = ticket.demand.streams * min(ticket.length, stats.mean_length)
        steps = output_tokens / stats.tokens_per_step
        decode_s = steps * (step.likely_s(1, ticket.tokens) - empty_s)
        alone = prefill_s > stats.allowance_s  # no stream could absorb this stall, so it runs on a drained replica
        return (prefill_s if alone else prefill_s / spare) + decode_s / spare

    def room_s(self, replica: ReplicaState, now: float) -> float:
        """Returns the longest prefill that the replica could take now. `reject_reason` makes the final check."""
        if not replica.in_flight:
            return math.inf
        backlog_s, ttft_s, stats = replica.progress.backlog_s(now), self.sla.ttft_s, self._stats
        # A remote engine needs `quickest_s` however little it has to do, so that much is not a real backlog.
        backed_up = backlog_s > BACKLOG_SHARE * ttft_s and backlog_s > 1.25 * stats.quickest_s
        if backed_up or replica.streams >= replica.slots.count:
            return -math.inf
        room_s = math.inf
        if (tpot_target_s := self.tpot_target_s) < math.inf:
            room_s = stats.allowance_s + replica.batch.lead_s(tpot_target_s, now) - backlog_s
        wait_s = backlog_s + stats.latency_s + replica.progress.step_s() if replica.prefilling else 0
        for ticket in replica.prefilling:
            if ticket.prefill_s > ttft_s:  # so long a forecast is too uncertain to queue behind
                return -math.inf
            if not ticket.flex:
                # A new prompt may share this request's step and delay its first token, or follow and stall its stream.
                room_s = min(room_s, (ticket.start_by - now) / stats.margin - wait_s)
                if tpot_target_s < math.inf and ticket.demand.streams:
                    room_s = min(room_s, stats.allowance_s - max(replica.progress.free_at - ticket.due_at, 0))
        return room_s

    def reject_reason(self, replica: ReplicaState, ticket: Ticket, cached: float, now: float) -> str | None:
        """Returns why the replica cannot take the request now, or None if it can."""
        stats, slowdown, work = self._stats, replica.meter.slowdown, ticket.prefill_work(cached)
        # Loading a prefix from a slower KV tier stalls no stream, but this prompt must wait for it.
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
        # vLLM schedules one step ahead, so a prompt waits for two steps.
        forecast_s = stats.latency_s + self._wait_s(replica, now) + prefill_s + 2 * step_s
        # A prompt that needs most of the target was classed as standard using the idle margin. With a larger margin
        # here it could never be admitted.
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
        """Returns a cautious estimate of the wait behind the replica's backlog.

        The backlog was booked at its likely cost. While the cost model is rough, those errors add up beyond any margin.
        """
        if not replica.prefilling:
            return 0
        last, line = replica.prefilling[-1], self._costs.prefill
        work = last.prefill_work(last.cached)
        # A slowdown under 1 means that some cost is overestimated, but that may not be the cost of prefill.
        booked_s = min(replica.meter.slowdown, replica.meter.typical_slowdown, 1) * line.likely_s(*work)
        uncertainty = line.at_most_s(*work) / max(booked_s, SHORTEST_STEP_S) / self._stats.margin
        return max(uncertainty, 1) * replica.progress.backlog_s(now)

    def _spare_s(self, replica: ReplicaState, ticket: Ticket) -> float:
        """Returns the reserve: the room that the request must leave for callers under their fair share.

        Reserving more than a new stream could absorb idles most of a replica, so only one replica does that.
        """
        return (
            ticket.spare_s if replica is self.reserved else min(ticket.spare_s, SPARE_SHARE * self._stats.allowance_s)
        )

    def _has_capacity(self, replica: ReplicaState, ticket: Ticket, streams: int, context: float, step_s: float) -> bool:
        """Returns whether the replica has slots and KV cache for that many streams.

        A flex request must leave some of both unused, and some of the TPOT target too.
        """
        share = FLEX_SHARE if ticket.flex else 1
        if ticket.flex and replica.streams > 1:
            empty_s = replica.meter.slowdown * self._costs.step.likely_s(0, 0)
            if empty_s + (step_s - empty_s) / share > self.tpot_target_s:
                return False
        kv_tokens = replica.capacity.kv_tokens or math.inf
        return streams <= max(share * replica.slots.count, 1) and context <= share * KV_SHARE * kv_tokens

    def _debt_s(self, replica: ReplicaState, ticket: Ticket, step_s: float) -> float:
        """Returns how far a stream will fall behind the TPOT target through slow steps, before the answers end."""
        deficit_s = STEP_MARGIN * step_s - self.tpot_target_s
        if deficit_s <= 0:
            return 0
        length = max(ticket.length, replica.answer_tokens / max(replica.streams, 1))
        debt_s = deficit_s * length
        # The new stream ends first, and the remaining steps are quicker without it.
        if (tokens_after := length - (ticket.demand.max_tokens or length)) > 0:
            without_s = replica.meter.slowdown * self._costs.step.at_most_s(replica.streams, replica.peak_context)
            debt_s -= tokens_after * min(STEP_MARGIN * (step_s - without_s), deficit_s)
        return debt_s / self._stats.tokens_per_step


def _exceeds_untrusted_backlog(replica: ReplicaState, ticket: Ticket) -> bool:
    backlog = sum(queued.tokens - queued.cached for queued in replica.prefilling)
    return bool(replica.prefilling) and backlog + ticket.tokens > UNTRUSTED_TOKENS
