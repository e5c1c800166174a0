"""Decides which GPU serves which model."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from pool.config.schema import Model

Assignments = dict[str, str]  # A model's name by GPU id.


def place(
    models: Mapping[str, Model],
    gpus: Sequence[str],
    previous: Assignments,
    fits: Callable[[str, str], bool] = lambda model, gpu: True,
    no_preempt: Collection[str] = (),
) -> Assignments:
    """Returns the model for each GPU. A GPU keeps its previous model if it can.

    The other GPUs go to the models in file order up to `min_gpus`, and then evenly up to `max_gpus`. If no GPU is
    free, a model below its minimum takes a GPU from a model above its minimum. A model in `no_preempt` takes only
    free GPUs.
    """
    placed: Assignments = {}
    counts: Counter[str] = Counter()

    def has_room(name: str, gpu: str) -> bool:
        return counts[name] < (models[name].max_gpus or math.inf) and fits(name, gpu)

    def assign(gpu: str, name: str) -> None:
        if gpu in placed:
            counts[placed[gpu]] -= 1
        placed[gpu] = name
        counts[name] += 1

    def surplus(gpu: str) -> float:
        return counts[placed[gpu]] - models[placed[gpu]].min_gpus if gpu in placed else math.inf

    for gpu in gpus:
        if previous.get(gpu) in models and has_room(previous[gpu], gpu):
            assign(gpu, previous[gpu])
    for name, model in models.items():
        while counts[name] < model.min_gpus:
            offered = [gpu for gpu in gpus if gpu not in placed] if name in no_preempt else gpus
            spare = [gpu for gpu in offered if surplus(gpu) > 0 and fits(name, gpu)]
            if not spare:
                break
            assign(max(spare, key=surplus), name)
    for gpu in gpus:
        if gpu not in placed and (recipients := [name for name in models if has_room(name, gpu)]):
            assign(gpu, min(recipients, key=counts.__getitem__))
    return {gpu: placed[gpu] for gpu in gpus if gpu in placed}


def by_need(models: Mapping[str, Model], counts: Mapping[str, int], refusals: Mapping[str, int]) -> list[str]:
    """Ranks the models for one more GPU: those below min_gpus first, then by most refusals, then by fewest GPUs."""

    def need(name: str) -> tuple[int, int, int]:
        count = counts.get(name, 0)
        if count < models[name].min_gpus:
            return 0, count > 0, 0
        return 1, -refusals.get(name, 0), count

    return sorted((name for name in models if counts.get(name, 0) < (models[name].max_gpus or math.inf)), key=need)


def describe_shortfall(name: str, count: int, min_gpus: int) -> str:
    return f"{name} has {count} of the {min_gpus} GPUs that min_gpus asks for." if count else f"{name} waits for a GPU."
