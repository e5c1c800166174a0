"""The admission controller of one model: it takes each request from its arrival to its end.

`submit` finds the request's conversation, decides its terms, and hands it to the dispatcher, which starts it when the
rule allows. `tick` refuses the requests whose wait has run out. router/authority/models.py words the error.

Whoever submits a ticket must call `end` on it exactly once, whatever happens to the ticket or its replica.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from router.admission import learning, routing, rule, terms, tuning
from router.admission.conversations import budget
from router.admission.conversations.tracker import Conversations
from router.admission.dispatch import Dispatcher
from router.admission.fair_share import FairQueue, FairShares
from router.admission.fleet import Fleet
from router.admission.mover import Mover
from router.admission.probes import Probe, ProbeScheduler
from router.admission.profile import Profile
from router.admission.queues.preemption import PREEMPTED
from router.admission.queues.retry_after import SOONEST_S, RetrySlots
from router.admission.replica.state import ReplicaState
from router.admission.slices import Slicing
from router.admission.ticket import Demand, Lane, OnChange, Refusal, Result, Stage, Terms, Ticket
from router.protocol import ReplicaSpec, Sla

MAX_UNMETERED = 128  # the most unmetered requests open on one replica
MAX_FIRST_TURNS = 32  # the most waiting first turns for which a home is sought in one pass
# The engine might have rejected a refused request, so it counts as no more than this many answers, or this much work.
MAX_REFUSED_STREAMS, MAX_REFUSED_S = 8, 120.0

_NO_HOME = "This request was likely to begin a conversation, and the replicas' room was held for those that were live."
_NO_ROOM_LEFT = "Live traffic, or older lines, left no room for this line of a batch."


class Admission:
    def __init__(self, learned: Mapping[str, bytes] | None = None) -> None:
        self.fleet = Fleet(learned or {})
        self.prober = ProbeScheduler(self.fleet)
        self.mover = Mover(self.fleet)
        self.conversations = Conversations()
        self._shares = FairShares()
        self.dispatcher = Dispatcher(self.fleet, self._shares, self.conversations)
        self._budget = budget.Budget(self._shares)
        self._first_turns = FairQueue(self._shares)  # long first turns, which wait for room for their holds
        self._retries = RetrySlots()
        self._open_tickets = 0
        self._rest_until = self._homes_at = -math.inf

    @property
    def profile(self) -> Profile:
        return self.fleet.profile

    @property
    def waiting(self) -> int:
        return self.dispatcher.waiting + len(self._first_turns)

    def tickets(self) -> list[Ticket]:
        """Returns the live requests that are waiting. The lines of batches always wait, and are no sign of load."""
        return [*self.dispatcher.tickets(), *self._first_turns]

    def configure(self, sla: Sla, replicas: Sequence[ReplicaSpec], context_length: int | None = None) -> None:
        """Applies a new SLA and replica list. A removed replica's state and prefix index are dropped."""
        before = self.fleet.replicas
        self.fleet.configure(sla, replicas, context_length)
        staying = [candidate.replica for candidate in self.fleet.routable]
        for replica in before:
            if replica not in staying:
                self.conversations.rehome(replica, staying)
                self.dispatcher.flex.release(replica)

    def submit(
        self,
        demand: Demand,
        now: float,
        arrived_at: float | None = None,
        on_change: OnChange | None = None,
        is_shed: bool = False,
    ) -> Ticket:
        """Places, queues or refuses a request, and returns its ticket. A replica must serve its adapter or model.

        A shed request has waited too long for the router itself. It is refused, unless its terms let it wait longer.
        """
        demand = demand.with_adapter_hashes()
        profile, candidates = self.profile, self.fleet.usable(now, demand.avoided, demand.adapter)
        arrived_at, tokens = now if arrived_at is None else arrived_at, self._tokens(demand)
        self._open_tickets += 1
        if demand.is_batch:
            ticket = Ticket(demand, arrived_at, tokens, terms.of_line(profile, demand, tokens, now), on_change)
            if is_shed:
                ticket.refuse(Refusal("", SOONEST_S, is_shed=True))
            else:
                self.dispatcher.add(ticket, now)
            return ticket
        if not profile.sla.enforce:
            ticket = Ticket(demand, arrived_at, tokens, Terms(Lane.STANDARD, demand.flex), on_change)
            self.dispatcher.start_anyway(ticket, candidates, now)
            return ticket

        is_overdrawn = len(demand.history) > 1 and self._budget.is_overdrawn(demand.caller, candidates, now)
        turn = self.conversations.begin_turn(demand, tokens, is_overdrawn, now)
        matches = routing.matches(demand, candidates)
        own, homes = terms.decide(profile, demand, tokens, turn, candidates, matches, arrived_at, now), None
        if is_shed and (own.lane is Lane.STANDARD or (own.lane is Lane.FLEX and now >= own.give_up_at)):
            ticket = Ticket(demand, arrived_at, tokens, own, on_change, turn)
            ticket.refuse(Refusal("", SOONEST_S, is_shed=True))
            return ticket
        if turn and turn.number == 1 and turn.is_likely_followed:
            replicas = [each.replica for each in candidates]
            homes = self._budget.homes(turn.conversation.outlook, replicas, now, is_arrival=True)
            if homes and not own.is_long:  # the prefix may be cached only on replicas that have no room
                roomy = [each for each in candidates if each.replica in homes]
                there = terms.decide(
                    profile, demand, tokens, turn, roomy, routing.matches(demand, roomy), arrived_at, now
                )
                own = replace(there, flex=own.flex)
        is_sliced = own.is_long and demand.blocks and all(each.replica.capacity.step_tokens for each in candidates)
        ticket = Ticket(demand, arrived_at, tokens, own, on_change, turn, Slicing() if is_sliced else None)

        is_too_long = own.flex and own.is_long and not (demand.flex or demand.is_owed)
        if is_too_long and profile.sla.refuse_long_prompts and profile.costs.trusted:
            ticket.move(Stage.TOO_LONG)
            self.prober.want_limit_check()
        elif homes != [] or demand.is_owed:
            ticket.note_matches((candidates, matches))
            self._dispatch(ticket, homes, now)
            ticket.note_matches(None)
        elif own.lane is Lane.FLEX:
            self._first_turns.add(ticket)
        else:
            self._refuse(ticket, now, has_no_home=True)
        return ticket

    def submit_unmetered(self, demand: Demand, now: float) -> Ticket:
        """Places or refuses, at once, a request that takes no GPU time, such as a token count."""
        self._open_tickets += 1
        ticket = Ticket(demand, now, 0, Terms(Lane.NONE))
        usable = self.fleet.usable(now, demand.avoided, demand.adapter)
        replica = min((each.replica for each in usable), key=lambda replica: len(replica.unmetered))
        own = sum(other.demand.caller == demand.caller for other in replica.unmetered)
        if own < MAX_UNMETERED - len(replica.unmetered):  # one caller must never hold all of a replica's places
            replica.unmetered.add(ticket)
            ticket.move(Stage.PLACED, replica)
        else:
            ticket.move(Stage.REFUSED)
        return ticket

    def adopt(
        self,
        demand: Demand,
        replica_name: str,
        flex: bool,
        due_at: float,
        now: float,
        on_change: OnChange | None = None,
    ) -> Ticket:
        """Returns the ticket of a request that an earlier authority placed, and that is still running.

        `on_change` hears only of later changes, such as the preemption of a batch's line.
        """
        self._open_tickets += 1
        candidate, tokens = self.fleet.candidates[replica_name], self._tokens(demand)
        demand = demand.with_adapter_hashes()
        turn = self.conversations.begin_turn(demand, tokens, False, now)
        lane = Lane.BATCH if demand.is_batch else Lane.FLEX if flex else Lane.STANDARD
        ticket = Ticket(demand, now, tokens, Terms(lane, flex or demand.is_batch), turn=turn)
        flight = replace(candidate.replica.plan(ticket, 0, now), prefill_s=max(due_at - now, 0), is_delayed=True)
        self.dispatcher.start(ticket, candidate, flight, now)
        ticket.listen(on_change)
        return ticket

    def adopt_unmetered(self, demand: Demand, replica_name: str, now: float) -> Ticket:
        self._open_tickets += 1
        ticket, replica = Ticket(demand, now, 0, Terms(Lane.NONE)), self.fleet.candidates[replica_name].replica
        replica.unmetered.add(ticket)
        ticket.move(Stage.PLACED, replica)
        return ticket

    def start_probe(
        self, replica: ReplicaState, probe: Probe, demand: Demand, now: float, on_dismissal: Callable[[], object]
    ) -> Ticket:
        """Returns the ticket of a new probe. `on_dismissal` is called if the probe is no longer needed."""
        self._open_tickets += 1
        ticket = Ticket(demand, now, replica.profile.tokens.estimate(demand.text), Terms(Lane.NONE, flex=True))
        flight = self.prober.adopt(replica.plan(ticket, 0, now), replica, probe, on_dismissal)
        self.dispatcher.start(ticket, self.fleet.candidates[replica.name], flight, now)
        return ticket

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        """Records a request's first token. `chunks` returns how many chunks its stream has delivered so far."""
        replica, flight = ticket.replica, ticket.flight
        if ticket.stage is Stage.REFUSED:  # the line was preempted while this message was on its way
            return
        assert replica and flight
        queued = replica.progress.has_queued(flight, now)
        replica.first_token(flight, chunks, now)
        replica.slots.note_start(replica.decoding.streams, queued, is_fresh=True)
        if not queued:
            learning.from_first_token(replica, flight, now - flight.sent_at)
        self._changed(replica, now)

    def finish_slice(self, ticket: Ticket, result: Result | None, now: float) -> None:
        """Records that the engine has answered the ticket's slice. `result` is None if the answer was an error."""
        replica, flight, slicing = ticket.replica, ticket.flight, ticket.slicing
        assert replica and flight and slicing
        slicing.finish(flight, result, now)
        if result:
            learning.from_last_slice(replica, flight, result, now - flight.sent_at)
        self.dispatcher.leave_slice(ticket)
        self.dispatcher.serve(now)

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        """Releases all that the ticket holds and learns from it. `result` is None unless the engine completed it."""
        if ticket.stage is not Stage.PLACED:
            self._dequeue(ticket, now)
        replica, flight, output_tokens = ticket.replica, ticket.flight, None
        prefill_s = ticket.slicing.spent_s if ticket.slicing else 0
        if replica and flight:
            if result or flight.is_decoding:
                output_tokens = result.completion_tokens if result else replica.generated(flight)
            prefill_s += min(flight.prefill_s, now - flight.sent_at) if output_tokens is None else flight.prefill_s
            replica.release(flight, now, completed=result is not None)
            self.prober.note_end(replica, flight, completed=result is not None)
            if result:
                learning.from_result(replica, flight, result, now)
            if replica.solo is flight:  # the flight refers to its attempt, which refers to the replica
                replica.solo = None
        elif replica:
            replica.unmetered.remove(ticket)
        is_settled = ticket.stage is Stage.REFUSED and ticket.refusal is not PREEMPTED
        if ticket.work_s and not is_settled:  # only the work that was done stays charged
            self.dispatcher.charge(ticket, self.profile.work_s(ticket.tokens, prefill_s, output_tokens or 0), now)
        if ticket.turn:
            self.conversations.end_turn(ticket.turn, ticket.demand, output_tokens, now)
        ticket.end()
        self._open_tickets -= 1
        if replica and flight:
            self._changed(replica, now)

    def tick(self, now: float) -> list[tuple[ReplicaState, Probe]]:
        """Places or refuses waiting requests, and returns the probes that are due.

        Call this every TICK_S, and start each returned probe at once with `start_probe`.
        """
        is_busy = self.dispatcher.waiting or self.dispatcher.batches.waiting or self.fleet.calibrating
        if now < self._rest_until and not is_busy:
            return []
        self._rest_until = now + (tuning.REST_S if self._open_tickets else tuning.FIT_S)
        self.fleet.observe(now)
        if now >= self._homes_at:
            self._homes_at = now + tuning.FORECAST_S
            self.conversations.forget_old(now)
            self._find_homes(now)
            self._refuse_unloaded(now)
        for ticket in self.dispatcher.tick(now):
            self._refuse(ticket, now)
        return list(self.prober.due(now, bool(self.dispatcher.waiting)))

    def refuse_all(self, now: float) -> None:
        for ticket in [*self.tickets(), *self.dispatcher.batches.waiting]:
            self._refuse(ticket, now)

    def _tokens(self, demand: Demand) -> float:
        tokens = self.profile.tokens.estimate(demand.text, demand.caller)
        most = self.profile.context_length * demand.text.inputs
        # The engine will reject so long a prompt at once, so no other request should wait for its prefill. Skip this
        # for keyed callers, who could pad a prompt to bypass admission.
        return 1 if tokens > 2 * most and not (demand.truncates or demand.caller) else min(tokens, most)

    def _dispatch(self, ticket: Ticket, homes: list[ReplicaState] | None, now: float) -> None:
        """Hands a request to the dispatcher. A new conversation first gets its hold on one of `homes`."""
        if ticket.turn and homes:
            outlook = ticket.turn.conversation.outlook
            home, cached = budget.best_home(outlook, ticket.demand, self.dispatcher.batches.packed(homes, outlook))
            self.conversations.settle(ticket.turn, home, ticket.tokens, cached)
            ticket.confine([home] if ticket.terms.is_long else homes)
        self.dispatcher.add(ticket, now)

    def _find_homes(self, now: float) -> None:
        replicas = [each.replica for each in self.fleet.usable(now)]
        waiting = self._first_turns
        for index, ticket in enumerate([ticket for caller in waiting.callers() for ticket in waiting.of(caller)]):
            assert ticket.turn
            outlook = ticket.turn.conversation.outlook
            if now >= ticket.terms.give_up_at:
                self._refuse(ticket, now, has_no_home=True)
            elif index < MAX_FIRST_TURNS and (homes := self._budget.homes(outlook, replicas, now, is_arrival=False)):
                waiting.remove(ticket)
                self._dispatch(ticket, homes, now)

    def _refuse_unloaded(self, now: float) -> None:
        """Refuses the requests whose adapter has left the replicas, since no room would help them."""
        for ticket in [*self.tickets(), *self.dispatcher.batches.waiting] if self.fleet.routable else ():
            if not self.fleet.serving(ticket.demand.adapter):
                self._refuse(ticket, now)

    def _changed(self, replica: ReplicaState, now: float) -> None:
        if (candidate := self.fleet.candidates.get(replica.name)) and candidate.replica is replica:
            self.fleet.changed[candidate] = None
            if not replica.in_flight and self.dispatcher.waiting:  # a busy replica has work until the next tick
                self.dispatcher.serve(now)
            if self.dispatcher.batches.waiting:
                self.dispatcher.serve_lines(now, candidate)

    def _dequeue(self, ticket: Ticket, now: float) -> None:
        if ticket in self._first_turns:
            self._first_turns.remove(ticket)
        self.dispatcher.remove(ticket, now)

    def _refuse(self, ticket: Ticket, now: float, has_no_home: bool = False) -> None:
        """Refuses a request and sets its Retry-After. The client gets a 429, or a 503 with no replica left."""
        self._dequeue(ticket, now)
        if ticket.demand.is_batch:
            return ticket.refuse(Refusal(_NO_ROOM_LEFT, SOONEST_S))
        if ticket.work_s:  # its slices had begun
            self.dispatcher.charge(ticket, ticket.slicing.spent_s if ticket.slicing else 0, now)
        demand, profile = ticket.demand, self.profile
        output_tokens = min(demand.streams, MAX_REFUSED_STREAMS) * profile.mean_length(demand, ticket.is_held)
        ticket.reckon(
            work_s := min(profile.work_s(ticket.tokens, ticket.terms.prefill_s, output_tokens), MAX_REFUSED_S)
        )
        self._shares.note_refusal(demand.caller, work_s, now, keeps_place=not has_no_home)
        # Room for a conversation comes only when another ends, so an early retry would be wasted.
        soonest_s = (
            ticket.turn.conversation.outlook.habit.hold_s * tuning.NO_HOME_RETRY if has_no_home and ticket.turn else 0
        )
        retry_after_s = self._retries.book(demand.caller, work_s / max(len(self.fleet.routable), 1), soonest_s, now)
        ticket.refuse(Refusal(_NO_HOME if has_no_home else self._explain(ticket, now), retry_after_s, has_no_home))

    def _explain(self, ticket: Ticket, now: float) -> str:
        """Returns the operator's explanation of a refusal.

        The expired wait is only a symptom, so this checks the least busy replica as if the request had just arrived.
        """
        if not (routable := self.fleet.serving(ticket.demand.adapter)):
            return ""
        which = f"The least busy of {len(routable)} replicas" if len(routable) > 1 else "The only replica"
        replica = min(routable, key=lambda candidate: candidate.load_s).replica
        flight = replica.plan(ticket, replica.prefixes.match(ticket.demand.blocks), now)
        as_new = replace(flight, start_by=flight.start_by + now - ticket.terms.counted_from)
        if obstacle := rule.obstacle(replica, as_new, 0, now):
            return f"{which} ran {replica.in_flight} requests, and {obstacle}."
        if replica.adapters.is_draining(ticket.demand.adapter, now):
            return "Its adapter was giving up its slot, because other adapters had found none."
        if ticket.flex:
            return "Flex had had its share of the time, or older flex requests came first."
        if (claimed := self.dispatcher.flex.claimed) and claimed.replica is replica:
            return f"{which} took no new requests, so that a flex request that had waited for room could start."
        return "Room came too late, or went to older requests, or to keys that had had less than their share."
