"""What counts as a sane answer to the known prompts, and how the answers are read from an engine."""

import json
import math
import random
import re

import pytest

from pool.domain.answers import HOLD_NAN, KNOWN_PROMPTS, Answers, Generated
from pool.engines.vllm import known_prompts

RIGHT = ["Paris.", "Bees make honey.", "7 days in a week", "Heat melts it.", "We live on Earth."]
THINKING = [
    f"Okay, the user asks about {it}. Let me think" for it in ("France", "bees", "a week", "melting", "planets")
]
NONSENSE = [
    "Buy the purple ladder today",
    "of whom and and seldom",
    "Quarterly earnings rose",
    "def main(): pass",
    "Yes",
]


def texts(*each):
    return Answers.of_texts([Generated(text) for text in (each * 5)[:5]])


@pytest.mark.parametrize(
    "text",
    [
        "!" * 24,
        "Paris" + "!" * 23,
        " the" * 24,
        "<pad>" * 24,
        "",
        " \n\n\n",
        "\ufffd\ufffd a \ufffd\ufffd some more words here",
        "ificación 的时候 .getInstance привет ستان ]); 니다",
        "vantages at atoeaolerant disadvant thriftvantagesmillan",  # from SmolLM2, with some weights shuffled
        "assistant\n" * 3 + "\n" * 6,  # from SmolLM2, without its rotary embedding
        ", the\n the-, theus.,\n\n\n1, the.,\n\n\n1, the",
        "}]);\n *@#$ ((& =>{ %% ~~",
    ],
)
def test_garbage_fails_by_itself(text):
    assert "garbage" in texts(text).fault


@pytest.mark.parametrize(
    "text",
    [
        "safe",
        "7",
        "フランスの首都はパリ Paris です。コーヒー",
        "Столица Франции — Paris.",
        "**Paris** is it.\n\n---\n",
        "Paris. " * 5,
    ],
)
def test_a_short_foreign_or_repetitive_answer_is_no_garbage(text):
    assert texts(text).fault == ""


def test_a_model_for_one_task_may_answer_off_the_topic_and_in_no_sentence():
    verdict = Generated('{"verdict": "safe", "categories": [], "score": 0}', [-0.01] * 20)
    assert (
        Answers.of_texts([verdict] * 5).fault == texts("Sorry, I can only help with questions about tax.").fault == ""
    )


def test_one_odd_answer_among_sane_ones_is_no_fault():
    assert texts("\n" * 24, *RIGHT[1:]).fault == ""


@pytest.mark.parametrize(("logprob", "said"), [(math.nan, "NaN"), (-math.inf, "NaN"), (-9.5, "garbage"), (-2.5, "")])
def test_the_probabilities_show_what_the_text_does_not(logprob, said):
    fault = Answers.of_texts([Generated(text, [logprob] * 3) for text in RIGHT]).fault
    assert said in fault and bool(said) == bool(fault)


def test_answers_need_not_be_equal_but_must_be_about_the_same_things():
    right, nonsense = texts(*RIGHT), texts(*NONSENSE)
    assert (
        texts(*THINKING).fault_beside(right) == right.fault_beside(nonsense) == nonsense.fault_beside(Answers()) == ""
    )
    assert texts(*(f"{it} is a bit different" for it in NONSENSE)).fault_beside(nonsense) == ""
    assert "nothing in common" in nonsense.fault_beside(right)


def test_embeddings_are_judged_by_their_numbers_and_by_those_of_other_replicas():
    rng = random.Random(1)

    def vectors():
        return [[rng.gauss(0, 1) for _ in range(64)] for _ in range(5)]

    topics = vectors()
    sound = Answers.of_embeddings(topics, topics)
    assert sound.knows_most
    assert Answers.of_embeddings(topics, vectors()).fault_beside(sound) == ""
    assert "nothing in common" in Answers.of_embeddings(vectors(), vectors()).fault_beside(sound)
    assert "same numbers" in Answers.of_embeddings([[0.0] * 64] * 5, [[0.0] * 64] * 5).fault
    assert Answers.of_embeddings(topics, [*topics[1:], [math.nan] * 64]).fault == HOLD_NAN


def test_no_passage_can_be_found_by_the_words_of_its_question():
    for prompt in KNOWN_PROMPTS:
        asked, offered = (set(re.findall(r"\w+", text.lower())) for text in (prompt.question, prompt.answer))
        assert not asked & offered


def test_scores_are_judged_by_their_order():
    def preferring(shift):
        return Answers.of_scores([[float(column == (row + shift) % 5) for column in range(5)] for row in range(5)])

    assert preferring(0).fault_beside(preferring(1)) == preferring(1).fault_beside(preferring(1)) == ""
    assert "nothing in common" in preferring(1).fault_beside(preferring(0))


def chat(text, **choice):
    return 200, {"choices": [{"message": {"content": text}, **choice}]}


def answers_in_polish_and_continues_with(continuation):
    def engine(path, body):
        if "chat" in path:
            return chat("Stolicą Francji jest Paryż, położony nad Sekwaną.")
        return 200, {"choices": [{"text": continuation}]}

    return engine


async def ask(engine):
    async def post(path, body):
        status, answer = engine(path, body)
        return status, json.dumps(answer).encode()

    return await known_prompts.ask(post, "generate")


async def test_chats_that_look_like_word_salad_pass_only_if_the_model_can_continue_english():
    sound = await ask(answers_in_polish_and_continues_with("Paris, honey, Tuesday"))
    assert sound.fault == "" and "sekwaną" in sound.features[0]
    assert "garbage" in (await ask(answers_in_polish_and_continues_with("beesbees affili"))).fault


@pytest.mark.parametrize(
    ("engine", "said"),
    [
        (lambda path, body: (400, {}) if "chat" in path else (200, {"choices": [{"text": " Paris"}]}), ""),
        (lambda path, body: (500, {}) if "logprobs" in body else chat("Paris"), ""),
        (lambda path, body: chat(None, logprobs={"content": [{"token": "Hm", "logprob": -1}]}), ""),
        (lambda path, body: chat("Paris", logprobs={"content": [{"token": "Paris", "logprob": None}]}), "NaN"),
        (lambda path, body: (400, "Out of range float values are not JSON compliant: nan"), "NaN"),
        (lambda path, body: (400, {}) if "logprobs" in body else chat("!" * 24), "garbage"),
        (lambda path, body: (500, "the kernel is missing"), "500 to a known prompt"),
        (lambda path, body: (200, {"choices": []}), "unreadable"),
        (lambda path, body: (500, {}) if "chat" in path else (200, {"choices": [{"text": " Paris"}]}), "500"),
        (lambda path, body: (400, {}), "400 to a known prompt"),
    ],
    ids=[
        "no template",
        "no logprobs",
        "all held back",
        "null",
        "unwritable",
        "garbage",
        "error",
        "unreadable",
        "no chat",
        "none",
    ],
)
async def test_each_form_of_request_is_tried_until_the_engine_takes_one(engine, said):
    answers = await ask(engine)
    assert said in answers.fault and bool(said) == bool(answers.fault) != bool(answers.features)
