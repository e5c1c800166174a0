"""Turns the wish to give a model more GPUs into a move of whole replicas."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from pool.domain.desired import DesiredReplica, Placement
from pool.domain.pool_state import PoolState
from pool.scheduling.layout import Layout, Need


class ProposedMove(NamedTuple):
    old: tuple[DesiredReplica, ...]
    new: tuple[Placement, ...]  # These are all of one model. There are several if a group gives way to single GPUs.
    why: str = ""

    @property
    def model(self) -> str:
        return self.new[0].model

    @property
    def gpu(self) -> str:
        """The GPU that an operator would name to make this move."""
        taken = {gpu for replica in self.old for gpu in replica.gpus}
        return max(self.new[0].gpus, key=taken.__contains__)

    @property
    def donors(self) -> Counter[str]:
        """How many replicas each model gives up."""
        return Counter(replica.model for replica in self.old)

    @property
    def location(self) -> str:
        return ", ".join(gpu for placement in self.new for gpu in placement.gpus)


def quickest_to_drain(state: PoolState, model: str) -> list[DesiredReplica]:
    replicas = [it for it in state.serving() if it.model == model and it.desired.gpus and not it.is_held]
    return [replica.desired for replica in sorted(replicas, key=lambda replica: replica.in_flight)]


def surplus_of(state: PoolState, model: str) -> int:
    """Returns how many ready replicas a model can give up, and still have one and its minimum."""
    settings = state.config.managed.get(model)
    return max(state.serving_counts()[model] - max(settings.min_replicas, 1), 0) if settings else 0


def surplus_replicas(state: PoolState) -> dict[str, list[DesiredReplica]]:
    """Returns the replicas that each model could give up. The model that can spare the most comes first."""
    surplus = {model: count for model in state.config.managed if (count := surplus_of(state, model))}
    models = sorted(surplus, key=surplus.__getitem__, reverse=True)
    return {model: quickest_to_drain(state, model)[: surplus[model]] for model in models}


def donors_with(state: PoolState, gpu: str) -> list[DesiredReplica]:
    """Returns the replicas on a GPU, followed by the other replicas that their models can spare."""
    first = [replica for replica in state.staying() if gpu in replica.gpus]
    donors = list(first)
    for model in dict.fromkeys(replica.model for replica in first):
        others = [replica for replica in quickest_to_drain(state, model) if gpu not in replica.gpus]
        donors += others[: max(surplus_of(state, model) - 1, 0)]
    return donors


def propose(
    state: PoolState, name: str, donors: Sequence[DesiredReplica], why: str = "", including: str = ""
) -> ProposedMove | None:
    """Returns a move that starts the model on free GPUs and those of the first donors, or None if there is no room.

    The model also gets the other GPUs that the move would leave idle, up to its max_gpus.
    """
    model, layout, offered = state.config.models[name], Layout.of(state), [donor.placement for donor in donors]
    if not (found := layout.claim(need := Need.of(name, model), offered, including)):
        return None
    gone = layout.displaced_by(found, offered)
    freed = {gpu for placement in gone for gpu in placement.gpus}
    rest, new = replace(layout.without(gone).adding(found), gpus=[it for it in layout.gpus if it.id in freed]), [found]
    while need.share == 1 and rest.count(name) < model.max_replicas and (more := next(rest.choices(need), None)):
        rest = rest.adding(more)
        new.append(more)
    if state.budget_problems_for(name, [placement.id for placement in gone], len(new)):
        return None
    return ProposedMove(tuple(donor for donor in donors if donor.placement in gone), tuple(new), why)


def to_minimum(state: PoolState, name: str) -> ProposedMove | None:
    """Returns a move that gives a model below its min_gpus a replica.

    It uses free room if there is any. Otherwise it takes what one other model can spare, or else what all of them can.
    """
    spare = surplus_replicas(state)
    offers = *spare.values(), list(chain(*spare.values()))
    return next(filter(None, (propose(state, name, donors, "it is below its min_gpus") for donors in offers)), None)
