"""The control plane's core: the desired state, and the loops that change it and that act on it.

It reaches the outside only through a host, a launcher, a router and a save function, so it also runs in virtual time.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from pool.config.schema import Config
from pool.control.controllers.rebalancer import Rebalancer
from pool.control.controllers.repair import Repair
from pool.control.fabric_editor import FabricEditor
from pool.control.gpu_checks import GpuChecks
from pool.control.inventory import Inventory
from pool.control.operations import gpus, messages
from pool.control.operations.add_gpu import add_gpu
from pool.control.operations.apply import apply
from pool.control.operations.messages import Request, Result
from pool.control.operations.operation import Operation
from pool.control.operations.queue import OperationQueue
from pool.control.operations.transaction import Context, Transaction
from pool.control.reconciler import Launcher, Reconciler
from pool.control.snapshot import model_specs
from pool.control.startup import place_models
from pool.control.state_writer import StateWriter
from pool.control.supervisor import Clock, Supervisor
from pool.domain.catalog import Catalog
from pool.domain.host_budget import HostBudget
from pool.domain.pool_state import PoolState
from pool.node.hardware.host import Host
from pool.node.preflight.checks import OnProgress
from pool.node.preflight.report import Report
from pool.node.weights.downloader import Downloader
from pool.store.audit import THE_POOL, Actor
from pool.store.desired_state import StoredState
from pool.store.folder import StateFolder
from pool.telemetry.journal import Journal
from pool.telemetry.traffic import Traffic
from router.protocol import ModelLoad, ModelSpec, ReplicaLoad

STEP_S = 0.2
DOWNLOAD_AGAIN_S = 30.0


class Router(Protocol):
    """The control plane's view of the router. The real one is in control/router/."""

    def route(self, models: tuple[ModelSpec, ...]) -> None: ...
    def replica_load(self, instance_id: str, now: float) -> ReplicaLoad | None: ...
    def model_load(self, name: str) -> ModelLoad: ...
    async def sync(self) -> bool: ...


@dataclass(frozen=True)
class Environment:
    """Everything outside the control plane that it depends on."""

    host: Host
    launcher: Launcher
    router: Router
    folder: StateFolder
    save: Callable[[StoredState], Awaitable[None]]
    read_catalog: Callable[[], Catalog]
    measure_budget: Callable[[list[Config]], HostBudget]
    clock: Clock
    upgrade: Callable[[Transaction, messages.Upgrade], Awaitable[Result]]


class ControlPlane:
    def __init__(self, state: PoolState, environment: Environment, traffic: Traffic, journal: Journal) -> None:
        host, folder, clock = environment.host, environment.folder, environment.clock
        self.state, self.environment, self.traffic, self.journal = state, environment, traffic, journal
        self.supervisor = Supervisor(clock)
        writer, downloader = StateWriter(state, environment.save), Downloader(folder.log("download"))
        inventory = Inventory(state, writer, host, environment.measure_budget, clock)
        checks = GpuChecks(state, writer, host, folder.log("probe"))
        self.context = Context(
            state, writer, inventory, checks, downloader, FabricEditor(folder.open_edit), self.sync_router, clock
        )
        self.queue = OperationQueue(self.context, self._note_end)
        self.rebalancer = Rebalancer(self.context, self.queue, traffic)
        self.reconciler = Reconciler(
            state, environment.launcher, downloader, environment.router.replica_load, self.supervisor
        )
        self.settings_at_start = state.config.pool
        self.on_end: Callable[[Operation], None] = lambda _: None
        self._controllers: list[asyncio.Task[None]] = []

    async def start(self, on_progress: OnProgress) -> Report | None:
        """Starts the loops. A new pool also runs preflight and places the models, and returns the preflight report."""
        every, context = self.supervisor.every, self.context
        every(STEP_S, "The reconciler", self.reconciler.step)
        every(STEP_S, "Updating the router", lambda _: self.environment.router.route(model_specs(self.state)))
        every(30, "Closing the pool's edit on the fabric", lambda _: context.fabric_editor.cancel_leftover())
        report = None if self.state.started else await place_models(context, on_progress)
        self.state.started = True
        self.queue.started.set()
        repair = Repair(context, self.queue)
        every(1, "Saving the desired state", lambda _: context.writer.flush())
        every(STEP_S, "Downloading weights", self._download)
        every(3, "Scanning for GPUs", lambda _: context.inventory.scan())
        every(
            30, "Measuring the room for KV tiers", lambda _: self.queue.is_idle and context.inventory.measure_budget()
        )
        self._controllers = [
            every(3, "Reading ECC errors", repair.watch_ecc),
            every(1, "Watching for failing replicas", repair.watch_failures),
            every(1, "Managing spare GPUs", repair.manage_spares),
            every(1, "Adopting held replicas", repair.adopt_held),
            every(0.5, "Rebalancing", self.rebalancer.step),
        ]
        return report

    async def stop_changing(self) -> None:
        """Ends the controllers and all operations. The reconciler keeps the replicas running."""
        for controller in self._controllers:
            controller.cancel()
        await self.queue.close()

    async def stop(self) -> None:
        """Ends all operations, and leaves the replicas as they are. The supervisor's loops are stopped separately."""
        await self.stop_changing()
        await self.reconciler.close()

    async def sync_router(self) -> bool:
        """Returns True once the router routes by the current state, and has reported all that it has done."""
        self.environment.router.route(model_specs(self.state))
        return await self.environment.router.sync()

    async def confirm_ready(self) -> tuple[bool, bool]:
        """Syncs with the router. Returns whether the pool was ready throughout, and whether the router answered."""
        was_ready, has_answered = self.state.is_ready, await self.sync_router()
        return was_ready and has_answered and self.state.is_ready, has_answered

    def submit(self, request: Request, actor: Actor = THE_POOL) -> Operation:
        """Queues the operation that a command asks for."""

        async def work(transaction: Transaction) -> Result:
            await self.context.inventory.measure_budget()
            self.context.checks.note_fabric()  # `pool apply` may have changed skip_checks.
            match request:
                case messages.AddGpu():
                    refusals = self.traffic.refusals(
                        self.state.config, self.state.config.managed, self.environment.clock()
                    )
                    return await add_gpu(transaction, request, refusals)
                case messages.RemoveGpu():
                    return await gpus.remove_gpu(transaction, request)
                case messages.Move():
                    return await gpus.move(transaction, request)
                case messages.Restart():
                    return await gpus.restart(transaction, request)
                case messages.Apply():
                    return await apply(transaction, request, self.environment.read_catalog, self.settings_at_start)
                case messages.Check():
                    return await gpus.check(transaction)
                case messages.Upgrade():
                    return await self.environment.upgrade(transaction, request)

        return self.queue.submit(f"`pool {request.kind}`", work, request, actor)

    async def _download(self, now: float) -> None:
        """Fetches the weights of the desired replicas and of their adapters, in catalog order."""
        desired = self.state.desired
        specs = {replica.model: replica.spec for replica in desired.managed}
        in_order = [specs[name] for name in self.state.config.models if name in specs]
        fetch, fetched = self.context.downloader.fetch, []
        for spec in in_order:
            fetched += [await fetch(spec.weights), *[await fetch(each) for each in desired.adapters_for(spec)]]
        if not all(fetched):
            await asyncio.sleep(DOWNLOAD_AGAIN_S)

    def _note_end(self, operation: Operation) -> None:
        self.on_end(operation)
        if not (operation.is_background or operation.report):
            message = operation.result.message if operation.result else str(operation.error)
            self.journal.add(f"{operation.name}: {message.splitlines()[0]}", "warning" if operation.error else "info")
