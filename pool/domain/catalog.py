"""A catalog is one reading of models.toml, together with what the pool has found out about its models."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pool.config.schema import Config
from pool.config.vllm_flags import flag_value
from pool.config.warnings import warnings_of
from pool.domain.adapter import Adapter
from pool.domain.backend import Backend
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.vllm_build import Build
from router.protocol import Task


class Offer(NamedTuple):
    """What a model does for callers."""

    task: Task
    has_tools: bool | None = None  # Known only for the pool's own engines that generate.

    @classmethod
    def of(cls, task: Task, arguments: Sequence[str]) -> "Offer":
        is_own_generator = task == "generate" and bool(arguments)
        return cls(task, flag_value(arguments, "--enable-auto-tool-choice") == "" if is_own_generator else None)


@dataclass(frozen=True, eq=False)
class Catalog:
    config: Config
    backend: Backend
    path: Path
    api_keys: Mapping[str, str]  # The keys of `urls` engines, by model.
    hub_ids: Mapping[str, str]
    offers: Mapping[str, Offer]  # What was expected of each of the pool's own models when the catalog was read.
    # Resolving a model may call the Hub, so the resolver fills these three caches only when a model needs a GPU.
    specs: dict[str, EngineSpec] = field(default_factory=dict)
    adapters: dict[str, Adapter] = field(default_factory=dict)  # An adapter is resolved together with its base.
    unservable: dict[str, str] = field(default_factory=dict)  # Why a model cannot be served.
    # What each vLLM has said of itself. A new reading of the catalog asks again, as vLLM may have been upgraded.
    builds: dict[object, Build] = field(default_factory=dict)
    document: Mapping[str, Any] = field(default_factory=dict)  # The file as it was read, for the next version to check.
    # These models keep their slots for adapters although they have none now, so that no engine restarts for the last.
    former_bases: frozenset[str] = frozenset()

    def offer_of(self, model: str, running: EngineSpec | None = None) -> Offer:
        """`running` is the spec of one of the model's replicas. During `pool apply` it may be from another catalog."""
        table = self.config.models[model := self.config.base_of(model)]
        if spec := None if table.urls else self.specs.get(model) or running:
            return Offer.of(spec.task, spec.arguments)
        return self.offers.get(model) or Offer(table.task)

    def task_of(self, model: str) -> Task:
        return self.offer_of(model).task

    def warnings(self) -> Iterator[str]:
        return warnings_of(self.config, self.task_of)

    def may_fit(self, model: str, gpu: Gpu) -> bool:
        """Returns False only if the model is resolved and known not to fit the GPU."""
        return model not in self.specs or not self.specs[model].fit_error(gpu)

    def is_current(self, spec: EngineSpec) -> bool:
        return self.specs.get(spec.model) == spec
