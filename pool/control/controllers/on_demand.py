"""Chooses the moves for models with min_gpus = 0: they get a GPU when they are called, and return it when idle."""

from collections.abc import Iterator
from itertools import product

from pool.control.controllers.adviser import Adviser
from pool.domain.desired import DesiredReplica
from pool.domain.pool_state import PoolState
from pool.scheduling.moves import ProposedMove, propose, quickest_to_drain
from pool.scheduling.placement import by_need
from pool.scheduling.rebalance import cheapest_donors
from pool.telemetry.traffic import Traffic

CALLED_S = 15.0  # After a request, a model keeps asking for a GPU for this long.
LEAST_HOLD_S = 5.0


class OnDemand:
    def __init__(self, state: PoolState, traffic: Traffic, adviser: Adviser) -> None:
        self._state = state
        self._traffic = traffic
        self._adviser = adviser
        self._used_at: dict[str, float] = {}

    def observe(self, now: float) -> None:
        busy = {replica.model for replica in self._state.replicas.values() if replica.in_flight}
        self._used_at = {
            name: now if name in busy else max(self._used_at.get(name, now), self._called_at(name))
            for name in self._state.serving_counts()
        }

    def moves(self, now: float) -> Iterator[ProposedMove]:
        """Yields the possible moves, best first. An idle model gives up its GPU only if another model can take it."""
        state, config, counts = self._state, self._state.config, self._state.desired.gpu_counts()
        idle_s = {name: now - self._used_at[name] for name in config.on_demand if name in self._used_at}
        for name in config.on_demand:
            is_called = not counts[name] and now < self._called_at(name) + CALLED_S
            if is_called and (move := propose(state, name, self._donors(idle_s, now), "it was called")):
                yield move
        idle = [it for name in idle_s if idle_s[name] >= config.pool.idle_s for it in quickest_to_drain(state, name)]
        for recipient, donor in product(self._recipients(now) if idle else (), idle):
            move = propose(state, recipient, idle, f"{donor.model} is idle", including=donor.gpus[0])
            if move and move.old:
                yield move

    def _recipients(self, now: float) -> list[str]:
        """Ranks the models that may take idle GPUs. While a group waits for GPUs, none grows beyond its minimum."""
        desired, config, short = self._state.desired, self._state.config, self._state.desired.shortfalls()
        is_gathering = any(config.models[name].gpus_per_replica > 1 for name in short)
        names = short if is_gathering else config.managed.keys() - config.on_demand - desired.catalog.unservable.keys()
        models = {name: model for name, model in config.managed.items() if name in names}
        return by_need(models, desired.gpu_counts(), self._traffic.refusals(config, models, now))

    def _called_at(self, name: str) -> float:
        """Returns when a model or one of its servable adapters was last called."""
        adapters = self._state.config.adapters_of(name) - self._state.desired.catalog.unservable.keys()
        return self._traffic.called_at([name, *adapters])

    def _donors(self, idle_s: dict[str, float], now: float) -> list[DesiredReplica]:
        """Returns the replicas of idle models, and then the replicas that busy models would miss least."""
        state, adviser, donors = self._state, self._adviser, {}
        for name in sorted(idle_s, key=idle_s.__getitem__, reverse=True):
            # An idle model keeps its GPU for as long as its load took, or two models could do nothing but load.
            if idle_s[name] >= min(max(adviser.load_s.get(name, 0), LEAST_HOLD_S), state.config.pool.idle_s):
                donors[name] = quickest_to_drain(state, name)
        for demand in cheapest_donors(adviser.demands(now)):
            donors.setdefault(demand.name, quickest_to_drain(state, demand.name)[: demand.surplus])
        return [replica for replicas in donors.values() for replica in replicas]
