"""The steps of `pool upgrade`. The old version takes the first two, and the new version the last two.

1. The installed version rehearses all these steps on a temporary pool. If that fails, nothing has changed.
2. The old version writes the ledger and the handover, and executes the new version.
3. The new version reads the handover and the state folder. If that fails, relaunch.py returns to the old version.
4. It adopts the old version's children, and replaces Ray's driver and the router. If those do not start, it hands the
   pool back to the old version.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil
from msgspec.structs import replace

from pool.control.holdings import Holdings
from pool.control.operations.messages import Phase, Result, Upgrade
from pool.control.operations.transaction import Transaction
from pool.control.plane import ControlPlane
from pool.control.router.router import Router
from pool.control.upgrade import facts, relaunch
from pool.control.upgrade.handover import VERSION, Handover, Release
from pool.control.upgrade.rehearse import REINSTALL, rehearse
from pool.control.waiting import until
from pool.errors import PoolError
from pool.node import code
from pool.node.child import keep_descriptor
from pool.serve.launcher import ServeLauncher
from pool.store.folder import StateFolder
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from pool.store.responses import ResponseStore
from pool.telemetry.recorder import Recorder
from router.http.listener import Listener

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LAST_ANSWERS_S = 3.0  # Commands and scrapes that are under way get this long.
DRIVER_S = 180.0

_RESPONSES = "responses"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Takeover:
    """What a version that was executed by an upgrade finds."""

    path: Path
    handover: Handover
    failure: str | None  # If set, this is the old version, and that is why the upgrade returned to it.

    @classmethod
    def of_this_process(cls) -> "Takeover | None":
        path, failure = os.environ.pop(relaunch.HANDOVER, None), os.environ.pop(relaunch.FAILURE, None)
        return cls(Path(path), Handover.load(Path(path)), failure) if path else None

    @property
    def is_committed(self) -> bool:
        return not self.path.exists()

    def responses(self) -> bytes:
        """Returns the stored responses that the last version held in memory."""
        if (descriptor := self.handover.descriptors.get(_RESPONSES)) is None:
            return b""
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0)


@dataclass
class Upgrader:
    release: Release
    code: Path  # This version's copy of its code.
    folder: StateFolder
    holdings: Holdings
    plane: ControlPlane
    router: Router
    launcher: ServeLauncher
    ledger_writer: LedgerWriter
    key_watcher: KeyWatcher
    responses: ResponseStore
    recorder: Recorder
    save_costs: Callable[[], Awaitable[None]]
    listeners: Collection[Listener]  # Those of the admin socket and the ops port.

    async def upgrade(self, transaction: Transaction, request: Upgrade) -> NoReturn:
        """Returns only by raising, and nothing has changed then."""
        operation = transaction.operation
        self._require_nothing_to_lose()
        if request.rehearse:
            transaction.say("", f"Trying the version that is installed in {sys.prefix}.")
            await rehearse(self._describe(operation.id), self.folder)
        operation.can_be_cancelled = False
        transaction.say("", "Handing the pool over to it.")
        with contextlib.ExitStack() as undo:
            descriptors = await self._pause(undo)
            self._require_nothing_to_lose()
            self._execute(replace(self._describe(operation.id), descriptors=descriptors, actor=operation.actor), undo)

    async def take_over(self, takeover: Takeover) -> None:
        """Adopts all that the old version ran, and goes on with its operation."""
        handover, cluster = takeover.handover, self.launcher.cluster
        facts.adopt_replicas(handover.pool, self.plane, self.launcher)
        takeover.path.unlink()  # From here on, relaunch.py does not return to the old version.
        for descriptor in handover.descriptors.values():
            os.close(descriptor)
        code.make_current(self.code)
        _reap_others({helper.child.pid for helper in handover.helpers})
        if handover.ray_head:
            cluster.head.address = handover.ray_address
            await cluster.head.adopt(handover.ray_head)
        await self.router.adopt(handover.router, are_outgoing=not takeover.failure)
        (queue := self.plane.queue).started.set()
        operation = queue.submit(
            "`pool upgrade`", lambda _: self._finish(takeover), Upgrade(), handover.actor, resumed_id=handover.operation
        )
        operation.can_be_cancelled = False

    async def _finish(self, takeover: Takeover) -> Result:
        before = takeover.handover
        if takeover.failure:
            cause = takeover.failure.rstrip(".")
            raise PoolError(
                f"The installed version failed to start: {cause}.\n"
                f"The pool goes on with the version that it had, {before.release.version}. {REINSTALL}"
            )
        await self.plane.context.inventory.measure_budget()
        try:
            await self._until_driver_works()
            await self.router.renew()
        except PoolError as error:
            await self._hand_back(before, str(error))
        log.info("The pool now runs gpu-pool %s.", self.release.version)
        old, new = before.release.version, self.release.version
        change = f"from {old} to {new}" if old != new else f"to the code in {sys.prefix}, whose version is still {new}"
        return Result(f"Upgraded {change}. The old router workers exit when their streams have ended.")

    async def _until_driver_works(self) -> None:
        """The driver first speaks when Serve has the engines' applications from it."""
        driver = self.launcher.cluster.driver
        if self.launcher.cluster.head.address and self.plane.state.has_managed_models:
            await until(lambda: driver.has_spoken or driver.failure, DRIVER_S)
            if not driver.has_spoken:
                raise PoolError(driver.failure or f"Its Ray driver did not start within {DRIVER_S:g} s.")

    async def _hand_back(self, before: Handover, failure: str) -> NoReturn:
        try:
            with contextlib.ExitStack() as undo:
                kept = {"release": before.release, "code": before.code, "actor": before.actor}
                descriptors = await self._pause(undo)
                handover = replace(self._describe(before.operation), descriptors=descriptors, **kept)
                self._execute(handover, undo, failure)
        except PoolError as error:
            raise PoolError(
                f"The installed version failed to start: {failure}\nThe old router still serves, but the old control "
                f"plane could not return: {error} {REINSTALL}"
            ) from None

    def _require_nothing_to_lose(self) -> None:
        if any(it.phase is Phase.QUEUED for it in self.plane.queue.operations.values()):
            raise PoolError(
                "Another command or a repair is waiting, and an upgrade would lose it. Upgrade once that has ended."
            )
        if self.key_watcher.has_lost_its_file:
            raise PoolError(f"An upgrade now would lose the keys. {self.key_watcher.problem}")

    def _describe(self, operation: str) -> Handover:
        """Returns the handover without the descriptors, which only an exec can pass on."""
        address = self.launcher.cluster.head.address
        return Handover(VERSION, self.release, self.code, operation, facts.facts_of(self.plane), address)

    async def _pause(self, undo: contextlib.ExitStack) -> dict[str, int]:
        """Stops taking commands and reports, and writes what is held in memory. Returns the descriptors of that."""
        await self._pause_listeners(undo)
        with contextlib.suppress(PoolError):  # The handover has the costs too.
            await self.save_costs()
        await self.launcher.cluster.head.pause(undo)
        await self.router.pause(undo)
        await self.ledger_writer.pause(undo)
        await self.recorder.write_log()
        image = await self.responses.image()
        if self.router.is_stopping:
            raise PoolError("The pool is stopping.")
        return _in_memory_file(_RESPONSES, image, undo)

    def _execute(self, handover: Handover, undo: contextlib.ExitStack, failure: str | None = None) -> NoReturn:
        """Executes the installed version, or after a failure the version that `handover` names."""
        replace(
            handover,
            descriptors=handover.descriptors | self.holdings.keep(undo),
            hash_seed=self.holdings.hash_seed,
            ray_head=self.launcher.cluster.head.handle(undo),
            router=self.router.handle(undo),
        ).save(path := self.folder.handover)
        undo.callback(path.unlink)
        undo.callback(signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP_SIGNALS)
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # They wait until the new version can drain.
        script = handover.code / Path(*relaunch.__name__.split(".")).with_suffix(".py")
        settings = {relaunch.HANDOVER: str(path)} | ({relaunch.FAILURE: failure} if failure else {})
        os.execve(sys.executable, [sys.executable, "-P", str(script), *sys.argv[1:]], os.environ | settings)

    async def _pause_listeners(self, undo: contextlib.ExitStack) -> None:
        """New connections wait in the sockets' queues for the next version."""
        for listener in self.listeners:
            listener.retire()
            undo.callback(setattr, listener, "is_retiring", False)
        await asyncio.sleep(0.2)  # A connection that was just accepted sends its request meanwhile.
        connections = [connection for listener in self.listeners for connection in listener.connections]
        # The request of `pool upgrade` itself stays open.
        await until(lambda: sum(each.serving for each in connections) <= 1, LAST_ANSWERS_S)


def _in_memory_file(name: str, contents: bytes, undo: contextlib.ExitStack) -> dict[str, int]:
    """Returns a descriptor under that name. The handover file is on the disk, which prompts must not reach."""
    if sys.platform != "linux" or not contents:
        return {}
    with open(os.memfd_create(name), "wb") as file:
        file.write(contents)
        return {name: keep_descriptor(file.fileno(), undo)}


def _reap_others(adopted: set[int]) -> None:
    """The old version's other children, such as Ray's driver, lost their lifelines. Only their parent can reap them."""
    for child in psutil.Process().children():
        if child.pid not in adopted:
            threading.Thread(target=child.wait, daemon=True).start()  # It may be a child that never exits.
