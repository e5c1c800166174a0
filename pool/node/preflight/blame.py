"""Decides whether a failed test of two GPUs is the fault of one GPU or of the fabric between them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from pool.node.preflight.evidence import Results

T = TypeVar("T")

MIN_ACCUSERS = 2


def blamed(results: Results) -> dict[str, list[str]]:
    """Returns each faulty GPU, with the partners whose failed tests implicate it.

    A partner implicates a GPU if the two fail together, but the partner passes with other GPUs. If the suspect passes
    with some GPUs, the partner must also pass with one of those; otherwise the fabric may just be split into two
    islands of good GPUs. If the suspect passes with none and one partner implicates it, partners tested only with the
    suspect count too. A GPU is faulty if at least two partners implicate it, and more than pass with it.
    """
    friends: defaultdict[str, set[str]] = defaultdict(set)
    foes: defaultdict[str, set[str]] = defaultdict(set)
    for group, result in results.items():
        for card in group:
            if result.passed:
                friends[card] |= group - {card}
            elif result.failed and len(group) == 2:
                foes[card] |= group - {card}
    verdicts = {}
    for card, partners in foes.items():
        own = friends[card]
        accusers = [each for each in partners if (friends[each] & own if own else friends[each])]
        if accusers and not own:
            accusers += [each for each in partners if not friends[each] and foes[each] == {card}]
        if len(accusers) >= MIN_ACCUSERS and len(accusers) > len(own):
            verdicts[card] = sorted(accusers)
    return verdicts


def rounds(cards: Sequence[T]) -> list[list[tuple[T, T]]]:
    """Schedules every pair once, in fewer than two rounds per GPU. No GPU appears twice in a round."""
    count = len(cards)
    masks = range(1, 1 << (count - 1).bit_length()) if count else ()
    return [[(cards[i], cards[i ^ mask]) for i in range(count) if i < i ^ mask < count] for mask in masks]
