"""The authority's main loop: it applies the control plane's commands, serves the workers, and drives admission."""

import asyncio
import contextlib
import itertools
import logging
import math
import socket
import time
from collections import Counter
from collections.abc import Callable

from msgspec.structs import astuple, replace

from router.admission import tuning
from router.authority import memory, stalls
from router.authority.barrier import Barrier
from router.authority.probes import start_probe
from router.authority.state import AuthorityState
from router.authority.worker_link import WorkerLink
from router.channel import Channel
from router.lag import BusyMeter, LagMeter
from router.messages import MAX_SLOTS, Configure, Load, Pool, ToAuthority
from router.protocol import AuthorityCommand, AuthorityReport, Expect, Record, Snapshot, Stop, Sync

REPORT_S = 0.2
CHECK_S = 1.0
SAVE_S = 2.0
LONGEST_TURN_S = 0.03  # of the event loop; beyond this, the workers' gates get fewer slots
REJOIN_S = 2.0  # how long a new authority waits for the workers that hold running requests

log = logging.getLogger(__name__)


class Authority:
    def __init__(
        self,
        listening: socket.socket | None,
        channel: Channel[AuthorityReport, AuthorityCommand],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.state = AuthorityState(clock())
        self.workers: list[WorkerLink] = []
        self.barrier = Barrier(self.workers)
        self._listening = listening
        self._is_configured = asyncio.Event()
        self._channel = channel
        self._clock = clock
        self._busy, self._lag, self._slots = BusyMeter(), LagMeter(), MAX_SLOTS
        self._configuration: Configure | None = None
        self._records: list[Record] = []
        self._serial = 0
        self._save_at = -math.inf
        self._is_stopping = self._has_successor = self._has_news = False
        self._inherited = b""
        self._probe_numbers = itertools.count(-1, -1)
        self._poison_sizes = self.state.poison.sizes
        # Until every expected worker has said what it runs, the limits are not known, so new requests wait.
        self._expected: set[int] = set()
        self._expected_by = -math.inf
        self._early: list[tuple[WorkerLink, list[ToAuthority]]] = []

    async def run(self) -> None:
        """Serves until told to stop, or until the control plane has gone."""
        self._channel.send(AuthorityReport(self._serial, [], {}, {}))  # this says that the process has started
        async with asyncio.TaskGroup() as tasks:
            loops = [tasks.create_task(self._handle_commands()), tasks.create_task(self._accept())]
            next_check = next_report = self._clock()
            while not self._is_stopping:
                self.admit()
                if (now := self.state.now) >= next_check:
                    self._check_safely()
                    next_check, self._has_news = now + CHECK_S, True
                if now >= next_report and self._has_news and not self._channel.unsent_bytes:
                    self._report()
                    next_report = now + REPORT_S
                await self._rest()
            for loop in loops:
                loop.cancel()
        for worker in self.workers:
            worker.outbox.flush()
            worker.channel.close()
        self._send_last_report()
        await self._channel.drained()

    async def attach(self, sock: socket.socket) -> None:
        worker = WorkerLink(self)
        await worker.channel.connect(sock)

    def handle(self, command: AuthorityCommand) -> None:
        now = self.state.now = self._clock()
        match command:
            case Expect():
                self._expected = set(command.worker_pids) - {worker.pid for worker in self.workers}
                self._expected_by, self._inherited = now + REJOIN_S, command.memory
            case Snapshot():
                self.state.quotas.apply(command.access, now)
                self.state.models.apply(command, now)
                if self._inherited:
                    memory.restore(self.state, self._inherited)
                    self._inherited = b""
                self._configure_workers(command)
            case Sync():
                self._serial = command.serial
                self._tell_workers()
                self._report()
            case Stop():
                self._is_stopping, self._has_successor = True, command.has_successor

    def admit(self) -> None:
        state = self.state
        now = state.now = self._clock()
        if self._expected and now >= self._expected_by:
            self._stop_expecting()
        if self._expected or not self.workers:
            return
        for model in state.models.bases.values():
            calibrating = len(model.admission.fleet.calibrating)
            for replica, probe in model.admission.tick(now):
                worker = min(self.workers, key=lambda each: (each.is_retiring, each.load.connections))
                for number in itertools.islice(self._probe_numbers, probe.copies):
                    worker.probes[number] = start_probe(state, model, replica, probe, worker.send, number)
            if len(model.admission.fleet.calibrating) < calibrating:
                self._save_at = now
                self._tell_workers()
                self._report()

    def check(self) -> None:
        """Counts the stalled requests, and looks for requests that should move to another replica."""
        now, models, streams = self.state.now, self.state.models.bases.values(), []
        slow = {replica for model in models for replica in model.admission.mover.slow_replicas()}
        requests = [each for worker in self.workers for each in worker.requests.values()]
        attempts = filter(None, (request.attempt for request in requests))
        self.state.models.stalled = Counter(it.model.spec.name for it in attempts if stalls.is_overdue(it, now))
        for request in requests:
            if not ((attempt := request.attempt) and attempt.is_running):
                continue
            if not attempt.has_output:
                stalls.check_start(attempt, request.is_last_chance, now)
            elif attempt.can_move and attempt.replica in slow:
                streams.append(attempt)
        stalls.move_from_slow_replicas(streams, now)

    def on_messages(self, worker: WorkerLink, messages: list[ToAuthority] | None) -> None:
        self.state.now, self._has_news = self._clock(), True
        if self._is_stopping:  # the workers will tell the next authority what they still need
            return
        if messages is None:
            self._detach(worker)
        elif worker.pid is None:
            self._greet(worker, messages)
        elif self._expected:
            self._early.append((worker, messages))
        else:
            worker.handle(messages)
        self.barrier.step(self.state.now)
        if self._poison_sizes != self.state.poison.sizes:
            self._poison_sizes = self.state.poison.sizes
            self._tell_workers()
        for each in self.workers:
            each.outbox.flush()

    def on_pulse(self, worker: WorkerLink) -> None:
        worker.send(self._pool_for(worker, answers_pulse=True))

    def _check_safely(self) -> None:
        try:
            self.check()
        except Exception:  # the next authority would be told of the same requests, and fail on them too
            log.exception("the authority could not check its requests")

    async def _rest(self) -> None:
        """Sleeps until the next tick. If that comes late, the workers send more than the authority can keep up with."""
        await self._lag.sleep(tuning.TICK_S)
        is_behind = self._lag.unseen_s > LONGEST_TURN_S
        self._slots = max(self._slots * 2 // 3, 1) if is_behind else min(self._slots + 1, MAX_SLOTS)

    async def _handle_commands(self) -> None:
        async for command in self._channel:
            self.handle(command)
        self._is_stopping = True

    async def _accept(self) -> None:
        await self._is_configured.wait()
        while self._listening:
            sock, _ = await asyncio.get_running_loop().sock_accept(self._listening)
            with contextlib.suppress(OSError):
                await self.attach(sock)

    def _greet(self, worker: WorkerLink, messages: list[ToAuthority]) -> None:
        self.workers.append(worker)
        if self._configuration:
            worker.send(self._configuration)
        worker.send(self._pool_for(worker))
        worker.handle(messages)
        if self._expected and self._expected <= {each.pid for each in self.workers}:
            self._stop_expecting()

    def _stop_expecting(self) -> None:
        early, self._early, self._expected = self._early, [], set()
        for worker, messages in early:
            worker.handle(messages)
        self._report()

    def _detach(self, worker: WorkerLink) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self.barrier.note_answer(worker)
            for _, messages in [each for each in self._early if each[0] is worker]:
                worker.handle(messages)
            self._early = [each for each in self._early if each[0] is not worker]
            self._records += worker.lose_all()

    def _configure_workers(self, snapshot: Snapshot) -> None:
        """Snapshots reach the workers from here, so a worker knows a replica before a request is placed on it."""
        models = tuple(replace(model, learned={}) for model in snapshot.models)
        access = replace(snapshot.access, spent_nano={}, credit={})
        if (configuration := Configure(replace(snapshot, models=models, access=access))) != self._configuration:
            self._configuration = configuration
            self._is_configured.set()
            for worker in self.workers:
                worker.send(configuration)
            self._tell_workers()

    def _tell_workers(self) -> None:
        for worker in self.workers:
            worker.send(self._pool_for(worker))
            worker.outbox.flush()

    def _pool_for(self, worker: WorkerLink, answers_pulse: bool = False) -> Pool:
        others = [each for each in self.workers if each is not worker]
        is_ready = any(model.has_replica for model in self.state.models.bases.values())
        load = Load(*map(sum, zip(*(astuple(each.load) for each in others), strict=True)))
        active = sum(not each.is_retiring for each in others)
        return Pool(load, active, is_ready, self._poison_sizes, answers_pulse, self._slots)

    def _report(self) -> None:
        if not self._expected:  # a draining replica would seem idle, and be stopped
            self._channel.send(self._take_report())

    def _send_last_report(self) -> None:
        self._save_at = -math.inf
        report = self._take_report()
        for worker in self.workers:  # they will tell the successor of these requests again
            worker.lose_all()
        self._channel.send(replace(report, memory=memory.save(self.state) if self._has_successor else b""))

    def _take_report(self) -> AuthorityReport:
        now, models = self._clock(), self.state.models
        if saving := now >= self._save_at:
            self._save_at = now + SAVE_S
        records, self._records, self._has_news = self._records, [], False
        return AuthorityReport(
            self._serial, records, models.loads(saving), models.replica_loads(now), self._busy.read()
        )
