"""The fleet as the router sees it."""

import re
from collections.abc import Iterator, Mapping

from pool.config.vllm_flags import flag_value
from pool.control.external import External
from pool.control.health import Health
from pool.control.reconciler import Card
from pool.control.state import Fleet
from pool.engines.vllm import command
from pool.node.weights import hub
from router.protocol import Access, Capacity, ModelSpec, ReplicaSpec, Snapshot

_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_TAKING_PART = (Health.READY, Health.UNRESPONSIVE)


def snapshot(fleet: Fleet, learned: Mapping[str, bytes], access: Access, sampled_share: float | None) -> Snapshot:
    fleet.has_served.update(filter(None, fleet.ready_replicas()))
    return Snapshot(
        tuple(_model(fleet, name, learned.get(name)) for name in fleet.catalog.models),
        access=access,
        sampled_share=sampled_share,
    )


def _model(fleet: Fleet, name: str, learned: bytes | None) -> ModelSpec:
    model = fleet.catalog.models[name]
    cards = [card for card in fleet.cards.values() if card.model == name]
    externals = [each for each in fleet.externals if each.model == name]
    live = [*_on_cards(cards), *_at_urls(externals)]
    return ModelSpec(
        name,
        model.task,
        tuple(model.aliases),
        fleet.catalog.sla_of(name).for_router(),
        tuple(replica for replica, _ in live),
        listed=name in fleet.has_served or fleet.is_on_call(name),
        context_length=min((length for _, length in live if length), default=model.context_length),
        unavailable_reason="its engines do not answer" if model.urls else _absence(fleet, name, cards),
        learned=learned,
        placed=bool(cards or externals),
        price=model.price.in_nano() if model.price else None,
        fallbacks=tuple(model.fallbacks),
        media_domains=fleet.catalog.media_domains_of(name),
        hub_id=_hub_id(fleet, name),
        tools=_has_tools(fleet, name),
    )


def _hub_id(fleet: Fleet, name: str) -> str | None:
    source = fleet.catalog.source_of(name)
    return source if _HUB_ID.fullmatch(source) and not hub.local_folder(source, fleet.lineup.path.parent) else None


def _has_tools(fleet: Fleet, name: str) -> bool | None:
    model = fleet.catalog.models[name]
    if model.urls or model.task != "generate":
        return None
    return flag_value(command.arguments(fleet.catalog, name, fleet.lineup.backend), "--enable-auto-tool-choice") == ""


def _on_cards(cards: list[Card]) -> Iterator[tuple[ReplicaSpec, int | None]]:
    """With each one's context length."""
    stalled = [it for it in cards if it.deployment and it.deployment.monitor and it.deployment.monitor.stalled]
    shunned = stalled if any(card.is_ready and card not in stalled for card in cards) else []
    for card in cards:
        it = card.deployment
        if it and it.instance and it.monitor and it.health in _TAKING_PART and it.ended_at is None:
            served, streams = it.monitor.served, it.recipe.flag("--max-num-seqs") or ""
            tiers = it.recipe.tiers_in_tokens()
            replica = ReplicaSpec(
                it.instance.id,
                card.gpu.id,
                it.instance.socket,
                served.name,
                routable=it.health is Health.READY and not (card.is_leaving or card.checking or card in shunned),
                capacity=Capacity(int(streams) if streams.isdecimal() else None, served.kv_tokens, tiers),
                is_vllm=True,
                calibrate=it.ready_at is None,
            )
            yield replica, served.context_length


def _at_urls(externals: list[External]) -> Iterator[tuple[ReplicaSpec, int | None]]:
    any_ready = any(each.is_ready for each in externals)
    for it in externals:
        if it.monitor.health in _TAKING_PART:
            served = it.monitor.served
            # Someone else's engine that is silent may only be busy, so it keeps its traffic if there is no other.
            routable = it.is_ready or not (any_ready or it.monitor.problem or it.draining)
            capacity, is_vllm = Capacity(kv_tokens=served.kv_tokens), served.kv_tokens is not None  # only metrics say
            replica = ReplicaSpec(it.id, it.label, it.url, served.name, it.api_key, routable, capacity, is_vllm)
            yield replica, served.context_length


def _absence(fleet: Fleet, name: str, cards: list[Card]) -> str:
    """Callers read this, so it leaves the host's paths and addresses to `pool status`."""
    if name in fleet.lineup.refusals or (name in fleet.on_hold and not cards):
        return "it could not be loaded; `pool status` says why"
    if not cards and fleet.is_on_call(name):
        return "it starts loading when it is called, as soon as a card can be spared"
    if not cards and fleet.is_open:
        return "it has no GPU, and waits for `pool add-gpu`"
    if cards and all(card.failure for card in cards):
        return "it failed to start and is loading again; `pool status` says why"
    return "it is loading"
