"""Benchmark workloads: which requests are sent, and when."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from router.admission.ticket import Caller

PART_TOKENS = 512
REFUSED_PAUSE_S = 1.0  # before a closed-loop user tries again
BATCH_REFILL_S = 0.05  # before a batch replaces a line that has stopped waiting
WARM_UP_SHARE = 0.15  # the share of a run that its summary leaves out


@dataclass(frozen=True, slots=True)
class RequestSpec:
    prompt_tokens: int
    output_tokens: int
    at: float = 0.0
    parts: tuple[int, ...] = ()  # an id for each PART_TOKENS of the prompt; equal leading ids are a shared prefix
    stream: bool = True
    flex: bool = False
    caller: Caller | None = None  # only in a simulation
    history: tuple[int, ...] = ()  # an id for each turn of its conversation so far, with its own last
    conversation_id: str | None = None
    adapter: str = ""  # only in a simulation
    is_batch: bool = False  # a line of a batch; only in a simulation


@dataclass(frozen=True)
class Load:
    """The requests of one run. Each is sent at its own time, or with `users`, when a user's previous request ends."""

    requests: Iterator[RequestSpec]
    seconds: float  # how long requests are sent for
    users: int | None = None
    ramp_s: float | None = None  # the time over which users join; by default, half of the warm-up
    is_batch: bool = False  # the requests are the lines of a batch; only in a simulation

    def start_of(self, user: int) -> float:
        """Returns when a user joins. Users join one by one, so that their requests do not stay in step."""
        return (self.ramp_s or WARM_UP_SHARE / 2 * self.seconds) * user / (self.users or 1)


def poisson(shapes: Sequence[RequestSpec], rate: float, rng: random.Random) -> Iterator[RequestSpec]:
    at = 0.0
    for request in looped(shapes):
        at += rng.expovariate(rate)
        yield replace(request, at=at)


def replayed(trace: Sequence[RequestSpec], rate: float | None) -> Iterator[RequestSpec]:
    """Replays a trace endlessly, keeping its bursts, at its own mean rate or scaled to `rate`."""
    span_s = max(trace[-1].at, 1e-3) * (1 + 1 / len(trace))
    scale = len(trace) / span_s / rate if rate else 1
    for index, request in enumerate(looped(trace)):
        yield replace(request, at=scale * (request.at + index // len(trace) * span_s))


def looped(shapes: Sequence[RequestSpec]) -> Iterator[RequestSpec]:
    """Repeats the requests endlessly. Each repeat gets new prefixes, so that it does not simply hit the cache."""
    yield from shapes
    for lap in itertools.count(1):
        for request in shapes:
            parts = tuple(hash((part, lap)) for part in request.parts)
            yield replace(request, parts=parts) if parts else request


def mixed(requests: Iterator[RequestSpec], unstreamed: float, flex: float, rng: random.Random) -> Iterator[RequestSpec]:
    """Randomly makes the given shares of the requests unstreamed and flex."""
    for request in requests:
        yield replace(request, stream=rng.random() >= unstreamed, flex=rng.random() < flex)
