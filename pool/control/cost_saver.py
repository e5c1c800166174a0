"""Saves the costs that admission has learned to costs.json, for `pool plan`."""

import asyncio
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from pool.domain.pool_state import PoolState
from pool.store import costs
from pool.store.costs import Learned, Setup, UnitCosts
from router.admission.estimate.cost import SHORTEST_STEP_S
from router.admission.profile import Profile


class CostSaver:
    def __init__(self, state: PoolState, learned: Mapping[str, Mapping[str, bytes]], path: Path) -> None:
        self._state = state
        self._learned = learned
        self._path = path
        self._setups: dict[tuple[str, str], Setup] = {}  # By model and kind of replica.
        self._saved: list[Learned] = []

    def note_setups(self) -> None:
        catalog = self._state.desired.catalog
        for replica in self._state.serving():
            spec, gpu = replica.desired.spec, self._state.gpus.get(replica.desired.label)
            if gpu and gpu.memory_bytes and catalog.is_current(spec):
                args = catalog.config.models[spec.model].engine_args
                setup = Setup(spec.model, spec.source, args, catalog.backend, gpu.name, gpu.memory_bytes)
                self._setups[spec.model, spec.kind_on(gpu)] = setup

    async def save(self) -> None:
        if (learned := list(self._trusted_costs())) != self._saved:
            await asyncio.to_thread(costs.update, self._path, learned)
            self._saved = learned

    def _trusted_costs(self) -> Iterator[Learned]:
        for (name, kind), setup in self._setups.items():
            if (found := Profile(self._learned.get(name, {}).get(kind)).costs).trusted:
                step_s, *rest = found.regression.coefficients
                unit_costs = UnitCosts(max(step_s, SHORTEST_STEP_S), *rest)
                yield Learned(setup, unit_costs, int(found.timed_tokens), datetime.now(UTC).date().isoformat())
