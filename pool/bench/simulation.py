"""Simulates a pool in virtual time: the router's real admission code over the stub engine's scheduler and timing.

Admission is told only what the router would know. It gets a prompt's size with an error, it is not told an answer's
length, and it sees nothing of an unstreamed answer until that ends.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pool.bench.results import Sample, SampleStatus
from pool.bench.workload import PART_TOKENS, REFUSED_PAUSE_S, Load, RequestSpec
from pool.engines.stub import scheduler as stub
from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.timing import Timing
from router.admission.controller import TICK_S, Admission
from router.admission.estimate.tokens import Text
from router.admission.replica import prefixes
from router.admission.ticket import Demand, Result, Stage, Ticket
from router.protocol import Capacity, ReplicaSpec, Sla

ESTIMATE_ERROR = 0.10
STEP_NOISE = 0.03
BYTES_PER_TOKEN = 4


@dataclass(eq=False)
class Engine:
    timing: Timing
    limits: stub.Limits
    slowdown: Callable[[float], float] = lambda now: 1
    tokens_per_step: tuple[float, float] = (1, 1)  # each answer draws its value from this range
    stepping: bool = False
    scheduler: stub.Scheduler = field(init=False)

    def __post_init__(self) -> None:
        self.scheduler = stub.Scheduler(self.timing, self.limits)


@dataclass(eq=False, slots=True)
class _InFlight:
    sample: Sample
    ticket: Ticket
    steps: int = 0
    admitted_at: float = 0


class Simulation:
    def __init__(
        self,
        engines: Sequence[Engine],
        sla: Sla,
        *,
        managed: bool = True,
        calibrate: bool = True,
        admission: Admission | None = None,
        seed: int = 0,
    ) -> None:
        self.now = 0.0
        self.admission = admission or Admission()
        self._engines = {str(index): engine for index, engine in enumerate(engines)}
        self._rng = random.Random(seed)
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()
        self._calls: dict[stub.Sequence, _InFlight] = {}
        self._open = 0
        self._began_at = 0.0
        self._send_next: dict[Sample, Callable[[], None]] = {}  # in a closed loop, sends the user's next request
        replicas = []
        for name, engine in self._engines.items():
            limits = engine.limits
            capacity = Capacity(limits.sequences if managed else None, limits.kv_tokens, limits.tiers)
            replicas.append(ReplicaSpec(name, name, "", "", capacity=capacity, is_vllm=managed, calibrate=calibrate))
        self.admission.configure(sla, replicas)
        self._tick()
        self._run_while(lambda: bool(self.admission.prober.calibrations))

    def run(self, load: Load, on_progress: Callable[[list[Sample], float], object] = lambda *_: None) -> list[Sample]:
        """Runs a load until every request has ended. The samples' times count from the start of the load."""
        samples = self._begin(load)
        for part in range(1, 21):
            self._at(self.now + load.seconds * (part / 20), partial(on_progress, samples, part / 20))
        self._run_for(load.seconds)
        return samples

    def run_together(self, loads: Sequence[Load]) -> list[list[Sample]]:
        samples = [self._begin(load) for load in loads]
        self._run_for(max(load.seconds for load in loads))
        return samples

    def _begin(self, load: Load) -> list[Sample]:
        samples: list[Sample] = []
        self._began_at, ends_at = self.now, self.now + load.seconds

        def send(request: RequestSpec) -> None:
            samples.append(sample := Sample(request, self.now - self._began_at))
            if load.users:
                self._send_next[sample] = send_next
            self._submit(sample)

        def arrive(request: RequestSpec | None) -> None:
            if request:
                send(request)
            if (following := next(load.requests, None)) and following.at < load.seconds:
                self._at(self._began_at + following.at, partial(arrive, following))

        def send_next() -> None:
            if self.now < ends_at:
                send(next(load.requests))

        if load.users:
            for user in range(load.users):
                self._at(self.now + load.start_of(user), send_next)
        else:
            arrive(None)
        return samples

    def _run_for(self, seconds: float) -> None:
        ends_at = self.now + seconds
        self._run_while(lambda: self.now < ends_at or self._open > 0)

    def _run_while(self, condition: Callable[[], bool]) -> None:
        while condition():
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _at(self, moment: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action))

    def _at_once(self, action: Callable[..., object], *args: object) -> None:
        """Schedules an action as its own event, as the router does, so that admission is never re-entered."""
        self._at(self.now, partial(action, *args))

    def _tick(self) -> None:
        for replica, probe in self.admission.tick(self.now):
            for request in [RequestSpec(probe.prompt_tokens, probe.output_tokens)] * probe.copies:
                ticket = self.admission.start_probe(replica, probe, self._demand(request), self.now)
                ticket.on_decision = partial(self._at_once, self._abort, ticket)
                self._decide(Sample(request, self.now), ticket)
        self._at(self.now + TICK_S, self._tick)

    def _submit(self, sample: Sample) -> None:
        self._open += 1
        ticket = self.admission.submit(self._demand(sample.request), self.now)
        if ticket.stage is Stage.WAITING:
            ticket.on_decision = partial(self._at_once, self._decide, sample, ticket)
        else:
            self._decide(sample, ticket)

    def _demand(self, request: RequestSpec) -> Demand:
        size = BYTES_PER_TOKEN * request.prompt_tokens * self._rng.lognormvariate(0, ESTIMATE_ERROR)
        blocks = block_hashes(request, prefixes.BLOCK_BYTES // BYTES_PER_TOKEN)
        text = Text(letters=0.8 * size, spaces=0.2 * size)
        return Demand(text, blocks, shows_first_token=request.stream, flex=request.flex, caller=request.caller)

    def _decide(self, sample: Sample, ticket: Ticket) -> None:
        call, request = _InFlight(sample, ticket, admitted_at=self.now), sample.request
        if ticket.replica is None:
            sample.status, sample.flex = SampleStatus.REFUSED, ticket.flex
            return self._end(call, None)
        engine = self._engines[ticket.replica.name]
        tokens_per_step = self._rng.uniform(*engine.tokens_per_step)
        steps = 1 + math.ceil((request.output_tokens - 1) / tokens_per_step)
        sequence = stub.Sequence(request.prompt_tokens, steps, block_hashes(request, BLOCK_TOKENS))
        try:
            engine.scheduler.add(sequence)
        except ValueError as error:
            sample.error = str(error)
            return self._end(call, None)
        self._calls[sequence] = call
        if not engine.stepping:
            self._step(engine, ())

    def _step(self, engine: Engine, advanced: Sequence[stub.Sequence]) -> None:
        """Starts the engine's next step, then delivers the tokens of the step that has just ended."""
        calls, events = self._calls, []
        for sequence in advanced:
            if call := calls.get(sequence):
                call.steps += 1
                if call.steps == 1 or call.steps == sequence.output_tokens:
                    events.append(sequence)
        engine.stepping = engine.scheduler.busy
        if engine.stepping:
            step = engine.scheduler.step()
            took_s = step.duration_s * engine.slowdown(self.now - self._began_at) * self._rng.gauss(1, STEP_NOISE)
            self._at(self.now + took_s, partial(self._step, engine, step.advanced))
        for sequence in events:
            if calls[sequence].steps == 1:
                self._first_token(calls[sequence])
            if calls[sequence].steps == sequence.output_tokens:
                self._finish(calls.pop(sequence), sequence)

    def _first_token(self, call: _InFlight) -> None:
        call.sample.ttft_s = self.now - call.ticket.arrived_at
        if call.sample.request.stream:
            self.admission.first_token(call.ticket, lambda: call.steps, self.now)

    def _finish(self, call: _InFlight, sequence: stub.Sequence) -> None:
        sample, ticket = call.sample, call.ticket
        assert sample.ttft_s is not None
        sample.flex = ticket.flex
        sample.serve(sample.request.prompt_tokens, sequence.cached_tokens or 0, sample.request.output_tokens)
        engine_ttft_s = ticket.arrived_at + sample.ttft_s - call.admitted_at
        self._end(call, Result(sample.prompt_tokens, sample.output_tokens, sample.cached_tokens, engine_ttft_s))

    def _abort(self, ticket: Ticket) -> None:
        for sequence in [sequence for sequence, call in self._calls.items() if call.ticket is ticket]:
            assert ticket.replica
            self._engines[ticket.replica.name].scheduler.abort(sequence)
            self._end(self._calls.pop(sequence), None)

    def _end(self, call: _InFlight, result: Result | None) -> None:
        self.admission.end(call.ticket, result, self.now)
        if not call.ticket.probe:
            call.sample.ended_at = self.now - self._began_at
            self._open -= 1
            if send_next := self._send_next.pop(call.sample, None):
                self._at(self.now + REFUSED_PAUSE_S * (call.sample.status is not SampleStatus.SERVED), send_next)


def block_hashes(request: RequestSpec, block_tokens: int) -> list[int]:
    """Returns a hash for each whole block of the prompt, covering all the parts up to that block."""
    each = PART_TOKENS // block_tokens
    heads = itertools.accumulate(request.parts, lambda before, part: hash((before, part)), initial=0)
    hashes = [head + index for head in itertools.islice(heads, 1, None) for index in range(each)]
    return hashes[: request.prompt_tokens // block_tokens]
