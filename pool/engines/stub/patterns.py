"""Generates a string that matches a regular expression."""

import random
import re
import string
from re import _parser  # type: ignore[attr-defined]  # the standard library has no public parser
from typing import Any

ATTEMPTS = 64  # lookarounds are ignored while generating, so it can take several tries to satisfy them
MAX_CHARACTERS = 100_000

_ALPHABETS = (string.ascii_letters + string.digits, string.punctuation + " ")
_CATEGORIES = {
    "DIGIT": r"\d",
    "NOT_DIGIT": r"\D",
    "SPACE": r"\s",
    "NOT_SPACE": r"\S",
    "WORD": r"\w",
    "NOT_WORD": r"\W",
}


def matching(pattern: str, shortest: int = 0, longest: int = MAX_CHARACTERS, variant: int = 0) -> str | None:
    """Returns a string that matches the pattern, or None if none is found or Python cannot parse the pattern."""
    try:
        tree, compiled = _parser.parse(pattern), re.compile(pattern)
    except (re.error, OverflowError):
        return None
    needed = tree.getwidth()[0]
    for attempt in range(ATTEMPTS if needed <= MAX_CHARACTERS else 0):
        spare = max(shortest - needed, 0) + (attempt + variant) % 16
        text = _Writer(random.Random(variant * ATTEMPTS + attempt), spare).write(tree).ljust(shortest, "x")
        if len(text) <= longest and compiled.search(text):
            return text
    return None


class _Writer:
    def __init__(self, rng: random.Random, spare: int) -> None:
        self._rng = rng
        self._spare = spare  # characters to spend on optional repeats

    def write(self, tree: Any) -> str:
        return "".join(self._node(str(kind), value) for kind, value in tree)

    def _node(self, kind: str, value: Any) -> str:
        match kind:
            case "LITERAL":
                return chr(value)
            case "ANY" | "NOT_LITERAL":
                return self._rng.choice(string.ascii_lowercase.replace(chr(value or 0), ""))
            case "IN":
                return self._rng.choice(_members([(str(each), item) for each, item in value]))
            case "BRANCH":
                return self.write(self._rng.choice(value[1]))
            case "SUBPATTERN":
                return self.write(value[-1])
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                return self._repeat(*value)
        return ""

    def _repeat(self, least: int, most: int, tree: Any) -> str:
        width = tree.getwidth()[0]
        optional = min(most - least, self._spare // width) if width else 0
        self._spare -= optional * width
        return "".join(self.write(tree) for _ in range(least + optional if width else 0))


def _members(items: list[tuple[str, Any]]) -> list[str]:
    """Returns characters that belong to a character class, preferring letters and digits."""

    def holds(kind: str, value: Any, character: str) -> bool:
        if kind == "CATEGORY":
            return bool(re.match(_CATEGORIES[str(value).removeprefix("CATEGORY_")], character))
        return bool(value[0] <= ord(character) <= value[1] if kind == "RANGE" else value == ord(character))

    negated = items[0][0] == "NEGATE"
    named = [chr(value[0] if kind == "RANGE" else value) for kind, value in items if kind in ("LITERAL", "RANGE")]
    for alphabet in (*_ALPHABETS, named):
        if found := [each for each in alphabet if any(holds(*item, each) for item in items) != negated]:
            return found
    return ["\N{MIDDLE DOT}"]
