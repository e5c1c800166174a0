"""The admission rule: whether a replica can take one more request and meet the SLA, for it and for those running.

A prefill stalls every stream on its replica. A stream can absorb the stall out of its credit, which is the usable part
of its grace plus its lead over the TPOT target. Steps that are slower than the target use up the same credit, and that
loss is called debt. A replica's room is the least credit of its streams, less the backlog of prefills yet to finish.
"""

import math
from enum import StrEnum

from router.admission import tuning
from router.admission.estimate.cost import SHORTEST_STEP_S
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState


class Obstacle(StrEnum):
    """Why a replica cannot take a request, in words for the operator."""

    FULL = "it had no slot or KV cache to spare for another stream"
    NO_ADAPTER_SLOT = "all of its adapter slots were taken by other adapters"
    LATE = "the prompt could no longer have started in time"
    SLOW = "one more stream would have slowed all of its streams below the pace"
    STALL = "this prompt's prefill would have delayed its other prompts, or stalled its streams below the pace"
    RESERVED = "its room was kept for the turns of live conversations, or for keys that had had less than their share"


def obstacle(replica: ReplicaState, flight: Flight, reserve_s: float, now: float) -> Obstacle | None:
    """Returns why the replica cannot take the request now, or None if it can. `reserve_s` of room must stay free."""
    profile, start_by = replica.profile, flight.start_by - flight.load_s
    if replica.is_vacant and (start_by == math.inf or replica.is_healthy):
        idle_ttft_s = profile.idle_ttft_s(
            replica.contention.likely * profile.costs.prefill.likely_s(*flight.prefill_work)
        )
        return Obstacle.LATE if now + replica.progress.backlog_s(now) + idle_ttft_s > start_by else None
    if not replica.adapters.can_run(flight.demand.adapter):
        return Obstacle.NO_ADAPTER_SLOT
    if is_full(replica, flight):
        return Obstacle.FULL

    prefill_s = replica.planned_slowdown * profile.costs.prefill.at_most_s(*flight.prefill_work)
    step_s = replica.step_with_s(flight)
    if now + _ttft_s(replica, prefill_s, step_s, now) > start_by:
        return Obstacle.LATE
    debt_s = _debt_s(replica, flight, step_s if flight.is_held else step_s + replica.holds.coming_step_s)
    is_slow = debt_s > profile.stats.allowance_s if flight.is_paced else _leaves_no_pace(replica, step_s)
    if is_slow or replica.streams + flight.streams > replica.slots.paced_count:
        return Obstacle.SLOW
    spare_s = room_s(replica, now) - prefill_s - debt_s
    if spare_s < 0:
        return Obstacle.STALL
    return Obstacle.RESERVED if spare_s < max(reserve_s, replica.holds.coming_prefill_s) else None


def is_full(replica: ReplicaState, flight: Flight) -> bool:
    """Returns whether the engine would queue the request for lack of slots or KV cache. Flex must leave some unused."""
    if replica.is_vacant or not flight.streams:
        return False
    share = 1 if flight.is_paced else tuning.FLEX_FILL
    kv_tokens = share * tuning.KV_FILL * (replica.capacity.kv_tokens or math.inf)
    slots = max(share * replica.slots.count, 1)
    return replica.streams + flight.streams > slots or replica.context_with(flight) > kv_tokens


def can_squeeze_in(replica: ReplicaState, flight: Flight) -> bool:
    """Returns whether the engine could begin on the request at once, whatever that does to the pace."""
    coming = sum(each.tokens for each in (*replica.prefilling, flight))
    context = replica.decoding.context(replica.profile.stats.tokens_per_step) + coming
    context -= sum(map(replica.context_of, replica.lines.tickets))
    kv_tokens = tuning.KV_FILL * (replica.capacity.kv_tokens or math.inf)
    return replica.streams + flight.streams <= replica.slots.certain_count and context <= kv_tokens


def room_s(replica: ReplicaState, now: float) -> float:
    """Returns the longest prefill that the replica could take now, for the sake of the requests that it runs."""
    if replica.is_vacant:
        return math.inf
    progress, profile = replica.progress, replica.profile
    backlog_s, stats = progress.backlog_s(now), profile.stats
    if replica.streams >= replica.slots.count or (replica.prefilling and _is_backed_up(replica, backlog_s)):
        return -math.inf
    room_s, has_pace = math.inf, profile.tpot_target_s < math.inf
    behind_s = 0.0  # the prefills that follow a request, and will stall its stream
    wait_s = backlog_s + stats.latency_s + progress.step_s() if replica.prefilling else 0
    for flight in reversed(replica.prefilling):
        if not (stats.overlap_s and flight.due_at < now + stats.overlap_s):  # a new prompt may share its step
            room_s = min(room_s, (flight.start_by - now) / stats.margin - wait_s)
        if flight.is_paced and has_pace:
            room_s = min(room_s, stats.allowance_s - behind_s)
        behind_s += flight.prefill_s
    if has_pace:  # prompts that are still on their way to a remote engine are no backlog, but will stall the streams
        stall_s = max(backlog_s, behind_s) if stats.overlap_s else backlog_s
        room_s = min(room_s, stats.allowance_s + replica.decoding.lead_s(profile.tpot_target_s, now) - stall_s)
    return room_s


def _leaves_no_pace(replica: ReplicaState, step_s: float) -> bool:
    """Returns whether one more flex stream would make the steps too slow for a standard stream to join."""
    empty_s = replica.planned_slowdown * replica.profile.costs.step.likely_s(0, 0)
    return replica.streams > 1 and empty_s + (step_s - empty_s) / tuning.FLEX_FILL > replica.profile.tpot_target_s


def _is_backed_up(replica: ReplicaState, backlog_s: float) -> bool:
    """Returns whether a request should wait in the router, from where it can still go to another replica."""
    profile = replica.profile
    # A remote engine needs `quickest_s` however little it has to do, so that much is not a real backlog.
    return backlog_s > max(tuning.BACKLOG_SHARE * profile.sla.ttft_s, 1.25 * profile.stats.quickest_s)


def _ttft_s(replica: ReplicaState, prefill_s: float, step_s: float, now: float) -> float:
    """Returns the time from now to a new request's first token, including the safety margin."""
    stats = replica.profile.stats
    # A prompt that needs most of the target was classed as standard using the idle margin. With a larger margin here
    # it could never be admitted.
    is_large = prefill_s > replica.profile.sla.ttft_s / 2 and not replica.prefilling
    margin = min(stats.margin, tuning.IDLE_MARGIN) if is_large else stats.margin
    return margin * (stats.latency_s + _wait_s(replica, now) + prefill_s + tuning.STEPS_AHEAD * step_s)


def _wait_s(replica: ReplicaState, now: float) -> float:
    """Returns a cautious estimate of the wait behind the replica's backlog.

    The backlog was booked at its likely cost. While the cost model is rough, those errors add up beyond any margin.
    """
    backlog_s = replica.progress.backlog_s(now)
    if not replica.prefilling:
        return backlog_s
    backlog_s *= replica.contention.planned / replica.contention.likely
    work, line = replica.prefilling[-1].prefill_work, replica.profile.costs.prefill
    # A slowdown under 1 means that some cost is overestimated, but that may not be the cost of prefill.
    booked_s = min(replica.meter.slowdown, replica.meter.typical_slowdown, 1) * line.likely_s(*work)
    return backlog_s * max(line.at_most_s(*work) / max(booked_s, SHORTEST_STEP_S) / replica.profile.stats.margin, 1)


def _debt_s(replica: ReplicaState, flight: Flight, step_s: float) -> float:
    """Returns how far a stream will fall behind the TPOT target through slow steps, before the answers end."""
    profile = replica.profile
    deficit_s = step_s - profile.tpot_target_s
    if deficit_s <= 0 or not flight.streams:
        return 0
    length = max(flight.length, replica.answer_tokens / max(replica.streams, 1))
    debt_s = deficit_s * length
    # The new stream ends first, and the remaining steps are quicker without it.
    if (tokens_after := length - (flight.demand.max_tokens or length)) > 0:
        without_s = replica.planned_slowdown * profile.costs.step.at_most_s(replica.streams, replica.peak_context)
        debt_s -= tokens_after * min(step_s - without_s, deficit_s)
    return debt_s / profile.stats.tokens_per_step
