"""Sends the known prompts to an engine, and reads its answers."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

import msgspec

from pool.domain.answers import HOLD_NAN, KNOWN_PROMPTS, Answers, Generated
from router.answers.engine_errors import is_queue_full
from router.protocol import Task

ANSWER_TOKENS = 24
BUSY_PAUSE_S = 0.5
ENDS_DOUBT = 3  # This many openings must be continued on their topic.

Json = dict[str, Any]
Post = Callable[[str, Json], Awaitable[tuple[int, bytes]]]
Routes = dict[str, list[list[Json]]]  # The routes to try, each with its forms of the requests.

_GREEDY = {"temperature": 0, "max_tokens": ANSWER_TOKENS}
_QUESTIONS, _PASSAGES = [it.question for it in KNOWN_PROMPTS], [it.answer for it in KNOWN_PROMPTS]
_CHATS = [_GREEDY | {"messages": [{"role": "user", "content": question}]} for question in _QUESTIONS]
_OPENINGS = [_GREEDY | {"prompt": it.opening} for it in KNOWN_PROMPTS]
_COMPLETIONS: Routes = {"/v1/completions": [[body | {"logprobs": 0} for body in _OPENINGS], _OPENINGS]}
_TOO_LONG = re.compile(rb"context length|max_model_len")
_UNREADABLE = (msgspec.DecodeError, LookupError, TypeError, ValueError, AttributeError)


async def ask(post: Post, task: Task) -> Answers:
    answers = await _ask_on(post, task, _routes(task))
    # A translator's chats may look like word salad, but unlike a broken engine it can continue an English sentence.
    if answers.may_be_other_language and (await _ask_on(post, task, _COMPLETIONS)).on_topic >= ENDS_DOUBT:
        return replace(answers, fault="", may_be_other_language=False)
    return answers


async def _ask_on(post: Post, task: Task, routes: Routes) -> Answers:
    """Tries each form of request until the engine takes one. It may have no chat template, or give no logprobs."""
    for path, forms in routes.items():
        for bodies in forms:
            replies = await asyncio.gather(*(_when_there_is_room(post, path, body) for body in bodies))
            status, body = max(replies)
            if status == 200:
                return _read(task, [body for _, body in replies])
            if b"not JSON compliant" in body:  # That is how Python refuses to write NaN.
                return Answers(HOLD_NAN)
        if status >= 500:  # The route is broken, and it does not help its callers that another one works.
            break
    if _TOO_LONG.search(body):  # A model with so short a context cannot be checked.
        return Answers()
    return Answers(f"it answers {status} to a known prompt: {one_line(body):.200}")


def one_line(body: bytes) -> str:
    """Returns the body of an engine's error as one line of text."""
    return " ".join(body.decode(errors="replace").split())


def generated(answer: Json) -> Generated:
    """Reads a completion or a chat completion. Reasoning counts as text, as a short answer may hold nothing else."""
    choice = answer["choices"][0]
    message, scored = choice.get("message") or {}, choice.get("logprobs") or {}
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    text = " ".join(filter(None, (reasoning, message.get("content"), choice.get("text"))))
    tokens = scored.get("content") or []
    logprobs = scored.get("token_logprobs") or [token["logprob"] for token in tokens]
    # A parser may hold back all of an answer that was cut short.
    return Generated(text or "".join(token["token"] for token in tokens), _numbers(logprobs))


def _routes(task: Task) -> Routes:
    if task == "embed":
        return {"/v1/embeddings": [[{"input": _QUESTIONS + _PASSAGES}]]}
    if task == "rerank":
        return {"/v1/rerank": [[{"query": question, "documents": _PASSAGES} for question in _QUESTIONS]]}
    return {"/v1/chat/completions": [[body | {"logprobs": True} for body in _CHATS], _CHATS]} | _COMPLETIONS


def _read(task: Task, bodies: list[bytes]) -> Answers:
    read = {"generate": _read_texts, "embed": _read_embeddings, "rerank": _read_scores}[task]
    try:
        return read([msgspec.json.decode(body) for body in bodies])
    except _UNREADABLE:
        return Answers("its answer to a known prompt is unreadable")


async def _when_there_is_room(post: Post, path: str, body: Json) -> tuple[int, bytes]:
    while True:
        status, answer = await post(path, body)
        if not is_queue_full(status, answer.decode(errors="replace")):
            return status, answer
        await asyncio.sleep(BUSY_PAUSE_S)


def _read_texts(answers: list[Json]) -> Answers:
    return Answers.of_texts(list(map(generated, answers)))


def _read_embeddings(answers: list[Json]) -> Answers:
    vectors = [_numbers(item["embedding"]) for item in _in_order(answers[0]["data"], len(_QUESTIONS + _PASSAGES))]
    return Answers.of_embeddings(vectors[: len(_QUESTIONS)], vectors[len(_QUESTIONS) :])


def _read_scores(answers: list[Json]) -> Answers:
    rows = (_in_order(answer["results"], len(_PASSAGES)) for answer in answers)
    return Answers.of_scores([_numbers(item["relevance_score"] for item in row) for row in rows])


def _in_order(items: list[Json], count: int) -> list[Json]:
    by_index = {item["index"]: item for item in items}
    return [by_index[index] for index in range(count)]


def _numbers(values: Iterable[float | None]) -> list[float]:
    """JSON has no NaN, so an engine writes null in its place."""
    return [math.nan if value is None else float(value) for value in values]
