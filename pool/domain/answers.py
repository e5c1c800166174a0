"""Judges an engine's answers to a few known prompts. A faulty kernel or GPU can give wrong answers with no error.

Answers fail by themselves if they hold NaN, or if most of them are garbage. They also fail if they are out of line
with those of another replica. Even greedy output varies with the batch, so they need only be about the same things.
A model need not know the right answers, since it may be small or made for one task.
"""

import math
import re
import statistics
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

KNOWS_MOST = 4  # Answers are in line with any others if this many are on their topic.
LEAST_SIMILARITY = 0.3
LEAST_MEAN_LOGPROB = -5.0  # A sound model's greedy tokens have about -1.
MOST_SCRIPTS = 2
# A model that answers in a fixed form, such as JSON, is surer of its tokens than this. Word salad is not.
SURE_LOGPROB = -0.5
SALAD_CHARACTERS = 30
LOOP_REPEATS = 3
HOLD_NAN = "its answers to known prompts hold NaN"

_LOOP = re.compile(r"(.{1,12}?)\1{7,}", re.DOTALL)
_PHRASE = re.compile(
    r"\b(?:(?:is|are|was|of|in|to|from|for|on|with|as|not) (?:a|an|the)|(?:i|you|we|it|this|that|there)"
    r"(?:'\w| (?:am|is|are|was|can|cannot|have|do|will|need)))\b",
    re.IGNORECASE,
)
_SAME_SCRIPT = dict.fromkeys(("HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"), "CJK")


class KnownPrompt(NamedTuple):
    question: str
    opening: str  # A model that has no chat template continues this instead.
    # The passage that an embedder or a reranker should find for the question. It has none of the question's words,
    # because even random weights match texts that share words.
    answer: str
    topic: str  # A pattern. It also has the question's words, since a reasoning model starts by repeating those.


KNOWN_PROMPTS = (
    KnownPrompt("What is the capital of France?", "The capital of France is", "Paris, a French city.", "paris|france"),
    KnownPrompt(
        "What do bees make?", "Bees visit flowers in order to make", "Honey comes from a hive.", "honey|bees|nectar"
    ),
    KnownPrompt(
        "How many days has a week?",
        "The days of the week are Monday,",
        "Seven, from Monday to Sunday.",
        "seven|week|tuesday",
    ),
    KnownPrompt(
        "Why does ice melt?", "When ice melts, it turns into", "Heat turns frozen water to liquid.", "melt|water|liquid"
    ),
    KnownPrompt(
        "Which planet are we living on?",
        "We live on the planet",
        "Earth, our home in the solar system.",
        "earth|planet",
    ),
)


class Generated(NamedTuple):
    text: str
    logprobs: Sequence[float] = ()

    @property
    def is_garbage(self) -> bool:
        text = self.text.strip()
        scripts = {unicodedata.name(each, "").partition(" ")[0] for each in text if each.isalpha()}
        symbols = sum(not (each.isalnum() or each.isspace()) for each in text)
        return (
            not text
            or text.count("\ufffd") > 3
            or symbols > max(len(text) / 2, 8)
            or sum(len(loop[0]) for loop in _LOOP.finditer(text)) > len(text) / 2
            or len({_SAME_SCRIPT.get(each, each) for each in scripts}) > MOST_SCRIPTS
            or statistics.fmean(self.logprobs or [0]) < LEAST_MEAN_LOGPROB
        )

    @property
    def may_be_word_salad(self) -> bool:
        """Whether it is a long and unsure text in Latin letters, with not one of the commonest English phrases."""
        is_long = sum(each.isascii() for each in self.text) >= max(SALAD_CHARACTERS, len(self.text) / 2)
        return is_long and statistics.fmean(self.logprobs or [-1]) < SURE_LOGPROB and not _PHRASE.search(self.text)

    @property
    def is_repetitive(self) -> bool:
        words = self.text.split()
        return len(words) >= LOOP_REPEATS * len(set(words))


@dataclass(frozen=True)
class Answers:
    """One engine's answers, reduced to what they are judged by."""

    fault: str = ""  # What is wrong with them, whatever other replicas answer.
    on_topic: int = 0
    features: tuple[Mapping[Hashable, float], ...] = ()  # One vector for each prompt that the engine took.
    may_be_other_language: bool = False  # The fault may only be another language, or answers in a fixed form.

    @classmethod
    def of_texts(cls, outputs: Sequence[Generated]) -> Self:
        if not all(math.isfinite(each) for output in outputs for each in output.logprobs):
            return cls(HOLD_NAN)
        garbage = [it for it in outputs if it.is_garbage]
        if len(garbage) > len(outputs) / 2:
            return cls(_garbage_fault(garbage[0]))
        texts = [output.text.lower() for output in outputs]
        on_topic = sum(bool(re.search(it.topic, text)) for it, text in zip(KNOWN_PROMPTS, texts, strict=True))
        features = tuple(dict.fromkeys(re.findall(r"\w+", text), 1.0) for text in texts)
        odd = [it for it in outputs if it in garbage or it.may_be_word_salad or it.is_repetitive]
        if len(odd) > len(outputs) / 2 and not on_topic:
            return cls(_garbage_fault(odd[0]), on_topic, features, may_be_other_language=True)
        return cls("", on_topic, features)

    @classmethod
    def of_embeddings(cls, questions: Sequence[Sequence[float]], passages: Sequence[Sequence[float]]) -> Self:
        asked, offered = ([_as_features(vector) for vector in each] for each in (questions, passages))
        scores = [[_cosine(question, passage) for passage in offered] for question in asked]
        return cls(_numeric_fault([*questions, *passages]), _right_choices(scores), tuple(asked))

    @classmethod
    def of_scores(cls, scores: Sequence[Sequence[float]]) -> Self:
        """`scores` has a row for each question, with a score for each passage."""
        centred = ([score - sum(row) / len(row) for score in row] for row in scores)
        return cls(_numeric_fault(scores), _right_choices(scores), tuple(map(_as_features, centred)))

    @property
    def knows_most(self) -> bool:
        return self.on_topic >= KNOWS_MOST

    def fault_beside(self, reference: "Answers") -> str:
        """Returns what is wrong with these answers, given the best that the same weights have given elsewhere."""
        if self.fault or self.knows_most or self.on_topic > reference.on_topic:
            return self.fault
        similarities = [_cosine(*pair) for pair in zip(self.features, reference.features, strict=False)]
        if statistics.fmean(similarities or [1]) >= LEAST_SIMILARITY:
            return ""
        return "its answers to known prompts have nothing in common with those of the model's other replicas"


def _garbage_fault(example: Generated) -> str:
    return f"its answers to known prompts are garbage, such as {example.text[:40]!r}"


def _numeric_fault(rows: Sequence[Sequence[float]]) -> str:
    if not all(math.isfinite(value) for row in rows for value in row):
        return HOLD_NAN
    return "it gives the same numbers for every known prompt" if len(set(map(tuple, rows))) == 1 else ""


def _right_choices(scores: Sequence[Sequence[float]]) -> int:
    return sum(row.index(max(row)) == index for index, row in enumerate(scores))


def _as_features(vector: Sequence[float]) -> dict[Hashable, float]:
    return dict(enumerate(vector))


def _cosine(one: Mapping[Hashable, float], other: Mapping[Hashable, float]) -> float:
    lengths = math.hypot(*one.values()) * math.hypot(*other.values())
    return sum(value * other.get(key, 0) for key, value in one.items()) / lengths if lengths else 0
