"""Recognizes a prompt that ends in part of the stub's own answer, so that the stub goes on with it as a model would."""

from itertools import chain, islice

from pool.engines.stub import text

_NOTICE, _THOUGHT = ([text.token_id(token) for token in text.tokenize(it)] for it in (text.NOTICE, text.THOUGHT))


def split_prompt(ids: list[int], seed: object) -> tuple[list[int], int]:
    """Returns the prompt that the answer began from, and how many tokens of that answer's text follow it."""
    for start in range(len(ids) - 1, 0, -1):
        if ids[start] == _NOTICE[0] and ids[start : start + len(_NOTICE)] == _NOTICE[: len(ids) - start]:
            before = ids[: start - len(_THOUGHT)] if ids[:start][-len(_THOUGHT) :] == _THOUGHT else ids[:start]
            rng = text.seeded(before, seed, 0)
            words = islice(chain(text.sentence(rng), text.filler(rng)), len(ids) - start)
            return (before, len(ids) - start) if ids[start:] == list(map(text.token_id, words)) else (ids, 0)
    return ids, 0
