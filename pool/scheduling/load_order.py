"""Which cards may start to read weights now. Engines that all read at once share the disk, and all are late."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

TURN_S = 600.0  # a load that takes longer goes on, but keeps no other waiting


@dataclass(frozen=True)
class Waiting:
    gpu_id: str
    model: str
    has_failed: bool = False  # its last start did


def next_turns(
    waiting: Iterable[Waiting], reading_s: Iterable[float], started: Counter[str], catalog: Sequence[str], limit: int
) -> list[str]:
    """`reading_s` is how long each turn has been held. `started` counts each model's engines, ready or loading.

    Every model's first replica comes before any second one, in catalog order. Retries come last, so that a model that
    keeps failing takes only turns that nobody else wants.
    """
    places, replicas, queue = {name: place for place, name in enumerate(catalog)}, Counter(started), []
    for each in sorted(waiting, key=lambda each: each.has_failed):
        queue.append((each.has_failed, replicas[each.model], places.get(each.model, len(places)), each.gpu_id))
        replicas[each.model] += 1
    free = max(limit - sum(held_s < TURN_S for held_s in reading_s), 0)
    return [gpu_id for *_, gpu_id in sorted(queue)[:free]]
