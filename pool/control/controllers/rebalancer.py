"""Makes the pool's own moves, one at a time: for models on demand, and to where a GPU earns more."""

import asyncio
import logging
from collections import Counter
from itertools import chain

from pool.control.controllers.adviser import Adviser
from pool.control.controllers.on_demand import OnDemand
from pool.control.operations.messages import Result
from pool.control.operations.queue import OperationQueue
from pool.control.operations.transaction import Context, Transaction
from pool.control.resolver import resolve_in
from pool.domain.desired import DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.errors import PoolError
from pool.scheduling.layout import Layout
from pool.scheduling.moves import ProposedMove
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
        if self._queue.is_idle and self._catalog is not state.desired.catalog:
            # `pool apply` may have changed any model.
            self._catalog, self._paused_until, self._failures = state.desired.catalog, {}, Counter()
            self.adviser.capacities.clear()
        self.adviser.observe(now)
        self._on_demand.observe(now)
        state.paused = {name: why for name, why in state.paused.items() if now < self._paused_until.get(name, 0)}
        if not self._queue.is_idle:
            return
        profitable = self.adviser.confirmed_moves(now) if state.config.pool.rebalance else ()
        moves = chain(self._on_demand.moves(now), profitable)
        if move := next((it for it in moves if it.model not in state.paused and it.model not in self._downloads), None):
            await self._make(move)

    async def _make(self, move: ProposedMove) -> None:
        state, name, where = self._state, move.model, move.location
        try:
            spec = await resolve_in(state, name, state.gpus[move.new[0].gpus[0]])
        except PoolError as error:
            return self._pause(name, str(error))
        if self._context.downloader.path(spec.weights) is None:  # The move is chosen afresh after the download.
            self._downloads[name] = task = asyncio.create_task(self._download(spec))
            task.add_done_callback(lambda _: self._downloads.pop(name))
            return

        async def hand_over(transaction: Transaction) -> Result:
            emptied = Layout.of(state).without([replica.placement for replica in move.old])
            is_current = state.desired.catalog.is_current(spec) and all(it in state.desired.replicas for it in move.old)
            if not (is_current and all(map(emptied.allows, move.new))):
                return Result("A command changed the pool first.", changed=False)
            transaction.needed -= set(state.config.on_demand)
            planner, replicas = transaction.planner(), [DesiredReplica(spec, it.gpus) for it in move.new]
            await transaction.run([step for replica in replicas for step in planner.start(replica, first=move.old)])
            return Result(f"{where} serves {name}.", replicas[0].gpus[0], name)

        log.info("%s goes to %s, because %s.", where, name, move.why)
        operation = await self._queue.run_background(f"the move of {where} to {name}", hand_over)
        if not operation.error:
            del self._failures[name]
        elif operation.is_cancelled:
            log.info("The move of %s to %s gave way to another change.", where, name)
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
