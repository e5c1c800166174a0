"""Writes the messages of live requests in random common words, each of which is about one token."""

import random

from pool.bench.agents import Turn
from pool.bench.workload import PART_TOKENS, RequestSpec
from router.admission.probes import WORDS

Message = dict[str, str]


class Prompts:
    def __init__(self) -> None:
        self._rng = random.Random()  # unseeded, so no run hits an earlier run's cache
        self._salt = self._rng.random()

    def single(self, request: RequestSpec) -> list[Message]:
        """Returns one message, which begins with the words of the request's shared parts."""
        words = [word for part in request.parts for word in self._shared(part, PART_TOKENS)][: request.prompt_tokens]
        words += self._rng.choices(WORDS, k=request.prompt_tokens - len(words))
        return [_message("user", words)]

    def opening(self, turn: Turn, shared_tokens: int) -> list[Message]:
        """Returns the chat of a first turn, or of a turn that rewrites all but the system prompt."""
        system = _message("system", self._shared("system", shared_tokens))
        return [system, self._fresh("user", turn.prompt_tokens - shared_tokens)]

    def following(self, before: Turn, turn: Turn) -> list[Message]:
        """Returns the messages that a turn appends: a stand-in for the last answer, and a tool's result."""
        added = turn.prompt_tokens - before.prompt_tokens
        answer_tokens = min(before.output_tokens, added - 1)
        return [self._fresh("assistant", answer_tokens), self._fresh("user", added - answer_tokens)]

    def _shared(self, name: object, tokens: int) -> list[str]:
        return random.Random(f"{self._salt} {name}").choices(WORDS, k=tokens)

    def _fresh(self, role: str, tokens: int) -> Message:
        return _message(role, self._rng.choices(WORDS, k=max(tokens, 1)))


def _message(role: str, words: list[str]) -> Message:
    return {"role": role, "content": " ".join(words)}
