"""Sends the probes that admission asks for. They take the same path as a caller's request, but leave no record."""

import asyncio
import logging
import random
from typing import Any

import msgspec

from router.admission.estimate.tokens import Text
from router.admission.probes import Probe
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand
from router.answers.answer import Answer, Presentation
from router.answers.stream import StreamedAnswer
from router.dialects.requests import BY_PATH, Request
from router.errors import ApiError, EngineError, Fault
from router.models import Model
from router.request.attempt import Attempt
from router.state import RouterState
from router.upstream.sink import NullSink

_COMMON = (  # each word is one token in most vocabularies
    "the of and to in that for with was this from have they one had word but not what all were when your can said "
    "there use each which she how their will other about out many then them these some her would make like him into "
    "time has look two more write see number way could people than first water been call who now find long down day"
)
WORDS = _COMMON.split()
# These routes need no chat template.
_PATHS = {"generate": "/v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


log = logging.getLogger(__name__)


class ProbeSender:
    def __init__(self, state: RouterState) -> None:
        self._state = state
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, model: Model, replica: ReplicaState, probe: Probe, now: float) -> None:
        for _ in range(probe.copies):
            self._start_one(model, replica, probe, now)

    def _start_one(self, model: Model, replica: ReplicaState, probe: Probe, now: float) -> None:
        request = _request(model, probe)

        def dismiss() -> None:
            if attempt.exchange:
                attempt.exchange.fail(EngineError(Fault.MOVED, "it is no longer needed"))

        ticket = model.admission.start_probe(replica, probe, request.demand, now, dismiss)
        attempt = Attempt(self._state, model, lambda _: ticket)
        answer = (StreamedAnswer if request.is_streamed else Answer)(Presentation())

        async def run() -> None:
            try:
                with attempt:
                    await attempt.run(request, NullSink(), answer, lambda _: None)
            except EngineError as error:
                if error.fault is not Fault.MOVED:
                    log.warning("replica %s failed a probe: %s", replica.name, error)
            except ApiError as error:
                log.warning("replica %s answered a probe with %d: %.300s", replica.name, error.status, error.body)

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)


def _request(model: Model, probe: Probe) -> Request:
    task, half_context = model.spec.task, (model.spec.context_length or 4096) // 2
    words = random.choices(WORDS, k=max(min(probe.prompt_tokens, half_context - 16), 1))
    text, max_tokens = " ".join(words), min(probe.output_tokens, half_context)
    fields: dict[str, Any] = {
        "generate": {
            "prompt": text,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        },
        "embed": {"input": text},
        "rerank": {"query": words[0], "documents": [text]},
    }[task]  # type: ignore[assignment]
    spaces = len(words) - 1
    demand = Demand(Text(letters=len(text) - spaces, spaces=spaces), streams=task == "generate", max_tokens=max_tokens)
    raw = {name: msgspec.Raw(msgspec.json.encode(value)) for name, value in fields.items()}
    return Request(BY_PATH[_PATHS[task]], model.spec.name, False, demand, raw, is_streamed=task == "generate")
