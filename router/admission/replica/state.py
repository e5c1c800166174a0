"""Admission's view of one replica: the requests that it runs, and the capacity that they hold."""

from router.admission.estimate.cost import CostModel
from router.admission.estimate.meter import SHORTEST_WINDOW_S, WINDOW_S
from router.admission.estimate.statistics import WorkloadStats
from router.admission.replica.kv_offload import TieredIndex
from router.admission.replica.prefixes import PrefixIndex
from router.admission.replica.progress import ReplicaProgress
from router.admission.replica.slots import Slots
from router.admission.ticket import Stage, Ticket
from router.protocol import ReplicaSpec

MAX_SCHEMAS = 256
FORECAST_S = 1.0


class ReplicaState:
    def __init__(self, spec: ReplicaSpec, costs: CostModel, stats: WorkloadStats) -> None:
        self.name, self.is_vllm = spec.id, spec.is_vllm
        self.capacity = capacity = spec.capacity
        self.slots = Slots(capacity.streams)
        self.progress = progress = ReplicaProgress(costs, stats, has_known_slots=bool(capacity.streams))
        self.prefilling, self.batch, self.meter = progress.prefilling, progress.batch, progress.meter
        self.tiers = TieredIndex(capacity) if capacity.tiers else None
        self.prefixes = self.tiers or PrefixIndex(capacity.kv_tokens)
        self.unmetered: set[Ticket] = set()
        self.solo: Ticket | None = None  # the latest request, if it has had the replica to itself
        # These are sums over all the replica's requests, whether prefilling or decoding.
        self.in_flight = self.streams = 0
        self.answer_tokens = self.peak_context = 0.0
        self._stats = stats
        self._changes_since_peak, self._peak_expires_at = 0, 0.0
        self._schemas: dict[int, None] = {}

    def take(self, ticket: Ticket, now: float) -> None:
        demand = ticket.demand
        ticket.replica, ticket.streams_at_send = self, self.streams
        ticket.exclude_from_timing |= demand.schema is not None and demand.schema not in self._schemas
        if self.tiers:
            self.tiers.book(ticket, now)
        self.progress.send(ticket, now)
        self.solo = None if self.in_flight else ticket
        self._add(ticket, 1)
        self.peak_context += demand.streams * (ticket.tokens + ticket.length)
        if demand.blocks:
            ticket.may_hit_more = self.prefixes.may_hold_more(demand.blocks, ticket.cached_blocks)
            self.prefixes.add(demand.blocks, ticket.tokens / len(demand.blocks))

    def first_token(self, ticket: Ticket, now: float) -> None:
        self.progress.first_token(ticket, now)
        self._note_schema(ticket)

    def release(self, ticket: Ticket, now: float, completed: bool) -> None:
        self.progress.end(ticket, now, completed)
        if ticket.stage is Stage.PREFILLING:
            self.prefixes.withdraw(ticket.demand.blocks[ticket.cached_blocks :])
        if completed:
            self._note_schema(ticket)
        self._add(ticket, -1)
        if not self.in_flight:
            self.answer_tokens = self.peak_context = 0.0

    def tick(self, now: float, eager: bool) -> None:
        if self.in_flight:
            self.progress.tick(now)
            if self._changes_since_peak > self.in_flight // 8 or now > self._peak_expires_at:
                self.peak_context = self.batch.peak_context(self.prefilling, self._stats.tokens_per_step)
                self._changes_since_peak, self._peak_expires_at = 0, now + FORECAST_S
        self.meter.read(SHORTEST_WINDOW_S if eager and not self.in_flight else WINDOW_S)

    def _note_schema(self, ticket: Ticket) -> None:
        if ticket.demand.schema is not None:
            self._schemas[ticket.demand.schema] = None
            if len(self._schemas) > MAX_SCHEMAS:
                del self._schemas[next(iter(self._schemas))]

    def _add(self, ticket: Ticket, sign: int) -> None:
        streams = sign * ticket.demand.streams
        self._changes_since_peak += 1
        self.in_flight += sign
        self.streams += streams
        self.answer_tokens += streams * ticket.length
