"""An engine that someone else runs."""

import secrets
from collections.abc import Mapping

from pool.config.schema import Config
from pool.control.health import EXTERNAL, Health, Monitor
from pool.engines.vllm.client import EngineClient
from pool.serve.deployment import Loads
from router.protocol import ReplicaLoad, Task

# What a connection to it depends on: the model, its source and task, the address and the key.
Terms = tuple[str, str, Task, str, str | None]


def terms_in(config: Config, api_keys: Mapping[str, str]) -> dict[Terms, str]:
    """With each engine's label. Its address is not for callers."""
    return {
        (name, config.source_of(name), model.task, url, api_keys.get(name)): f"url-{number}"
        for name, model in config.models.items()
        for number, url in enumerate(model.urls, 1)
    }


class External:
    def __init__(self, terms: Terms, label: str) -> None:
        self.terms = terms
        self.model, source, task, self.url, self.api_key = terms
        self.label = label
        self.id = f"{label}-{secrets.token_hex(4)}"
        self.draining = False
        self.load: ReplicaLoad | None = None
        self.monitor = Monitor(EngineClient(self.url, self.api_key), (source, self.model), task, EXTERNAL)

    @property
    def is_ready(self) -> bool:
        return self.monitor.health is Health.READY and not self.draining

    @property
    def is_drained(self) -> bool:
        return self.load is None or not (self.load.routable or self.load.in_flight)

    def step(self, now: float, loads: Loads) -> None:
        self.load = loads(self.id, now)
        self.monitor.watch(now, self.load)
