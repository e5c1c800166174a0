"""Makes the pool's own moves, one at a time: for models on demand, and to where a GPU earns more."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator

from pool.control.controllers.adviser import Adviser
from pool.control.controllers.on_demand import OnDemand, ProposedMove
from pool.control.operations.messages import Result
from pool.control.operations.queue import OperationQueue
from pool.control.operations.transaction import Context, Transaction
from pool.control.resolver import resolve
from pool.domain.engine_spec import EngineSpec
from pool.errors import PoolError
from pool.telemetry.traffic import Traffic

FIRST_PAUSE_S, MAX_PAUSE_S = 60.0, 3600.0

log = logging.getLogger(__name__)


class Rebalancer:
    def __init__(self, context: Context, queue: OperationQueue, traffic: Traffic) -> None:
        self._context, self._state = context, context.state
        self.adviser = Adviser(self._state, traffic)
        self._on_demand = OnDemand(self._state, traffic, self.adviser)
        self._queue = queue
        self._catalog = self._state.desired.catalog
        self._failures: Counter[str] = Counter()
        self._paused_until: dict[str, float] = {}
        self._downloads: dict[str, asyncio.Task[None]] = {}

    async def step(self, now: float) -> None:
        state = self._state
        if (
            self._queue.is_idle and self._catalog is not state.desired.catalog
        ):  # `pool apply` may have changed any model.
            self._catalog, self._paused_until, self._failures = state.desired.catalog, {}, Counter()
            self.adviser.capacities.clear()
        self.adviser.observe(now)
        self._on_demand.observe(now)
        state.paused = {name: why for name, why in state.paused.items() if now < self._paused_until.get(name, 0)}
        moves = [*self._on_demand.moves(now), *self._profitable_moves(now)] if self._queue.is_idle else []
        if move := next((it for it in moves if it.model not in state.paused and it.model not in self._downloads), None):
            await self._make(move)

    def _profitable_moves(self, now: float) -> Iterator[ProposedMove]:
        if self._state.config.pool.rebalance:
            for donor, recipient, gpu in self.adviser.confirmed_moves(now):
                yield ProposedMove(
                    gpu, recipient.name, f"it refuses requests, and {donor.name} is {donor.busy:.0%} busy"
                )

    async def _make(self, move: ProposedMove) -> None:
        name, gpu, donor = move.model, move.gpu.id, self._state.desired.on_gpu(move.gpu.id)
        try:
            spec = await asyncio.to_thread(resolve, self._catalog, name, move.gpu)
        except PoolError as error:
            return self._pause(name, str(error))
        if self._context.downloader.path(spec.weights) is None:  # The move is chosen afresh after the download.
            self._downloads[name] = task = asyncio.create_task(self._download(spec))
            task.add_done_callback(lambda _: self._downloads.pop(name))
            return

        async def hand_over(transaction: Transaction) -> Result:
            desired = self._state.desired
            if not (
                desired.catalog.is_current(spec) and move.gpu in self._state.available_gpus()
            ) or donor != desired.on_gpu(gpu):
                return Result("A command changed the pool first.", changed=False)
            transaction.needed -= set(self._state.config.on_demand)
            await transaction.run(transaction.planner().assign(gpu, spec))
            return Result(f"{gpu} serves {name}.", gpu, name)

        log.info("%s goes to %s, because %s.", gpu, name, move.why)
        operation = await self._queue.run_background(f"the move of {gpu} to {name}", hand_over)
        if not operation.error:
            del self._failures[name]
        elif operation.is_cancelled:
            log.info("The move of %s to %s gave way to another change.", gpu, name)
        else:
            self._pause(name, str(operation.error).splitlines()[0])

    async def _download(self, spec: EngineSpec) -> None:
        log.info("Downloading %s.", spec.source)
        if not await self._context.downloader.fetch(spec.weights):
            self._pause(spec.model, f"Its download failed: {self._context.downloader.failure(spec.weights)}")

    def _pause(self, name: str, cause: str) -> None:
        """Moves no GPU to this model for a while, so that a model that cannot load does not keep taking GPUs."""
        pause_s = min(FIRST_PAUSE_S * 2 ** min(self._failures[name], 10), MAX_PAUSE_S)
        self._failures[name] += 1
        self._paused_until[name] = self._context.clock() + pause_s
        self._state.paused[name] = f"it got no GPU, and may try again after {pause_s:.0f} s: {cause.rstrip('.')}"
        log.warning("%s: %s.", name, self._state.paused[name])
