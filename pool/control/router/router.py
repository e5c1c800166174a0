"""Runs the authority and as many workers as the pool wants. It sends them snapshots, and receives their reports."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pool.control.holdings import Holdings
from pool.control.router.processes import AuthorityProcess, WorkerProcess
from pool.control.shared_call import SharedCall
from pool.control.supervisor import Clock
from pool.control.waiting import until
from pool.domain.desired import DEFAULT_DRAIN_S
from pool.domain.status import PACE_DROPPED, RouterStatus, WorkerStatus
from pool.errors import PoolError
from pool.node.helper_process import START_S, HelperHandle
from pool.store.keys import OWN_NAME
from pool.store.ledger_writer import LedgerWriter
from pool.telemetry.recorder import Recorder
from router.protocol import (
    Access,
    AuthorityReport,
    ModelLoad,
    ModelSpec,
    Record,
    ReplicaLoad,
    Snapshot,
    Stop,
    Storage,
    Sync,
    WorkerReport,
)
from router.questions import Ask, Keep, Reply

SYNC_TIMEOUT_S = 2.0
EXIT_S = 3.0
TAKE_OVER_S = 6.0  # New requests wait while a new authority takes over.
RETIRE_S = DEFAULT_DRAIN_S  # A retiring worker's streams get this long to finish.
SHOWN_S = 60.0  # A bottleneck or a restart is reported for this long.
FULL_CORE = 0.9
STALLED_S = 1.0  # An authority that has requests reports five times a second.

log = logging.getLogger(__name__)


class RouterHandle(Struct, frozen=True):
    """What the next version needs to adopt the running router."""

    authority: HelperHandle | None = None
    workers: list[HelperHandle] = []
    learned: dict[str, dict[str, bytes]] = {}
    created: int = 0


class Router:
    def __init__(
        self,
        holdings: Holdings,
        log_file: Path,
        access: Callable[[], Access],
        storage: Callable[[], Storage],
        answer: Callable[[Ask], Awaitable[Reply]],
        keep: Callable[[Keep], None],
        ledger_writer: LedgerWriter,
        recorder: Recorder,
        clock: Clock,
    ) -> None:
        self.learned: dict[str, dict[str, bytes]] = {}  # For the next authority: by model, then by kind of replica.
        self.workers: list[WorkerProcess] = []
        self._holdings, self._log = holdings, log_file
        self._access, self._ledger_writer, self._recorder, self._clock = access, ledger_writer, recorder, clock
        self._storage, self._answer, self._keep_response = storage, answer, keep
        self._batch_runner: WorkerProcess | None = None  # It runs only while there are batches.
        self._shared_sync = SharedCall(self.sync)
        self._created = int(time.time())
        self._report = AuthorityReport(0, [], {}, {})
        self._reported_at, self._shed_at, self._shed = 0.0, -math.inf, 0
        self._was_authority_full = self.is_stopping = False
        self._serial = time.monotonic_ns()  # This is above any serial that an adopted process has seen.
        self._reported = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self.authority = self._new_authority()

    @property
    def problem(self) -> str:
        return next(filter(None, (each.problem for each in self._processes)), "")

    @property
    def outage(self) -> str:
        """The problem of a process that callers depend on, or else ""."""
        return next(filter(None, (each.problem for each in self._live_path)), "")

    @property
    def last_restart(self) -> str:
        """Says so if a process that callers depend on was replaced in the last minute."""
        ended_at, how = max(each.last_exit for each in self._live_path)
        unseen = "The figures may not show how long requests waited for its replacement."
        return f"{how} {unseen}" if self._clock() < ended_at + SHOWN_S else ""

    @property
    def bottleneck(self) -> str:
        """What to tell the operator if the router has lately been too slow for its requests, or else ""."""
        if self._clock() >= self._shed_at + SHOWN_S:
            return ""
        lead = "The router is the bottleneck: in the last minute it has refused or delayed requests."
        if self._was_authority_full:
            return f"{lead} Its authority used a whole core, so more workers would not help. Run a second pool."
        return (
            f"{lead} More workers are the cure: set router_workers above {len(self._active)} in [pool], and run "
            "`pool apply`. Each worker needs a core of its own."
        )

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in self._processes if each.pid]

    def status(self) -> RouterStatus:
        workers = [WorkerStatus.of(it.pid, it.stopping, it.report.load) for it in self.workers if it.pid and it.report]
        return RouterStatus(self._report.busy, workers, self._shed)

    def start(self) -> None:
        self._spawn(self.authority.run())

    def resize(self, count: int) -> None:
        """Starts or retires workers until there are this many."""
        if not self.is_stopping:
            for _ in range(count - len(self._active)):
                self._spawn(self._keep(self._new_worker()))
            for worker in self._active[count:]:
                worker.stop(Stop(RETIRE_S, has_successor=True))

    def run_batches(self, is_wanted: bool) -> None:
        """Starts or stops the batch runner. An upgrade simply ends it, since it can go on from its files."""

        async def run(runner: WorkerProcess) -> None:
            try:
                await runner.run()
            finally:
                self._batch_runner = None

        if is_wanted and not (self._batch_runner or self.is_stopping):
            self._batch_runner = WorkerProcess.for_batches(self._holdings, self._log, self._on_worker_report)
            self._spawn(run(self._batch_runner))
        elif self._batch_runner and not is_wanted:
            self._batch_runner.stop(Stop(EXIT_S))

    def route(self, models: tuple[ModelSpec, ...]) -> None:
        share = self._recorder.sampled_share
        self.authority.publish(Snapshot(models, {}, self._access(), share, self._created, self._storage()))

    def replica_load(self, instance_id: str, now: float) -> ReplicaLoad | None:
        load = self._report.replicas.get(instance_id)
        return load and replace(load, silent_s=load.silent_s + now - self._reported_at)

    def model_load(self, name: str) -> ModelLoad:
        return self._report.models.get(name) or ModelLoad()

    async def sync(self) -> bool:
        """Returns True once the router has applied everything published, and has reported all that it has done."""
        serial = self._serial = self.authority.asked = self._serial + 1
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SYNC_TIMEOUT_S):
                self.authority.send(Sync(serial))  # Its answer shows that it has passed the snapshot on to the workers.
                await self._until(lambda: self.authority.answered >= serial and any(it.report for it in self.workers))
                for worker in (asked := [each for each in self.workers if each.report]):
                    worker.send(Sync(self._serial))  # The latest serial, so that no worker's serial goes back.
                pids = [worker.pid for worker in asked]
                await self._until(
                    lambda: all(
                        it.pid != pid or not it.report or it.report.serial >= serial
                        for it, pid in zip(asked, pids, strict=True)
                    )
                )
                return True
        return False

    async def hear_other_workers(self) -> None:
        """Returns once every worker has reported all that it has done, for a worker that has just done so itself."""
        if len(self.workers) > 1 and not await self._shared_sync():
            raise PoolError("The pool's router did not answer.")

    async def pause(self, undo: contextlib.ExitStack) -> None:
        for process in self._processes:
            await process.pause(undo)

    def handle(self, undo: contextlib.ExitStack) -> RouterHandle:
        workers = [handle for worker in self.workers if (handle := worker.handle(undo))]
        return RouterHandle(self.authority.handle(undo), workers, self.learned, self._created)

    async def adopt(self, handle: RouterHandle, are_outgoing: bool) -> None:
        """Takes over an earlier version's processes. `resize` starts others beside those that are outgoing."""
        self.learned.update(handle.learned)
        self._created = handle.created
        if handle.authority:
            await self.authority.adopt(handle.authority)
        for each in handle.workers:
            await (worker := self._new_worker()).adopt(each)
            worker.is_outgoing = are_outgoing
            worker.send(Sync(self._serial))
            self._spawn(self._keep(worker))

    async def renew(self) -> None:
        """Replaces the adopted processes. If it raises, the outgoing workers still serve."""
        successor = self._new_authority()
        self._spawn(successor.run())

        def failure() -> str:
            return successor.failure or next(filter(None, (worker.failure for worker in self._active)), "")

        async def require(condition: Callable[[], object], limit_s: float, what: str) -> None:
            await until(lambda: failure() or condition(), limit_s)
            if failure() or not condition():
                raise PoolError(failure() or f"Its router did not {what} within {limit_s:g} s. See `pool logs router`.")

        def have_started() -> bool:
            return successor.has_spoken and bool(self._active) and all(worker.has_spoken for worker in self.workers)

        await require(have_started, START_S, "start")
        try:
            await self._stop_authority(self.authority, has_successor=True)
        finally:
            successor.memory, successor.asked = self.authority.memory, self._serial
            successor.publish(self.authority.published)
            self.authority = successor
        await require(lambda: successor.answered, TAKE_OVER_S, "take over")
        for worker in self.workers:
            if worker.is_outgoing and not worker.stopping:
                worker.stop(Stop(RETIRE_S, has_successor=True))

    def stop(self, grace_s: float) -> None:
        self.is_stopping = True
        self.run_batches(False)
        for worker in self.workers:
            worker.stop(Stop(grace_s))

    async def stopped(self, grace_s: float) -> None:
        """Waits for the workers to finish, and then ends the authority, whose last report has what it learned."""
        await until(lambda: not (self.workers or self._batch_runner), grace_s + EXIT_S)
        await self._stop_authority(self.authority)

    async def close(self) -> None:
        """Kills the processes that are left."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def _live_path(self) -> list[AuthorityProcess | WorkerProcess]:
        return [self.authority, *self.workers]

    @property
    def _processes(self) -> list[AuthorityProcess | WorkerProcess]:
        return [*self._live_path, *filter(None, [self._batch_runner])]

    @property
    def _active(self) -> list[WorkerProcess]:
        return [worker for worker in self.workers if not (worker.stopping or worker.is_outgoing)]

    def _new_worker(self) -> WorkerProcess:
        return WorkerProcess.for_clients(self._holdings, self._log, self._on_worker_report)

    def _new_authority(self) -> AuthorityProcess:
        def worker_pids() -> list[int]:
            return [worker.pid for worker in self.workers if worker.pid and worker.report]

        return AuthorityProcess(self._holdings, self._log, self.learned, worker_pids, self._on_authority_report)

    async def _stop_authority(self, authority: AuthorityProcess, has_successor: bool = False) -> None:
        """Returns as soon as the last report has come, because new requests wait until the successor has it."""
        authority.stopping = True
        authority.send(Stop(0, has_successor))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(EXIT_S):
                await self._until(lambda: authority.has_finished or not authority.child)
        authority.kill()

    def _keep(self, worker: WorkerProcess) -> Coroutine[None, None, None]:
        async def run() -> None:
            try:
                await worker.run()
            finally:
                self.workers.remove(worker)
                self._reported.set()

        self.workers.append(worker)
        return run()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._reported.clear()
            await self._reported.wait()

    def _on_authority_report(self, authority: AuthorityProcess, report: AuthorityReport) -> None:
        for name, load in report.models.items():
            if load.learned:
                self.learned[name] = load.learned
            if load.pace_dropped and not self.model_load(name).pace_dropped:
                log.warning("%s: %s.", name, PACE_DROPPED)
        if authority is self.authority and report.models:
            self._report, self._reported_at = report, self._clock()
        self._note(report.records, 0)

    def _on_worker_report(self, worker: WorkerProcess, report: WorkerReport) -> None:
        if worker.report and worker in self.workers and report.load.shed > worker.report.load.shed:
            self._shed += report.load.shed - worker.report.load.shed
            if self._clock() < self._reported_at + STALLED_S:  # No number of workers cures a stalled authority.
                self._shed_at, self._was_authority_full = self._clock(), self._report.busy >= FULL_CORE
        self._note(report.records, report.lost_records)
        if report.keep:
            self._keep_response(report.keep)
        if report.ask:
            self._spawn(self._reply(worker, report.ask))

    def _note(self, records: list[Record], lost: int) -> None:
        self._reported.set()
        # A self-test's overload must not be billed, raise an alert or move a GPU.
        records = [record for record in records if record.key != OWN_NAME]
        self._ledger_writer.note(it for it in records if not it.batch)  # A line is billed from its stored result.
        self._recorder.note(records, lost, self._clock())

    async def _reply(self, worker: WorkerProcess, ask: Ask) -> None:
        asker, reply = worker.pid, await self._answer(ask)
        if worker.pid == asker:  # A new worker numbers its questions from the start again.
            worker.send(reply)
