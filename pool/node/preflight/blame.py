"""Decides whether a failed test of two GPUs is the fault of one GPU or of the fabric between them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from pool.node.preflight.evidence import Group, Results

T = TypeVar("T")

MIN_IMPLICATING_PARTNERS = 2


class Slot(NamedTuple):
    """Where a GPU is attached to the host."""

    socket: int | None = None
    root_port: str | None = None


def over_proven_routes(results: Results, slots: Mapping[str, Slot]) -> Results:
    """Drops each failed pair whose route has never worked, since such a failure says nothing about either GPU.

    Many healthy hosts cannot copy between two sockets, or between two root ports. The route between two sockets is
    proven once any pair has passed over it, and the route between root ports once any pair has passed across two.
    """

    def ends(group: Group) -> set[Slot]:
        return {slots.get(gpu, Slot()) for gpu in group}

    passed = [ends(group) for group, result in results.items() if result.passed]
    joined_sockets = {frozenset(slot.socket for slot in each) for each in passed}
    joins_root_ports = any(len(each) > 1 for each in passed)

    def is_proven(group: Group) -> bool:
        if len(sockets := {slot.socket for slot in ends(group)}) > 1:
            return any(sockets <= joined for joined in joined_sockets)
        return len(ends(group)) == 1 or joins_root_ports

    return {group: result for group, result in results.items() if not result.failed or is_proven(group)}


def faulty_gpus(results: Results) -> dict[str, list[str]]:
    """Returns each faulty GPU, with the partners whose failed tests implicate it.

    A partner implicates a GPU if the two fail together, but the partner passes with other GPUs. If the suspect passes
    with some GPUs, the partner must also pass with one of those; otherwise the fabric may just be split into two
    islands of good GPUs. If the suspect passes with none and one partner implicates it, partners tested only with the
    suspect count too. A GPU is faulty if at least two partners implicate it, and they outnumber those it passes with.
    """
    passes_with: defaultdict[str, set[str]] = defaultdict(set)
    fails_with: defaultdict[str, set[str]] = defaultdict(set)
    for group, result in results.items():
        for gpu in group:
            if result.passed:
                passes_with[gpu] |= group - {gpu}
            elif result.failed and len(group) == 2:
                fails_with[gpu] |= group - {gpu}
    faulty = {}
    for gpu, partners in fails_with.items():
        good = passes_with[gpu]
        implicating = [each for each in partners if (passes_with[each] & good if good else passes_with[each])]
        if implicating and not good:
            implicating += [each for each in partners if not passes_with[each] and fails_with[each] == {gpu}]
        if len(implicating) >= MIN_IMPLICATING_PARTNERS and len(implicating) > len(good):
            faulty[gpu] = sorted(implicating)
    return faulty


def rounds(gpus: Sequence[T]) -> list[list[tuple[T, T]]]:
    """Schedules every pair once, in fewer than two rounds per GPU. No GPU appears twice in a round."""
    count = len(gpus)
    masks = range(1, 1 << (count - 1).bit_length()) if count else ()
    return [[(gpus[i], gpus[i ^ mask]) for i in range(count) if i < i ^ mask < count] for mask in masks]
