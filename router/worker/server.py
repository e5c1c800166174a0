"""A worker's main loop: it applies commands and snapshots, sends reports, and enforces timeouts."""

import asyncio
import contextlib
import math
import socket
import time
from collections.abc import Callable

from router import errors
from router.api.app import build_app
from router.api.billing import Billing
from router.channel import Channel
from router.errors import EngineError, Fault
from router.http.listener import Handoff, Listener
from router.lag import BusyMeter, LagMeter
from router.link import AuthorityLink, Dial
from router.messages import SILENT_S, Configure, Heard, Load, Pool, Pulse, SendProbe
from router.protocol import (
    BilledCosts,
    CostsWanted,
    Record,
    Snapshot,
    Stop,
    Sync,
    WorkerCommand,
    WorkerLoad,
    WorkerReport,
)
from router.request.probes import ProbeSender
from router.state import WorkerState

PULSE_S = 0.1
REPORT_S = 0.2
CHECK_S = 1.0
LAST_WAIT_S = 1.0
CHECKS_AT_ONCE = 128
MAX_UNSENT_RECORDS = 100_000


class Worker:
    def __init__(
        self,
        listening: socket.socket,
        channel: Channel[WorkerReport, WorkerCommand],
        dial: Dial,
        handoff: Handoff | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._channel = channel
        self._clock = clock
        self._busy = BusyMeter()
        self._records: list[Record] = []
        self._lost_records = self._serial = 0
        self._stop_at, self._checked_at = math.inf, clock()
        self.link = AuthorityLink(dial, self._on_news, clock)
        self.state = WorkerState(self.link, LagMeter(), clock, self._keep)
        self.is_configured = asyncio.Event()
        self._probe_sender = ProbeSender(self.state)
        self._billing = Billing(self._report)
        self.listener = Listener(listening, build_app(self.state, self._billing), clock, handoff)

    async def run(self) -> None:
        """Serves until told to stop, or until the control plane has gone."""
        async with asyncio.TaskGroup() as tasks:
            loops = [tasks.create_task(it) for it in (self.link.run(), self._handle_commands(), self._keep_checking())]
            next_report = self._clock()
            while (now := self._clock()) < self._stop_at and not self._is_drained:
                self.pulse()
                if now >= next_report and self._records and not self._channel.unsent_bytes:
                    self._report()
                    next_report = now + REPORT_S
                await self.state.lag.sleep(PULSE_S)
            await self._end_requests()
            for loop in loops:
                loop.cancel()
        self._report()
        self.link.close()  # the authority records the requests that are still open
        await self._channel.drained()

    def handle(self, command: WorkerCommand) -> None:
        match command:
            case Sync():
                self._serial = command.serial
                self._report()
            case BilledCosts():
                self._billing.on_costs(command)
            case Stop():
                self._stop_at = min(self._stop_at, self._clock() + command.grace_s)
                if command.has_successor:
                    self.listener.retire()
                else:
                    self.state.closing = True

    def pulse(self) -> None:
        """Tells the authority what this worker holds, unless the last pulse is still unanswered."""
        state = self.state
        if self.link.is_up and state.lag.begin_round_trip():
            budgets = state.body_budget, state.answer_budget, state.transcript_budget
            load = Load(len(self.listener.connections), *(budget.held_bytes for budget in budgets))
            self.link.send(Pulse(load, self.listener.is_retiring))

    async def check(self, now: float) -> None:
        """Enforces deadlines, and tells the authority which engines have spoken and which streams have not."""
        state, since, self._checked_at = self.state, self._checked_at, now
        self.listener.tick(now)
        self.link.enforce_deadline(now)
        for index, exchange in enumerate(list(state.exchanges), 1):
            exchange.tick(now)
            if not index % CHECKS_AT_ONCE:  # thousands of streams must not hold up a new request
                await asyncio.sleep(0)
        if heard := {
            name: it.last_output_at for name, it in state.catalog.engines.items() if it.last_output_at >= since
        }:
            self.link.send(Heard(heard))
        for exchange in [each for each in state.exchanges if each.heard_at <= now - SILENT_S]:
            if exchange.on_silence:
                exchange.on_silence()
        if not self._channel.unsent_bytes:
            self._report()

    @property
    def _is_drained(self) -> bool:
        connections = self.listener.connections
        if self.state.closing:
            return not any(client.serving or client.flow.write_paused for client in connections)
        return self.listener.is_retiring and self.listener.is_empty and not self.link.has_requests

    async def _keep_checking(self) -> None:
        await self.is_configured.wait()  # until then, clients would be told that no model exists
        while True:
            await self.check(self._clock())
            await asyncio.sleep(CHECK_S)

    async def _handle_commands(self) -> None:
        async for command in self._channel:
            self.handle(command)
        self.handle(Stop(grace_s=0))

    async def _end_requests(self) -> None:
        self.state.closing = True
        self.link.fail_waiting(errors.shutting_down)
        for exchange in list(self.state.exchanges):
            exchange.fail(errors.shutting_down())
        await asyncio.sleep(REPORT_S)  # give those requests time to send their errors
        self.listener.close()
        self._apply(Snapshot(()))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WAIT_S):
                while self.link.has_requests:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)

    def _on_news(self, news: Configure | Pool | SendProbe) -> None:
        state = self.state
        match news:
            case Configure():
                self._apply(news.snapshot)
                self.is_configured.set()
                state.lag.forget_round_trip()  # a new authority begins with this message, and has had no pulse
            case Pool():
                state.pool, state.gate.slots, others = news, news.slots, news.others
                if news.answers_pulse:
                    state.lag.end_round_trip()
                state.body_budget.elsewhere_bytes = others.body_bytes
                state.answer_budget.elsewhere_bytes = others.answer_bytes
                state.transcript_budget.elsewhere_bytes = others.transcript_bytes
                self.listener.share_with(news.other_workers, others.connections)
            case SendProbe():
                self._probe_sender.start(news)

    def _apply(self, snapshot: Snapshot) -> None:
        state = self.state
        state.auth.apply(snapshot.access)
        state.sampled_share = snapshot.sampled_share
        gone = state.catalog.apply(snapshot)
        for exchange in [each for each in state.exchanges if each.engine in gone]:
            spec = exchange.engine.spec
            was_draining = not (spec.routable or spec.is_stuck)
            exchange.fail(EngineError(Fault.MOVED if was_draining else Fault.CRASH, "it stopped or hung"))
        for engine in gone:
            engine.close_idle()

    def _keep(self, record: Record) -> None:
        if len(self._records) < MAX_UNSENT_RECORDS:
            self._records.append(record)
        else:
            self._lost_records += 1

    def _report(self, costs_wanted: CostsWanted | None = None) -> None:
        if not self.is_configured.is_set():  # the first report says that this worker serves
            return
        self.link.flush()  # if this worker dies, the authority must not write a second record for these requests
        state = self.state
        delays = round(state.lag.lag_s, 4), round(state.catalog.pump.delay_s, 4)
        load = WorkerLoad(self._busy.read(), *delays, state.gate.shed, len(self.listener.connections))
        self._channel.send(WorkerReport(self._serial, self._records, self._lost_records, load, costs_wanted))
        self._records, self._lost_records = [], 0
