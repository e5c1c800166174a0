"""Chooses the moves for models with min_gpus = 0: they get a GPU when they are called, and return it when idle."""

from collections.abc import Iterator
from typing import NamedTuple

from pool.control.controllers.adviser import Adviser
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.scheduling.placement import by_need
from pool.scheduling.rebalance import cheapest_donors
from pool.telemetry.traffic import Traffic

CALLED_S = 15.0  # After a request, a model keeps asking for a GPU for this long.
LEAST_HOLD_S = 5.0


class ProposedMove(NamedTuple):
    gpu: Gpu
    model: str
    why: str


class OnDemand:
    def __init__(self, state: PoolState, traffic: Traffic, adviser: Adviser) -> None:
        self._state = state
        self._traffic = traffic
        self._adviser = adviser
        self._used_at: dict[str, float] = {}

    def observe(self, now: float) -> None:
        busy = {replica.model for replica in self._state.replicas.values() if replica.in_flight}
        self._used_at = {
            name: now if name in busy else max(self._used_at.get(name, now), self._traffic.models[name].called_at)
            for name in self._state.serving_counts()
        }

    def moves(self, now: float) -> Iterator[ProposedMove]:
        """Yields the possible moves, best first. An idle model gives up its GPU only if another model can take it."""
        state, config, counts = self._state, self._state.config, self._state.desired.gpu_counts()
        idle_s = {name: now - self._used_at[name] for name in config.on_demand if name in self._used_at}
        for name in config.on_demand:
            if not counts[name] and now < self._traffic.models[name].called_at + CALLED_S:
                yield from (ProposedMove(gpu, name, "it was called") for gpu in self._gpus_for(name, idle_s, now))
        for name in (name for name in idle_s if idle_s[name] >= config.pool.idle_s):
            unservable = state.desired.catalog.unservable
            steady = {
                each: model for each, model in config.managed.items() if model.min_gpus and each not in unservable
            }
            refusals = {each: self._traffic.models[each].recent(now).refused for each in steady}
            for recipient in by_need(steady, counts, refusals):
                gpus = self._adviser.donor_gpus(name, recipient)
                yield from (ProposedMove(gpu, recipient, f"{name} is idle") for gpu in gpus)

    def _gpus_for(self, recipient: str, idle_s: dict[str, float], now: float) -> Iterator[Gpu]:
        """Yields free GPUs, then the GPUs of idle models, then the GPUs that busy models would miss least."""
        state, adviser = self._state, self._adviser
        yield from (gpu for gpu in state.available_gpus() if state.is_free(gpu) and state.may_take(recipient, gpu))
        for name in sorted(idle_s, key=idle_s.__getitem__, reverse=True):
            # An idle model keeps its GPU for as long as its load took, or two models could do nothing but load.
            if idle_s[name] >= min(max(adviser.load_s.get(name, 0), LEAST_HOLD_S), state.config.pool.idle_s):
                yield from adviser.donor_gpus(name, recipient)
        for donor in cheapest_donors(adviser.demands(now)):
            yield from adviser.donor_gpus(donor.name, recipient)
