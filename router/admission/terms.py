"""Decides a new request's tier, the queue in which it waits, and its deadlines."""

import math

from router.admission import tuning
from router.admission.conversations.tracker import Turn
from router.admission.profile import Profile
from router.admission.routing import Candidate
from router.admission.ticket import Demand, Lane, Terms


def of_line(profile: Profile, demand: Demand, tokens: float, now: float) -> Terms:
    """Returns the terms of a batch's line, which is promised nothing."""
    prefill_s = profile.prefill_s(demand, tokens, 0)
    return Terms(Lane.BATCH, True, prefill_s=prefill_s, counted_from=now, give_up_at=now + profile.sla.flex_wait_s)


def decide(
    profile: Profile,
    demand: Demand,
    tokens: float,
    turn: Turn | None,
    candidates: list[Candidate],
    matches: list[int],
    arrived_at: float,
    now: float,
) -> Terms:
    """`matches` has the number of the prompt's blocks that each candidate holds."""
    sla, is_protected = profile.sla, demand.is_owed or (turn is not None and turn.number > 1)
    cached = profile.cached(demand, tokens, blocks := max(matches))
    prefill_s = profile.prefill_s(demand, tokens, cached)
    needed_s, is_long = profile.idle_ttft_s(prefill_s), profile.is_long(demand, tokens, cached)
    if blocks and (tiers := candidates[matches.index(blocks)].replica.tiers):
        needed_s += (load_s := tiers.load(demand.blocks, tokens)[0])
        loads_late = load_s > 0 and needed_s > tuning.TTFT_SHARE * sla.ttft_s
    else:
        loads_late = False

    flex = demand.flex or is_long or loads_late
    if flex and turn and turn.number > 1 and turn.conversation.is_prefix_of(demand):
        # It is judged as if its prefix were on a GPU. Otherwise an eviction, which load causes, would hide a miss.
        own_blocks = max(blocks, min(turn.conversation.blocks, len(demand.blocks)))
        flex = profile.is_long(demand, tokens, tokens * own_blocks / (len(demand.blocks) + 0.5))
    if flex or is_long:
        lane = Lane.TURNS if is_protected else Lane.FLEX
        patience_s = max(tuning.LONG_PATIENCE_SHARE * sla.flex_wait_s, tuning.LONG_PATIENCE_PREFILLS * prefill_s)
        last_call_at = arrived_at + min(patience_s, sla.flex_wait_s)
        return Terms(lane, flex, is_long, prefill_s, arrived_at, math.inf, last_call_at, arrived_at + sla.flex_wait_s)

    # A retry gets a new deadline, because a late answer is better than a 429 for the pool's own failure. For the
    # same reason, a wait for a new authority does not count.
    counted_from = now if demand.is_retry else arrived_at
    if demand.outage_began_at < now:
        counted_from = min(counted_from + now - demand.outage_began_at, now)
    # The deadline always leaves time for an idle replica, even after a wait for another model.
    lag_s = max(demand.lag_s - profile.stats.latency_s, 0)  # a lag that has lasted is in the learned latency already
    start_by = max(counted_from + tuning.TTFT_SHARE * sla.ttft_s - lag_s, now + needed_s)
    last_call_at = start_by - max(needed_s, profile.stats.quickest_s)
    if is_protected:
        lane, give_up_at = Lane.TURNS, arrived_at + sla.flex_wait_s
    else:
        lane, give_up_at = Lane.STANDARD, (now + last_call_at) / 2 if demand.can_fall_back else last_call_at
    return Terms(lane, False, False, prefill_s, counted_from, start_by, last_call_at, give_up_at)
