"""Holds the waiting requests, and starts each on the best replica that the rule allows.

Later turns of live conversations go first, then standard requests, then flex, and last the lines of batches.
"""

from router.admission import routing, rule, slices, tuning
from router.admission.conversations.tracker import Conversations, Link
from router.admission.fair_share import FairQueue, FairShares
from router.admission.fleet import Fleet
from router.admission.queues.batches import BatchQueue
from router.admission.queues.flex import FlexQueue
from router.admission.queues.standard import StandardQueue
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate
from router.admission.ticket import Lane, Stage, Ticket


class Dispatcher:
    def __init__(self, fleet: Fleet, shares: FairShares, conversations: Conversations) -> None:
        self.turns = FairQueue(shares)
        self.standard = StandardQueue(shares, self._try)
        self.flex = FlexQueue(shares, self._try)
        self.batches = BatchQueue(fleet, self.start)
        self._queues = {Lane.TURNS: self.turns, Lane.STANDARD: self.standard.waiting, Lane.FLEX: self.flex.waiting}
        self._fleet = fleet
        self._shares = shares
        self._conversations = conversations
        self._slices: dict[ReplicaState, Ticket] = {}  # the slice that each replica is running
        self._placements = 0

    @property
    def waiting(self) -> int:
        return len(self.turns) + len(self.standard.waiting) + len(self.flex.waiting)

    def tickets(self) -> list[Ticket]:
        return [ticket for queue in self._queues.values() for ticket in queue]

    def add(self, ticket: Ticket, now: float) -> None:
        """Starts a new request if it can, and queues the request otherwise."""
        if not ticket.flex:
            self.flex.note_standard(now)
        match ticket.terms.lane:
            case Lane.TURNS:
                self.turns.add(ticket)
                self._try_turn(ticket, now)
            case Lane.STANDARD:
                self.standard.submit(ticket, self._open_to_newcomers(now), now)
            case Lane.FLEX:
                self.flex.pass_time(now, len(self._fleet.routable), bool(self.standard.waiting))
                self.flex.waiting.add(ticket)
                self.flex.serve(self._open_to_newcomers(now), now)
            case Lane.BATCH:
                is_first = not self.batches.waiting  # otherwise the replicas have just been found to have no room
                self.batches.waiting.add(ticket)
                if is_first:
                    self.serve_lines(now)

    def remove(self, ticket: Ticket, now: float) -> None:
        if ticket.stage is Stage.SLICING:
            self._cut_slice(ticket, now)
        queue = self.batches.waiting if ticket.demand.is_batch else self._queues.get(ticket.terms.lane)
        if queue is not None and ticket in queue:
            queue.remove(ticket)

    def tick(self, now: float) -> list[Ticket]:
        """Ends the slices that must end and starts what can start. Returns the requests whose wait has run out."""
        fleet = self._fleet
        self.flex.pass_time(now, len(fleet.routable), bool(self.standard.waiting))
        for replica, ticket in list(self._slices.items()):
            if not fleet.is_routable(replica) or slices.must_end(replica, self._is_urgent(ticket, now), now):
                self._cut_slice(ticket, now)
        self.batches.tick(now)
        fleet.changed.clear()
        for candidate in fleet.candidates.values():
            (candidate.refresh if self.waiting else candidate.note_change)(now)
        self.serve(now)
        self.flex.claim_replica(fleet.routable, now)
        if self.standard.waiting or self.turns or self.flex.claimed:
            for candidate in fleet.routable:
                candidate.replica.contention.claim_gpu(now)
        self.serve_lines(now)
        stranded = [ticket for ticket in self.turns if not fleet.routable and ticket.terms.give_up_at <= now]
        return (
            stranded
            + self.standard.expired(fleet.profile.sla, now)
            + self.flex.expired(now)
            + self.batches.expired(now)
        )

    def serve(self, now: float) -> None:
        for ticket in list(self.turns):
            self._try_turn(ticket, now)
        for queue in (self.standard, self.flex):
            if queue.waiting:
                queue.serve(self._open_to_newcomers(now), now)

    def serve_lines(self, now: float, only: Candidate | None = None) -> None:
        """Starts lines on all the replicas or on `only` one, unless standard requests are waiting for room."""
        if self.batches.waiting and not self.standard.waiting:
            self.batches.serve([each for each in self._open_to_newcomers(now) if only in (None, each)], now)

    def start_anyway(self, ticket: Ticket, candidates: list[Candidate], now: float) -> None:
        candidates = self._with_slot(ticket, candidates, now) or candidates
        self.start(ticket, *next(routing.ranked(self._fleet.profile, ticket, candidates, now, needs_room=False)), now)

    def start(self, ticket: Ticket, candidate: Candidate, flight: Flight, now: float) -> Candidate:
        replica = candidate.replica
        if other := self._slices.get(replica):
            self._cut_slice(other, now)
        self.remove(ticket, now)
        self._begin(ticket, replica, flight, now)
        replica.take(flight, ticket, now)
        self.batches.is_present |= ticket.demand.is_batch
        self._placements += 1
        candidate.note_change(now, self._placements)
        ticket.move(Stage.PLACED, replica, flight)
        return candidate

    def leave_slice(self, ticket: Ticket) -> None:
        assert ticket.replica
        del self._slices[ticket.replica]
        ticket.move(Stage.WAITING)

    def charge(self, ticket: Ticket, work_s: float, now: float) -> None:
        """Charges the request's work to its caller and tier: first the expected work, and at the end the difference."""
        more_s = ticket.reckon(work_s)
        shares = self.batches.shares if ticket.demand.is_batch else self._shares
        if ticket.demand.caller:  # a refund is dated like the charge that it corrects, and so has faded as much
            charged_at = ticket.flight.sent_at if ticket.flight else ticket.arrived_at
            shares.charge(ticket.demand.caller, more_s, charged_at if more_s < 0 else now)
        if ticket.terms.lane is Lane.FLEX:
            self.flex.charge(more_s, now)

    def _try_turn(self, ticket: Ticket, now: float) -> None:
        """Tries to start a later turn. Once its wait has run out, it is sent to queue in the engine."""
        if now < ticket.demand.not_before:
            return
        candidates = self._fleet.usable(now, ticket.demand.avoided, ticket.demand.adapter)
        if now >= ticket.terms.give_up_at and candidates and ticket.stage is Stage.WAITING:
            self.start_anyway(ticket, self._open_to(ticket, candidates, now) or candidates, now)
        elif self._goes_ahead(ticket, now):
            self._try(ticket, candidates, 0, now)

    def _try(self, ticket: Ticket, candidates: list[Candidate], reserve_s: float, now: float) -> Candidate | None:
        """Starts a waiting request, or its next slice, on the best replica that can take it. Returns that replica."""
        if ticket.stage is not Stage.WAITING:
            return None
        profile, candidates = self._fleet.profile, self._open_to(ticket, candidates, now)
        if not candidates:
            self._ask_for_slot(ticket.demand.adapter, now)
            return None
        if ticket.slicing and not ticket.slicing.is_done_on(candidates):
            return self._try_slice(ticket, candidates, now)
        for candidate, flight in routing.ranked(profile, ticket, candidates, now):
            replica, own_reserve_s = candidate.replica, self._reserve_on(candidate, reserve_s)
            obstacle = rule.obstacle(replica, flight, own_reserve_s, now)
            if obstacle and replica.lines.tickets and self.batches.make_room(replica, ticket, now):
                obstacle = rule.obstacle(replica, flight, own_reserve_s, now)
            if not obstacle:
                return self.start(ticket, candidate, flight, now)
            candidate.refresh(now)
        if squeezable := self._squeezable(ticket, candidates, now):
            candidate, flight = next(routing.ranked(profile, ticket, squeezable, now, needs_room=False))
            if rule.can_squeeze_in(candidate.replica, flight):
                return self.start(ticket, candidate, flight, now)
        return None

    def _reserve_on(self, candidate: Candidate, reserve_s: float) -> float:
        """Returns the room that a replica keeps free. A large reserve idles it, so only one of several keeps that."""
        routable = self._fleet.routable
        if len(routable) > 1 and candidate is routable[0]:
            return reserve_s
        return min(reserve_s, tuning.MOST_RESERVED * candidate.replica.profile.stats.allowance_s)

    def _squeezable(self, ticket: Ticket, candidates: list[Candidate], now: float) -> list[Candidate]:
        """Returns the replicas on which the request may start although streams would fall off pace.

        An urgent turn may do so anywhere. A key under its share may where one request of another key fills the replica.
        """
        if self._is_urgent(ticket, now):
            return candidates
        if ticket.terms.lane is Lane.STANDARD and self._shares.is_under_share(caller := ticket.demand.caller):
            return [each for each in candidates if each.replica.is_monopolized(caller)]
        return []

    def _try_slice(self, ticket: Ticket, candidates: list[Candidate], now: float) -> Candidate | None:
        assert ticket.slicing
        ranked = routing.ranked(self._fleet.profile, ticket, candidates, now, needs_room=False)
        if self.batches.is_present:  # on a replica that is packed with live streams, the slices would crawl
            ranked = iter(sorted(ranked, key=lambda each: (-each[1].cached_blocks, each[0].replica.live)))
        for candidate, flight in ranked:
            replica = candidate.replica
            if replica.lines.tickets:
                self.batches.make_room(replica, ticket, now)
                if replica.is_vacant and replica.progress.backlog_s(now) and not replica.progress.is_slicing:
                    return None  # it is about to be free
            if slices.can_begin(replica, flight, self._is_urgent(ticket, now), now):
                self._begin(ticket, replica, flight, now)
                ticket.slicing.begin(replica, flight, now)
                self._slices[replica] = ticket
                candidate.note_change(now)
                ticket.confine([replica])
                ticket.move(Stage.SLICING, replica, flight)
                return candidate
        return None

    def _cut_slice(self, ticket: Ticket, now: float) -> None:
        assert ticket.slicing and ticket.flight
        ticket.slicing.cut(ticket.flight, now)
        self.leave_slice(ticket)

    def _begin(self, ticket: Ticket, replica: ReplicaState, flight: Flight, now: float) -> None:
        if replica.lines.tickets and not (ticket.demand.is_batch or flight.is_probe):
            self.batches.give_way(replica, flight, now)
        if ticket.turn:
            self._conversations.settle(ticket.turn, replica, flight.tokens, flight.cached)
        if not (ticket.work_s or flight.is_probe):
            output_tokens = flight.streams * replica.profile.mean_length(ticket.demand, flight.is_held)
            self.charge(ticket, replica.profile.work_s(ticket.tokens, flight.prefill_s, output_tokens), now)

    def _open_to(self, ticket: Ticket, candidates: list[Candidate], now: float) -> list[Candidate]:
        """Returns the candidates that can run the request and have not failed it. A usable home shuts out the rest."""
        demand = ticket.demand
        if not (ticket.homes or demand.avoided):
            return self._with_slot(ticket, candidates, now)
        usable = self._with_slot(ticket, self._fleet.usable(now, demand.avoided, demand.adapter), now)
        candidates = usable if demand.avoided else self._with_slot(ticket, candidates, now)
        if not any(each.replica in ticket.homes for each in usable):
            return candidates
        return [each for each in candidates if each.replica in ticket.homes]

    def _with_slot(self, ticket: Ticket, candidates: list[Candidate], now: float) -> list[Candidate]:
        """Returns the candidates that have the request's adapter, and a slot for it."""
        if not (adapter := ticket.demand.adapter):
            return candidates
        free = [each for each in candidates if each.replica.adapters.can_run(adapter)]
        if ticket.terms.lane is Lane.TURNS:
            return free
        free = [each for each in free if not each.replica.adapters.is_draining(adapter, now)]
        if not any(each.replica.adapters.is_running(adapter) for each in free):
            return free
        return [it for it in free if it.replica.adapters.is_running(adapter) or not it.replica.adapters.is_crowded]

    def _ask_for_slot(self, adapter: str, now: float) -> None:
        """Notes that no replica has a slot for the adapter. The first replica frees one if that shortage lasts."""
        serving = [each.replica.adapters for each in self._fleet.usable(now, adapter=adapter)]
        if serving and not any(each.can_run(adapter) for each in serving):
            serving[0].note_shortage(now)

    def _goes_ahead(self, ticket: Ticket, now: float) -> bool:
        """Returns whether a later turn goes before newcomers, by its priority or by its key's fair share."""
        return (
            ticket.demand.is_owed or bool(ticket.turn and ticket.turn.has_priority) or self.standard.is_due(ticket, now)
        )

    def _open_to_newcomers(self, now: float) -> list[Candidate]:
        """Returns the usable replicas, except those that a later turn or a flex request is waiting for."""
        candidates, for_flex = self._fleet.usable(now), self.flex.claimed
        if not (self.turns or for_flex):
            return candidates
        claimed = {
            home
            for ticket in self.turns
            if ticket.turn and (home := ticket.turn.conversation.home) and home.adapters.can_run(ticket.demand.adapter)
            if (not ticket.slicing or slices.is_pressed(ticket, now)) and self._goes_ahead(ticket, now)
        }
        return [each for each in candidates if each is not for_flex and each.replica not in claimed]

    def _is_urgent(self, ticket: Ticket, now: float) -> bool:
        """Returns whether the request is a later turn whose first token now matters more than other streams' pace."""
        turn, terms, demand = ticket.turn, ticket.terms, ticket.demand
        if terms.lane is not Lane.TURNS or demand.streams > 1:
            return False
        if not (demand.is_continuation or (turn and turn.has_priority)) and self._shares.must_yield(demand.caller):
            return False
        if terms.is_long:
            return slices.is_pressed(ticket, now)
        return (turn is not None and turn.link is Link.EXTENSION) or now + tuning.TICK_S >= terms.last_call_at
