"""Runs the scheduler in real time."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

from pool.engines.stub.faults import Faults
from pool.engines.stub.metrics import Metrics
from pool.engines.stub.neighbours import TURN_S, Neighbours
from pool.engines.stub.scheduler import Scheduler, Sequence


class Job:
    """One request in the engine: its sequences and their progress."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.arrived_at = time.monotonic()
        self.scheduled_at = self.first_token_at = self.last_token_at = 0.0
        self.indexes = {sequence: index for index, sequence in enumerate(sequences)}
        self.token_queue: asyncio.Queue[int] = asyncio.Queue()
        self._total = sum(sequence.output_tokens for sequence in sequences)
        self._taken = 0

    async def tokens(self) -> AsyncIterator[int]:
        """Yields a sequence's index each time that sequence generates a token."""
        for _ in range(self._total):
            yield await self.token_queue.get()

    async def wait_for_tokens(self, count: int) -> None:
        """Waits until `count` tokens have been generated."""
        while self._taken < count:
            await self.token_queue.get()
            self._taken += 1

    async def finish(self) -> None:
        await self.wait_for_tokens(self._total)


class Engine:
    def __init__(
        self, scheduler: Scheduler, model: str, neighbours: Neighbours | None = None, faults: Faults | None = None
    ) -> None:
        self.faults = faults or Faults()
        self.scheduler = scheduler
        self.metrics = Metrics(scheduler, model)
        self._neighbours = neighbours
        self._jobs: dict[Sequence, Job] = {}
        self._has_work = asyncio.Event()

    @contextmanager
    def submit(self, sequences: list[Sequence]) -> Iterator[Job]:
        """Schedules a request's sequences. Leaving the block, as on a disconnect, aborts the unfinished ones."""
        job = Job(sequences)
        try:
            for sequence in sequences:
                self._jobs[sequence] = job
                self.scheduler.add(sequence)
            self._has_work.set()
            yield job
        finally:
            for sequence in sequences:
                if self._jobs.pop(sequence, None) and not sequence.finished:
                    self.scheduler.abort(sequence)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            now = time.monotonic()
            while self.scheduler.busy:
                if pause_s := self.faults.pause_s():
                    with self.metrics.standing_still():
                        await asyncio.sleep(pause_s)
                    continue
                step = self.scheduler.step()
                for sequence in step.admitted:
                    job = self._jobs[sequence]
                    job.scheduled_at = job.scheduled_at or now
                for took_s in self._turns(self.faults.step_s(step.duration_s)):
                    # Each turn is timed from the planned end of the last, so that timer delays do not accumulate.
                    now = max(now + took_s, time.monotonic())
                    await asyncio.sleep(now - time.monotonic())
                for sequence in step.advanced:
                    self._emit(sequence, now)
            self._has_work.clear()

    def _turns(self, step_s: float) -> Iterator[float]:
        """Yields the time of each part of a step. Alone on its GPU, an engine makes a step in one piece."""
        if not self._neighbours:
            yield step_s
            return
        for _ in range(count := math.ceil(step_s / TURN_S)):
            yield self._neighbours.take_turn(step_s / count)

    def _emit(self, sequence: Sequence, now: float) -> None:
        if job := self._jobs.get(sequence):
            self.metrics.count_token(sequence, since_arrival_s=now - job.arrived_at, gap_s=now - job.last_token_at)
            job.first_token_at, job.last_token_at = job.first_token_at or now, now
            job.token_queue.put_nowait(job.indexes[sequence])
