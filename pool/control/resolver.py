"""Resolves the models of a catalog into engine specs, and assigns them to GPUs. This may ask the Hub and vLLM."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pool.config import models_file, toml_file
from pool.config.schema import Config
from pool.config.values import is_path
from pool.config.vllm_flags import mentions
from pool.domain.backend import Backend
from pool.domain.catalog import Catalog, Offer
from pool.domain.desired import DesiredReplica, Endpoint, Placement, new_replica_id
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.pool_state import PoolState
from pool.domain.traits import Traits
from pool.domain.vllm_build import UNASKED, Build
from pool.domain.vllm_versions import KV_TIERS_SINCE, name_of
from pool.domain.weights import Weights
from pool.engines.vllm import command, remote_code
from pool.engines.vllm.tasks import task_of
from pool.errors import PoolError, UsageError
from pool.node import vllm_inquiry
from pool.node.child import inherited_variables
from pool.node.weights import adapters, hub, traits
from pool.scheduling.layout import Layout
from pool.scheduling.placement import place
from pool.sizing.model_files import shape_or_guess
from pool.sizing.shape import from_name

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")

log = logging.getLogger(__name__)


class CannotPlaceError(PoolError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} cannot take the GPU: {reason}.")


def catalog_of(config: Config, backend: Backend, path: Path, environ: Mapping[str, str]) -> Catalog:
    sources = {name: config.source_of(name) for name in config.models}
    hub_ids = {
        name: it for name, it in sources.items() if _HUB_ID.fullmatch(it) and not hub.local_folder(it, path.parent)
    }
    return Catalog(config, backend, path, _api_keys(config, environ), hub_ids, _offers(config, backend, path))


def url_replicas(catalog: Catalog) -> list[DesiredReplica]:
    replicas = []
    for name, model in catalog.config.models.items():
        source = catalog.config.source_of(name)
        for url, number in {url: number for number, url in enumerate(model.urls, 1)}.items():
            spec = EngineSpec(
                name, model.task, source, Weights(from_name(source), source), checks_answers=model.has_answer_check
            )
            replicas.append(DesiredReplica(spec, endpoint=Endpoint(url, catalog.api_keys.get(name), f"url-{number}")))
    return replicas


def resolve(catalog: Catalog, name: str, gpu: Gpu) -> EngineSpec:
    """Returns a model's engine spec, or raises CannotPlaceError if the model cannot run on this GPU."""
    if name not in catalog.specs:
        program = command.program(catalog.config, name, catalog.backend)  # A missing vLLM is not this model's fault.
        try:
            catalog.specs[name] = _examine(catalog, name, program, gpu)
        except PoolError as error:
            catalog.unservable[name] = str(error)
            raise CannotPlaceError(name, str(error)) from None
        _resolve_adapters(catalog, catalog.specs[name])
    elif problem := catalog.specs[name].fit_error(gpu):
        raise CannotPlaceError(name, problem)
    catalog.unservable.pop(name, None)
    return catalog.specs[name]


async def resolve_in(state: PoolState, name: str, gpu: Gpu) -> EngineSpec:
    """Resolves a model for a GPU of a running pool. The largest GPU decides whether the model can be served at all."""
    catalog = state.desired.catalog
    await asyncio.to_thread(resolve, catalog, name, _largest([gpu, *state.available_gpus()]))
    return resolve(catalog, name, gpu)


def assign(
    catalog: Catalog, empty: Layout, previous: Sequence[Placement], no_preempt: Collection[str]
) -> list[DesiredReplica]:
    """Returns the replicas for a layout's GPUs.

    A model is resolved only if it gets a GPU, or free GPUs would be kept for its group. An unservable model loses its
    GPUs. A replica that stays keeps its id.
    """
    models = catalog.config.managed
    claims = place(models, empty, previous, no_preempt)
    while True:
        servable = {name: model for name, model in models.items() if name not in catalog.unservable}
        placed = place(servable, replace(empty, fits=catalog.may_fit), claims, no_preempt)
        gathering = (
            name for name, model in servable.items() if model.gpus_per_replica > 1 and model.min_gpus and empty.gpus
        )
        wanted = {*(placement.model for placement in placed), *gathering}
        if (unresolved := next((it for it in servable if it in wanted and it not in catalog.specs), None)) is None:
            return [DesiredReplica(catalog.specs[it.model], it.gpus, id=it.id or new_replica_id()) for it in placed]
        with contextlib.suppress(CannotPlaceError):
            resolve(catalog, unresolved, _largest(empty.gpus))


def _largest(gpus: Sequence[Gpu]) -> Gpu:
    return max(gpus, key=lambda gpu: gpu.memory_bytes or 0)


def _examine(catalog: Catalog, name: str, program: list[str], gpu: Gpu) -> EngineSpec:
    config, model = catalog.config, catalog.config.models[name]
    weights = _locate(config, name, catalog.backend, catalog.path.parent)
    task, build = task_of(config, name, weights.traits), _build_of(catalog, name, program, gpu)
    build.require_support(model.vllm_args)
    spec = EngineSpec(
        name,
        task,
        config.source_of(name),
        weights,
        model.vllm or config.pool.vllm,
        program,
        command.arguments(config, name, catalog.backend, weights, gpu, name in catalog.former_bases, build),
        command.variables(config, name, catalog.backend, weights, gpu),
        KvTiers.of(model) if build.is_at_least(KV_TIERS_SINCE) else None,
        model.gpu_share,
        build.version,
        list(_left_out(config, name, weights, build)) if task == "generate" else [],
        model.has_answer_check,
    )
    if spec.tiers and catalog.backend is Backend.CPU:
        raise PoolError("vLLM's CPU build cannot offload its KV cache; remove kv_tiers")
    if spec.tiers and spec.task != "generate":
        raise PoolError(f"its files show that its task is {spec.task}, and only generation has tiers; remove kv_tiers")
    remote_code.require_consent(weights.traits, model.vllm_args)
    if problem := spec.fit_error(gpu):
        raise PoolError(problem)
    hub.require_space(spec.weights, after=[each.weights for each in catalog.specs.values()])
    return spec


def _build_of(catalog: Catalog, name: str, program: list[str], gpu: Gpu) -> Build:
    """Asks a model's vLLM what it is, in the environment that its engines get."""
    if catalog.backend is Backend.STUB:
        return UNASKED
    config, own = catalog.config, catalog.config.models[name].env
    if (key := (*program, *sorted(own.items()))) not in catalog.builds:
        log.info("Asking %s for its version and its flags", program[0])
        catalog.builds[key] = build = vllm_inquiry.ask(
            program, command.environment(inherited_variables(config.secret_variables), own, gpu)
        )
        if build.version:
            log.info("It is %s.", build.name)
        elif not build.flags:
            log.warning("It is started as a recent vLLM. If it refuses one of the pool's flags, mend the error above.")
    return catalog.builds[key]


def _left_out(config: Config, name: str, weights: Weights, build: Build) -> Iterator[str]:
    model = config.models[name]
    if model.kv_tiers and not build.is_at_least(KV_TIERS_SINCE):
        yield f"it runs without its kv_tiers, which need vLLM {name_of(KV_TIERS_SINCE)} and not {build.version}"
    parser = command.missing_parser(config, name, weights, build)
    if parser and not mentions(model.vllm_args, "--tool-call-parser"):
        yield f"{build.name} lacks its parser {parser}, so tool calls are off and reasoning is not parsed; upgrade vLLM"


def _resolve_adapters(catalog: Catalog, base: EngineSpec) -> None:
    """An adapter that cannot be served is no obstacle to its base, or to the other adapters."""
    config, folder = catalog.config, catalog.path.parent
    for name in config.adapters_of(base.model):
        source = config.source_of(name)
        try:
            if catalog.backend is Backend.STUB and not (is_path(source) or hub.local_folder(source, folder)):
                adapter = adapters.imagined(config, name)
            else:
                adapter = adapters.locate(config, name, folder, base.weights)
            hub.require_space(adapter, after=[base.weights])
        except PoolError as error:
            catalog.unservable[name] = str(error)
        else:
            catalog.adapters[name] = replace(adapter, base_weights=base.weights_name)


def _offers(config: Config, backend: Backend, path: Path) -> dict[str, Offer]:
    """Returns what each model is expected to do before it has a GPU. Raises if a fallback has another task.

    The Hub is asked only for a task that matters this early: the router must accept the call that loads a model on
    demand, and a model's fallbacks must share its task.
    """
    owners, offers = config.owners, {}
    tasks = {name: model.task for name, model in config.models.items() if model.names_task}
    fallbacks = {owners.get(each) for model in config.models.values() for each in model.fallbacks}
    for name, model in config.managed.items():
        has_fallback = any(it.fallbacks or each in fallbacks for each, it in config.family(name).items())
        is_urgent = name not in tasks and (not model.min_gpus or has_fallback)
        with contextlib.suppress(PoolError, OSError):  # A model's own trouble is reported when it is resolved.
            if backend is Backend.STUB or is_urgent:
                weights: Weights | None = _locate(config, name, backend, path.parent)
            else:
                weights = hub.on_this_host(config.source_of(name), config.revision_of(name), path.parent)
            task = task_of(config, name, weights.traits if weights else Traits())
            if weights:
                tasks[name] = task
            offers[name] = Offer.of(task, command.arguments(config, name, backend, weights))
    tasks |= {name: tasks[model.base] for name, model in config.models.items() if model.base in tasks}
    if mistakes := list(models_file.fallback_mistakes(config, tasks)):
        raise toml_file.mistakes(path, mistakes)
    return offers


def _locate(config: Config, name: str, backend: Backend, base: Path) -> Weights:
    source = config.source_of(name)
    if backend is not Backend.STUB:
        log.info("Checking %s", source)
        return hub.locate(source, config.revision_of(name), base)
    folder = hub.local_folder(source, base)
    if folder:
        hub.reject_adapter(folder)
    weights = Weights(shape_or_guess(str(folder or source)), str(folder or source))
    with contextlib.suppress(PoolError, OSError):  # The stub needs no files, so it also serves a broken folder.
        return replace(weights, traits=traits.in_folder(folder)) if folder else weights
    return weights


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
