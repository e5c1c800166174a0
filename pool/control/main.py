"""A running pool: Ray, the engines and the router, started together and stopped in order."""

import asyncio
import contextlib
import logging
import signal
import time
from collections.abc import Callable, Iterable
from typing import Protocol

import psutil

from pool.admin import client, ops_app
from pool.admin.status import Overview
from pool.admin.view import View
from pool.control.controllers.rebalancer import Balancer
from pool.control.controllers.repair import Healer
from pool.control.cost_saver import CostKeeper
from pool.control.operations.messages import (
    CallOff,
    Down,
    Failed,
    GetAdvice,
    GetStatus,
    GetView,
    News,
    Order,
    Refresh,
    Task,
)
from pool.control.operations.queue import Desk
from pool.control.ports import Ports
from pool.control.resolver import Resolver
from pool.control.router_process import RouterProcess
from pool.control.snapshot import snapshot
from pool.control.startup import open_pool
from pool.control.state import Fleet
from pool.domain.status import Status
from pool.node import logs
from pool.node.child import is_running
from pool.node.engine_process import STOP_WAIT_S
from pool.node.hardware.host import Host
from pool.node.kv_cleaner import KvCleaner
from pool.node.preflight.report import Report
from pool.serve.cluster import Cluster
from pool.store.folder import StateFolder
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from pool.store.target import Target
from pool.telemetry.recorder import Recorder
from router.protocol import Snapshot

PUBLISH_S = 0.2
ROTATE_S = 10.0
ROUTER_EXIT_S = 3.0

log = logging.getLogger(__name__)


class Onlooker(Protocol):
    def on_preflight(self, text: str) -> None: ...
    def on_open(self, report: Report | None) -> None: ...
    async def on_step(self) -> None: ...


class ControlPlane:
    def __init__(
        self,
        host: Host,
        lineup: Resolver,
        reread: Callable[[], Resolver],
        stored: Target,
        state: StateFolder,
        ports: Ports,
    ) -> None:
        self.fleet = Fleet(host, lineup, stored, state, self._sync)
        self._ledger_writer = LedgerWriter(state.ledger)
        self._key_watcher = KeyWatcher(state.keys, self._ledger_writer)
        self._telemetry = Recorder(state.log("requests"), self.last_status)
        self.router = RouterProcess(state, ports.api, self._ledger_writer, self._telemetry)
        self.overview = Overview(self.fleet, self.router, self._telemetry, ports)
        self._desk = Desk(self.fleet, self._telemetry, reread)
        self._balancer = Balancer(self.fleet, self._desk, self._telemetry.traffic)
        self._cluster = Cluster(state)
        self._tiers = KvCleaner.of(self.fleet)
        self._state = state
        self._ports = ports
        self._changing: set[asyncio.Task[None]] = set()
        self._stop_asked = asyncio.Event()

    async def run(self, onlooker: Onlooker) -> None:
        loop = asyncio.get_running_loop()
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signum != signal.SIGHUP or signal.getsignal(signum) is not signal.SIG_IGN:  # as under nohup
                loop.add_signal_handler(signum, self._on_signal)
        self._publish()
        await self._desk.turn.acquire()  # until the pool is open
        async with (
            client.listening(self._state, self._obey),
            ops_app.serving(self._ports.ops, self.status, self.view, self._telemetry.metrics.families),
            asyncio.TaskGroup() as tasks,
        ):
            router, ray = tasks.create_task(self.router.run()), tasks.create_task(self._cluster.run())
            self._changing.add(tasks.create_task(self._open_and_heal(onlooker)))
            tending = [
                tasks.create_task(self.fleet.run(self.router.load)),
                tasks.create_task(self._keep_publishing(onlooker)),
                tasks.create_task(self._keep_logs_small()),
                tasks.create_task(self._tiers.run()),
                tasks.create_task(self._telemetry.run()),
                tasks.create_task(self.overview.readings.run()),
                tasks.create_task(CostKeeper(self.fleet, self.router.learned).run()),
                tasks.create_task(self._keep_ledger()),
            ]
            try:
                await self._stop_asked.wait()
                await _cancel(self._changing)
                await asyncio.wait([router], timeout=self.fleet.catalog.pool.drain_s + ROUTER_EXIT_S)
            finally:
                await _cancel([router, *tending, *self._changing])
                await self._ledger_writer.close()
                await asyncio.gather(self._stop_engines(), self._telemetry.close())
                await _cancel([ray])
                await self._tiers.close()

    def stop(self) -> None:
        if not self._stop_asked.is_set():
            drain_s = self.fleet.catalog.pool.drain_s
            log.info("Stopping. Running requests get %g s to finish; a second Ctrl-C ends them now.", drain_s)
            self._stop_asked.set()
            self.router.stop(drain_s)

    async def status(self) -> Status:
        """As the router has it, so a request sent after `ready` is served and one ended before it is counted."""
        ready = self.fleet.is_ready
        return self.last_status(await self._sync() and ready)

    def last_status(self, ready: bool = False) -> Status:
        problems = list(filter(None, (self._ledger_writer.problem, self._key_watcher.problem)))
        return self.overview.status(self._snapshot(), ready, self._stop_asked.is_set(), problems)

    def view(self) -> View:
        return self.overview.view(self.last_status(self.fleet.is_ready), self._desk.inspector.report)

    async def _open_and_heal(self, onlooker: Onlooker) -> None:
        onlooker.on_open(await open_pool(self.fleet, self._desk.inspector, onlooker.on_preflight))
        self._desk.turn.release()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(Healer(self.fleet, self._desk).run())
            tasks.create_task(self._balancer.run())

    async def _obey(self, order: Order, caller: client.Caller) -> None:
        if isinstance(order, GetStatus):
            caller.send(await self.status())
        elif isinstance(order, GetView):
            caller.send(self.view())
        elif isinstance(order, GetAdvice):
            await self._sync()
            caller.send(self._balancer.adviser.advise(time.monotonic()))
        elif isinstance(order, Refresh):
            await self._key_watcher.refresh()
            await self._sync()
            await self._ledger_writer.write()
            caller.send(self.last_status())
        elif isinstance(order, Down):
            self.stop()
            caller.send(self.last_status())
        elif self._stop_asked.is_set():
            caller.send(Failed("The pool is stopping. Start it again with `pool up`."))
        elif not isinstance(order, CallOff):
            self._changing.add(task := asyncio.create_task(self._carry_out(order, caller)))
            await asyncio.wait([task])
            self._changing.discard(task)

    async def _carry_out(self, task: Task, caller: client.Caller) -> None:
        said: dict[str, str] = {}

        def say(subject: str, text: str) -> None:
            if not subject or said.get(subject) != text:
                said[subject] = text
                caller.send(News(subject, text))

        caller.send(await self._desk.serve(task, say, called_off=caller.receive()))

    def _on_signal(self) -> None:
        if self._stop_asked.is_set():
            self.router.stop(grace_s=0)
        self.stop()

    def _snapshot(self) -> Snapshot:
        access = self._key_watcher.access(self.fleet.catalog.pool, time.monotonic())
        return snapshot(self.fleet, self.router.learned, access, self._telemetry.sampled_share)

    def _publish(self) -> None:
        self.router.publish(self._snapshot())
        deployments = filter(None, (card.deployment for card in self.fleet.cards.values()))
        self._cluster.publish({each.berth.name for each in deployments})
        if self.fleet.catalog.managed:
            self._cluster.needed.set()

    async def _sync(self) -> bool:
        self._publish()
        return await self.router.sync()

    async def _keep_publishing(self, onlooker: Onlooker) -> None:
        while True:
            await self._key_watcher.refresh()
            self._publish()
            cards = enumerate(self.fleet.cards.values())
            self._telemetry.journal.follow({f"#{index}": f"{it.state} {it.model or ''}".strip() for index, it in cards})
            if not self._stop_asked.is_set():
                await onlooker.on_step()
            await asyncio.sleep(PUBLISH_S)

    async def _keep_ledger(self) -> None:
        while True:
            await self._ledger_writer.step(time.monotonic(), self.fleet.catalog.pool)
            await asyncio.sleep(0.4)

    async def _keep_logs_small(self) -> None:
        while True:
            for path in self._state.logs.glob("*.log"):
                await asyncio.to_thread(logs.rotate, path)
            await asyncio.sleep(ROTATE_S)

    async def _stop_engines(self) -> None:
        """Lifelines would end all this after we exit. Ending it here means that it is gone when `pool down` returns."""
        processes = self._cluster.processes()  # while their parents still lead to them
        await self.fleet.stop()
        await _gone(gpu.engine_pid for gpu in self.overview.gpus())
        self._cluster.stopping = True
        processes += self._cluster.processes()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        await _gone(process.pid for process in processes)


async def _cancel(tasks: Iterable[asyncio.Task[None]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def _gone(pids: Iterable[int | None]) -> None:
    waiting, deadline = list(filter(None, pids)), time.monotonic() + STOP_WAIT_S
    while any(map(is_running, waiting)) and time.monotonic() < deadline:  # noqa: ASYNC110 (not our children)
        await asyncio.sleep(0.05)
