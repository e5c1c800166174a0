"""Simulates a pool in virtual time: the router's real admission code over the stub engine's scheduler and timing.

Admission is told only what the router would know. It gets a prompt's size with an error, it is not told an answer's
length, and it sees nothing of an unstreamed answer until that ends.
"""

import itertools
import math
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from pool.bench.agents import AgentRun
from pool.bench.results import Sample, SampleStatus
from pool.bench.virtual_time import SharedGpu, Timeline
from pool.bench.workload import BATCH_REFILL_S, PART_TOKENS, REFUSED_PAUSE_S, Load, RequestSpec
from pool.engines.stub import scheduler as stub
from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.timing import Timing
from router.admission import tuning
from router.admission.controller import Admission
from router.admission.estimate.text import Text
from router.admission.probes import Probe
from router.admission.replica import contention, prefixes
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand, Lane, Result, Stage, Ticket
from router.batches.feeder import WAITING_LINES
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
    gpu: SharedGpu | None = None  # set if it takes turns with the engines of other simulations
    adapters: frozenset[str] = frozenset()
    stepping: bool = False
    scheduler: stub.Scheduler = field(init=False)

    def __post_init__(self) -> None:
        self.scheduler = stub.Scheduler(self.timing, self.limits)


@dataclass(eq=False, slots=True)
class _InFlight:
    sample: Sample | None  # None for a slice
    ticket: Ticket
    flight: Flight | None
    engine: Engine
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
        generates: bool = True,
        timeline: Timeline | None = None,
    ) -> None:
        self._timeline = timeline or Timeline()
        self._at = self._timeline.at
        self._generates = generates
        self.admission = admission or Admission()
        self._engines = {str(index): engine for index, engine in enumerate(engines)}
        self._rng = random.Random(seed)
        self._calls: dict[stub.Sequence, _InFlight] = {}
        self._open = 0
        self._began_at = 0.0
        self._on_end: dict[Sample, Callable[[Sample], None]] = {}  # for a user or an agent, sends the next request
        self._managed, self._calibrate = managed, calibrate
        self._slices: dict[Ticket, tuple[Engine, stub.Sequence]] = {}
        self.admission.configure(sla, self.replica_specs())
        self._tick()
        self._timeline.run_while(lambda: bool(self.admission.fleet.calibrating))

    @property
    def now(self) -> float:
        return self._timeline.now

    def replica_specs(self, draining: str | None = None) -> list[ReplicaSpec]:
        """Returns what the control plane would tell the router about the engines."""

        def spec(name: str, engine: Engine) -> ReplicaSpec:
            limits, shared_gpu = engine.limits, engine.gpu.name if engine.gpu else ""
            streams, step_tokens = (limits.sequences, limits.batched_tokens) if self._managed else (None, None)
            capacity = Capacity(streams, limits.kv_tokens, limits.tiers, step_tokens, limits.adapters)
            state = name != draining, capacity, self._managed, self._calibrate
            return ReplicaSpec(name, name, "", "", None, *state, shared_gpu=shared_gpu, adapters=engine.adapters)

        return [spec(name, engine) for name, engine in self._engines.items()]

    def run(self, load: Load, on_progress: Callable[[list[Sample], float], object] = lambda *_: None) -> list[Sample]:
        """Runs a load until every request has ended. The samples' times count from the start of the load."""
        samples = self._begin(load)
        for part in range(1, 21):
            self._at(self.now + load.seconds * (part / 20), partial(on_progress, samples, part / 20))
        self._run_for(load.seconds)
        return samples

    def run_together(self, loads: Sequence[Load]) -> list[list[Sample]]:
        samples = [self._begin(load) for load in loads]
        self._run_for(max((load.seconds for load in loads), default=0))
        return samples

    @staticmethod
    def run_side_by_side(loads: Mapping["Simulation", Load]) -> list[list[Sample]]:
        """Runs the loads of several models that are on one timeline, and whose engines may share GPUs."""
        first = next(iter(loads))
        contention.link((replica for each in loads for replica in each.admission.fleet.replicas), first.now)
        samples = [each._begin(load) for each, load in loads.items()]
        first._run_for(max(load.seconds for load in loads.values()))
        first._timeline.run_while(lambda: any(each._open for each in loads))
        return samples

    def run_agents(self, runs: Iterable[AgentRun], loads: Sequence[Load] = ()) -> list[list[Sample]]:
        """Plays each run to its end, beside the loads. Returns the loads' samples; a run keeps its own."""

        def send(run: AgentRun) -> None:
            sample = Sample(run.request(), self.now - self._began_at)
            self._on_end[sample] = partial(go_on, run)
            self._submit(sample)

        def go_on(run: AgentRun, sample: Sample) -> None:
            if (wait_s := run.after(sample)) is None:
                self._open -= 1
            else:
                self._at(self.now + wait_s, partial(send, run))

        self._began_at = self.now
        for run in runs:
            self._open += 1
            self._at(self.now + run.at, partial(send, run))
        return self.run_together(loads)

    def _begin(self, load: Load) -> list[Sample]:
        samples: list[Sample] = []
        self._began_at, ends_at = self.now, self.now + load.seconds
        if load.is_batch:
            return self._begin_batch(load)

        def send(request: RequestSpec) -> None:
            samples.append(sample := Sample(request, self.now - self._began_at))
            if load.users:
                self._on_end[sample] = pause
            self._submit(sample)

        def pause(sample: Sample) -> None:
            self._at(self.now + REFUSED_PAUSE_S * (sample.status is not SampleStatus.SERVED), send_next)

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

    def _begin_batch(self, load: Load) -> list[Sample]:
        """Keeps a window of lines waiting, and sends a refused line again. Each try has a sample of its own."""
        samples: list[Sample] = []
        again, ends_at = deque[RequestSpec](), self.now + load.seconds

        def send() -> None:
            if self.now < ends_at and (request := again.popleft() if again else next(load.requests, None)):
                line = replace(request, stream=not self._generates, flex=True, is_batch=True)
                samples.append(sample := Sample(line, self.now - self._began_at))
                self._on_end[sample] = retry
                self._submit(sample, on_decision=lambda: self._at(self.now + BATCH_REFILL_S, send))
            elif self.now < ends_at:
                self._at(self.now + REFUSED_PAUSE_S, send)

        def retry(sample: Sample) -> None:
            if sample.retry_after_s:
                self._at(self.now + sample.retry_after_s, partial(again.append, sample.request))

        for _ in range(WAITING_LINES):
            self._at_once(send)
        return samples

    def _run_for(self, seconds: float) -> None:
        ends_at = self.now + seconds
        self._timeline.run_while(lambda: self.now < ends_at or self._open > 0)

    def _at_once(self, action: Callable[..., object], *args: object) -> None:
        """Schedules an action as its own event, as the router does, so that admission is never re-entered."""
        self._at(self.now, partial(action, *args))

    def _tick(self) -> None:
        for replica, probe in self.admission.tick(self.now):
            for _ in range(probe.copies):
                self._probe(replica, probe)
        self._at(self.now + tuning.TICK_S, self._tick)

    def _probe(self, replica: ReplicaState, probe: Probe) -> None:
        request = RequestSpec(probe.prompt_tokens, probe.output_tokens if self._generates else 1)

        def dismiss() -> None:
            self._at_once(self._abort, ticket)

        ticket = self.admission.start_probe(replica, probe, self._demand(request), self.now, dismiss)
        self._decide(Sample(request, self.now), ticket)

    def _submit(self, sample: Sample, on_decision: Callable[[], object] = lambda: None) -> None:
        self._open += 1
        is_decided = False

        def follow(ticket: Ticket) -> None:
            nonlocal is_decided
            if not is_decided:
                self._follow_slices(sample.request, ticket)
                if is_decided := ticket.stage not in (Stage.WAITING, Stage.SLICING):
                    self._decide(sample, ticket)
                    on_decision()
            elif ticket.stage is Stage.REFUSED:
                self._stop(ticket)
                self._decide(sample, ticket)

        follow(self.admission.submit(self._demand(sample.request), self.now, on_change=partial(self._at_once, follow)))

    def _follow_slices(self, request: RequestSpec, ticket: Ticket) -> None:
        """Cuts off the request's slice, or sends its next one, as admission has decided."""
        if (sent := self._slices.get(ticket)) and self._calls[sent[1]].flight is not ticket.flight:
            engine, sequence = self._slices.pop(ticket)
            engine.scheduler.abort(sequence)
            del self._calls[sequence]
        if ticket.stage is Stage.SLICING and ticket not in self._slices:
            assert ticket.replica
            engine, sequence = self._engines[ticket.replica.name], _sequence(request, 1)
            self._slices[ticket] = engine, sequence
            try:
                self._send(engine, sequence, _InFlight(None, ticket, ticket.flight, engine))
            except ValueError:
                del self._slices[ticket]
                self.admission.finish_slice(ticket, None, self.now)

    def _demand(self, request: RequestSpec) -> Demand:
        size = BYTES_PER_TOKEN * request.prompt_tokens * self._rng.lognormvariate(0, ESTIMATE_ERROR)
        blocks = block_hashes(request, prefixes.BLOCK_BYTES // BYTES_PER_TOKEN)
        text = Text(letters=0.8 * size, spaces=0.2 * size)
        return Demand(
            text,
            blocks,
            streams=int(self._generates),
            shows_first_token=request.stream,
            flex=request.flex,
            caller=request.caller,
            history=request.history,
            conversation_id=request.conversation_id,
            has_tools=bool(request.history),
            adapter=request.adapter,
            is_batch=request.is_batch,
        )

    def _decide(self, sample: Sample, ticket: Ticket) -> None:
        request = sample.request
        if ticket.replica is None:
            sample.status, sample.flex = SampleStatus.REFUSED, ticket.flex
            sample.retry_after_s = ticket.refusal.retry_after_s if ticket.refusal else None
            return self._end(sample, ticket, None)
        engine = self._engines[ticket.replica.name]
        tokens_per_step = self._rng.uniform(*engine.tokens_per_step)
        steps = 1 + math.ceil((request.output_tokens - 1) / tokens_per_step)
        sequence = _sequence(request, steps)
        try:
            self._send(engine, sequence, _InFlight(sample, ticket, ticket.flight, engine, admitted_at=self.now))
        except ValueError as error:
            sample.error = str(error)
            self._end(sample, ticket, None)

    def _send(self, engine: Engine, sequence: stub.Sequence, call: _InFlight) -> None:
        engine.scheduler.add(sequence)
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
            if engine.gpu:
                engine.gpu.run(took_s, partial(self._step, engine, step.advanced))
            else:
                self._at(self.now + took_s, partial(self._step, engine, step.advanced))
        for sequence in events:
            call = calls.pop(sequence) if calls[sequence].steps == sequence.output_tokens else calls[sequence]
            if call.sample is None:
                self._finish_slice(call, sequence)
                continue
            if call.steps == 1:
                self._first_token(call.sample, call)
            if call.steps == sequence.output_tokens:
                self._finish(call.sample, call, sequence)

    def _finish_slice(self, call: _InFlight, sequence: stub.Sequence) -> None:
        del self._slices[call.ticket]
        if call.ticket.flight is call.flight:
            self.admission.finish_slice(
                call.ticket, Result(sequence.prompt_tokens, 1, sequence.cached_tokens), self.now
            )

    def _first_token(self, sample: Sample, call: _InFlight) -> None:
        sample.ttft_s = self.now - call.ticket.arrived_at
        if sample.request.stream:
            self.admission.first_token(call.ticket, lambda: call.steps, self.now)

    def _finish(self, sample: Sample, call: _InFlight, sequence: stub.Sequence) -> None:
        ticket, request, cached = call.ticket, sample.request, sequence.cached_tokens or 0
        assert sample.ttft_s is not None
        share = ticket.slicing.cached_share if ticket.slicing else None
        sample.flex = ticket.flex
        found = cached if share is None else min(round(share * request.prompt_tokens), cached)
        sample.serve(request.prompt_tokens, found, request.output_tokens)
        engine_ttft_s = ticket.arrived_at + sample.ttft_s - call.admitted_at
        self._end(sample, ticket, Result(sample.prompt_tokens, sample.output_tokens, cached, engine_ttft_s))

    def _abort(self, ticket: Ticket) -> None:
        if self._stop(ticket):
            self.admission.end(ticket, None, self.now)

    def _stop(self, ticket: Ticket) -> bool:
        """Aborts a request in its engine. Returns whether it was still running."""
        sequence = next((sequence for sequence, call in self._calls.items() if call.ticket is ticket), None)
        if sequence:
            self._calls.pop(sequence).engine.scheduler.abort(sequence)
        return sequence is not None

    def _end(self, sample: Sample, ticket: Ticket, result: Result | None) -> None:
        self.admission.end(ticket, result, self.now)
        if ticket.terms.lane is not Lane.NONE:
            sample.ended_at = self.now - self._began_at
            self._open -= 1
            if on_end := self._on_end.pop(sample, None):
                on_end(sample)


def _sequence(request: RequestSpec, steps: int) -> stub.Sequence:
    hashes = block_hashes(request, BLOCK_TOKENS)
    if request.adapter:
        key = zlib.adler32(request.adapter.encode())
        hashes = [each ^ key << 20 for each in hashes]
    return stub.Sequence(request.prompt_tokens, steps, hashes, request.adapter)


def block_hashes(request: RequestSpec, block_tokens: int) -> list[int]:
    """Returns a hash for each whole block of the prompt, covering all the parts up to that block."""
    each = PART_TOKENS // block_tokens
    heads = itertools.accumulate(request.parts, lambda before, part: hash((before, part)), initial=0)
    hashes = list(itertools.chain.from_iterable(range(head, head + each) for head in itertools.islice(heads, 1, None)))
    return hashes[: request.prompt_tokens // block_tokens]
