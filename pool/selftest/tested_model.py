"""A model under test, and the requests that the self-test will send it."""

from dataclasses import dataclass
from typing import Self, cast

from pool.admin.selftest_setup import Engine, Setup
from pool.bench import live
from pool.bench.series import MAX_USERS
from pool.bench.workload import RequestSpec
from pool.config.schema import Config
from pool.domain.backend import Backend
from pool.domain.status import ModelStatus, Status
from router.protocol import Task

LONG_TOKENS = {Backend.GPU: 32_768, Backend.STUB: 32_768, Backend.CPU: 3000}
REQUESTS = {Backend.GPU: (2048, 256), Backend.STUB: (2048, 256), Backend.CPU: (256, 16)}  # tokens in and out
DOCUMENT_TOKENS = 256
UNKNOWN_CONTEXT = 4096
MOST_USERS: dict[Task, int] = {"generate": 256, "embed": 16, "rerank": 16}  # for one replica

_PATHS: dict[Task, str] = {"generate": live.CHAT, "embed": live.EMBEDDINGS, "rerank": live.RERANK}


@dataclass
class TestedModel:
    status: ModelStatus
    engines: list[Engine]  # There are none for an adapter or a model at `urls`, which are reached through the router.
    gpus: frozenset[str]
    long_tokens: int
    request: RequestSpec | None  # None if the model gets no load.
    most_users: int
    path: str  # The checks change this if the model turns out to have no chat template.

    @classmethod
    def of(cls, model: ModelStatus, status: Status, setup: Setup, config: Config, is_named: bool) -> Self:
        """Someone else's engine may bill for its tokens, so it gets a load only if the command names its model."""
        backend, task = Backend(status.backend), cast(Task, model.task)
        engines = [engine for engine in setup.engines if engine.model == model.name]
        gpus = frozenset(gpu for replica in status.replicas if replica.model == model.name for gpu in replica.gpus)
        base = config.base_of(model.name)
        stated = (it.served.context_length for it in setup.engines if it.model == base)
        context = min(filter(None, stated), default=config.models[base].context_length or UNKNOWN_CONTEXT)
        prompt, output = REQUESTS[backend] if task == "generate" else (DOCUMENT_TOKENS, 1)
        request = RequestSpec(max(min(prompt, context // 2), 1), max(min(output, context // 4), 1), stream=output > 1)
        return cls(
            model,
            engines,
            gpus,
            min(LONG_TOKENS[backend], context * 3 // 4),
            request if engines or is_named else None,
            min(MOST_USERS[task] * model.ready_replicas, MAX_USERS),
            _PATHS[task],
        )

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def task(self) -> Task:
        return cast(Task, self.status.task)
