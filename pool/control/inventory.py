"""Keeps the pool's list of GPUs, and the host's room for KV tiers, up to date."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from pool.config.schema import Config
from pool.control.state_writer import StateWriter
from pool.control.supervisor import Clock
from pool.domain.desired import Availability, DesiredState
from pool.domain.host_budget import HostBudget
from pool.domain.pool_state import PoolState
from pool.node.hardware.host import Host

# A scan can miss a GPU. So a GPU with a replica is dropped only once the scans have missed it for this long, and its
# replica is not ready.
MISSING_S = 30.0

log = logging.getLogger(__name__)


class Inventory:
    def __init__(
        self,
        state: PoolState,
        writer: StateWriter,
        host: Host,
        measure: Callable[[list[Config]], HostBudget],
        clock: Clock,
    ) -> None:
        self.host = host
        self._state = state
        self._writer = writer
        self._measure = measure
        self._clock = clock
        self._seen_at = dict.fromkeys(state.gpus, clock())
        self._lock = asyncio.Lock()

    async def scan(self) -> None:
        state = self._state
        async with self._lock:
            self.host.plug_in_stubs(state.desired.stub_gpus)
            found, now = {gpu.id: gpu for gpu in await asyncio.to_thread(self.host.gpus)}, self._clock()
            for gpu in found:
                if gpu not in state.gpus and state.desired.availability(gpu) is Availability.NEW:
                    log.info("%s has appeared. `pool add-gpu` puts it to work.", gpu)
                self._seen_at[gpu] = now
            missing = {gpu.id: gpu for gpu in state.gpus.values() if gpu.id not in found}
            for gpu in missing:
                await self._drop_if_lost(gpu, now)
            state.gpus = found | {
                it.id: it for it in missing.values() if state.occupants(it.id) or it.id in state.under_test
            }

    async def measure_budget(self, *coming: Config) -> None:
        """Measures the room for the KV tiers of the current configuration, and of any that is about to be applied."""
        self._state.host_budget = await asyncio.to_thread(self._measure, [self._state.config, *coming])

    async def _drop_if_lost(self, gpu: str, now: float) -> None:
        desired, is_serving = self._state.desired.on_gpu(gpu), any(it.is_ready for it in self._state.replicas_on(gpu))
        if desired and (is_serving or now <= self._seen_at[gpu] + MISSING_S):
            return
        for replica in desired:
            log.warning("%s has left the host, so %s has one replica fewer.", gpu, replica.model)
        await self._writer.amend(partial(DesiredState.with_absent, gpu=gpu))
