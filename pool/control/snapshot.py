"""Builds the router's view of the pool: each model, with the replicas that may take its requests."""

from collections.abc import Iterator

from msgspec.structs import replace

from pool.domain.deployment import Health
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica, State
from router.protocol import Capacity, ModelSpec, ReplicaSpec, Software

_TAKING_REQUESTS = (State.CALIBRATING, State.READY)
_NOT_LOADED = "it could not be loaded; `pool status` says why"


def model_specs(state: PoolState) -> tuple[ModelSpec, ...]:
    models, with_engines = state.config.models, {replica.model for replica in state.replicas.values()}
    specs = {name: _model_spec(state, name) for name, model in models.items() if not model.base or name in with_engines}
    failed = {name for replica in state.replicas.values() for name in replica.adapters.failures}
    return tuple(
        _adapter_spec(state, name, specs, failed) if model.base else specs[name] for name, model in models.items()
    )


def with_replicas(specs: tuple[ModelSpec, ...]) -> list[ModelSpec]:
    """Gives each adapter the replicas of its base that have loaded it, as the status needs to count them."""
    replicas = {spec.name: spec.replicas for spec in specs}
    return [
        replace(spec, replicas=tuple(it for it in replicas[spec.base] if spec.adapter in it.adapters))
        if spec.base
        else spec
        for spec in specs
    ]


def _adapter_spec(state: PoolState, name: str, specs: dict[str, ModelSpec], failed: set[str]) -> ModelSpec:
    """An adapter has replicas of its own only while `pool apply` turns a model into it, or it into a model."""
    catalog, model = state.desired.catalog, state.config.models[name]
    base, is_unservable = specs[state.config.base_of(name)], name in catalog.unservable
    # No engine has an adapter with no version.
    engine_name = adapter.engine_name if (adapter := catalog.adapters.get(name)) else f"{name}@"
    return replace(
        base,
        name=name,
        aliases=tuple(model.aliases),
        replicas=specs[name].replicas if name in specs else (),
        listed=base.listed and not is_unservable,
        unavailable_reason=_NOT_LOADED if is_unservable or engine_name in failed else base.unavailable_reason,
        price=model.price.in_nano() if model.price else None,
        fallbacks=tuple(model.fallbacks),
        hub_id=catalog.hub_ids.get(name),
        base=base.name,
        adapter=engine_name,
    )


def _model_spec(state: PoolState, name: str) -> ModelSpec:
    catalog, config, model = state.desired.catalog, state.config, state.config.models[name]
    replicas = [replica for replica in state.replicas.values() if replica.model == name]
    answering = [replica for replica in replicas if replica.health in (Health.READY, Health.UNRESPONSIVE)]
    context_lengths = filter(None, (replica.monitor.served.context_length for replica in answering if replica.monitor))
    offer = catalog.offer_of(name, replicas[0].desired.spec if replicas else None)
    return ModelSpec(
        name,
        offer.task,
        tuple(model.aliases),
        config.sla_of(name).for_router(),
        tuple(_replica_specs(state, answering)),
        listed=name in state.has_served or state.loads_on_demand(name),
        context_length=min(context_lengths, default=model.context_length),
        unavailable_reason=_unavailable_reason(state, name, replicas),
        placed=bool(replicas),
        price=model.price.in_nano() if model.price else None,
        fallbacks=tuple(model.fallbacks),
        media_domains=config.media_domains_of(name),
        hub_id=catalog.hub_ids.get(name),
        tools=offer.has_tools,
    )


def _replica_specs(state: PoolState, replicas: list[Replica]) -> Iterator[ReplicaSpec]:
    """A replica that looks stuck may only be busy, so it loses its traffic only if another replica can take it."""
    usable = [replica for replica in replicas if state.under_test.isdisjoint(replica.desired.gpus)]
    has_alternative = any(replica.is_ready and not _looks_stuck(replica) for replica in usable)
    for replica in replicas:
        assert replica.instance and replica.monitor
        spec, endpoint, served = replica.desired.spec, replica.desired.endpoint, replica.monitor.served
        takes_requests = not has_alternative if _looks_stuck(replica) else replica.state in _TAKING_REQUESTS
        gpu = state.gpus.get(replica.desired.label)
        # An engine at a URL counts as a recent vLLM if it reports the size of its KV cache.
        is_vllm = not endpoint or served.kv_tokens is not None
        software = Software.VLLM if is_vllm else served.software
        yield ReplicaSpec(
            replica.instance.id,
            replica.desired.label,
            replica.instance.address,
            served.name,
            endpoint.api_key if endpoint else None,
            routable=takes_requests and replica in usable,
            capacity=Capacity(
                spec.streams_on(gpu),
                served.kv_tokens,
                spec.tiers_in_tokens(),
                spec.step_tokens(),
                spec.adapter_slots,
            ),
            is_vllm=is_vllm,
            calibrate=not endpoint and replica.ready_at is None,
            kind=spec.kind_on(gpu),
            software=software,
            vocabulary=spec.source,
            omitted_fields=tuple(state.config.models[replica.model].omit_fields),
            takes_thinking_budget=software is not Software.VLLM or spec.takes_thinking_budget(),
            continues_chats=served.continues_chats,
            context_length=served.context_length,
            is_stuck=_looks_stuck(replica) or (not endpoint and replica.health is Health.UNRESPONSIVE),
            shared_gpu=replica.desired.label if spec.share < 1 else "",
            adapters=replica.adapters.loaded,
        )


def _looks_stuck(replica: Replica) -> bool:
    """Returns whether the replica fails test requests or makes no progress, though it may still serve.

    A managed engine makes no progress when its counters stall, and a `urls` engine when it sends no tokens or fails its
    health check.
    """
    assert replica.monitor
    if replica.desired.endpoint and replica.state is State.UNRESPONSIVE:
        return replica.monitor.is_reachable
    is_stalled = replica.monitor.stalled and not replica.desired.endpoint
    return replica.is_ready and (is_stalled or bool(replica.monitor.bad_answer))


def _unavailable_reason(state: PoolState, name: str, replicas: list[Replica]) -> str:
    """Callers read this text, so it leaves the host's paths and addresses to `pool status`."""
    if state.config.models[name].urls:
        return "its engines do not answer"
    if name in state.desired.catalog.unservable or (name in state.paused and not replicas):
        return _NOT_LOADED
    if not replicas and state.loads_on_demand(name):
        return "it starts loading when it is called, as soon as a GPU can be spared"
    if not (replicas or state.desired.gpu_counts()[name]) and state.started:
        size = state.config.models[name].gpus_per_replica
        return f"it has no {'GPU' if size == 1 else f'group of {size} GPUs'}, and waits for `pool add-gpu`"
    if replicas and all(replica.is_failing for replica in replicas):
        return "it failed to start and is loading again; `pool status` says why"
    if any(replica.crash for replica in replicas):
        return "its engine has crashed, and is loading again"
    if any(replica.state is State.UNRESPONSIVE for replica in replicas):
        return "its engine does not answer"
    return "it is loading"
