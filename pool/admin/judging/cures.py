"""Finds the command that would help a model, from what the pool has now."""

import shlex
from functools import cached_property
from itertools import chain

from pool.control.plane import ControlPlane
from pool.domain.desired import Availability
from pool.domain.replica import Replica
from pool.domain.verdict import Cure
from pool.node.hardware.simulated import MAX_GPUS, CpuHost, StubHost
from pool.scheduling.layout import Layout, Need
from pool.scheduling.moves import ProposedMove, propose, surplus_replicas, to_minimum
from pool.scheduling.placement import describe_gap

FOR_DOWNLOAD = Cure("The download is tried again, and its log has the details.", "pool logs download")
FOR_REQUESTS = Cure("The request log has them all.", "pool logs requests")
FOR_ROUTER = Cure("Its log may give the cause.", "pool logs router")
FOR_BOTTLENECK = Cure("Raise router_workers in [pool], if the host has a free core, and apply that.", "pool apply")
FOR_LONG_PROMPTS = Cure(
    'To serve them as flex, set long_prompts = "flex" in models.toml, and apply that.', "pool apply"
)
FOR_NO_ADMISSION = Cure("Admission is off. Set enforce = true in models.toml, and apply that.", "pool apply")


def for_request(request_id: str) -> Cure:
    return Cure("This explains the last of them.", f"pool why {request_id}")


def for_engine(replica: Replica) -> Cure:
    if endpoint := replica.desired.endpoint:
        return Cure(f"Look at the engine at {endpoint.url}, which the pool does not manage.")
    return Cure("Its log has the details.", shlex.join(["pool", "logs", replica.desired.log_name]))


def for_quarantine(gpu: str) -> Cure:
    return Cure(
        "`pool remove-gpu` accepts its loss. Once it is mended, put it back to work.",
        shlex.join(["pool", "add-gpu", gpu]),
    )


class CapacityCures:
    """Says how a model can get another replica. An instance is valid only for one moment."""

    def __init__(self, plane: ControlPlane, now: float) -> None:
        self._plane, self._state, self._now = plane, plane.state, now

    def for_model(self, name: str) -> Cure:
        state = self._state
        model = state.config.models[name := state.config.base_of(name)]
        if model.urls:
            return Cure("Add another engine to its urls in models.toml, and apply that.", "pool apply")
        own = (replica for replica in state.replicas.values() if replica.model == name)
        if not all(replica.is_ready or replica.is_failing or replica.is_leaving for replica in own):
            return Cure("Another of its replicas is not ready yet, and will add room.")
        if not model.can_grow(state.desired.gpu_counts()[name]):
            return Cure("It has all that max_gpus allows. Raise that in models.toml, and apply it.", "pool apply")
        if problems := state.budget_problems_for(name):
            return Cure(f"Beside the running KV tiers there is no room for its own. {problems[0]}")
        if found := next(self._layout.choices(need := Need.of(name, model)), None):
            gpu = max(found.gpus, key=state.desired.availability)  # A new GPU must pass its checks before it joins.
            return Cure("There is room for another replica.", shlex.join(["pool", "add-gpu", gpu, "--model", name]))
        if move := self._move_to(name):
            command = shlex.join(["pool", "move", move.gpu, name])
            return Cure(f"It can take a GPU that {' and '.join(move.donors)} can spare.", command)
        return self._more_hardware(need)

    def _move_to(self, name: str) -> ProposedMove | None:
        state = self._state
        if name in state.desired.shortfalls() or not state.desired.gpu_counts()[name]:
            return to_minimum(state, name)
        paying = (move for move in self._paying_moves if move.model == name)
        unused = (propose(state, name, spare) for it, spare in surplus_replicas(state).items() if self._is_unused(it))
        return next(filter(None, chain(paying, unused)), None)

    def _is_unused(self, name: str) -> bool:
        family, load_of = self._state.config.family(name), self._plane.environment.router.model_load
        return not (self._plane.traffic.recent(family, self._now).ended or any(load_of(it).in_flight for it in family))

    def _more_hardware(self, need: Need) -> Cure:
        host, command = self._plane.environment.host, shlex.join(["pool", "add-gpu", "--model", need.model])
        lack = "No GPU has room or can be spared."
        if need.gpus > 1:
            lack = f"It needs {describe_gap(self._layout, need)}, so do this once for each."
        if isinstance(host, CpuHost):
            return Cure(f"{lack} Start the pool with a larger --cpu.")
        if isinstance(host, StubHost) and host.count == MAX_GPUS:
            return Cure(f"{lack} A stub pool holds at most {MAX_GPUS} GPUs.")
        if self._state.config.fabric:
            return Cure(f"{lack} Take one from the chassis.", f"{command} --attach")
        if isinstance(host, StubHost):
            return Cure(f"{lack} Plug in a simulated one.", command)
        return Cure(f"{lack} Attach one to the host, and then add it.", command)

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(self._state, Availability.NEW)

    @cached_property
    def _paying_moves(self) -> list[ProposedMove]:
        return list(self._plane.rebalancer.adviser.paying_moves(self._now))
