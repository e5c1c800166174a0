"""Decides how many replicas each model gets, and on which GPUs."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from pool.config.schema import Model
from pool.domain.desired import Placement, shares_fit
from pool.scheduling.layout import Layout, Need

MAX_PACKING_STEPS = 300  # This bounds the search for a way to fit several groups around the fabric's faults.


def place(
    models: Mapping[str, Model], layout: Layout, previous: Iterable[Placement] = (), no_preempt: Collection[str] = ()
) -> list[Placement]:
    """Returns the placements on an empty layout, in the order of its GPUs. A previous placement stays if it can.

    The other GPUs go to the models in file order up to `min_gpus`, and then evenly up to `max_gpus`. If no GPU is
    free, a model below its minimum takes GPUs from models above their minimum. A model in `no_preempt` takes only
    free GPUs.
    """
    needs = {name: Need.of(name, model) for name, model in models.items()}
    for it in previous:
        is_same = needs.get(it.model) == (it.model, len(it.gpus), it.share)
        if is_same and layout.count(it.model) < models[it.model].max_replicas and layout.allows(it):
            layout = layout.adding(it)
    for name, model in models.items():
        while layout.count(name) < model.min_replicas:
            donors = () if name in no_preempt else _surplus(layout, models, needs[name])
            if not (grown := _grown(layout, needs[name]) or _preempted(layout, needs[name], donors)):
                break
            layout = grown
    waiting = [model.gpus_per_replica for name, model in models.items() if layout.count(name) < model.min_replicas]
    # The free GPUs stay free while a group waits for more of them.
    if not any(size > max(len(layout.free), 1) for size in waiting):
        layout = _spread(layout, models, needs)
    order = {gpu.id: index for index, gpu in enumerate(layout.gpus)}
    return sorted(layout.placements, key=lambda it: order[it.gpus[0]])


def by_need(
    models: Mapping[str, Model], counts: Mapping[str, int], refusals: Mapping[str, int], has_idle_gpus: bool = False
) -> list[str]:
    """Ranks the models for one more GPU: those below min_gpus first, then by most refusals, then by fewest GPUs.

    A model that spans GPUs cannot use one GPU alone. So it goes ahead of the others only if idle GPUs could join.
    """

    def need(name: str) -> tuple[int, int, int]:
        count, model = counts.get(name, 0), models[name]
        if count < model.min_gpus:
            return 0, count > 0, 0
        return 2 if model.gpus_per_replica == 1 else 1 if has_idle_gpus else 3, -refusals.get(name, 0), count

    return sorted((name for name, model in models.items() if model.can_grow(counts.get(name, 0))), key=need)


def describe_shortfall(name: str, model: Model, count: int) -> str:
    if count:
        return f"{name} has {count} of the {model.min_replicas * model.gpus_per_replica} GPUs that min_gpus asks for."
    return (
        f"{name} waits for {'a GPU' if model.gpus_per_replica == 1 else f'a group of {model.gpus_per_replica} GPUs'}."
    )


def missing_gpus(layout: Layout, need: Need) -> int:
    """Returns how many GPUs must join the free ones for a replica. It is at least 1."""
    sizes = range(min(len(layout.free), need.gpus - 1), 0, -1)
    return need.gpus - next((size for size in sizes if any(layout.choices(need._replace(gpus=size)))), 0)


def describe_gap(layout: Layout, need: Need) -> str:
    """Says what a model that spans GPUs lacks for its next replica. The text follows the word "needs"."""
    missing, free = missing_gpus(layout, need), sum(layout.fits(need.model, gpu) for gpu in layout.free)
    is_split = need.gpus - missing < free and not any(layout.choices(need))
    why = ", because some of the free GPUs failed the fabric's checks together" if is_split else ""
    return f"{missing} more GPU{'s' * (missing > 1)} for a replica of {need.gpus}{why}"


def _spread(layout: Layout, models: Mapping[str, Model], needs: Mapping[str, Need]) -> Layout:
    """Gives the remaining room to the model with the fewest GPUs, again and again. Whole GPUs win a tie."""
    counts, growing = Counter(it.model for it in layout.placements), dict(needs)
    while growing:
        need = min(growing.values(), key=lambda it: (counts[it.model] * it.gpus, it.share < 1))
        if counts[need.model] < models[need.model].max_replicas and (grown := _grown(layout, need)):
            layout = grown
            counts[need.model] += 1
        else:
            del growing[need.model]
    return layout


def _grown(layout: Layout, need: Need) -> Layout | None:
    """Adds a replica. To make room for it, or to keep a group on one socket, the new placements are made afresh."""
    if need.gpus == 1 and (found := next(layout.choices(need), None)):
        return layout.adding(found)
    proposed = [it for it in layout.placements if not it.id]
    taken = math.fsum(len(it.gpus) * it.share for it in layout.placements)
    if not shares_fit(taken + need.gpus * need.share, len(layout.gpus)):
        return None
    needs = [*(Need(it.model, len(it.gpus), it.share) for it in proposed), need]
    needs.sort(key=lambda it: -it.gpus * it.share)
    return next(filter(None, islice(_packings(layout.without(proposed), needs), MAX_PACKING_STEPS)), None)


def _packings(layout: Layout, needs: Sequence[Need]) -> Iterator[Layout | None]:
    """Yields the layouts that hold all the replicas, and None for each try that fails. The groups must come first."""
    if needs and needs[0].gpus > 1:
        for found in layout.choices(needs[0]):
            yield from _packings(layout.adding(found), needs[1:])
        yield None
        return
    for need in needs:
        if not (place_found := next(layout.choices(need), None)):
            yield None
            return
        layout = layout.adding(place_found)
    yield layout


def _preempted(layout: Layout, need: Need, donors: Sequence[Placement]) -> Layout | None:
    found = layout.claim(need, donors)
    return layout.without(layout.displaced_by(found, donors)).adding(found) if found else None


def _surplus(layout: Layout, models: Mapping[str, Model], need: Need) -> list[Placement]:
    """Returns the replicas above their models' minimums. Those that waste no GPU, and are missed least, come first."""
    counts, ranks = Counter(it.model for it in layout.placements), {}
    for it in layout.placements:
        if (surplus := counts[it.model] - models[it.model].min_replicas) > 0:
            ranks[it] = len(it.gpus) > need.gpus, -surplus * len(it.gpus)
            counts[it.model] -= 1
    return sorted(ranks, key=ranks.__getitem__)
