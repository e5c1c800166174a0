"""The part of `pool apply` that changes LoRA adapters. Engines load the new ones before callers get them."""

from collections.abc import Iterator
from dataclasses import replace

from pool.config.vllm_flags import mentions
from pool.control.operations.transaction import Transaction
from pool.control.waiting import until
from pool.domain.adapter import Adapter
from pool.domain.catalog import Catalog
from pool.domain.desired import DesiredReplica
from pool.domain.pool_state import PoolState
from pool.errors import PoolError


def keeping_slots(state: PoolState, new: Catalog) -> Catalog:
    """Returns the catalog in which a running model with the same source keeps the slots that the pool gave it."""
    old, former = state.config, set()
    staying = old.managed.keys() & new.config.managed.keys()
    for spec in (replica.spec for replica in state.desired.managed if replica.spec.adapter_slots):
        if spec.model in staying and new.config.source_of(spec.model) == spec.source:
            had_adapters = old.adapters_of(spec.model) or spec.model in state.desired.catalog.former_bases
            # Slots that came only from the operator's --enable-lora go when that flag goes.
            if had_adapters or not mentions(old.models[spec.model].vllm_args, "--enable-lora"):
                former.add(spec.model)
    return replace(new, former_bases=frozenset(former))


def describe_new_files(old: Catalog, new: Catalog) -> Iterator[str]:
    for name, adapter in new.adapters.items():
        has_changed = old.adapters.get(name, adapter).version != adapter.version
        if has_changed and old.config.models[name] == new.config.models[name]:
            yield f"~ {name}: its files have changed"


async def preload(transaction: Transaction, new: Catalog, wanted: list[DesiredReplica]) -> None:
    """Downloads the new catalog's adapters, and has the engines load them beside the old ones."""
    bases = {replica.model for replica in wanted}
    adapters = tuple(adapter for adapter in new.adapters.values() if adapter.base in bases)
    for adapter in adapters:
        await transaction.download(adapter, adapter.name, new.config.source_of(adapter.name))
    await transaction.stage(lambda desired: replace(desired, preloaded=adapters))


async def until_loaded(transaction: Transaction, old: Catalog) -> None:
    """Waits until every engine that serves has the adapters that are new, and raises if one fails to load."""
    state = transaction.state
    added = {it.engine_name: it for it in set(state.desired.preloaded) - set(old.adapters.values())}

    def missing() -> Iterator[Adapter]:
        for replica in state.serving():
            for name in added.keys() & replica.adapters.failures.keys():
                raise PoolError(f"{replica.model} could not load {added[name].name}: {replica.adapters.failures[name]}")
        return (it for replica in state.serving() for it in state.missing_adapters(replica) if it.engine_name in added)

    # Only an engine can tell whether it takes an adapter, so a base that is loading is waited for.
    bases = sorted({adapter.base for adapter in added.values()})
    for base in (base for base in bases if _is_coming_up(state, base)):
        transaction.say(base, "waiting for an engine to try its new adapters")
    await until(lambda: not any(missing()) and not any(_is_coming_up(state, base) for base in bases))
    loaded = {name for replica in state.serving() for name in replica.adapters.loaded}
    for name, adapter in sorted(added.items()):
        transaction.say(adapter.name, "loaded" if name in loaded else f"it loads once {adapter.base} serves")


def _is_coming_up(state: PoolState, model: str) -> bool:
    """Returns whether a model has no ready replica, but has one that did not fail its last start."""
    replicas = (it for it in state.replicas.values() if it.model == model and state.live(it.desired))
    return not state.serving_counts()[model] and any(it.backoff.had_served or not it.is_failing for it in replicas)
