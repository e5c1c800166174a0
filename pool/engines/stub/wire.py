"""Response formatting that all of the stub's APIs share."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from pool.engines.stub.answers import Answer, Part
from pool.engines.stub.engine import Job

FINGERPRINT = "gpu-pool-stub"

Json = dict[str, Any]


@dataclass(frozen=True)
class ResponseMeta:
    request_id: str
    model: str
    created: int = field(default_factory=lambda: int(time.time()))

    def envelope(self, id_prefix: str, kind: str) -> Json:
        return {"id": f"{id_prefix}-{self.request_id}", "object": kind, "created": self.created, "model": self.model}


class Formatter(Protocol):
    """Formats a request's answers for one API, as a whole body or as a stream."""

    def whole(self, outputs: list[Answer], job: Job) -> Json: ...
    def stream(self, outputs: list[Answer], job: Job) -> AsyncIterator[bytes]: ...


def usage(job: Job, completion_tokens: int, n: int = 1) -> Json:
    prompts = job.sequences[::n]  # a prompt counts once, even though it has n sequences
    prompt_tokens = sum(each.prompt_tokens for each in prompts)
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "completion_tokens": completion_tokens,
    }


async def stream_tokens(part: Part, job: Job) -> AsyncIterator[str]:
    """Yields a part's tokens as the engine generates them, without the end-of-sequence token."""
    for count, token in enumerate(part.tokens, part.start + 1):
        await job.wait_for_tokens(count)
        if token:
            yield token


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body)


def named_event(name: str, /, **fields: Any) -> bytes:
    return b"event: %b\n%b" % (name.encode(), event({"type": name, **fields}))
