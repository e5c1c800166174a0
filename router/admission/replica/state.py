"""Admission's view of one replica: the requests that it runs, and the capacity that they hold."""

import math
from collections.abc import Callable
from functools import partial

from router.admission import tuning
from router.admission.estimate.statistics import GRACE_S
from router.admission.profile import Profile
from router.admission.replica.adapters import Adapters
from router.admission.replica.breaker import CircuitBreaker
from router.admission.replica.contention import Contention
from router.admission.replica.flight import Flight
from router.admission.replica.holds import Holds
from router.admission.replica.kv_offload import TieredIndex
from router.admission.replica.lines import Lines
from router.admission.replica.prefixes import PrefixIndex
from router.admission.replica.progress import ReplicaProgress
from router.admission.replica.slots import Slots
from router.admission.ticket import Caller, Lane, Ticket
from router.protocol import Choice, ReplicaSpec

MAX_SCHEMAS = 256


class ReplicaState:
    def __init__(self, spec: ReplicaSpec, profile: Profile) -> None:
        self.name, self.is_vllm, self.profile = spec.id, spec.is_vllm, profile
        self.capacity = capacity = spec.capacity
        self.slots = Slots(capacity.streams, spec.is_vllm)
        self.adapters = Adapters(capacity.adapter_slots)
        self.shared_gpu, self.contention = spec.shared_gpu, Contention()
        self.progress = progress = ReplicaProgress(profile, self.contention, capacity)
        self.prefilling, self.decoding, self.meter = progress.prefilling, progress.decoding, progress.meter
        self.tiers = TieredIndex(capacity) if capacity.tiers else None
        self.prefixes = self.tiers or PrefixIndex(capacity.kv_tokens)
        self.holds = Holds(profile, capacity, self.contention)
        self.breaker = CircuitBreaker()
        self.unmetered: set[Ticket] = set()
        self.solo: Flight | None = None  # the latest request, if it has had the replica to itself
        self.lines = Lines(Slots(capacity.streams, spec.is_vllm))
        self.in_flight = 0  # all the replica's requests, whether prefilling or decoding; a slice is not among them
        self.live = 0  # those that are neither probes nor lines of batches
        # These sums leave out the lines, so that the rule admits live requests as if no line were there.
        self.streams = 0
        self.answer_tokens = self.peak_context = 0.0
        self._changes_since_peak, self._peak_expires_at = 0, 0.0
        self._first_token_at = -math.inf
        self._wide: set[Flight] = set()  # the requests with several answers
        self._schemas: dict[int, None] = {}

    @property
    def is_healthy(self) -> bool:
        return self.meter.fitted_slowdown <= tuning.HEALTHY_SLOWDOWN * self.profile.best_slowdown

    @property
    def is_busy(self) -> bool:
        return self.in_flight > 0 or self.progress.is_slicing

    @property
    def runs_only_lines(self) -> bool:
        return bool(self.lines.tickets) and not (self.live or self.progress.is_slicing)

    @property
    def has_live_work(self) -> bool:
        """Whether a line here would share the replica with live requests, or with the holds of conversations."""
        return bool(self.live or self.holds.outlooks)

    @property
    def is_timed(self) -> bool:
        """Whether the replica's work teaches the costs.

        Lines alone keep prefills and steps in one proportion, so their timings would blur calibrated costs. A slow
        replica is timed all the same, to show when it recovers.
        """
        return not (self.lines.streams and not self.live and self.capacity.step_tokens and self.is_healthy)

    @property
    def is_vacant(self) -> bool:
        """Whether the replica would be idle without its lines and their sentinel."""
        return not (self.live if self.lines.tickets else self.in_flight)

    @property
    def likely_slowdown(self) -> float:
        """How many times as long work takes here as the cost model says, with the turns of its GPU's other engines."""
        return self.meter.slowdown * self.contention.likely

    @property
    def planned_slowdown(self) -> float:
        return self.meter.slowdown * self.contention.planned

    def advance(self, now: float) -> None:
        self.progress.advance(now)

    def is_monopolized(self, caller: Caller | None) -> bool:
        """Returns whether most of the replica's streams belong to one request of a caller other than `caller`."""
        least = max(self.streams / 2, tuning.MONOPOLY_STREAMS)
        return any(flight.streams > least and flight.demand.caller != caller for flight in self._wide)

    def context_with(self, flight: Flight) -> float:
        return self.peak_context + flight.planned_context

    def step_with_s(self, flight: Flight) -> float:
        """Returns a cautious forecast of the slowest step, if the request's streams join the others."""
        if not flight.streams:
            return 0
        streams = self.streams + flight.streams
        return self.planned_slowdown * self.profile.costs.step.at_most_s(streams, self.context_with(flight))

    def plan(self, ticket: Ticket, blocks: int, now: float, choice: Choice | None = None) -> Flight:
        """Returns the flight that the request would have here, with `blocks` of its prompt cached."""
        demand, profile, terms, is_held = ticket.demand, self.profile, ticket.terms, ticket.is_held
        cached = profile.cached(demand, ticket.tokens, blocks)
        work = demand.prefill_work(ticket.tokens, cached)
        prefill_s = self.likely_slowdown * profile.costs.prefill.likely_s(*work)
        if not demand.shows_first_token:
            if terms.flex:  # it may be far longer than any timed prefill, and an overrun would not show
                prefill_s = max(prefill_s, profile.costs.prefill.at_most_s(*work))
            prefill_s *= demand.unseen_margin(work[0])
        if self.lines.streams and self.capacity.step_tokens:  # so many streams lengthen each step of a prefill
            decode_s = self.progress.step_s() - self.likely_slowdown * profile.costs.step.likely_s(0, 0)
            prefill_s += decode_s * work[0] / self.capacity.step_tokens
        load_s, load_tier = self.tiers.load(demand.blocks, ticket.tokens, now) if self.tiers else (0, 0)
        compiles = demand.schema is not None and demand.schema not in self._schemas
        is_overdue_turn = terms.lane is Lane.TURNS and now > terms.start_by  # it is served however late it is
        return Flight(
            demand,
            ticket.tokens,
            length=profile.length(demand, is_held),
            streams=demand.streams,
            start_by=math.inf if is_overdue_turn else terms.start_by,
            is_paced=not terms.flex and demand.streams > 0,
            is_probe=terms.lane is Lane.NONE,
            is_held=is_held,
            cached_blocks=blocks,
            cached=cached,
            may_hit_more=self.prefixes.may_hold_more(demand.blocks, blocks),
            prefill_s=prefill_s,
            load_s=load_s,
            load_tier=load_tier,
            sent_at=now,
            streams_at_send=self.streams + self.lines.streams,
            choice=choice,
            is_delayed=compiles or load_s > tuning.TIER_NOTICED_S,
        )

    def take(self, flight: Flight, ticket: Ticket, now: float) -> None:
        if self.tiers:
            self.tiers.book(flight.demand.blocks, flight.tokens, now)
        self.breaker.note_request(now)
        self.progress.send(flight, now)
        self.solo = None if self.in_flight or self.progress.is_disturbed(now) else flight
        self._add(flight, 1)
        if flight.demand.is_batch:
            self.lines.add(flight, ticket)
        else:
            self.peak_context = self.context_with(flight)
            if flight.demand.adapter:
                self.adapters.take(flight.demand.adapter)
        if self.shared_gpu and self.in_flight == 1:
            self.contention.update(now)
        self.remember_prompt(flight)

    def remember_prompt(self, flight: Flight) -> None:
        if blocks := flight.demand.blocks:
            self.prefixes.add(blocks, flight.tokens / len(blocks))

    def begin_slice(self, flight: Flight, overrun_s: float, now: float) -> None:
        if self.tiers:
            self.tiers.book(flight.demand.blocks, flight.tokens, now)
        self.solo = None
        self.progress.begin_slice(overrun_s, now)

    def first_token(self, flight: Flight, chunks: Callable[[], int | None], now: float) -> None:
        if not flight.is_probe:
            self.breaker.note_output(flight.sent_at)
        self.progress.first_token(flight, chunks, now)
        self._note_schema(flight)

    def swap_first_token_time(self, at: float) -> float:
        """Records when a request got its first token, and returns when the previous request got its own."""
        before, self._first_token_at = self._first_token_at, at
        return min(before, at)

    def release(self, flight: Flight, now: float, completed: bool) -> None:
        self.progress.end(flight, now, completed)
        if not flight.is_decoding:
            self.prefixes.withdraw(flight.demand.blocks[flight.cached_blocks :])
        if completed:
            self._note_schema(flight)
            if not flight.is_probe:
                self.breaker.note_success(flight.sent_at)
        self._add(flight, -1)
        if flight.demand.is_batch:
            self.lines.remove(flight, self.generated(flight), now)
        else:
            self.slots.note_end(self.streams)
            if flight.demand.adapter:
                self.adapters.release(flight.demand.adapter)
        if self.in_flight == len(self.lines.tickets):
            self.answer_tokens = self.peak_context = 0.0
        if self.shared_gpu and not self.in_flight:
            self.contention.update(now)

    def generated(self, flight: Flight) -> float:
        """Returns an estimate of the tokens that a running request has generated, over all of its streams."""
        if not flight.is_decoding:
            return 0
        tokens = 1 + (self.decoding.steps - flight.first_step) * self.profile.stats.tokens_per_step
        return flight.streams * min(tokens, flight.demand.max_tokens or tokens)

    def context_of(self, flight: Flight) -> float:
        """Returns an estimate of the tokens that a request has in the KV cache, or is about to put there."""
        return flight.streams * flight.tokens + self.generated(flight) if flight.is_decoding else flight.tokens

    def tick(self, now: float, eager: bool) -> None:
        if self.shared_gpu:
            self.contention.update(now)
        if self.in_flight:
            self.progress.tick(now)
            if self._is_too_slow(now):
                self.slots.note_too_slow(self.streams)
            if self._changes_since_peak > self.in_flight // 8 or now > self._peak_expires_at:
                peak = partial(self.decoding.peak_context, self.prefilling, self.profile.stats.tokens_per_step)
                self.peak_context, self.lines.peak_context = peak(), peak(of_lines=True) if self.lines.tickets else 0
                self._changes_since_peak, self._peak_expires_at = 0, now + tuning.FORECAST_S
        if not self.is_timed:
            self.meter.discard_window(keep_sample=False)
        self.meter.read(tuning.SHORTEST_WINDOW_S if eager and not self.in_flight else tuning.WINDOW_S)
        self.holds.tick(now)

    def _is_too_slow(self, now: float) -> bool:
        """Returns whether a stream is seen to be off pace while the steps are too slow, with no turn squeezed in."""
        target_s = self.profile.tpot_target_s
        if self.holds.load or self.lines.tickets or not self.decoding.sentinels or self.progress.step_s() <= target_s:
            return False
        return self.decoding.lead_s(target_s, now) < -GRACE_S

    def _note_schema(self, flight: Flight) -> None:
        if flight.demand.schema is not None:
            self._schemas[flight.demand.schema] = None
            if len(self._schemas) > MAX_SCHEMAS:
                del self._schemas[next(iter(self._schemas))]

    def _add(self, flight: Flight, sign: int) -> None:
        self._changes_since_peak += 1
        self.in_flight += sign
        if flight.demand.is_batch:
            return
        streams = sign * flight.streams
        if flight.streams > 1:
            self._wide ^= {flight}
        self.live += sign * (not flight.is_probe)
        self.streams += streams
        self.answer_tokens += streams * flight.length
