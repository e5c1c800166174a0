"""A running pool: the control plane wired to the real router, Ray, ledger and telemetry, and stopped in order."""

import asyncio
import logging
import signal
from collections.abc import Callable
from functools import partial

from pool.control.batches import Batches
from pool.control.cost_saver import CostSaver
from pool.control.holdings import Holdings
from pool.control.operations.operation import Operation
from pool.control.plane import STEP_S, ControlPlane, Environment
from pool.control.router.answerer import Answerer
from pool.control.router.router import Router
from pool.control.upgrade.handover import Release
from pool.control.upgrade.upgrader import STOP_SIGNALS, Takeover, Upgrader
from pool.domain.backend import Backend
from pool.domain.catalog import Catalog
from pool.domain.descriptions import describe_gpu
from pool.domain.host_budget import HostBudget
from pool.domain.pool_state import PoolState
from pool.node import code, host_budget, logs
from pool.node.child import cores
from pool.node.hardware.host import Host
from pool.node.kv_cleaner import KvCleaner
from pool.node.kv_files import KvFiles
from pool.node.preflight.checks import OnProgress
from pool.node.preflight.report import Report
from pool.scheduling.router_workers import wanted_workers
from pool.serve.launcher import ServeLauncher
from pool.store.audit import AuditWriter
from pool.store.desired_state import StateFile
from pool.store.folder import StateFolder
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from pool.store.responses import ResponseStore
from pool.telemetry.recorder import Recorder
from pool.telemetry.sensors import SensorReader
from router.http.listener import Listener
from router.protocol import Storage

log = logging.getLogger(__name__)


class RunningPool:
    def __init__(
        self,
        state: PoolState,
        host: Host,
        read_catalog: Callable[[], Catalog],
        folder: StateFolder,
        holdings: Holdings,
        takeover: Takeover | None,
    ) -> None:
        self.state, self.folder, self.holdings, self.ports = state, folder, holdings, holdings.ports
        self.release = takeover.handover.release if takeover and takeover.failure else Release.installed()
        self.listeners: dict[str, Listener] = {}  # The admin layer adds these before `run`.
        self._takeover = takeover
        self._code = code.pin(holdings.run, keep=[takeover.handover.code] if takeover else [])
        self.clock = clock = asyncio.get_running_loop().time
        self.stopping = asyncio.Event()
        self.recorder = Recorder(folder.log("requests"))
        self.sensors = SensorReader(state, host)
        self.ledger_writer = LedgerWriter(folder.ledger)
        self.key_watcher = KeyWatcher(folder.keys, self.ledger_writer)
        self.audit = AuditWriter(folder.audit)
        self.responses = ResponseStore(
            folder.responses, lambda: state.committed_config.pool, takeover.responses() if takeover else b""
        )
        self.router: Router = Router(
            holdings,
            folder.log("router"),
            lambda: self.key_watcher.access(state.config.pool, clock()),
            lambda: Storage(str(folder.batches.absolute()), round(state.config.pool.files_gb_per_key * 1e9)),
            lambda ask: self._answerer.reply(ask),
            self.responses.keep,
            self.ledger_writer,
            self.recorder,
            clock,
        )
        self.batches = Batches(folder.batches, self.ledger_writer, self.router.run_batches)
        self._answerer: Answerer = Answerer(
            self.ledger_writer, self.key_watcher, self.responses, self.router.hear_other_workers, self.batches.bill
        )
        self._launcher = ServeLauncher(folder, host)
        self._cost_saver = CostSaver(state, self.router.learned, folder.costs)
        # The stub's KV tiers exist only in its timing, so they need no room on the host and no cleaning.
        is_stub, kv_files = state.desired.catalog.backend is Backend.STUB, KvFiles(folder)
        self._kv_cleaner = KvCleaner(kv_files, lambda: () if is_stub else state.replicas.values())
        measure = (lambda _: HostBudget()) if is_stub else partial(host_budget.measure, own=kv_files)
        save = StateFile(folder.desired_state).save
        outside = host, self._launcher, self.router, folder, save, read_catalog, measure, clock
        environment = Environment(*outside, upgrade=lambda *given: self._upgrader.upgrade(*given))
        self.plane = ControlPlane(state, environment, self.recorder.traffic, self.recorder.journal)
        self.plane.on_end = self._audit_end
        self._upgrader: Upgrader = Upgrader(
            self.release,
            self._code,
            folder,
            holdings,
            self.plane,
            self.router,
            self._launcher,
            self.ledger_writer,
            self.key_watcher,
            self.responses,
            self.recorder,
            self._cost_saver.save,
            self.listeners.values(),
        )

    @property
    def problems(self) -> list[str]:
        parts = (self.router, self._launcher.cluster, self.ledger_writer, self.key_watcher, self.responses)
        problems = (*(part.problem for part in parts), self.router.bottleneck, *self.plane.supervisor.problems.values())
        return list(filter(None, problems))

    async def run(self, on_preflight: OnProgress, on_started: Callable[[Report | None], None]) -> None:
        """Serves until `stop` is called. Only a failure of the start itself raises."""
        for signum in STOP_SIGNALS:
            if signum != signal.SIGHUP or signal.getsignal(signum) is not signal.SIG_IGN:  # nohup ignores SIGHUP.
                asyncio.get_running_loop().add_signal_handler(signum, self._on_signal)
        if self._takeover:
            await self._upgrader.take_over(self._takeover)
        else:
            code.make_current(self._code)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        self._start_loops()
        starting, stopping = (
            asyncio.create_task(self.plane.start(on_preflight)),
            asyncio.create_task(self.stopping.wait()),
        )
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                on_started(starting.result())
                await stopping
            starting.cancel()
            await self.plane.stop_changing()
            await self.router.stopped(self.state.config.pool.drain_s)
        finally:
            await self._shut_down()

    async def refresh(self) -> bool:
        """Rereads the keys, and writes every ended request to the ledger. Returns False if the router is silent."""
        await self.key_watcher.refresh()
        is_synced = await self.plane.sync_router() or self.stopping.is_set() or await self.plane.sync_router()
        await self.batches.bill()
        await self.ledger_writer.write()
        return is_synced

    def stop(self) -> None:
        if not self.stopping.is_set():
            drain_s = self.state.config.pool.drain_s
            log.info("Stopping. Running requests get %g s to finish; a second Ctrl-C ends them now.", drain_s)
            self.stopping.set()
            self.router.stop(drain_s)

    def _start_loops(self) -> None:
        state, every, cluster = self.state, self.plane.supervisor.every, self._launcher.cluster
        self.router.start()
        for name, listener in self.listeners.items():
            every(1, name, listener.tick)
        every(STEP_S, "Starting router workers", lambda _: self.router.resize(wanted_workers(state.desired, cores())))
        every(STEP_S, "Ray's head", lambda _: state.has_managed_models and cluster.head.run())
        every(STEP_S, "Ray's driver", lambda _: state.has_managed_models and cluster.driver.run())
        every(STEP_S / 2, "Starting engines through Ray", self._launcher.publish)
        every(STEP_S, "Reading the keys", lambda _: self.key_watcher.refresh())
        every(0.4, "Writing the ledger", lambda now: self.ledger_writer.step(now, state.committed_config.pool))
        clock = self.ledger_writer.spending.clock  # Its date does not leap ahead, which would delete everything.
        every(0.4, "Running batches", self.batches.step)
        every(60, "Deleting expired files", lambda _: self.batches.sweep(clock.earliest))
        every(5, "Deleting old responses", lambda _: self.responses.prune(clock.earliest))
        every(0.5, "Writing the request log", lambda _: self.recorder.write_log())
        every(STEP_S, "Recording events", self._note_gpu_states)
        every(10, "Rotating the logs", lambda _: asyncio.to_thread(logs.rotate_all, self.folder.logs))
        every(2, "Reading the GPUs' sensors", self.sensors.read_gpus)
        every(1, "Reading the BMC", self.sensors.follow_bmc)
        every(1, "Freeing the memory of KV tiers", lambda _: self._kv_cleaner.free_memory())
        every(5, "Trimming the KV disk tiers", lambda _: self._kv_cleaner.trim_disks())
        every(1, "Noting what each model runs on", lambda _: self._cost_saver.note_setups())
        every(60, "Saving the learned costs", lambda _: self._cost_saver.save())

    async def _shut_down(self) -> None:
        """A step that fails does not keep the later steps from running."""
        self._cost_saver.note_setups()
        steps = [
            self.plane.stop,
            self._launcher.close,
            self.plane.supervisor.stop,
            self.router.close,
            self.batches.bill,
            self.ledger_writer.close,
            self.responses.close,
            self.recorder.close,
        ]
        steps += [self._cost_saver.save, self._kv_cleaner.free_memory, self._kv_cleaner.trim_disks]
        for step in steps:
            try:
                await step()
            except Exception as error:
                log.warning("A step of stopping the pool failed: %s", error)

    def _audit_end(self, operation: Operation) -> None:
        if not operation.is_background or (
            operation.has_started and (not operation.result or operation.result.changed)
        ):
            outcome = operation.result.message if operation.result else str(operation.error)
            self.audit.record(
                operation.actor, f"operation.{operation.phase}", operation.id, name=operation.name, outcome=outcome
            )

    def _on_signal(self) -> None:
        if self.stopping.is_set():
            self.router.stop(grace_s=0)
        self.stop()

    def _note_gpu_states(self, now: float) -> None:
        state = self.state
        gpus = state.gpus.values()
        words = (f"{describe_gpu(state, gpu)[0]} {', '.join(state.models_on(gpu.id))}".strip() for gpu in gpus)
        self.recorder.journal.follow({f"#{index}": each for index, each in enumerate(words)})
