"""Runs the lines of one batch. Admission decides how many run, so the feeder only keeps a few more waiting there."""

import asyncio
import os
from collections.abc import Callable
from functools import partial

import msgspec

from router.batches.disk import Disk
from router.batches.line import LineRequest
from router.batches.objects import Batch, Line, Mistake, Result
from router.errors import ApiError
from router.protocol import KeySpec, Outcome
from router.state import WorkerState

WAITING_LINES = 64
MAX_OPEN_LINES = 8192
MAX_OPEN_BYTES = 32 << 20
POLL_S = 0.02
COMMIT_S, COMMIT_BYTES = 0.2, 4 << 20  # a crash loses the results since the last commit, whose lines then run again
LINES_AT_ONCE = 512
MAX_FAILURES = 3  # of one line's engines; a wait for room or for a replica is no failure

_TRANSIENT = (Outcome.REFUSED, Outcome.UNAVAILABLE, Outcome.UNAUTHORIZED)


class Feeder:
    def __init__(self, state: WorkerState, disk: Disk, key: Callable[[], KeySpec], batch: Batch) -> None:
        self._state = state
        self._disk = disk
        self._key = key
        self._batch = batch
        self._tasks: dict[Line, asyncio.Task[None]] = {}
        self._waiting: dict[Line, LineRequest | None] = {}  # each line that may not be placed, with its latest try
        self._open_bytes = 0
        self._results: list[Result] = []
        self._committed_at = state.clock()
        self._obstacle: Mistake | None = None

    async def run(self) -> Mistake | None:
        """Returns once every line has a result, or returns what keeps the remaining lines from running."""
        with self._disk.store.path_of(self._batch.input_file_id).open("rb") as self._input:
            try:
                await self._commit()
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

    def _close(self, line: Line, _: object) -> None:
        self._open_bytes -= line.size
        self._waiting.pop(line, None)
        del self._tasks[line]

    def _call_off_waiting_lines(self) -> None:
        for task in (self._tasks[line] for line in self._waiting):
            if not task.cancelling():
                task.cancel()

    def _has_room_for(self, line: Line) -> bool:
        has_memory = len(self._tasks) < MAX_OPEN_LINES and self._open_bytes + line.size <= MAX_OPEN_BYTES
        return not self._tasks or (has_memory and len(self._waiting) < WAITING_LINES)

    async def _pause(self) -> None:
        is_due = self._state.clock() >= self._committed_at + COMMIT_S
        if self._results and (is_due or sum(len(result.json) for result in self._results) > COMMIT_BYTES):
            await self._commit()
        else:
            await asyncio.sleep(POLL_S)
        self._waiting = {line: it for line, it in self._waiting.items() if not (it and it.is_placed)}

    async def _commit(self) -> None:
        """Stores the results so far, and checks that there is room for more."""
        results, self._results, disk = self._results, [], self._disk
        if results:
            await disk.call(disk.store.commit, self._batch.id, results)
        self._committed_at = self._state.clock()
        await disk.call(disk.store.require_space)
        try:
            await disk.call(disk.store.require_quota, self._key().digest, 0, disk.key_bytes)
        except ApiError as error:
            self._obstacle = self._obstacle or Mistake(error.code, error.fields["message"])

    async def _serve(self, line: Line) -> None:
        failures = 0
        while not self._obstacle:
            request = self._waiting[line] = LineRequest(self._state, self._key(), self._batch, line)
            await request.send(lambda: os.pread(self._input.fileno(), line.size, line.offset))
            reply, outcome = request.reply, request.outcome
            failures += outcome is Outcome.FAILED
            if outcome is Outcome.ABANDONED:
                break
            if reply.headers.get(b"x-pool-limit") in (b"budget", b"credit"):
                self._obstacle = msgspec.convert(msgspec.json.decode(reply.body)["error"], Mistake)
            elif outcome is Outcome.FAILED and failures < MAX_FAILURES and b"x-should-retry" not in reply.headers:
                await self._wait(line, failures)
            elif outcome in _TRANSIENT or reply.status == 429:
                await self._wait(line, max(int(reply.headers.get(b"retry-after-ms", 1000)) / 1000, POLL_S))
            else:
                return self._results.append(request.result())

    async def _wait(self, line: Line, seconds: float) -> None:
        self._waiting[line] = None
        await asyncio.sleep(seconds)
