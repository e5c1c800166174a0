"""Makes edits on the fabric, and leaves none open. Each is written down first, so a later start can cancel it."""

import asyncio
import logging
from pathlib import Path

from pool.config.schema import FabricTable
from pool.errors import PoolError
from pool.node.hardware.liqid.chassis import Edit
from pool.node.hardware.liqid.client import Call, Client, FabricError, RefusedError, connect
from pool.store import open_edit, versioned
from pool.store.open_edit import OpenEdit

CANCEL_S = 15.0

log = logging.getLogger(__name__)


class FabricEditor:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = asyncio.Lock()

    async def make(self, client: Client, settings: FabricTable, edit: Edit) -> None:
        """Carries out an edit. If that fails or is called off, the edit is cancelled."""
        open_, change, commit, cancel = edit.calls
        async with self._lock:
            record = OpenEdit(open_edit.VERSION, settings.model_dump(), open_, cancel, edit.subject)
            versioned.save(self._path, record)  # A save on a thread could outlast an operation that is called off.
            try:
                await self._open(client, open_, edit)
                await client.post(change, edit.change)
                await client.post(commit, edit.subject)
                self._path.unlink()
            except PoolError as error:
                raise FabricError(f"{error}\n{await self._tidy_up()}".strip()) from None
            except BaseException:
                await self._tidy_up()
                raise

    async def cancel_leftover(self) -> None:
        """Cancels the edit that an earlier failure or a killed pool has left. Raises while that cannot be done."""
        async with self._lock:
            if await self._cancel():
                log.info("An edit that the pool had left open on the fabric is cancelled.")

    async def _open(self, client: Client, call: Call, edit: Edit) -> None:
        try:
            await client.post(call, edit.subject)
        except RefusedError as refusal:
            self._path.unlink()  # An edit that is open now is someone else's, and must not be cancelled.
            raise FabricError(f"{refusal} If someone else is editing the fabric, try again after them.") from None

    async def _tidy_up(self) -> str:
        try:
            return "The edit on the fabric was cancelled." if await self._cancel() else ""
        except PoolError as error:
            return f"{error} The pool keeps trying, also after a restart."

    async def _cancel(self) -> bool:
        """Returns whether an edit was open."""
        if not (record := open_edit.load(self._path)):
            return False
        try:
            async with asyncio.timeout(CANCEL_S), connect(FabricTable(**record.fabric)) as client:
                was_open = await _close(client, Call(record.opened_by), Call(record.cancelled_by), record)
        except (FabricError, TimeoutError) as error:
            cause = str(error) or "The fabric did not answer in time."
            raise FabricError(f"{cause} So an edit may still be open there, and block other administrators.") from None
        self._path.unlink()
        return was_open


async def _close(client: Client, open_: Call, cancel: Call, record: OpenEdit) -> bool:
    try:
        await client.post(cancel, record.subject)
    except RefusedError:
        # The edit may never have been opened, but LIQID's error codes are not public. If it can be opened now, it was
        # not open.
        await client.post(open_, record.subject)
        await client.post(cancel, record.subject)
        return False
    return True
