"""Plans a rollout: the order of an operation's steps, with a surge replica wherever a model would lose its last one."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from pool.domain.desired import Availability, DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.pool_state import PoolState


class Step(NamedTuple):
    """Replaces the replica on one GPU. With no `old` the GPU was free, and with no `new` it becomes free."""

    gpu: str
    old: DesiredReplica | None
    new: DesiredReplica | None
    outage: bool = False  # The old replica's model has no ready replica during this step, or from then on.

    @property
    def spec(self) -> EngineSpec | None:
        return self.new.spec if self.new else None


class RolloutPlanner:
    """Plans one GPU at a time, and tracks which GPUs would be ready or free after the steps planned so far."""

    def __init__(self, state: PoolState, needed: Collection[str]) -> None:
        self._state = state
        self._needed = needed  # The models that must stay up.
        self._planned: dict[str, EngineSpec | None] = {}
        self._ready = {gpu: replica.desired for replica in state.serving() for gpu in replica.desired.gpus}
        free = [gpu.id for gpu in state.gpus.values() if state.is_free(gpu)]
        self._free = sorted(free, key=state.desired.availability)

    def assign(self, gpu: str, spec: EngineSpec | None) -> list[Step]:
        """Returns the steps that give a GPU a new replica of this spec, or that free the GPU."""
        return self.plan(gpu, DesiredReplica(spec, (gpu,)) if spec else None)

    def plan(self, gpu: str, new: DesiredReplica | None) -> list[Step]:
        self._free = [each for each in self._free if each != gpu]
        serving, occupant = self._ready.get(gpu), self._state.replica_on(gpu)
        step = Step(gpu, serving or self._state.desired.on_gpu(gpu) or (occupant.desired if occupant else None), new)
        counts = Counter(replica.model for replica in self._ready.values())
        if serving is None or serving.model not in self._needed or counts[serving.model] > 1:
            return [self._record(step)]
        if new and new.model == serving.model:
            # The surge replica is temporary, so even a removed GPU can run it. It also tries the new spec first.
            if spare := self._spare(new.spec, step, at_worst=Availability.REMOVED):
                surge = DesiredReplica(new.spec, (spare,))
                return [Step(spare, None, surge), self._record(step), Step(spare, surge, None)]
        elif spare := self._spare(serving.spec, step, at_worst=Availability.NEW):
            return [*self.assign(spare, serving.spec), self._record(step)]
        return [self._record(step._replace(outage=True))]

    def _spare(self, spec: EngineSpec, step: Step, at_worst: Availability) -> str | None:
        """Returns a free GPU that can hold the spec, with room for its KV tiers both before the step and after it."""
        state = self._state
        for gpu in self._free:
            before = self._planned | {gpu: spec}
            lacks_room = state.budget_problems(before) or state.budget_problems(before | {step.gpu: step.spec})
            if state.desired.availability(gpu) <= at_worst and not (spec.fit_error(state.gpus[gpu]) or lacks_room):
                return gpu
        return None

    def _record(self, step: Step) -> Step:
        self._planned[step.gpu] = step.spec
        self._ready.pop(step.gpu, None)
        if step.new:
            self._ready[step.gpu] = step.new
        return step


def describe_outage(step: Step) -> str:
    assert step.old
    model = step.old.model
    how_long = "while it loads again" if step.new and step.new.model == model else "until it gets another GPU"
    why = "no free GPU can stand in" + ", or the host has no room for its KV tiers" * bool(step.old.spec.tiers)
    return f"{step.gpu} is the only ready replica of {model}, and {why}, so {model} would answer 503 {how_long}."
