"""Chooses the moves for models with min_gpus = 0: they get a GPU when they are called, and return it when idle."""

from collections.abc import Iterator

from pool.control.controllers.adviser import Adviser
from pool.domain.desired import DesiredReplica
from pool.domain.pool_state import PoolState
from pool.scheduling.moves import ProposedMove, propose, quickest_to_drain
from pool.scheduling.placement import by_need
from pool.scheduling.rebalance import cheapest_donors
from pool.telemetry.traffic import Traffic

CALLED_S = 15.0  # After a request, a model keeps asking for a GPU for this long.
LEAST_HOLD_S = 5.0
NEGLIGIBLE_LOSS = 0.01  # A batch may take a GPU from a model that would lose no more than this share of its work.


class OnDemand:
    def __init__(self, state: PoolState, traffic: Traffic, adviser: Adviser) -> None:
        self._state = state
        self._traffic = traffic
        self._adviser = adviser
        self._used_at: dict[str, float] = {}  # By live requests.
        self._running_only_batches: set[str] = set()

    def observe(self, now: float) -> None:
        loads = [(replica.model, replica.load) for replica in self._state.replicas.values() if replica.load]
        busy = {model for model, load in loads if load.in_flight and not load.runs_only_lines}
        self._running_only_batches = {model for model, load in loads if load.runs_only_lines}
        self._used_at = {
            name: now if name in busy else max(self._used_at.get(name, now), self._called_at(name))
            for name in self._state.serving_counts()
        }

    def moves(self, now: float) -> Iterator[ProposedMove]:
        """Yields the possible moves, best first. An idle model gives up its GPU only if another model can take it.

        A batch does not count as use. A model that runs only a batch yields its GPU to one that refuses live requests.
        """
        state, config, counts = self._state, self._state.config, self._state.desired.gpu_counts()
        idle_s = {name: now - self._used_at[name] for name in config.on_demand if name in self._used_at}
        unloaded = [name for name in config.on_demand if not counts[name]]
        for name in (name for name in unloaded if now < self._called_at(name) + CALLED_S):
            if move := propose(state, name, self._donors(idle_s, now), "it was called"):
                yield move
        idle = [it for name in idle_s if idle_s[name] >= config.pool.idle_s for it in quickest_to_drain(state, name)]
        unused = [replica for replica in idle if not self._has_batch(replica.model, now)]
        for name in (name for name in unloaded if self._has_batch(name, now)):
            if move := propose(state, name, unused + self._unneeded(now), "a batch needs it"):
                yield move
        with_batch = [it for name in idle_s if self._has_batch(name, now) for it in self._donors_if_idle(name, idle_s)]
        for recipient in self._recipients(now) if unused or with_batch else ():
            donors = unused + with_batch * self._is_refusing(recipient, now)
            for donor in donors:
                move = propose(state, recipient, donors, f"{donor.model} is idle", including=donor.gpus[0])
                if move and move.old:
                    yield move

    def _recipients(self, now: float) -> list[str]:
        """Ranks the models that may take idle GPUs. While a group waits for GPUs, none grows beyond its minimum."""
        desired, config, short = self._state.desired, self._state.config, self._state.desired.shortfalls()
        is_gathering = any(config.models[name].gpus_per_replica > 1 for name in short)
        names = short if is_gathering else config.managed.keys() - config.on_demand - desired.catalog.unservable.keys()
        models = {name: model for name, model in config.managed.items() if name in names}
        return by_need(models, desired.gpu_counts(), self._traffic.refusals(config, models, now))

    def _called_at(self, name: str, by_batch: bool = False) -> float:
        """Returns when a model or one of its servable adapters was last called."""
        adapters = self._state.config.adapters_of(name) - self._state.desired.catalog.unservable.keys()
        return self._traffic.called_at([name, *adapters], by_batch)

    def _has_batch(self, name: str, now: float) -> bool:
        return name in self._running_only_batches or now < self._called_at(name, by_batch=True) + CALLED_S

    def _is_refusing(self, name: str, now: float) -> bool:
        return self._traffic.refusals(self._state.config, [name], now)[name] > 0

    def _donors(self, idle_s: dict[str, float], now: float) -> list[DesiredReplica]:
        """Returns the replicas of idle models, and then the replicas that busy models would miss least."""
        donors = {
            name: self._donors_if_idle(name, idle_s) for name in sorted(idle_s, key=idle_s.__getitem__, reverse=True)
        }
        donors = {name: replicas for name, replicas in donors.items() if replicas}
        for demand in cheapest_donors(self._adviser.demands(now)):
            donors.setdefault(demand.name, quickest_to_drain(self._state, demand.name)[: demand.surplus])
        return [replica for replicas in donors.values() for replica in replicas]

    def _donors_if_idle(self, name: str, idle_s: dict[str, float]) -> list[DesiredReplica]:
        """An idle model keeps its GPU for as long as its load took, or two models could do nothing but load."""
        hold_s = min(max(self._adviser.load_s.get(name, 0), LEAST_HOLD_S), self._state.config.pool.idle_s)
        return quickest_to_drain(self._state, name) if idle_s[name] >= hold_s else []

    def _unneeded(self, now: float) -> list[DesiredReplica]:
        """Returns the replicas beyond their models' minimums that live traffic would not miss."""
        return [
            replica
            for demand in cheapest_donors(self._adviser.demands(now))
            if demand.name not in self._state.config.on_demand and not self._is_refusing(demand.name, now)
            for index, replica in enumerate(quickest_to_drain(self._state, demand.name)[: demand.surplus], 1)
            if demand.loss(index) <= NEGLIGIBLE_LOSS * demand.served
        ]
