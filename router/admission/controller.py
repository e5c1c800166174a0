"""The one authority over a model's replicas: a request is placed, or waits, or is refused.

Whoever submits a ticket ends it, once, whatever has become of it or of its replica.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from router.admission.estimate import probes
from router.admission.estimate.learning import Learning
from router.admission.estimate.probes import Probe, Prober
from router.admission.feasibility import Guard
from router.admission.queues.fair_share import Shares
from router.admission.queues.flex import Flex
from router.admission.queues.retry_after import RetrySlots
from router.admission.queues.standard import Standard
from router.admission.replica.state import Replica
from router.admission.routing import Offer, Placement
from router.admission.ticket import Caller, Demand, Result, Stage, Ticket
from router.protocol import ReplicaSpec, Sla

AIM = 0.94  # of the TTFT target; the rest is for the trip to the client
TICK_S = 0.04
REST_S = 0.1  # between the ticks that do anything, while no request waits
FIT_S = 0.25
SUSPECT_S = 2.0
MAX_ERRANDS = 128  # on a replica


class Admission:
    def __init__(self, learned: bytes | None = None) -> None:
        self.learning = learning = Learning(learned)
        self.guard = Guard(learning.costs, learning.habits)
        self.prober = Prober(learning.costs, self.guard)
        self._shares = shares = Shares()
        self._placement = Placement(learning.costs, learning.habits, self.guard, shares)
        self.standard = Standard(self._placement, self.guard, shares)
        self.flex = Flex(self._placement, self.guard, shares)
        self.offers: dict[str, Offer] = {}  # by replica id
        self._routable: list[Offer] = []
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
        """A replica that has gone takes its account and its prefixes with it."""
        self.guard.sla, self.guard.context_length = sla, context_length or math.inf
        for spec in replicas:
            if spec.id not in self.offers:
                replica = Replica(spec, self.learning.costs, self.learning.habits)
                self.offers[spec.id] = Offer(replica, replica.prefixes.blocks)
                if spec.calibrate:
                    self.prober.calibrations[replica] = list(probes.CALIBRATION)
            self.offers[spec.id].routable = spec.routable
        for gone in self.offers.keys() - {spec.id for spec in replicas}:
            self.prober.forget(self.offers.pop(gone).replica)
        self._list_routable()

    def submit(self, demand: Demand, now: float, arrived_at: float | None = None) -> Ticket:
        """There must be a replica. If the ticket is left waiting, its `on_decision` is called later."""
        sla, placement, offers = self.guard.sla, self._placement, self.trusted(now) or self._routable
        ticket = self._ticket(demand, now if arrived_at is None else arrived_at)
        matches = placement.matches(ticket, offers)
        if not sla.enforce:
            placement.place(ticket, offers, matches, now)
            return ticket

        ticket.least_prefill_s = placement.prefill_s(ticket, blocks := max(matches))
        needed_s = self.guard.idle_ttft_s(ticket.least_prefill_s)
        is_long = not demand.flex and self.guard.is_long(ticket.tokens - placement.cached(ticket, blocks), needed_s)
        if blocks and (tiers := offers[matches.index(blocks)].replica.tiers) and (load_s := tiers.load_s(ticket)):
            needed_s += load_s
            ticket.flex |= needed_s > AIM * sla.ttft_s
        if is_long and sla.refuse_long_prompts and self.learning.costs.trusted:
            ticket.stage = Stage.TOO_LONG
            self.prober.doubts_limit = True
        elif is_long or ticket.flex:
            ticket.flex, ticket.give_up_at = True, ticket.arrived_at + sla.flex_wait_s
            self.flex.pass_time(now, len(self._routable))
            self.flex.waiting.add(ticket)
            self.flex.serve(self._open(now), now)
        else:
            # Time that it has already lost, such as on a replica that failed, is not held against an idle one.
            ticket.start_by = max(ticket.arrived_at + AIM * sla.ttft_s, now + needed_s)
            ticket.give_up_at = ticket.start_by - max(needed_s, self.learning.habits.quickest_s)
            if demand.can_fall_back:
                ticket.give_up_at = (now + ticket.give_up_at) / 2
            self.flex.standard_at = now
            if self.flex.held and not self.flex.can_spare(ticket):
                matches = placement.matches(ticket, offers := self._open(now))
            self.standard.submit(ticket, offers, matches, now)
        return ticket

    def submit_errand(self, demand: Demand, now: float) -> Ticket:
        self._open_tickets += 1
        ticket = Ticket(demand, now, tokens=0, flex=False, is_errand=True, stage=Stage.REFUSED, sent_at=now)
        replica = min((offer.replica for offer in self.trusted(now) or self._routable), key=lambda it: len(it.errands))
        own = sum(each.demand.caller == demand.caller for each in replica.errands)
        if own < MAX_ERRANDS - len(replica.errands):  # so that one caller never has them all
            ticket.replica, ticket.stage = replica, Stage.DECODING
            replica.errands.add(ticket)
        return ticket

    def first_token(self, ticket: Ticket, chunks: Callable[[], int | None], now: float) -> None:
        replica, sla = ticket.replica, self.guard.sla
        assert replica
        queued = replica.progress.has_queued(ticket, sla.ttft_s, now)
        ticket.chunks = chunks
        replica.first_token(ticket, now)
        replica.slots.note_start(replica.batch.streams, queued)
        if not queued:
            self.learning.from_first_token(ticket, now - ticket.sent_at, sla)
        self._changed(replica, now)

    def end(self, ticket: Ticket, result: Result | None, now: float) -> None:
        """`result` is None unless the engine completed it."""
        if not (ticket.flex or ticket.is_errand):
            self.flex.note_standard(ticket.stage is Stage.REFUSED, now)
        if ticket.stage is Stage.WAITING:
            self._dequeue(ticket)
        elif ticket.is_errand and ticket.replica:
            ticket.replica.errands.remove(ticket)
        elif replica := ticket.replica:
            replica.release(ticket, now, completed=result is not None)
            if self._shares.is_shared:
                steps = replica.batch.steps - ticket.first_step if ticket.stage is Stage.DECODING else 0
                output_tokens = result.completion_tokens if result else steps * ticket.demand.streams
                self._placement.charge(ticket, ticket.prefill_s, output_tokens, now)
            if result:
                alone = replica.solo is ticket and self.guard.is_healthy(replica)
                self.learning.from_result(ticket, result, self.guard.sla, alone, now)
            elif ticket.probe is probes.RECHECK:  # it failed, so only real requests can check this replica
                replica.meter.forget()
            self._changed(replica, now)
        ticket.stage, ticket.chunks, ticket.on_decision, ticket.replica = Stage.ENDED, None, None, None
        self._open_tickets -= 1

    def tick(self, now: float) -> list[tuple[Replica, Probe]]:
        """Call it every TICK_S. Start each probe that it returns at once, with `start_probe`."""
        calibrating = len(self.prober.calibrations)
        if now < self._rest_until and not (self.waiting or calibrating):
            return []
        self._rest_until = now + (REST_S if self._open_tickets else FIT_S)
        self._observe(now, hurry=bool(calibrating) or not self.learning.costs.trusted)
        self.flex.pass_time(now, len(self._routable))
        for offer in self.offers.values():
            if self.waiting:
                self._placement.refresh(offer, now)
            else:
                offer.note_change(now)
        self._serve(now)
        self.flex.hold_back(self._routable, now)
        for ticket in self.standard.expired(now) + self.flex.expired(now):
            self._refuse(ticket, now)

        due = list(self.prober.due([offer.replica for offer in self.offers.values() if offer.routable], now))
        if len(self.prober.calibrations) < calibrating:
            self._list_routable()
        return due

    def start_probe(self, replica: Replica, probe: Probe, demand: Demand, now: float) -> Ticket:
        """The ticket's `on_decision` is called if it is no longer needed."""
        ticket = self._ticket(demand, now)
        self.prober.adopt(ticket, replica, probe)
        self._placement.assign(ticket, self.offers[replica.name], 0, self._placement.prefill_s(ticket, 0), now)
        return ticket

    def refuse_all(self, now: float) -> None:
        for ticket in [*self.standard.waiting, *self.flex.waiting]:
            self._refuse(ticket, now)

    def trusted(self, now: float) -> list[Offer]:
        if now >= self._suspect_until:
            return self._routable
        return [offer for offer in self._routable if offer.suspect_until <= now]

    def suspect(self, name: str, now: float) -> None:
        """Prefers the other replicas for a moment, which is time enough for the control plane to judge this one."""
        if offer := self.offers.get(name):
            offer.suspect_until = self._suspect_until = now + SUSPECT_S

    def _ticket(self, demand: Demand, arrived_at: float) -> Ticket:
        self._open_tickets += 1
        tokens = self.learning.tokens.estimate(demand.text, demand.caller)
        most = self.guard.context_length * demand.text.inputs
        ticket = Ticket(demand, arrived_at, min(tokens, most), demand.flex)
        self._placement.expect_length(ticket)
        # The engine will reject it, and nobody should wait for that. But a stranger's may only be padded to look so.
        if tokens > 2 * most and not (demand.truncates or demand.caller):
            ticket.tokens, ticket.own_delay, demand.blocks = 1, True, ()
        return ticket

    def _observe(self, now: float, hurry: bool) -> None:
        """`hurry`: little has been learned, so every timing is worth having at once."""
        replicas = [offer.replica for offer in self.offers.values()]
        for replica in replicas:
            replica.tick(now, hurry)
            self.prober.dismiss_witness(replica)
        if replicas and (hurry or now >= self._fit_at):
            self._fit_at = now + FIT_S
            self.learning.fit()
            for replica in replicas:
                replica.meter.update()
                if replica.solo:
                    self.learning.from_running(replica.solo, self.guard.sla, now)
            ranked = sorted([it.replica for it in self._routable] or replicas, key=lambda it: it.meter.slowness)
            self.guard.fastest, self.guard.best_slowness = ranked[0], ranked[0].meter.slowness
            for replica in replicas:
                replica.meter.typical_slowness = ranked[(len(ranked) - 1) // 2].meter.slowness

    def _open(self, now: float) -> list[Offer]:
        return [offer for offer in self.trusted(now) or self._routable if offer is not self.flex.held]

    def _changed(self, replica: Replica, now: float) -> None:
        if (offer := self.offers.get(replica.name)) and offer.replica is replica:
            offer.note_change(now)
            if not replica.in_flight:  # a busy one has work enough until the next tick
                self._serve(now)

    def _serve(self, now: float) -> None:
        for tier in (self.standard, self.flex):
            if tier.waiting:
                tier.serve(self._open(now), now)

    def _dequeue(self, ticket: Ticket) -> None:
        if ticket.flex:
            self.flex.remove(ticket)
        else:
            self.standard.waiting.remove(ticket)

    def _refuse(self, ticket: Ticket, now: float) -> None:
        self._dequeue(ticket)
        ticket.obstacle = self._obstacle(ticket, now)
        ticket.work_s = work_s = self.guard.work_s(ticket, ticket.least_prefill_s)
        self._shares.note_refusal(ticket.demand.caller, work_s, now)
        ticket.stage, ticket.retry_after_s = (
            Stage.REFUSED,
            self._retries[ticket.demand.caller].book(work_s / max(len(self._routable), 1), now),
        )
        ticket.announce()

    def _obstacle(self, ticket: Ticket, now: float) -> str:
        """Having waited too long is only the effect, so the guard is asked as if it came now."""
        if not self._routable:
            return ""
        which = f"The least busy of {len(self._routable)} replicas" if len(self._routable) > 1 else "The only replica"
        replica = min(self._routable, key=lambda offer: offer.load_s).replica
        afresh = replace(ticket, start_by=ticket.start_by + now - ticket.arrived_at)
        cached = self._placement.cached(ticket, replica.prefixes.match(ticket.demand.blocks))
        if obstacle := self.guard.obstacle(replica, afresh, cached, now):
            return f"{which} ran {replica.in_flight} requests, and {obstacle}."
        if ticket.flex:
            return "Flex had had its share of the time, or older flex requests came first."
        return "Room came too late, or went to older requests, or to keys that had had less than their share."

    def _list_routable(self) -> None:
        calibrating = self.prober.calibrations
        self._routable = [it for it in self.offers.values() if it.routable and it.replica not in calibrating]
        self.guard.kept = self._routable[0].replica if len(self._routable) > 1 else None
