"""The steps of `pool upgrade`. The old version takes the first two, and the new version the last two.

1. The installed version rehearses in a process of its own. If it fails, nothing has changed.
2. The old version writes the ledger and the handover, and executes the new version.
3. The new version adopts the engines, Ray and the router. If it fails before that, relaunch.py returns to the old.
4. It replaces the router's processes. If the new ones do not start, it hands the pool back to the old version.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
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
from pool.control.waiting import until
from pool.errors import PoolError
from pool.interpreter import python_module
from pool.node import code, logs
from pool.node.child import Child, describe_exit
from pool.serve.launcher import ServeLauncher
from pool.store.folder import StateFolder
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger_writer import LedgerWriter
from pool.telemetry.recorder import Recorder
from router.http.listener import Listener

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
REHEARSAL_S = 180.0
LAST_ANSWERS_S = 3.0  # Commands and scrapes that are under way get this long.
DOES_NOT_FIT = 3  # The rehearsal's exit status for a version that works, but not beside the running processes.

_REINSTALL = "Install a version that works before the next `pool up`."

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
    recorder: Recorder
    save_costs: Callable[[], Awaitable[None]]
    listeners: Collection[Listener]  # Those of the admin socket and the ops port.

    async def upgrade(self, transaction: Transaction) -> NoReturn:
        """Returns only by raising, and nothing has changed then."""
        transaction.say("", f"Trying the version that is installed in {sys.prefix}.")
        await self._rehearse(transaction.operation.id)
        if any(it.phase is Phase.QUEUED and not it.is_background for it in self.plane.queue.operations.values()):
            raise PoolError("Another command is waiting, and an upgrade would lose it. Upgrade once that has ended.")
        if self.key_watcher.problem and self.key_watcher.keys is not None:
            raise PoolError(f"Nothing was changed, because an upgrade would lose the keys. {self.key_watcher.problem}")
        transaction.operation.can_be_cancelled = False
        transaction.say("", "Handing the pool over to it.")
        await self._hand_over(self._handover(transaction.operation.id))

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
            "`pool upgrade`", lambda _: self._finish(takeover), Upgrade(), resumed_id=handover.operation
        )
        operation.can_be_cancelled = False

    async def _finish(self, takeover: Takeover) -> Result:
        before = takeover.handover
        if takeover.failure:
            cause = takeover.failure.rstrip(".")
            raise PoolError(
                f"The installed version failed to start: {cause}.\n"
                f"The pool goes on with the version that it had, {before.release.version}. {_REINSTALL}"
            )
        try:
            await self.router.renew()
        except PoolError as error:
            handover = replace(self._handover(before.operation), release=before.release, code=before.code)
            await self._hand_over(handover, failure=str(error))
        log.info("The pool now runs gpu-pool %s.", self.release.version)
        versions = f"from {before.release.version} to {self.release.version}"
        return Result(f"Upgraded {versions}. The old router workers exit when their streams have ended.")

    def _handover(self, operation: str) -> Handover:
        address = self.launcher.cluster.head.address
        return Handover(VERSION, self.release, self.code, operation, facts.facts_of(self.plane), address)

    async def _rehearse(self, operation: str) -> None:
        path, log_file = self.folder.run / "rehearsal", self.folder.log("upgrade")
        self._handover(operation).save(path)
        try:
            child = Child.start(
                [*python_module("pool.cli.rehearsal"), str(path)], log_file, heading="starting a rehearsal"
            )
            status = await asyncio.wait_for(child.wait(), REHEARSAL_S)
        except TimeoutError:
            raise PoolError(
                f"The installed version did not start within {REHEARSAL_S:g} s. Nothing was changed."
            ) from None
        finally:
            path.unlink()
        if status:
            cause = " | ".join(await asyncio.to_thread(logs.error_lines, log_file)).removeprefix("error: ")
            if status == DOES_NOT_FIT:
                raise PoolError(f"{cause}\nNothing was changed.")
            raise PoolError(
                f"The installed version does not work: {cause.rstrip('.') or f'it {describe_exit(status)}'}.\n"
                f"Nothing was changed. {_REINSTALL} `pool logs upgrade` has more."
            )

    async def _hand_over(self, handover: Handover, failure: str | None = None) -> NoReturn:
        """Executes the installed version, or after a failure the version that `handover` names."""
        with contextlib.ExitStack() as undo:
            await self._pause_listeners(undo)
            with contextlib.suppress(PoolError):  # The handover has the costs too.
                await self.save_costs()
            await (head := self.launcher.cluster.head).pause(undo)
            await self.router.pause(undo)
            await self.ledger_writer.write()
            if self.ledger_writer.holds_requests:
                raise PoolError(f"Nothing was changed, as an upgrade would lose requests. {self.ledger_writer.problem}")
            await self.recorder.write_log()

            # Nothing is awaited from here on, so the state cannot change.
            if self.router.is_stopping:
                raise PoolError("The pool is stopping.")
            handover = replace(
                handover,
                pool=facts.facts_of(self.plane),
                ray_address=head.address,
                descriptors=self.holdings.keep(undo),
                hash_seed=self.holdings.hash_seed,
                ray_head=head.handle(undo),
                router=self.router.handle(undo),
            )
            handover.save(path := self.folder.run / "handover")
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
        await until(lambda: sum(each.serving for each in connections) <= 1, LAST_ANSWERS_S)  # One follows this upgrade.


def _reap_others(adopted: set[int]) -> None:
    """The old version's other children, such as Ray's driver, lost their lifelines. Only their parent can reap them."""
    for child in psutil.Process().children():
        if child.pid not in adopted:
            asyncio.get_running_loop().run_in_executor(None, child.wait)
