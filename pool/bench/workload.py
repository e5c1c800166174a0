"""What is sent, and when."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from router.admission.ticket import Caller

PART_TOKENS = 512
REFUSED_PAUSE_S = 1.0  # before a closed-loop user tries again
WARM_UP_SHARE = 0.15  # of a run, which its figures leave out


@dataclass(frozen=True, slots=True)
class RequestSpec:
    prompt_tokens: int
    output_tokens: int
    at: float = 0.0
    parts: tuple[int, ...] = ()  # an id for each PART_TOKENS of its prompt; equal ids at the start are a shared prefix
    stream: bool = True
    flex: bool = False
    caller: Caller | None = None  # only in a simulation


@dataclass(frozen=True)
class Load:
    """Open-loop, each request at its own time; or closed-loop, where each user sends the next when the last ends."""

    requests: Iterator[RequestSpec]
    seconds: float  # in which requests are sent
    users: int | None = None
    ramp_s: float | None = None  # in which they join; by default, half of the warm-up

    def start_of(self, user: int) -> float:
        """Users join one by one, as real ones do, rather than stay in step with each other."""
        return (self.ramp_s or WARM_UP_SHARE / 2 * self.seconds) * user / (self.users or 1)


def poisson(shapes: Sequence[RequestSpec], rate: float, rng: random.Random) -> Iterator[RequestSpec]:
    at = 0.0
    for request in looped(shapes):
        at += rng.expovariate(rate)
        yield replace(request, at=at)


def replayed(trace: Sequence[RequestSpec], rate: float | None) -> Iterator[RequestSpec]:
    """With its own bursts, at its own mean rate or scaled to `rate`, and from its start again when it runs out."""
    span_s = max(trace[-1].at, 1e-3) * (1 + 1 / len(trace))
    scale = len(trace) / span_s / rate if rate else 1
    for index, request in enumerate(looped(trace)):
        yield replace(request, at=scale * (request.at + index // len(trace) * span_s))


def looped(shapes: Sequence[RequestSpec]) -> Iterator[RequestSpec]:
    """Each lap has prompts of its own, or all but the first would be cached."""
    yield from shapes
    for lap in itertools.count(1):
        for request in shapes:
            yield (
                replace(request, parts=tuple(hash((part, lap)) for part in request.parts)) if request.parts else request
            )


def mixed(requests: Iterator[RequestSpec], unstreamed: float, flex: float, rng: random.Random) -> Iterator[RequestSpec]:
    """Makes those shares of the requests unstreamed, and flex."""
    for request in requests:
        yield replace(request, stream=rng.random() >= unstreamed, flex=rng.random() < flex)
