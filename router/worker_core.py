"""The main loop of a process that carries requests: it applies commands and snapshots, reports, and enforces timeouts.

A subclass supplies the requests. worker/server.py takes them from clients, and batches/runner.py from files.
"""

import asyncio
import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from router import errors
from router.channel import Channel
from router.control_link import ControlLink
from router.errors import EngineError, Fault
from router.lag import BusyMeter, LagMeter
from router.link import AuthorityLink, Dial
from router.messages import SILENT_S, Configure, Heard, Pool, Pulse, SendProbe
from router.protocol import Record, Snapshot, Stop, Sync, WorkerCommand, WorkerLoad, WorkerReport
from router.questions import Ask, Keep, Reply
from router.request.probes import ProbeSender
from router.state import WorkerState

PULSE_S = 0.1
REPORT_S = 0.2
CHECK_S = 1.0
LAST_WAIT_S = 1.0
CHECKS_AT_ONCE = 128
MAX_UNSENT_RECORDS = 100_000
MAX_UNSENT_BYTES = 128 << 20  # beyond this, responses are not stored, because the control plane is not reading


class WorkerCore(ABC):
    def __init__(self, channel: Channel[WorkerReport, WorkerCommand], dial: Dial, clock: Callable[[], float]) -> None:
        self._channel = channel
        self._clock = clock
        self._busy = BusyMeter()
        self._records: list[Record] = []
        self._lost_records = self._serial = 0
        self._stop_at, self._checked_at = math.inf, clock()
        self.link = AuthorityLink(dial, self._on_news, clock)
        control = ControlLink(self._report, self._send_to_store)
        self.state = WorkerState(self.link, control, LagMeter(), clock, self._keep)
        self.is_configured = asyncio.Event()
        self._probe_sender = ProbeSender(self.state)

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
            case Reply():
                self.state.control.on_reply(command)
            case Stop():
                self._stop_at = min(self._stop_at, self._clock() + command.grace_s)
                self._begin_to_stop(command.has_successor)

    def pulse(self) -> None:
        """Tells the authority what this worker holds, unless the last pulse is still unanswered."""
        if self.link.is_up and self.state.lag.begin_round_trip():
            self.link.send(self._describe_load())

    async def check(self, now: float) -> None:
        """Enforces deadlines, and tells the authority which engines have spoken and which streams have not."""
        state, since, self._checked_at = self.state, self._checked_at, now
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
    @abstractmethod
    def _is_drained(self) -> bool:
        """Whether it has been told to stop, and has nothing left to finish."""

    @abstractmethod
    def _describe_load(self) -> Pulse: ...

    @abstractmethod
    def _begin_to_stop(self, has_successor: bool) -> None: ...

    @abstractmethod
    async def _close_clients(self) -> None: ...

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
        await self._close_clients()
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
            case SendProbe():
                self._probe_sender.start(news)

    def _apply(self, snapshot: Snapshot) -> None:
        state = self.state
        state.auth.apply(snapshot.access)
        state.sampled_share, state.storage = snapshot.sampled_share, snapshot.storage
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

    def _send_to_store(self, keep: Keep) -> None:
        if self._channel.unsent_bytes < MAX_UNSENT_BYTES:
            self._report(keep=keep)

    def _report(self, ask: Ask | None = None, keep: Keep | None = None) -> None:
        if not self.is_configured.is_set():  # the first report says that this worker serves
            return
        self.link.flush()  # if this worker dies, the authority must not write a second record for these requests
        state = self.state
        delays = round(state.lag.lag_s, 4), round(state.catalog.pump.delay_s, 4)
        load = WorkerLoad(self._busy.read(), *delays, state.gate.shed, self._describe_load().load.connections)
        self._channel.send(WorkerReport(self._serial, self._records, self._lost_records, load, ask, keep))
        self._records, self._lost_records = [], 0
