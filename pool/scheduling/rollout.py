"""Plans a rollout: the order of an operation's steps, with a surge replica wherever a model would lose its last one."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pool.domain.desired import Availability, DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.pool_state import PoolState
from pool.scheduling.layout import Layout, Need


class Step(NamedTuple):
    """Stops some replicas, and starts one that may need their GPUs. Either side may be empty."""

    old: tuple[DesiredReplica, ...]
    new: DesiredReplica | None
    # The old replicas whose models have no ready replica during this step, or from then on.
    outages: tuple[DesiredReplica, ...] = ()


def changes_of(steps: Iterable[Step]) -> dict[str, EngineSpec | None]:
    """Returns, by replica id, the spec of each replica that the steps leave running, and None for each they stop."""
    changes: dict[str, EngineSpec | None] = {}
    for step in steps:
        changes |= {replica.id: None for replica in step.old} | ({step.new.id: step.new.spec} if step.new else {})
    return changes


class RolloutPlanner:
    """Plans one replica at a time, and tracks which replicas would run and be ready after the steps planned so far."""

    def __init__(self, state: PoolState, needed: Collection[str]) -> None:
        self._state = state
        self._needed = needed  # The models that must stay up.
        self._steps: list[Step] = []
        self._replicas = {replica.id: replica for replica in state.staying()}
        self._ready = {replica.desired.id: replica.model for replica in state.serving() if replica.desired.gpus}

    def runs(self, replica: DesiredReplica) -> bool:
        return replica.id in self._replicas

    def displaced_by(self, new: DesiredReplica, first: Sequence[DesiredReplica] = ()) -> list[DesiredReplica]:
        """Returns the replicas that must leave for a new one. On a shared GPU, those in `first` leave first."""
        gone = self._layout(Availability.AVAILABLE).displaced_by(new.placement, [it.placement for it in first])
        return [self._replicas[placement.id] for placement in gone]

    def start(self, new: DesiredReplica, first: Sequence[DesiredReplica] = ()) -> list[Step]:
        """Returns the steps that start a replica in place of those that it displaces."""
        return self.plan(self.displaced_by(new, first), new)

    def plan(
        self,
        old: Sequence[DesiredReplica],
        new: DesiredReplica | None = None,
        avoided: str = "",
        may_stand_in: Container[str] | None = None,
    ) -> list[Step]:
        """Returns the steps that replace the old replicas with the new one.

        No stand-in uses the `avoided` GPU. If `may_stand_in` is given, only those models get a stand-in.
        """
        step, begin, surges, outages = Step(tuple(old), new), len(self._steps), [], []
        for replica in self.last_ready(old):
            if new and new.model == replica.model:
                # The surge replica is temporary, so even a removed GPU can run it. It also tries the new spec first.
                surges.append(spare := self._spare(new.spec, step, Availability.REMOVED, avoided, is_surge=True))
            elif may_stand_in is None or replica.model in may_stand_in:
                spare = self._spare(replica.spec, step, Availability.NEW, avoided, is_surge=False)
            else:
                spare = None
            if spare:
                self._record(Step((), spare))
            else:
                outages.append(replica)
        self._record(step._replace(outages=tuple(outages)))
        for surge in filter(None, surges):
            self._record(Step((surge,), None))
        return self._steps[begin:]

    def last_ready(self, old: Sequence[DesiredReplica]) -> list[DesiredReplica]:
        """Returns one of these replicas for each needed model that has no other ready replica."""
        leaving = {replica.id for replica in old}
        covered = {model for each, model in self._ready.items() if each not in leaving}
        last = (it for it in old if it.id in self._ready and it.model in self._needed and it.model not in covered)
        return list({replica.model: replica for replica in last}.values())

    def _layout(self, at_worst: Availability) -> Layout:
        placements = tuple(replica.placement for replica in self._replicas.values())
        return replace(Layout.of(self._state, at_worst), placements=placements)

    def _spare(
        self, spec: EngineSpec, step: Step, at_worst: Availability, avoided: str, is_surge: bool
    ) -> DesiredReplica | None:
        """Returns a replica of the spec that has room, on GPUs and for its KV tiers, before the step and after it."""
        need, before = Need.of_spec(spec), self._layout(at_worst)
        after = before.without([replica.placement for replica in step.old])
        after = after.adding(step.new.placement) if step.new else after
        # A stand-in stays, so it must not be on a GPU that the step is meant to clear.
        cleared = {avoided, *(gpu for it in step.old for gpu in it.gpus if not is_surge)}
        gpus = [it for it in before.gpus if it.id not in cleared and need.on([it.id]).fits_beside(after.placements)]
        if found := replace(before, gpus=gpus).place_for(spec, beside_itself=is_surge):
            steps = [*self._steps, Step((), spare := DesiredReplica(spec, found.gpus))]
            if not any(self._state.budget_problems(changes_of(each)) for each in (steps, [*steps, step])):
                return spare
        return None

    def _record(self, step: Step) -> None:
        self._steps.append(step)
        for replica in step.old:
            self._replicas.pop(replica.id, None)
            self._ready.pop(replica.id, None)
        if step.new:
            self._replicas[step.new.id], self._ready[step.new.id] = step.new, step.new.model


def describe_outages(step: Step) -> Iterator[str]:
    for old in step.outages:
        model, is_group = old.model, len(old.gpus) > 1
        how_long = f"until it gets another {'group' if is_group else 'GPU'}"
        how_long = "while it loads again" if step.new and step.new.model == model else how_long
        why = f"no {'group of free GPUs' if is_group else 'free GPU'} can stand in"
        why += ", or the host has no room for its KV tiers" * bool(old.spec.tiers)
        where = f"The group {old.location}" if is_group else old.location
        yield f"{where} is the only ready replica of {model}, and {why}, so {model} would answer 503 {how_long}."
