"""Resolves the models of a catalog into engine specs, and assigns them to GPUs. These functions may call the Hub."""

import contextlib
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pool.config.schema import Config
from pool.config.vllm_flags import flag_value
from pool.domain.backend import Backend
from pool.domain.catalog import Catalog
from pool.domain.desired import DesiredReplica, Endpoint, Placement, new_replica_id
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.weights import Weights
from pool.engines.vllm import command
from pool.errors import PoolError, UsageError
from pool.node.weights import hub
from pool.scheduling.layout import Layout
from pool.scheduling.placement import place
from pool.sizing.model_files import shape_or_guess
from pool.sizing.shape import from_name

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")

log = logging.getLogger(__name__)


class RefusedError(PoolError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot take the GPU: {reason}.")


def catalog_of(config: Config, backend: Backend, path: Path, environ: Mapping[str, str]) -> Catalog:
    sources = {name: config.source_of(name) for name in config.models}
    hub_ids = {
        name: it for name, it in sources.items() if _HUB_ID.fullmatch(it) and not hub.local_folder(it, path.parent)
    }
    has_tools = {
        name: flag_value(command.arguments(config, name, backend), "--enable-auto-tool-choice") == ""
        for name, model in config.managed.items()
        if model.task == "generate"
    }
    return Catalog(config, backend, path, _api_keys(config, environ), hub_ids, has_tools)


def url_replicas(catalog: Catalog) -> list[DesiredReplica]:
    replicas = []
    for name, model in catalog.config.models.items():
        source = catalog.config.source_of(name)
        for url, number in {url: number for number, url in enumerate(model.urls, 1)}.items():
            spec = EngineSpec(name, model.task, source, Weights(from_name(source), source))
            replicas.append(DesiredReplica(spec, endpoint=Endpoint(url, catalog.api_keys.get(name), f"url-{number}")))
    return replicas


def resolve(catalog: Catalog, name: str, gpu: Gpu) -> EngineSpec:
    """Returns a model's engine spec, or raises RefusedError if the model cannot run on this GPU."""
    if name not in catalog.specs:
        program = command.program(catalog.config, name, catalog.backend)  # A missing vLLM is not this model's fault.
        try:
            catalog.specs[name] = _examine(catalog, name, program, gpu)
        except PoolError as error:
            catalog.unservable[name] = str(error)
            raise RefusedError(name, str(error)) from None
    elif problem := catalog.specs[name].fit_error(gpu):
        raise RefusedError(name, problem)
    catalog.unservable.pop(name, None)
    return catalog.specs[name]


def assign(
    catalog: Catalog, empty: Layout, previous: Sequence[Placement], no_preempt: Collection[str]
) -> list[DesiredReplica]:
    """Returns the replicas for a layout's GPUs.

    Only models that get a GPU are resolved, and unservable ones lose theirs. A replica that stays keeps its id.
    """
    models = catalog.config.managed
    claims = place(models, empty, previous, no_preempt)
    while True:
        servable = {name: model for name, model in models.items() if name not in catalog.unservable}
        placed = place(servable, replace(empty, fits=catalog.may_fit), claims, no_preempt)
        wanted = {placement.model for placement in placed}
        if (unresolved := next((it for it in servable if it in wanted and it not in catalog.specs), None)) is None:
            return [DesiredReplica(catalog.specs[it.model], it.gpus, id=it.id or new_replica_id()) for it in placed]
        with contextlib.suppress(RefusedError):
            resolve(catalog, unresolved, max(empty.gpus, key=lambda gpu: gpu.memory_bytes or 0))


def _examine(catalog: Catalog, name: str, program: list[str], gpu: Gpu) -> EngineSpec:
    config, model = catalog.config, catalog.config.models[name]
    spec = EngineSpec(
        name,
        model.task,
        config.source_of(name),
        _locate(catalog, name),
        model.vllm or config.pool.vllm,
        program,
        command.arguments(config, name, catalog.backend),
        model.env,
        KvTiers.of(model),
        model.gpu_share,
    )
    if spec.tiers and catalog.backend is Backend.CPU:
        raise PoolError("vLLM's CPU build cannot offload its KV cache; remove kv_tiers")
    if problem := spec.fit_error(gpu):
        raise PoolError(problem)
    hub.require_space(spec.weights, after=[each.weights for each in catalog.specs.values()])
    return spec


def _locate(catalog: Catalog, name: str) -> Weights:
    source, base = catalog.config.source_of(name), catalog.path.parent
    if catalog.backend is not Backend.STUB:
        log.info("Checking %s", source)
        return hub.locate(source, catalog.config.revision_of(name), base)
    location = str(hub.local_folder(source, base) or source)
    return Weights(shape_or_guess(location), location)


def _api_keys(config: Config, environ: Mapping[str, str]) -> dict[str, str]:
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
