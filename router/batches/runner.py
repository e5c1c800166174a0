"""The batch runner: a worker whose requests are lines. It brings each unfinished batch one stage further, by turns."""

import asyncio
import fcntl
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from msgspec.structs import replace

from router.batches.disk import Disk
from router.batches.feeder import LINES_AT_ONCE, Feeder
from router.batches.line import request_id_of
from router.batches.objects import Batch, Mistake, Result, Status, result_json
from router.batches.purse import Purse
from router.batches.validation import Validation
from router.channel import Channel
from router.dialects.requests import BY_PATH
from router.link import Dial
from router.messages import Load, Pulse
from router.protocol import KeySpec, WorkerCommand, WorkerReport
from router.worker_core import WorkerCore

POLL_S = 0.2
RETRY_S = 5.0

_CANCELLED = Mistake("batch_cancelled", "The batch was cancelled before this request had been run.")
_LOST = Mistake("file_lost", "A file of this batch is gone from the pool's disk. Upload the input again.")
_EXPIRED = Mistake("batch_expired", "This request could not be run before the completion window expired.")

log = logging.getLogger(__name__)


class _Due(NamedTuple):
    """A batch's next stage."""

    lane: Hashable  # only one batch at a time is in each lane
    work: Callable[[], Awaitable[None]]
    ends_it: bool = False


class _Stage(NamedTuple):
    due: _Due
    task: asyncio.Task[None]


class BatchRunner(WorkerCore):
    def __init__(
        self, channel: Channel[WorkerReport, WorkerCommand], dial: Dial, clock: Callable[[], float] = time.monotonic
    ) -> None:
        super().__init__(channel, dial, clock)
        self._disk = Disk(self.state, threads=1)  # with one thread, a stage's last commit precedes the next stage
        self._stages: dict[str, _Stage] = {}  # by batch id
        self._validated_at: dict[str, float] = {}  # by owner
        self._purses = WeakValueDictionary[str, Purse]()  # by owner
        self._wake = asyncio.Event()
        self._last_failure = ""
        self._steering = asyncio.create_task(self._steer())

    @property
    def _is_drained(self) -> bool:
        return self._steering.done()

    def _describe_load(self) -> Pulse:
        """It takes no connections and no probes, and what it holds must not count against live requests."""
        return Pulse(Load(), is_retiring=True)

    def _begin_to_stop(self, has_successor: bool) -> None:
        if not self._steering.cancelling():
            self._steering.cancel()

    async def _close_clients(self) -> None:
        await asyncio.wait([self._steering])

    async def _steer(self) -> None:
        await self.is_configured.wait()
        with (self._disk.store.folder / "runner.lock").open("a") as lock:
            await self._disk.call(fcntl.flock, lock, fcntl.LOCK_EX)  # a killed pool's runner may still be exiting
            async with asyncio.TaskGroup() as tasks:
                while True:
                    self._wake.clear()
                    await self._guarded(partial(self._step, tasks))
                    with suppress(TimeoutError):
                        async with asyncio.timeout(POLL_S):
                            await self._wake.wait()

    async def _step(self, tasks: asyncio.TaskGroup) -> None:
        stages = self._stages = {name: stage for name, stage in self._stages.items() if not stage.task.done()}
        unfinished = await self._disk.call(self._disk.store.unfinished)
        lanes = {stage.due.lane for stage in stages.values()}
        for owner, batch in sorted(unfinished, key=lambda each: self._validated_at.get(each.owner, 0)):
            if not (due := self._due(owner, batch)):
                continue
            if stage := stages.get(batch.id):
                if due.ends_it and not (stage.due.ends_it or stage.task.cancelling()):
                    stage.task.cancel()
            elif due.lane not in lanes:
                lanes.add(due.lane)
                stages[batch.id] = _Stage(
                    due, task := tasks.create_task(self._guarded(partial(self._work_on, batch, due)))
                )
                task.add_done_callback(lambda _: self._wake.set())

    def _due(self, owner: str, batch: Batch) -> _Due | None:
        """Returns the batch's next stage, or None if it must wait. A lost key file makes it wait, not cancel."""
        auth, date = self.state.auth, self.state.date()
        key = auth.by_digest.get(owner)
        is_revoked = key.has_expired(date) if key else auth.access.keys is not None and self.link.is_up
        if batch.status is Status.CANCELLING or is_revoked:
            return _Due(batch.id, partial(self._end, batch, Status.CANCELLED, _CANCELLED), ends_it=True)
        if date >= batch.expires_at:
            return _Due(batch.id, partial(self._end, batch, Status.EXPIRED, _EXPIRED), ends_it=True)
        if key and batch.status is Status.VALIDATING:
            return _Due("validation", partial(self._validate, batch, key))
        return _Due((owner, batch.model), partial(self._run, batch, key)) if key else None

    async def _work_on(self, batch: Batch, due: _Due) -> None:
        try:
            await due.work()
        except* FileNotFoundError:
            await self._disk.call(self._disk.store.end, batch.id, Status.FAILED, [_LOST], self.state.date())

    async def _validate(self, batch: Batch, key: KeySpec) -> None:
        owner, state, store = key.digest, self.state, self._disk.store
        route, self._validated_at[owner] = BY_PATH[batch.endpoint], state.clock()

        def context_of(name: str) -> int | None:
            (model := state.catalog.find(name, key, route.task)).check_route(route)
            return model.spec.context_length

        found = Validation(route, context_of)
        try:
            await asyncio.to_thread(found.read, store.path_of(batch.input_file_id))
        finally:
            found.is_over = True
        if found.mistakes:
            await self._disk.call(store.end, batch.id, Status.FAILED, found.mistakes, state.date())
        else:
            await self._disk.call(store.begin, owner, batch.id, found.model, found.lines, state.date())

    async def _run(self, batch: Batch, key: KeySpec) -> None:
        def current_key() -> KeySpec:
            return replace(self.state.auth.by_digest.get(key.digest, key), flex=True, falls_back=False)

        feeder = Feeder(self.state, self._disk, self._purses.setdefault(key.digest, Purse()), current_key, batch)
        await self._end(batch, Status.COMPLETED, await feeder.run())

    async def _end(self, batch: Batch, status: Status, cause: Mistake | None) -> None:
        """Gives each line that has not run the cause as its result."""
        disk = self._disk
        while lines := await disk.call(disk.store.lines, batch.id, None, 8 * LINES_AT_ONCE):
            results = [Result(it, result_json(request_id_of(batch, it), it, None, cause)) for it in lines]
            await disk.call(disk.store.commit, batch.id, results)
        mistakes = [cause] if cause and status is Status.COMPLETED else []  # any other status explains itself
        await disk.call(disk.store.end, batch.id, status, mistakes, self.state.date())

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        """A stage that fails begins again from what is stored."""
        try:
            await work()
        except Exception as error:
            if repr(error) != self._last_failure:
                self._last_failure = repr(error)
                log.exception("a batch is held up")
            await asyncio.sleep(RETRY_S)
