"""A test of two cards can fail because of either, or of the fabric between them. This says when it is one card's."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from pool.node.preflight.evidence import Results

T = TypeVar("T")

MIN_ACCUSERS = 2


def blamed(results: Results) -> dict[str, list[str]]:
    """Each card that the fault follows, with the partners that show it.

    A partner accuses a card if they fail together, although the partner passes with others. If the card has friends,
    with which it passes, the partner must pass with one of those too: else the fabric is split between two islands
    of good cards. The accusers must outnumber the friends. Beside an accuser, a partner that has been tested with no
    other card counts too, unless the card has friends.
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
    """Every pair once, in fewer than two rounds a card, with no card twice in a round."""
    count = len(cards)
    masks = range(1, 1 << (count - 1).bit_length()) if count else ()
    return [[(cards[i], cards[i ^ mask]) for i in range(count) if i < i ^ mask < count] for mask in masks]
