"""Writes down the costs that the router learns, for `pool plan`."""

import asyncio
import logging
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from pool.control.state import Fleet
from pool.errors import PoolError
from pool.store import costs
from pool.store.costs import Learned, Setup, UnitCosts
from router.admission.estimate.cost import SHORTEST_STEP_S
from router.admission.learning import Learning

WATCH_S = 1.0
WRITE_EVERY = 60  # watches

log = logging.getLogger(__name__)


class CostKeeper:
    def __init__(self, fleet: Fleet, learned: Mapping[str, bytes]) -> None:
        self._fleet = fleet
        self._learned = learned
        self._setups: dict[str, set[Setup | None]] = {}  # all that each model has run on; None for one not known
        self._written: list[Learned] = []
        self._problem: str | None = None

    async def run(self) -> None:
        try:
            while True:
                for _ in range(WRITE_EVERY):
                    await asyncio.sleep(WATCH_S)
                    self.watch()
                self.write()
        finally:
            self.watch()
            self.write()

    def watch(self) -> None:
        lineup = self._fleet.lineup
        for card in self._fleet.cards.values():
            if card.is_ready and (recipe := card.recipe) and lineup.is_current(recipe):
                args, size = tuple(lineup.config.models[recipe.model].vllm_args), card.gpu.memory_bytes
                setup = Setup(recipe.model, recipe.source, args, lineup.backend, card.gpu.name, size) if size else None
                self._setups.setdefault(recipe.model, set()).add(setup)
        for external in self._fleet.externals:
            self._setups.setdefault(external.model, set()).add(None)

    def write(self) -> None:
        if (news := list(self._news())) == self._written:
            return
        try:
            costs.update(self._fleet.state.costs, news)
            self._written, self._problem = news, None
        except PoolError as error:
            if str(error) != self._problem:
                log.warning("The learned costs are not saved, and serving goes on. %s", error)
            self._problem = str(error)

    def _news(self) -> Iterator[Learned]:
        """The router has one set of costs for a name. Once that has stood for two setups, they are neither's."""
        for name, (setup, *others) in self._setups.items():
            if setup and not others and (found := Learning(self._learned.get(name)).costs).trusted:
                step_s, *rest = found.regression.coefficients
                unit_costs = UnitCosts(max(step_s, SHORTEST_STEP_S), *rest)
                yield Learned(setup, unit_costs, int(found.timed_tokens), datetime.now(UTC).date().isoformat())
