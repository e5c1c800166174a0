"""Runs the lines of one batch. Admission decides how many run, so the feeder only keeps a few more waiting there."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from router.batches.disk import Disk
from router.batches.line import LineRequest
from router.batches.objects import Batch, Line, Mistake, Result
from router.batches.purse import Purse, most_cost_nano
from router.errors import ApiError
from router.protocol import KeySpec, Outcome, Price
from router.state import WorkerState

WAITING_LINES = 64
MAX_OPEN_LINES = 8192
MAX_OPEN_BYTES = 32 << 20
POLL_S = 0.02
COMMIT_S, COMMIT_BYTES = 0.2, 4 << 20  # a crash loses the results since the last commit, whose lines then run again
RECOUNT_S = 5.0  # with no result to commit, the key's money and storage are checked this often
LINES_AT_ONCE = 512
MAX_TRIES = {Outcome.FAILED: 3, Outcome.REFUSED: 10, Outcome.UNAVAILABLE: 10}  # that engines may end in each way


class Feeder:
    def __init__(self, state: WorkerState, disk: Disk, purse: Purse, key: Callable[[], KeySpec], batch: Batch) -> None:
        self._state = state
        self._disk = disk
        self._purse = purse
        self._key = key
        self._batch = batch
        self._tasks: dict[Line, asyncio.Task[None]] = {}
        self._waiting: dict[Line, LineRequest | None] = {}  # each line that may not be placed, with its latest try
        self._open_bytes = self._paid_lines = 0
        self._paying = asyncio.Lock()
        self._results: list[Result] = []
        self._committed_at = state.clock()
        self._obstacle: Mistake | None = None

    async def run(self) -> Mistake | None:
        """Returns once every line has a result, or returns what keeps the remaining lines from running."""
        with self._disk.store.path_of(self._batch.input_file_id).open("rb") as self._input:
            try:
                await self._check_room()
                async with asyncio.TaskGroup() as tasks:
                    await self._feed(tasks)
                    while self._tasks:
                        if self._obstacle:
                            self._call_off_waiting_lines()
                        await self._pause()
            finally:
                await self._commit()
        return self._obstacle

    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        line = None
        while lines := await self._disk.call(self._disk.store.lines, self._batch.id, line, LINES_AT_ONCE):
            for line in lines:
                while not (self._obstacle or self._has_room_for(line)):
                    await self._pause()
                if self._obstacle:
                    return
                self._open_bytes, self._waiting[line] = self._open_bytes + line.size, None
                self._tasks[line] = task = tasks.create_task(self._serve(line))
                task.add_done_callback(partial(self._close, line))

    def _price(self) -> Price | None:
        with suppress(ApiError):  # each line will get this error as its result
            return self._state.catalog.find(self._batch.model or "", self._key()).spec.price
        return None

    def _has_room_for(self, line: Line) -> bool:
        has_memory = len(self._tasks) < MAX_OPEN_LINES and self._open_bytes + line.size <= MAX_OPEN_BYTES
        return not self._tasks or (has_memory and len(self._waiting) < WAITING_LINES)

    def _close(self, line: Line, _: object) -> None:
        self._open_bytes -= line.size
        self._waiting.pop(line, None)
        del self._tasks[line]

    def _call_off_waiting_lines(self) -> None:
        for task in (self._tasks[line] for line in self._waiting):
            if not task.cancelling():
                task.cancel()

    async def _pause(self) -> None:
        wait_s = (COMMIT_S if self._paid_lines else 0) if self._results else RECOUNT_S
        is_large = sum(len(result.json) for result in self._results) > COMMIT_BYTES
        if is_large or self._state.clock() >= self._committed_at + wait_s:
            await self._commit()
            await self._check_room()
        else:
            await asyncio.sleep(POLL_S)
        self._waiting = {line: it for line, it in self._waiting.items() if not (it and it.is_placed)}

    async def _commit(self) -> None:
        results = self._results.copy()
        cost_nano = sum(result.cost_nano for result in results)
        try:
            if results:
                await self._disk.call(self._disk.store.commit, self._batch.id, results)
        finally:
            del self._results[: len(results)]
            self._purse.reserved_nano -= cost_nano
            self._purse.stored_nano += cost_nano
        self._committed_at = self._state.clock()

    async def _check_room(self) -> None:
        """Raises if the disk is nearly full, and notes if the key has run out of storage or money."""
        disk, key = self._disk, self._key()
        await disk.call(disk.store.require_space)
        try:
            await disk.call(disk.store.require_quota, key.digest, 0, disk.key_bytes)
            (await self._purse.count(self._state, key)).require_some(self._state)
        except ApiError as error:
            if error.status < 500:  # otherwise the control plane did not answer, and the purse goes by its last count
                self._obstacle = self._obstacle or Mistake(error.code, error.fields["message"])

    @asynccontextmanager
    async def _paid_for(self, line: Line) -> AsyncIterator[None]:
        """Waits its turn to reserve the line's cost. Between its tries, a line leaves the money to other batches."""
        cost_nano = most_cost_nano(line, self._price())
        async with self._paying:
            while not self._purse.allows(cost_nano, is_only_line=not (self._paid_lines or self._results)):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
        self._purse.reserved_nano += cost_nano
        self._paid_lines += 1
        try:
            yield
        finally:
            self._purse.reserved_nano -= cost_nano
            self._paid_lines -= 1

    async def _serve(self, line: Line) -> None:
        tries = Counter[Outcome]()
        while not self._obstacle:
            async with self._paid_for(line):
                request = self._waiting[line] = LineRequest(self._state, self._key(), self._batch, line)
                await request.send(lambda: os.pread(self._input.fileno(), line.size, line.offset))
            if (outcome := request.outcome) is Outcome.ABANDONED:
                return
            tries[outcome] += not request.has_only_waited
            if b"x-should-retry" in request.reply.headers or tries[outcome] >= MAX_TRIES.get(outcome, 1):
                self._results.append(result := request.result())
                self._purse.reserved_nano += result.cost_nano
                return
            self._waiting[line] = None
            await asyncio.sleep(max(int(request.reply.headers.get(b"retry-after-ms", 1000)) / 1000, POLL_S))
