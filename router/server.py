"""The router's main loop: it applies the control plane's commands, sends reports, and drives admission and timeouts."""

import asyncio
import math
import socket
import time
from collections.abc import Callable

from router import errors
from router.admission import tuning
from router.api.app import build_app
from router.api.billing import Billing
from router.channel import Channel
from router.errors import EngineError, Fault
from router.http.listener import Listener
from router.models import Catalog
from router.protocol import BilledCosts, Command, CostsWanted, Record, ReplicaLoad, RouterReport, Snapshot, Stop, Sync
from router.request.probes import ProbeSender
from router.state import RouterState

REPORT_S = 0.2
DEADLINES_S = 1.0
CHECKS_AT_ONCE = 128
SAVE_S = 2.0
MAX_UNSENT_RECORDS = 100_000


class Router:
    def __init__(
        self, sock: socket.socket, channel: Channel[RouterReport, Command], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._channel = channel
        self._clock = clock
        self._records: list[Record] = []
        self._lost_records = self._serial = 0
        self._stop_at = math.inf
        self._save_at = -math.inf
        self.catalog = Catalog(clock)
        self.state = RouterState(self.catalog, clock, self._keep)
        self._probe_sender = ProbeSender(self.state)
        self._billing = Billing(self._report)
        self.listener = Listener(sock, build_app(self.state, self._billing), clock)

    async def run(self) -> None:
        """Serves until told to stop, or until the control plane has gone."""
        async with asyncio.TaskGroup() as tasks:
            commands = tasks.create_task(self._handle_commands())
            next_tick = next_report = self._clock()
            while (now := self._clock()) < self._stop_at and not self._drained():
                self.admit(now)
                if now >= next_tick:
                    self.tick(now)
                    next_tick = now + DEADLINES_S
                if now >= next_report and self._records and not self._channel.unsent_bytes:
                    self._report()
                    next_report = now + REPORT_S
                await asyncio.sleep(tuning.TICK_S)
            commands.cancel()
        for model in self.catalog.models.values():
            model.admission.refuse_all(self._clock())
        for exchange in list(self.state.exchanges):
            exchange.fail(errors.shutting_down())
        await asyncio.sleep(REPORT_S)  # give those requests time to send their errors
        self.listener.close()
        self.handle(Snapshot(()))
        self._report()

    def handle(self, command: Command) -> None:
        match command:
            case Snapshot():
                self.state.auth.apply(command.access, self._clock())
                self.state.sampled_share = command.sampled_share
                gone = self.catalog.apply(command, self._clock())
                for exchange in [each for each in self.state.exchanges if each.engine in gone]:
                    spec = exchange.engine.spec
                    was_draining = not (spec.routable or spec.is_stuck)
                    exchange.fail(EngineError(Fault.MOVED if was_draining else Fault.CRASH, "it stopped or hung"))
                for engine in gone:
                    engine.close_idle()
            case Sync():
                self._serial = command.serial
                self._report()
            case BilledCosts():
                self._billing.on_costs(command)
            case Stop():
                self.state.closing = True
                self._stop_at = min(self._stop_at, self._clock() + command.grace_s)

    def admit(self, now: float) -> None:
        for model in self.catalog.models.values():
            calibrating = len(model.admission.fleet.calibrating)
            for replica, probe in model.admission.tick(now):
                self._probe_sender.start(model, replica, probe, now)
            if len(model.admission.fleet.calibrating) < calibrating:
                self._save_at = now
                self._report()

    def tick(self, now: float) -> None:
        self.listener.tick(now)
        _run_checks([*(each.tick for each in self.state.exchanges), *(it.watch for it in self.state.deliveries)], now)
        if not self._channel.unsent_bytes:
            self._report()

    async def _handle_commands(self) -> None:
        async for command in self._channel:
            self.handle(command)
        self.handle(Stop(grace_s=0))

    def _drained(self) -> bool:
        return self.state.closing and not any(
            client.serving or client.flow.write_paused for client in self.listener.connections
        )

    def _keep(self, record: Record) -> None:
        if len(self._records) < MAX_UNSENT_RECORDS:
            self._records.append(record)
        else:
            self._lost_records += 1

    def _report(self, costs_wanted: CostsWanted | None = None) -> None:
        now, models = self._clock(), self.catalog.models
        if saving := now >= self._save_at:
            self._save_at = now + SAVE_S
        loads = {name: model.load(saving) for name, model in models.items()}
        replicas = {
            replica.name: ReplicaLoad(
                replica.in_flight + len(replica.unmetered) + replica.progress.is_slicing,
                now - self.catalog.engines[replica.name].last_output_at,
                replica in fleet.calibrating,
                fleet.is_enabled(replica),
                len(replica.holds.outlooks),
                replica.breaker.state(now),
                replica.breaker.faults,
                replica.breaker.last_fault,
                replica.breaker.failing_s,
            )
            for fleet in (model.admission.fleet for model in models.values())
            for replica in fleet.replicas
        }
        self._channel.send(RouterReport(self._serial, self._records, self._lost_records, loads, replicas, costs_wanted))
        self._records, self._lost_records = [], 0


def _run_checks(checks: list[Callable[[float], None]], now: float, start: int = 0) -> None:
    """Runs a few checks in each turn of the event loop, so that thousands of streams do not hold up a new request."""
    for check in checks[start : (end := start + CHECKS_AT_ONCE)]:
        check(now)
    if end < len(checks):
        asyncio.get_running_loop().call_soon(_run_checks, checks, now, end)
