"""Takes a replica back from the lines of batches, for the live requests that were admitted as if none were there.

A preempted line loses its work, so the youngest goes first, and only when it must. Slots and KV cache are taken at
once. Slow steps are tolerated while the live streams have credit to spare, as many lines end by themselves meanwhile.
"""

import math

from router.admission import slices, tuning
from router.admission.queues.retry_after import SOONEST_S
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Refusal

PREEMPTED = Refusal("Live traffic needed the room that this line of a batch held.", SOONEST_S)


def give_way(replica: ReplicaState, newcomer: Flight | None, reserve_s: float, now: float) -> None:
    """Preempts the lines that are in the way of the replica's live requests, and of one that is about to be sent."""
    lines, profile = replica.lines, replica.profile
    replica.advance(now)
    if newcomer:
        _free_adapter_slot(replica, newcomer.demand.adapter, now)
        if profile.sla.enforce:
            cut_prefills(replica, tuning.LINE_BACKLOG_S, now)
    coming = [*replica.prefilling, newcomer] if newcomer else replica.prefilling
    streams = replica.decoding.streams + sum(each.streams for each in coming)
    context = replica.decoding.context(profile.stats.tokens_per_step) + sum(each.tokens for each in coming)
    most_context = tuning.PREEMPTING_KV_FILL * (replica.capacity.kv_tokens or math.inf)
    most_step_s = _longest_step_s(replica, newcomer, reserve_s, now) / replica.likely_slowdown
    for flight in reversed(list(lines.tickets)):
        is_slow = profile.costs.step.at_most_s(streams, context) > most_step_s
        if not (is_slow or streams > replica.slots.count or context > most_context):
            return
        streams, context = streams - flight.streams, context - replica.context_of(flight)
        _preempt(replica, flight, now)


def clear(replica: ReplicaState, now: float) -> bool:
    """Preempts all of the replica's lines. Returns whether there were any."""
    for flight in (flights := list(reversed(replica.lines.tickets))):
        _preempt(replica, flight, now)
    return bool(flights)


def cut_prefills(replica: ReplicaState, worth_s: float, now: float) -> bool:
    """Preempts the lines whose prefills would outlast a cut by over `worth_s`. Returns whether there were any."""
    replica.advance(now)
    was_cut = False
    for flight in reversed([each for each in replica.prefilling if each.demand.is_batch]):
        overrun_s = slices.overrun_s(replica, flight)
        left_s = abs(flight.due_at - now)  # an overdue prefill is expected to need as long again
        if min(left_s - overrun_s, flight.prefill_s) <= worth_s:
            break
        has_begun, was_cut = flight.due_at - flight.prefill_s < now + overrun_s, True
        _preempt(replica, flight, now)
        if has_begun:
            replica.progress.note_cut(overrun_s, now)
    return was_cut


def _free_adapter_slot(replica: ReplicaState, adapter: str, now: float) -> None:
    lines, slots = replica.lines, replica.adapters
    while adapter and not slots.has_slots_for({*lines.adapters, adapter}):
        if not (spare := [each for each in lines.adapters if each != adapter and not slots.is_running(each)]):
            return
        rarest = min(spare, key=lines.adapters.__getitem__)
        for flight in [each for each in lines.tickets if each.demand.adapter == rarest]:
            _preempt(replica, flight, now)


def _longest_step_s(replica: ReplicaState, newcomer: Flight | None, reserve_s: float, now: float) -> float:
    """Returns the longest step with which the live streams keep their credit, and the newcomer starts in time."""
    profile, longest_s = replica.profile, math.inf
    if not profile.sla.enforce:
        return longest_s
    stats, target_s, backlog_s = profile.stats, profile.tpot_target_s, replica.progress.backlog_s(now)
    backlog_s += newcomer.prefill_s if newcomer else 0
    if target_s < math.inf and stats.allowance_s + replica.decoding.lead_s(target_s, now) - backlog_s < reserve_s:
        longest_s = target_s
    if newcomer:  # the lines decode in each step of its prefill
        step_tokens = replica.capacity.step_tokens or tuning.UNKNOWN_STEP_TOKENS
        steps = tuning.STEPS_AHEAD + newcomer.prefill_work[0] / step_tokens
        spare_s = (newcomer.start_by - now) / min(stats.margin, tuning.IDLE_MARGIN) - stats.latency_s - backlog_s
        empty_s = replica.likely_slowdown * profile.costs.step.likely_s(0, 0)
        longest_s = min(longest_s, empty_s + max(spare_s, tuning.TICK_S) / steps)
    return longest_s


def _preempt(replica: ReplicaState, flight: Flight, now: float) -> None:
    ticket = replica.lines.tickets[flight]
    replica.release(flight, now, completed=False)
    if replica.solo is flight:
        replica.solo = None
    ticket.refuse(PREEMPTED)
