"""A workload of long conversations. Each turn resends the whole history, after a pause that may evict its cache."""

import heapq
import random
from collections.abc import Iterator
from dataclasses import dataclass

from pool.bench.workload import PART_TOKENS, RequestSpec


@dataclass(frozen=True)
class Sessions:
    """A group of users in conversation. Pauses and prompt sizes are drawn from 0.25 to 1.75 times these values."""

    users: int
    pause_s: float = 90.0  # from one turn to the next
    first_tokens: int = 4096
    turn_tokens: int = 1024  # added by each turn: the last answer and the next question
    last_tokens: int = 24_576  # at this length the user starts a new conversation
    output_tokens: int = 150

    def requests(self, seed: int = 0) -> Iterator[RequestSpec]:
        rng = random.Random(seed)
        users = [self._user(random.Random(rng.random())) for _ in range(self.users)]
        return heapq.merge(*users, key=lambda request: request.at)

    def _user(self, rng: random.Random) -> Iterator[RequestSpec]:
        at = rng.uniform(0, self.pause_s)
        last_tokens = rng.randint(self.first_tokens, self.last_tokens)  # varied, so that users do not grow in step
        while True:
            session, tokens = rng.getrandbits(60), round(self.first_tokens * rng.uniform(0.25, 1.75))
            while tokens <= last_tokens:
                yield RequestSpec(tokens, self.output_tokens, at, (session,) * (tokens // PART_TOKENS))
                at += self.pause_s * rng.uniform(0.25, 1.75)
                tokens += round(self.turn_tokens * rng.uniform(0.25, 1.75))
            last_tokens = self.last_tokens
