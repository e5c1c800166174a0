"""Takes the orders that change a pool, one at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from msgspec.structs import replace

from pool.control.operations import gpus
from pool.control.operations.apply import apply
from pool.control.operations.messages import (
    AddGpu,
    Apply,
    Care,
    Check,
    Checked,
    Failed,
    Move,
    RemoveGpu,
    Reply,
    Restart,
    Task,
)
from pool.control.operations.transaction import Change, OnProgress
from pool.control.preflight import Inspector
from pool.control.resolver import Resolver
from pool.control.state import Fleet
from pool.errors import PoolError
from pool.node.preflight import storage
from pool.telemetry.recorder import Recorder

CALLED_OFF = "It was called off."
OWN_WORK_S = 2 * 3600.0

T = TypeVar("T")

log = logging.getLogger(__name__)


class Desk:
    def __init__(self, fleet: Fleet, telemetry: Recorder, reread: Callable[[], Resolver]) -> None:
        self.inspector = Inspector(fleet)
        self.turn = asyncio.Lock()
        self.busy_with = "the start of the pool"
        self._interrupted = asyncio.Event()
        self._fleet = fleet
        self._telemetry = telemetry
        self._reread = reread

    async def serve(self, task: Task, say: OnProgress, called_off: Awaitable[object]) -> Reply:
        if task.care.force:
            self.interrupt_own_work()
        change = Change(self._fleet, self.inspector, task.care, say)
        reply = await self.run(
            name := f"`pool {task.command}`", change, partial(self._carry_out, task, change), called_off
        )
        if not isinstance(reply, Checked):
            level = "warning" if isinstance(reply, Failed) else "info"
            self._telemetry.journal.add(f"{name}: {reply.message.splitlines()[0]}", level)
        return reply

    def interrupt_own_work(self) -> None:
        self._interrupted.set()
        self._interrupted.clear()

    async def run_own(self, name: str, work: Callable[[Change], Awaitable[Reply]]) -> Reply:
        """A change that nobody watches, so it cannot be left to take for ever."""

        async def limited() -> Reply:
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(work(change), OWN_WORK_S)
            raise PoolError(f"It took over {OWN_WORK_S / 60:.0f} minutes.")

        change = Change(self._fleet, self.inspector, Care(), lambda subject, text: None)
        return await self.run(
            f"{name} (which a change with --force calls off)", change, limited, self._interrupted.wait()
        )

    async def run(
        self, name: str, change: Change, work: Callable[[], Awaitable[Reply]], called_off: Awaitable[object]
    ) -> Reply:
        """If `called_off` ends first, the work is undone. Cancelling this, as when the pool stops, undoes nothing."""
        stop = asyncio.ensure_future(called_off)
        try:
            if self.turn.locked():
                change.say("", f"Waiting for {self.busy_with} to finish.")
            await _unless(stop, self.turn.acquire())
        except PoolError as error:
            return Failed(str(error))
        try:
            self.busy_with = name
            reply = await _unless(stop, work())
            change.commit()
            return reply
        except Exception as error:
            if not isinstance(error, PoolError):
                log.exception("%s failed", name)
            message = str(error) if isinstance(error, PoolError) else f"{name} failed: {error!r}."
            return Failed("\n".join(filter(None, (message, await change.undo()))), getattr(error, "exit_status", 1))
        finally:
            stop.cancel()
            self.turn.release()

    async def _carry_out(self, task: Task, change: Change) -> Reply:
        await self._fleet.measure_room()
        match task:
            case AddGpu():
                now, models = time.monotonic(), self._telemetry.traffic.models
                return await gpus.add_gpu(change, task, {name: it.recent(now).refused for name, it in models.items()})
            case RemoveGpu():
                return await gpus.remove_gpu(change, task)
            case Move():
                return await gpus.move(change, task)
            case Restart():
                return await gpus.restart(change, task)
            case Apply():
                return await apply(change, task, self._reread)
            case Check():
                await self._fleet.rescan()
                report = await self.inspector.recheck(partial(change.say, "preflight"))
                disks = await asyncio.to_thread(storage.examine, self._fleet.catalog, self._fleet.lineup.path.parent)
                return Checked(replace(report, storage=disks))


async def _unless(stop: asyncio.Future[Any], work: Awaitable[T]) -> T:
    working = asyncio.ensure_future(work)
    try:
        await asyncio.wait([working, stop], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        await asyncio.wait([working])
    if working.cancelled():
        raise PoolError(CALLED_OFF)
    return working.result()
