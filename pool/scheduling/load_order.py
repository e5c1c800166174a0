"""Decides which replicas get a load slot, which lets them start reading weights.

Engines that all read at once share the disk, so all of them would be late.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

SLOT_S = 600.0  # A load that takes longer than this goes on, but gives up its slot.


class Waiting(NamedTuple):
    id: str
    model: str
    has_failed: bool = False  # Its last start failed.


def grant_slots(
    waiting: Iterable[Waiting], held_s: Iterable[float], started: Counter[str], catalog: Sequence[str], limit: int
) -> list[str]:
    """Returns the ids that may start. `held_s` is the age of each slot in use; `started` counts each model's engines.

    Every model's first replica comes before any second replica, in catalog order. Retries come last, so a model that
    keeps failing takes only the slots that no other model wants.
    """
    places, replicas = {name: place for place, name in enumerate(catalog)}, Counter(started)
    ranks = {}
    for each in sorted(waiting, key=lambda each: each.has_failed):
        ranks[each.id] = each.has_failed, replicas[each.model], places.get(each.model, len(places))
        replicas[each.model] += 1
    free = max(limit - sum(age_s < SLOT_S for age_s in held_s), 0)
    return sorted(ranks, key=ranks.__getitem__)[:free]
