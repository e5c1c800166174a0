"""The admission controller of one model: it places each request on a replica, queues it, or refuses it.

This is where an overload 429 is decided. `submit` places a request if `Feasibility.reject_reason` allows it on some
replica, and queues it otherwise. `tick` retries the queued requests and calls `_refuse` on those whose wait has run
out. `Model.refusal` (router/models.py) then words the error. A key's own quota is checked earlier, in router/tenants.

Whoever submits a ticket must call `end` on it exactly once, whatever happens to the ticket or its replica.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from router.admission import probes
from router.admission.fair_share import FairShares
from router.admission.feasibility import Feasibility
from router.admission.learning import Learning
from router.admission.probes import Probe, ProbeScheduler
from router.admission.queues.flex import FlexQueue
from router.admission.queues.retry_after import RetrySlots
from router.admission.queues.standard import StandardQueue
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate, Routing
from router.admission.ticket import Caller, Demand, Result, Stage, Ticket
from router.protocol import ReplicaSpec, Sla

TTFT_SHARE = 0.94  # the share of the TTFT target that admission uses; the rest is for delivery to the client
TICK_S = 0.04
REST_S = 0.1  # the time between ticks that do any work, while no request is waiting
FIT_S = 0.25  # the time between refits of the cost model
SUSPECT_S = 2.0
MAX_UNMETERED = 128  # the most unmetered requests open on one replica


class Admission:
    def __init__(self, learned: bytes | None = None) -> None:
        self.learning = learning = Learning(learned)
        self.feasibility = Feasibility(learning.costs, learning.stats)
        self.prober = ProbeScheduler(learning.costs, self.feasibility)
        self._shares = shares = FairShares()
        self._routing = Routing(learning.costs, learning.stats, self.feasibility, shares)
        self.standard = StandardQueue(self._routing, self.feasibility, shares)
        self.flex = FlexQueue(self._routing, self.feasibility, shares)
        self.candidates: dict[str, Candidate] = {}  # by replica id
        self._routable: list[Candidate] = []
        self._retries: defaultdict[Caller | None, RetrySlots] = defaultdict(RetrySlots)
        self._open_tickets = 0
        self._rest_until = self._fit_at = self._suspect_until = -math.inf

    @property
    def has_replica(self) -> bool:
        return bool(self._routable)

    @property
    def waiting(self) -> int:
        return len(self.standard.waiting) + len(self.flex.waiting)

    def configure(self, sla: Sla, replicas: Sequence[ReplicaSpec], context_length: int | None = None) -> None:
        """Applies a new SLA and replica list. A removed replica's state and prefix index are dropped."""
        self.feasibility.sla, self.feasibility.context_length = sla, context_length or math.inf
        for spec in replicas:
            if spec.id not in self.candidates:
                replica = ReplicaState(spec, self.learning.costs, self.learning.stats)
                self.candidates[spec.id] = Candidate(replica, replica.prefixes.blocks)
                if spec.calibrate:
                    self.prober.calibrations[replica] = list(probes.CALIBRATION)
            self.candidates[spec.id].routable = spec.routable
        for gone in self.candidates.keys() - {spec.id for spec in replicas}:
            self.prober.forget(self.candidates.pop(gone).replica)
        self._list_routable()

    def submit(self, demand: Demand, now: float, arrived_at: float | None = None) -> Ticket:
        """Places or queues a request, or refuses it as too long, and returns its ticket. The model must have a replica.

        If the ticket is left waiting, its `on_decision` is called once it is placed or refused.
        """
        sla, routing, candidates = self.feasibility.sla, self._routing, self.unsuspected(now) or self._routable
        ticket = self._ticket(demand, now if arrived_at is None else arrived_at)
        matches = routing.matches(ticket, candidates)
        if not sla.enforce:
            routing.place(ticket, candidates, matches, now)
            return ticket

        ticket.least_prefill_s = routing.prefill_s(ticket, blocks := max(matches))
        needed_s = self.feasibility.idle_ttft_s(ticket.least_prefill_s)
        is_long = not demand.flex and self.feasibility.is_long(ticket.tokens - routing.cached(ticket, blocks), needed_s)
        if blocks and (tiers := candidates[matches.index(blocks)].replica.tiers) and (load_s := tiers.load_s(ticket)):
            needed_s += load_s
            ticket.flex |= needed_s > TTFT_SHARE * sla.ttft_s
        if is_long and sla.refuse_long_prompts and self.learning.costs.trusted:
            ticket.stage = Stage.TOO_LONG
            self.prober.limit_check_wanted = True
        elif is_long or ticket.flex:
            ticket.flex, ticket.give_up_at = True, ticket.arrived_at + sla.flex_wait_s
            self.flex.pass_time(now, len(self._routable))
            self.flex.waiting.add(ticket)
            self.flex.serve(self._available(now), now)
        else:
            # A retry gets a new deadline, because a late answer is better than a 429 for the pool's own failure.
            ticket.counted_from = now if demand.is_retry else ticket.arrived_at
            # The deadline always leaves time for an idle replica, even after a wait for another model.
            ticket.start_by = max(ticket.counted_from + TTFT_SHARE * sla.ttft_s, now + needed_s)
            ticket.give_up_at = ticket.start_by - max(needed_s, self.learning.stats.quickest_s)
            if demand.can_fall_back:
                ticket.give_up_at = (now + ticket.give_up_at) / 2
            self.flex.standard_at = now
            if self.flex.held and not self.flex.can_use_held(ticket):
                matches = routing.matches(ticket, candidates := self._available(now))
            self.standard.submit(ticket, candidates, matches, now)
        return ticket

    def submit_unmetered(self, demand: Demand, now: float) -> Ticket:
        """Places or refuses, at once, a request that takes no GPU time, such as a token count."""
        self._open_tickets += 1
        ticket = Ticket(demand, now, tokens=0, flex=False, is_unmetered=True, stage=Stage.REFUSED, sent_at=now)
        replica = min(
            (candidate.replica for candidate in self.unsuspected(now) or self._routable),
            key=lambda replica: len(replica.unmetered),
        )
        own = sum(other.demand.caller == demand.caller for other in replica.unmetered)
        if own < MAX_UNMETERED - len(replica.unmetered):  # one caller must never hold all of a replica's places
            ticket.replica, ticket.stage = replica, Stage.DECODING
            replica.unmetered.add(ticket)
        return ticket

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        """Records a request's first token. `chunks` returns how many chunks its stream has delivered so far."""
        replica, sla = ticket.replica, self.feasibility.sla
        assert replica
        queued = replica.progress.has_queued(ticket, sla.ttft_s, now)
        ticket.chunks = chunks
        replica.first_token(ticket, now)
        replica.slots.note_start(replica.batch.streams, queued)
        if not queued:
            self.learning.from_first_token(ticket, now - ticket.sent_at, sla)
        self._changed(replica, now)

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        """Releases all that the ticket holds and learns from it. `result` is None unless the engine completed it."""
        if not (ticket.flex or ticket.is_unmetered):
            self.flex.note_standard(ticket.stage is Stage.REFUSED, now)
        if ticket.stage is Stage.WAITING:
            self._dequeue(ticket)
        elif ticket.is_unmetered and ticket.replica:
            ticket.replica.unmetered.remove(ticket)
        elif replica := ticket.replica:
            replica.release(ticket, now, completed=result is not None)
            if self._shares.is_shared:
                steps = replica.batch.steps - ticket.first_step if ticket.stage is Stage.DECODING else 0
                output_tokens = result.completion_tokens if result else steps * ticket.demand.streams
                self._routing.charge(ticket, ticket.prefill_s, output_tokens, now)
            if result:
                alone = replica.solo is ticket and self.feasibility.is_healthy(replica)
                self.learning.from_result(ticket, result, self.feasibility.sla, alone, now)
            elif ticket.probe is probes.RECHECK:  # the probe failed, so only real requests can test this replica
                replica.meter.forget()
            self._changed(replica, now)
        ticket.stage, ticket.chunks, ticket.on_decision, ticket.replica = Stage.ENDED, None, None, None
        self._open_tickets -= 1

    def tick(self, now: float) -> list[tuple[ReplicaState, Probe]]:
        """Places or refuses waiting requests, and returns the probes that are due.

        Call this every TICK_S, and start each returned probe at once with `start_probe`.
        """
        calibrating = len(self.prober.calibrations)
        if now < self._rest_until and not (self.waiting or calibrating):
            return []
        self._rest_until = now + (REST_S if self._open_tickets else FIT_S)
        self._observe(now, eager=bool(calibrating) or not self.learning.costs.trusted)
        self.flex.pass_time(now, len(self._routable))
        for candidate in self.candidates.values():
            if self.waiting:
                self._routing.refresh(candidate, now)
            else:
                candidate.note_change(now)
        self._serve(now)
        self.flex.hold_replica(self._routable, now)
        for ticket in self.standard.expired(now) + self.flex.expired(now):
            self._refuse(ticket, now)

        due = list(
            self.prober.due([candidate.replica for candidate in self.candidates.values() if candidate.routable], now)
        )
        if len(self.prober.calibrations) < calibrating:
            self._list_routable()
        return due

    def start_probe(self, replica: ReplicaState, probe: Probe, demand: Demand, now: float) -> Ticket:
        """Returns the ticket of a new probe. Its `on_decision` is called if the probe is no longer needed."""
        ticket = self._ticket(demand, now)
        self.prober.adopt(ticket, replica, probe)
        self._routing.assign(ticket, self.candidates[replica.name], 0, self._routing.prefill_s(ticket, 0), now)
        return ticket

    def refuse_all(self, now: float) -> None:
        for ticket in [*self.standard.waiting, *self.flex.waiting]:
            self._refuse(ticket, now)

    def unsuspected(self, now: float) -> list[Candidate]:
        """Returns the routable replicas that have not just failed a request."""
        if now >= self._suspect_until:
            return self._routable
        return [candidate for candidate in self._routable if candidate.suspect_until <= now]

    def suspect(self, name: str, now: float) -> None:
        """Avoids a replica that failed a request for SUSPECT_S, which gives the control plane time to check it."""
        if candidate := self.candidates.get(name):
            candidate.suspect_until = self._suspect_until = now + SUSPECT_S

    def _ticket(self, demand: Demand, arrived_at: float) -> Ticket:
        self._open_tickets += 1
        tokens = self.learning.tokens.estimate(demand.text, demand.caller)
        most = self.feasibility.context_length * demand.text.inputs
        ticket = Ticket(demand, arrived_at, min(tokens, most), demand.flex)
        self._routing.expect_length(ticket)
        # The engine will reject so long a prompt at once, so no other request should wait for its prefill. Skip this
        # for keyed callers, who could pad a prompt to bypass admission.
        if tokens > 2 * most and not (demand.truncates or demand.caller):
            ticket.tokens, ticket.exclude_from_timing, demand.blocks = 1, True, ()
        return ticket

    def _observe(self, now: float, eager: bool) -> None:
        """Updates each replica's progress and refits the cost model. `eager` refits at once, as little is known yet."""
        replicas = [candidate.replica for candidate in self.candidates.values()]
        for replica in replicas:
            replica.tick(now, eager)
            self.prober.stop_spare_sentinel(replica)
        if replicas and (eager or now >= self._fit_at):
            self._fit_at = now + FIT_S
            self.learning.fit()
            for replica in replicas:
                replica.meter.update()
                if replica.solo:
                    self.learning.from_running(replica.solo, self.feasibility.sla, now)
            ranked = sorted(
                [candidate.replica for candidate in self._routable] or replicas,
                key=lambda replica: replica.meter.slowdown,
            )
            self.feasibility.fastest, self.feasibility.best_slowdown = ranked[0], ranked[0].meter.slowdown
            for replica in replicas:
                replica.meter.typical_slowdown = ranked[(len(ranked) - 1) // 2].meter.slowdown

    def _available(self, now: float) -> list[Candidate]:
        """Returns the replicas that may take a request, except one that is being drained for a flex request."""
        return [candidate for candidate in self.unsuspected(now) or self._routable if candidate is not self.flex.held]

    def _changed(self, replica: ReplicaState, now: float) -> None:
        if (candidate := self.candidates.get(replica.name)) and candidate.replica is replica:
            candidate.note_change(now)
            if not replica.in_flight:  # a busy replica has enough work to last until the next tick
                self._serve(now)

    def _serve(self, now: float) -> None:
        for tier in (self.standard, self.flex):
            if tier.waiting:
                tier.serve(self._available(now), now)

    def _dequeue(self, ticket: Ticket) -> None:
        if ticket.flex:
            self.flex.remove(ticket)
        else:
            self.standard.waiting.remove(ticket)

    def _refuse(self, ticket: Ticket, now: float) -> None:
        """Refuses a waiting request and sets its Retry-After. The client gets a 429, or a 503 with no replica left."""
        self._dequeue(ticket)
        ticket.reject_reason = self._explain_refusal(ticket, now)
        ticket.work_s = work_s = self.feasibility.work_s(ticket, ticket.least_prefill_s)
        self._shares.note_refusal(ticket.demand.caller, work_s, now)
        ticket.stage = Stage.REFUSED
        ticket.retry_after_s = self._retries[ticket.demand.caller].book(work_s / max(len(self._routable), 1), now)
        ticket.notify()

    def _explain_refusal(self, ticket: Ticket, now: float) -> str:
        """Returns the operator's explanation of a refusal.

        The expired wait is only a symptom, so this checks the least busy replica as if the request had just arrived.
        """
        if not self._routable:
            return ""
        which = f"The least busy of {len(self._routable)} replicas" if len(self._routable) > 1 else "The only replica"
        replica = min(self._routable, key=lambda candidate: candidate.load_s).replica
        as_new = replace(ticket, start_by=ticket.start_by + now - ticket.counted_from)
        cached = self._routing.cached(ticket, replica.prefixes.match(ticket.demand.blocks))
        if reject_reason := self.feasibility.reject_reason(replica, as_new, cached, now):
            return f"{which} ran {replica.in_flight} requests, and {reject_reason}."
        if ticket.flex:
            return "Flex had had its share of the time, or older flex requests came first."
        return "Room came too late, or went to older requests, or to keys that had had less than their share."

    def _list_routable(self) -> None:
        calibrating = self.prober.calibrations
        self._routable = [
            candidate
            for candidate in self.candidates.values()
            if candidate.routable and candidate.replica not in calibrating
        ]
        self.feasibility.reserved = self._routable[0].replica if len(self._routable) > 1 else None
