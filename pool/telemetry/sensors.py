"""Keeps the latest readings of the GPUs' sensors and of the host's BMC, so that no reader ever waits for hardware."""

import asyncio
from collections import deque

from pool.config.schema import BmcTable
from pool.domain.gpu import Sensors
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica
from pool.node.hardware.host import Host
from pool.node.hardware.redfish.poller import Bmc
from pool.telemetry.traffic import WINDOW_S

STALE_S = 15.0


class SensorReader:
    def __init__(self, state: PoolState, host: Host) -> None:
        self.bmc: Bmc | None = None
        self._state = state
        self._host = host
        self._gpus: dict[str, Sensors] = {}
        self._read_at = self._next_poll_at = 0.0
        self._watts: deque[tuple[float, float]] = deque()  # Each sample is a time and the power of all GPUs.
        self._bmc_settings: BmcTable | None = None

    def of(self, gpu: str, now: float) -> Sensors:
        return self._gpus.get(gpu, Sensors()) if now < self._read_at + STALE_S else Sensors()

    def power_w(self, now: float) -> float | None:
        """Returns the power of all GPUs, or None if any GPU's is unknown: a partial sum would pass for the whole."""
        watts = [self.of(gpu, now).power_w for gpu in self._gpus]
        return sum(filter(None, watts), 0.0) if watts and None not in watts else None

    def mean_power_w(self, now: float) -> float | None:
        return sum(watts for _, watts in self._watts) / len(self._watts) if self._watts and self.power_w(now) else None

    async def read_gpus(self, now: float) -> None:
        loads = [(gpu, _simulated_load(self._state.replicas_on(gpu.id))) for gpu in self._state.gpus.values()]
        self._gpus = await asyncio.to_thread(lambda: {gpu.id: self._host.sensors(gpu, load) for gpu, load in loads})
        self._read_at = now
        if (watts := self.power_w(now)) is not None:
            self._watts.append((now, watts))
            while self._watts[0][0] < now - WINDOW_S:
                self._watts.popleft()

    async def follow_bmc(self, now: float) -> None:
        """Polls the BMC when that is due, and starts afresh when `pool apply` has changed its settings."""
        if (settings := self._state.config.bmc) != self._bmc_settings:
            self._bmc_settings, self.bmc, self._next_poll_at = settings, Bmc(settings) if settings else None, now
        if self.bmc and now >= self._next_poll_at:
            self._next_poll_at = now + await self.bmc.poll()


def _simulated_load(replicas: list[Replica]) -> float:
    """Returns a load from 0 to 1 for a simulated GPU, which has no sensor to read."""
    in_flight = sum(replica.in_flight for replica in replicas)
    return max(1 - 0.7**in_flight, 0.01) if any(replica.deployment for replica in replicas) else 0
