"""A catalog is one reading of models.toml, together with what the pool has found out about its models."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pool.config.schema import Config
from pool.domain.backend import Backend
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu


@dataclass(frozen=True, eq=False)
class Catalog:
    config: Config
    backend: Backend
    path: Path
    api_keys: Mapping[str, str]  # The keys of `urls` engines, by model.
    hub_ids: Mapping[str, str]
    has_tools: Mapping[str, bool]  # Only for the pool's own engines that generate.
    # Resolving a model may call the Hub, so the resolver fills these two caches only when a model needs a GPU.
    specs: dict[str, EngineSpec] = field(default_factory=dict)
    unservable: dict[str, str] = field(default_factory=dict)  # Why a model cannot be served.
    document: Mapping[str, Any] = field(default_factory=dict)  # The file as it was read, for the next version to check.

    def may_fit(self, model: str, gpu: Gpu) -> bool:
        """Returns False only if the model is resolved and known not to fit the GPU."""
        return model not in self.specs or not self.specs[model].fit_error(gpu)

    def is_current(self, spec: EngineSpec) -> bool:
        return self.specs.get(spec.model) == spec
