"""The cards' sensors and the host's BMC, read apart from everything else, so that one which hangs delays nothing."""

import asyncio
import math
import time
from collections import deque

from pool.control.preflight import until
from pool.control.reconciler import Card
from pool.control.state import Fleet
from pool.domain.gpu import Sensors
from pool.node.hardware.redfish.poller import Bmc
from pool.telemetry.traffic import WINDOW_S

READ_S = 2.0
STALE_S = 15.0


class Readings:
    def __init__(self, fleet: Fleet) -> None:
        self.bmc: Bmc | None = None
        self._fleet = fleet
        self._cards: dict[str, Sensors] = {}
        self._read_at = 0.0
        self._watts: deque[float] = deque(maxlen=int(WINDOW_S / READ_S))

    def of(self, gpu_id: str) -> Sensors:
        return self._cards.get(gpu_id, Sensors()) if time.monotonic() < self._read_at + STALE_S else Sensors()

    @property
    def power_w(self) -> float | None:
        """Of all cards. A part of the sum would pass for the whole, so one unknown makes it unknown."""
        watts = [self.of(gpu_id).power_w for gpu_id in self._cards]
        return sum(filter(None, watts), 0.0) if watts and None not in watts else None

    @property
    def mean_power_w(self) -> float | None:
        return sum(self._watts) / len(self._watts) if self._watts and self.power_w else None

    async def run(self) -> None:
        await asyncio.gather(self._keep_reading_cards(), self._keep_reading_bmc())

    async def _keep_reading_cards(self) -> None:
        while True:
            busy = [(card.gpu, _busy(card)) for card in self._fleet.cards.values()]
            self._cards = await asyncio.to_thread(
                lambda each: {gpu.id: self._fleet.host.sensors(gpu, load) for gpu, load in each}, busy
            )
            self._read_at = time.monotonic()
            if (watts := self.power_w) is not None:
                self._watts.append(watts)
            await asyncio.sleep(READ_S)

    async def _keep_reading_bmc(self) -> None:
        while True:
            settings = self._fleet.catalog.bmc
            self.bmc = Bmc(settings) if settings else None
            polling = asyncio.ensure_future(self.bmc.run() if self.bmc else asyncio.Future())
            try:
                await until(lambda: self._fleet.catalog.bmc != settings, math.inf)  # noqa: B023 (it ends within the turn)
            finally:
                polling.cancel()


def _busy(card: Card) -> float:
    """For a simulated card, which has no load of its own to read."""
    return max(1 - 0.7**card.in_flight, 0.01) if card.deployment else 0
