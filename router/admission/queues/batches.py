"""The queue of batches' lines: each replica takes the next line whenever live traffic leaves room for it.

Live traffic is admitted as if no line were running, and preemption.py then removes the lines that are in its way. A
replica does far more work with no pace to keep, so live traffic is packed onto the first replicas while a batch is
present. Keys take turns by shares of their own, which have no effect on live traffic.
"""

import math
from collections.abc import Callable, Iterator
from itertools import islice, takewhile

from router.admission import routing, rule, tuning
from router.admission.fair_share import FairQueue, FairShares
from router.admission.fleet import Fleet
from router.admission.queues import preemption
from router.admission.replica.flight import Flight
from router.admission.replica.holds import Outlook
from router.admission.replica.prefixes import UNKNOWN_CACHE_TOKENS
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate
from router.admission.ticket import Caller, Ticket
from router.protocol import Choice

MAX_SEEN = 32  # how many of a key's oldest lines a replica chooses from
MAX_TRIED = 4  # how many of those are checked against live traffic in one pass

Start = Callable[[Ticket, Candidate, Flight, float], object]


class BatchQueue:
    def __init__(self, fleet: Fleet, start: Start) -> None:
        self.shares = FairShares()
        self.waiting = FairQueue(self.shares)
        self.is_present = False  # some line waits or runs, as of the last tick
        self._fleet = fleet
        self._start = start

    def tick(self, now: float) -> None:
        """Preempts the lines that have come to be in the way, and packs live traffic while any line is present."""
        if not (self.is_present or self.waiting):
            return
        fleet = self._fleet
        running = [replica for replica in fleet.replicas if replica.lines.tickets]
        for replica in running:
            if now < replica.contention.yields_until or not fleet.is_enabled(replica):  # a drain waits for no line
                preemption.clear(replica, now)
            elif replica.has_live_work:  # otherwise the engine's own preemption harms nobody, and loses less work
                self.give_way(replica, None, now)
        self.is_present = bool(self.waiting or running)
        is_packing = self.is_present and fleet.profile.sla.enforce
        in_order = sorted(fleet.candidates.values(), key=lambda each: each.replica.holds.load > tuning.PACKED_HOLDS)
        for place, candidate in enumerate(in_order, 1):
            candidate.packing_s = tuning.PACKING_S * place * is_packing

    def serve(self, candidates: list[Candidate], now: float) -> None:
        for candidate in reversed(candidates):  # live traffic fills them from the front
            while self.waiting and _is_open(candidate, now) and (chosen := self._next_for(candidate, now)):
                self._start(chosen[0], candidate, chosen[1], now)

    def expired(self, now: float) -> list[Ticket]:
        return list(takewhile(lambda ticket: ticket.terms.give_up_at <= now, self.waiting))

    def give_way(self, replica: ReplicaState, newcomer: Flight | None, now: float) -> None:
        """Preempts lines as live requests need, leaving their streams the credit to absorb the next live prompt.

        Little is needed if that prompt could go to a vacant replica. A later turn could not.
        """
        has_other = not replica.holds.outlooks and self._has_vacant_replica
        share = tuning.LEAST_CREDIT if has_other else tuning.LIVE_CREDIT
        preemption.give_way(replica, newcomer, share * replica.profile.stats.allowance_s, now)

    def make_room(self, replica: ReplicaState, ticket: Ticket, now: float) -> bool:
        """Holds back the lines of a replica on which a live request found no room. Returns whether any was preempted.

        If the request has waited, and has no vacant replica to go to, it needs all the time that the lines take.
        """
        replica.lines.paused_until = now + tuning.LINE_PAUSE_S
        was_cut = preemption.cut_prefills(replica, 0, now)
        is_pressed = now >= ticket.arrived_at + tuning.CLEAR_AFTER_SHARE * replica.profile.sla.ttft_s
        return (is_pressed and not self._has_vacant_replica and preemption.clear(replica, now)) or was_cut

    def packed(self, homes: list[ReplicaState], outlook: Outlook) -> list[ReplicaState]:
        """Returns the homes for a new conversation. While a batch is present, that is the first with ample room."""
        ample = (each for each in homes if each.holds.load_with(outlook) <= tuning.PACKED_HOLDS)
        return (self.is_present and list(islice(ample, 1))) or homes

    @property
    def _has_vacant_replica(self) -> bool:
        return any(each.replica.is_vacant for each in self._fleet.routable)

    def _next_for(self, candidate: Candidate, now: float) -> tuple[Ticket, Flight] | None:
        """Returns the line that the replica should start now, with its flight.

        A line that live traffic keeps out is passed over. One that only other lines keep out is waited for, so that a
        large line or a rare adapter gets its turn.
        """
        replica, profile = candidate.replica, candidate.replica.profile
        # A line may spend the live streams' lead over the pace, but their grace is kept for live prompts.
        room_s = rule.room_s(replica, now) - profile.stats.allowance_s if profile.sla.enforce else math.inf
        for caller in self.waiting.callers() if room_s > 0 else ():
            for ticket, blocks in islice(self._suited(caller, candidate, room_s, now), MAX_TRIED):
                flight = replica.plan(ticket, blocks, now, Choice.PREFIX if blocks else Choice.LOAD)
                if flight.prefill_s <= room_s and _fits_beside_live(replica, flight, now):
                    return (ticket, flight) if _fits_beside_lines(replica, flight) else None
        return None

    def _suited(
        self, caller: Caller | None, candidate: Candidate, room_s: float, now: float
    ) -> Iterator[tuple[Ticket, int]]:
        """Yields the caller's lines that the replica may run, with their cached blocks.

        The oldest come first, except that a line comes last if another replica has more of its prefix.
        """
        fleet, later = self._fleet, []
        for ticket in islice(self.waiting.of(caller), MAX_SEEN):
            demand, prefill_s = ticket.demand, ticket.terms.prefill_s
            blocks, block_s = candidate.replica.prefixes.match(demand.blocks), prefill_s / (len(demand.blocks) + 0.5)
            if prefill_s - blocks * block_s > room_s:
                continue
            if now < demand.not_before or candidate not in (able := fleet.usable(now, demand.avoided, demand.adapter)):
                continue
            held = zip(able, routing.matches(demand, able), strict=True)
            if any(more > blocks and each.replica.runs_only_lines for each, more in held):
                later.append((ticket, blocks))
            else:
                yield ticket, blocks
        yield from later


def _is_open(candidate: Candidate, now: float) -> bool:
    """Returns whether the replica is ready for another prompt. A short backlog keeps it quick to take back."""
    replica = candidate.replica
    if now < max(replica.lines.paused_until, replica.contention.yields_until) or replica.progress.is_slicing:
        return False
    is_free = not replica.profile.sla.enforce and len(replica.lines.tickets) < tuning.UNTIMED_LINES
    return candidate.breaker.allows(now) and (is_free or replica.progress.backlog_s(now) < tuning.LINE_BACKLOG_S)


def _fits_beside_live(replica: ReplicaState, flight: Flight, now: float) -> bool:
    """Returns whether live traffic leaves room for the line, if the replica ran no other line."""
    if not replica.adapters.can_run(adapter := flight.demand.adapter) or replica.adapters.is_draining(adapter, now):
        return False
    return not replica.has_live_work or _has_space(replica, flight, 0, 0)


def _fits_beside_lines(replica: ReplicaState, flight: Flight) -> bool:
    """Returns whether the replica has room for the line now. One that runs nothing takes a line of any size."""
    lines, adapter = replica.lines, flight.demand.adapter
    if not (lines.tickets or replica.has_live_work):
        return True
    if adapter and not replica.adapters.has_slots_for({*lines.adapters, adapter}):
        return False
    if not _has_space(replica, flight, max(lines.streams, len(lines.tickets)), lines.peak_context):
        return False
    has_pace = replica.has_live_work and flight.streams and replica.profile.sla.enforce
    return not has_pace or _keeps_pace(replica, flight)


def _has_space(replica: ReplicaState, flight: Flight, streams: int, context: float) -> bool:
    """Returns whether there are slots and KV cache for the line, beside lines with these streams and this context."""
    slots = min(replica.slots.count, replica.lines.slots.count, replica.capacity.streams or tuning.FIRST_SLOTS)
    if replica.streams + streams + max(flight.streams, 1) > max(tuning.FLEX_FILL * slots, 1):
        return False
    kv_tokens = replica.capacity.kv_tokens or UNKNOWN_CACHE_TOKENS
    context += replica.peak_context + flight.planned_context
    if paused := [each for each in replica.holds.outlooks.values() if each.paused_at is not None]:
        # The engine evicts what was used longest ago, so even lines that have ended push out a paused context.
        since = min(each.paused_at or 0 for each in paused)
        context += sum(each.tokens for each in paused) + replica.lines.left_in_cache(since)
    return context <= (tuning.HELD_KV_FILL if replica.holds.outlooks else tuning.LINE_KV_FILL) * kv_tokens


def _keeps_pace(replica: ReplicaState, flight: Flight) -> bool:
    """Returns whether the steps would stay quick enough for live streams to gain on the pace."""
    lines, step, target_s = replica.lines, replica.profile.costs.step, replica.profile.tpot_target_s
    if target_s == math.inf or not (lines.tickets or replica.live):
        return True
    streams = replica.streams + lines.streams + flight.streams
    step_s = replica.planned_slowdown * step.at_most_s(streams, replica.context_with(flight) + lines.peak_context)
    empty_s = replica.planned_slowdown * step.likely_s(0, 0)
    return step_s + replica.holds.coming_step_s - empty_s <= tuning.FLEX_FILL * (target_s - empty_s)
