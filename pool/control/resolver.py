"""One reading of the catalog: how each model would run, and on which cards. Examining a model may call the Hub."""

import contextlib
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from pool.config.schema import Config
from pool.domain.backend import Backend
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.weights import Download, Weights
from pool.engines.vllm import command
from pool.errors import PoolError, UsageError
from pool.node.weights import hub
from pool.scheduling.placement import Assignments, place
from pool.sizing.model_files import shape_or_guess

log = logging.getLogger(__name__)


class RefusedError(PoolError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot take the card: {reason}.")


class Resolver:
    def __init__(self, config: Config, backend: Backend, path: Path, api_keys: Mapping[str, str]) -> None:
        self.config = config
        self.backend = backend
        self.path = path  # of its file
        self.api_keys = api_keys
        self.refusals: dict[str, str] = {}
        self._recipes: dict[str, EngineSpec] = {}

    def recipe(self, name: str, gpu: Gpu) -> EngineSpec:
        """Raises unless the model can run on this card."""
        if name not in self._recipes:
            self._recipes[name] = self._examine(name, gpu)
        elif problem := self._recipes[name].fit_error(gpu):
            raise RefusedError(name, problem)
        self.refusals.pop(name, None)
        return self._recipes[name]

    def may_fit(self, name: str, gpu: Gpu) -> bool:
        """True of a model that has not been examined."""
        return name not in self._recipes or not self._recipes[name].fit_error(gpu)

    def is_current(self, recipe: EngineSpec) -> bool:
        return self._recipes.get(recipe.model) == recipe

    def settle(self, gpus: Sequence[Gpu], previous: Assignments, content: Collection[str]) -> dict[str, EngineSpec]:
        """Examines only the models that would get a card. When one is refused, its cards go to the others."""
        cards = {gpu.id: gpu for gpu in gpus}
        claims = place(self.config.managed, list(cards), previous, content=content)

        def fits(name: str, gpu_id: str) -> bool:
            return self.may_fit(name, cards[gpu_id])

        while True:
            servable = {name: model for name, model in self.config.managed.items() if name not in self.refusals}
            placed = place(servable, list(cards), claims, fits, content)
            name = next((name for name in servable if name in placed.values() and name not in self._recipes), None)
            if name is None:
                return {gpu_id: self._recipes[name] for gpu_id, name in placed.items()}
            with contextlib.suppress(RefusedError):
                self.recipe(name, max(gpus, key=lambda gpu: gpu.memory_bytes or 0))

    def _examine(self, name: str, gpu: Gpu) -> EngineSpec:
        config, model = self.config, self.config.models[name]
        program = command.program(config, name, self.backend)
        try:
            recipe = EngineSpec(
                name,
                model.task,
                config.source_of(name),
                model.vllm or config.pool.vllm,
                program,
                command.arguments(config, name, self.backend),
                model.env,
                model.context_length,
                self._locate(name),
                KvTiers.of(config.models[name]),
            )
            if recipe.tiers and self.backend is Backend.CPU:
                raise PoolError("vLLM's CPU build cannot offload its KV cache; remove kv_tiers")
            if problem := recipe.fit_error(gpu):
                raise PoolError(problem)
            hub.require_space(recipe.weights, after=(each.weights for each in self._recipes.values()))
        except PoolError as error:
            self.refusals[name] = str(error)
            raise RefusedError(name, str(error)) from None
        return recipe

    def _locate(self, name: str) -> Weights:
        source = self.config.source_of(name)
        if self.backend is not Backend.STUB:
            log.info("Checking %s", source)
            return hub.locate(source, self.config.revision_of(name), self.path.parent)
        location = str(hub.local_folder(source, self.path.parent) or source)
        return Weights(shape_or_guess(location), location)


def downloads(recipes: Collection[EngineSpec]) -> dict[str, Download]:
    return {it.model: it.weights.location for it in recipes if isinstance(it.weights.location, Download)}


def api_keys(config: Config, environ: Mapping[str, str]) -> dict[str, str]:
    keys = {}
    for name, model in config.models.items():
        if model.api_key_env:
            keys[name] = key = environ.get(model.api_key_env, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise UsageError(
                    f"{name} takes its key from {model.api_key_env}. "
                    "Set that variable to the key alone, in the environment of `pool up`."
                )
    return keys
