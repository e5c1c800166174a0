"""The only writer of the desired state. A new value is saved first, and takes effect only then.

An operation stages one value after another, and then commits. The file holds the committed value all along, with the
staged value beside it as `pending`. So neither a rollback nor a restart of the pool depends on a further save.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

import msgspec

from pool.domain.desired import DesiredState, Drain
from pool.domain.pool_state import PoolState
from pool.store.desired_state import StoredState
from pool.store.versioned import SaveError

SAVE_TIMEOUT_S = 10.0

Change = Callable[[DesiredState], DesiredState]


class StateWriter:
    def __init__(self, state: PoolState, save: Callable[[StoredState], Awaitable[None]]) -> None:
        self._state = state
        self._save = save
        self._on_disk: StoredState | None = None  # None while the file's contents are not known.
        self._lock = asyncio.Lock()

    async def stage(self, change: Change) -> None:
        """Makes a changed value current, and keeps the earlier value for a rollback. If it raises, nothing changed."""
        async with self._lock:
            earlier, desired = [*self._state.earlier, self._state.desired], change(self._state.desired)
            await self._write(earlier, desired)
            self._state.earlier, self._state.desired = earlier, desired

    async def commit(self, finish: Change) -> None:
        """Makes the current value the one that a restart begins from, and forgets the earlier values."""
        async with self._lock:
            if self._state.earlier:
                desired = replace(finish(self._state.desired), drain=Drain())
                await self._write([], desired)
                self._state.earlier, self._state.desired = [], desired

    async def restore_earlier(self, drain: Drain) -> None:
        """Makes the most recent earlier value current again. This cannot fail."""
        async with self._lock:
            self._state.desired = replace(self._state.earlier.pop(), drain=drain)

    async def amend(self, change: Change) -> None:
        """Records a fact that no rollback may undo, such as a quarantine, by changing the earlier values too.

        A faulty GPU must leave service even on a full disk. So a failed save is left for `flush` to repeat.
        """
        async with self._lock:
            earlier, desired = list(map(change, self._state.earlier)), change(self._state.desired)
            with contextlib.suppress(SaveError):
                await self._write(earlier, desired)
            self._state.earlier, self._state.desired = earlier, desired

    async def flush(self) -> None:
        """Brings the file up to date after a rollback or a failed save."""
        async with self._lock:
            await self._write(self._state.earlier, self._state.desired)

    async def _write(self, earlier: list[DesiredState], desired: DesiredState) -> None:
        stored = current = StoredState.of(desired)
        if earlier and (committed := StoredState.of(earlier[0])) != current:
            stored = msgspec.structs.replace(committed, pending=current)
        if stored == self._on_disk:
            return
        before, self._on_disk = self._on_disk, None
        try:
            async with asyncio.timeout(SAVE_TIMEOUT_S):
                await self._save(stored)
        except SaveError:
            self._on_disk = before  # A save that fails leaves the file as it was.
            raise
        except TimeoutError:
            raise SaveError(
                f"The state folder took over {SAVE_TIMEOUT_S:g} s to save a file. Check its disk."
            ) from None
        self._on_disk = stored
