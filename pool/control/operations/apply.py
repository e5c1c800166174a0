"""`pool apply`: moves the pool from the catalog in force to the catalog in models.toml.

New replicas come up before callers are sent to them, and dropped replicas go last. So an alias or a model can move to
other engines with no request lost.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from enum import IntEnum, auto

from pool.config.diff import AT_NEXT_START, differences
from pool.config.schema import Config, Model, PoolTable
from pool.control import resolver
from pool.control.operations.messages import Apply, Result
from pool.control.operations.transaction import Transaction
from pool.control.waiting import until
from pool.domain.catalog import Catalog
from pool.domain.descriptions import describe_replica
from pool.domain.desired import DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.pool_state import PoolState
from pool.engines.vllm.command import python_of_engine
from pool.errors import PoolError
from pool.scheduling.placement import describe_shortfall
from pool.scheduling.rollout import Step, describe_outage


class _Order(IntEnum):
    """The kinds of step, in the order in which they are taken."""

    SHRINK = auto()  # A restart with smaller KV tiers, which frees room for other models' tiers.
    GROW = auto()
    RESTART = auto()
    START = auto()  # A new model starts late, so that its free GPU can first hold the surge replica of a restart.
    HAND_OVER = auto()


async def apply(transaction: Transaction, request: Apply, reread: Callable[[], Catalog], at_start: PoolTable) -> Result:
    """`at_start` holds the settings with which the pool opened its ports."""
    state, old = transaction.state, transaction.state.desired.catalog
    new = await asyncio.to_thread(reread)
    await asyncio.to_thread(python_of_engine, new.config)  # A wrong probe_python would make every later check fail.
    specs = await _assign(state, new)
    lines = list(differences(old.config, new.config))
    runs_as_assigned = all(specs.get(replica.gpus[0]) == replica.spec for replica in state.desired.managed)
    if not lines and new.unservable.keys() >= old.unservable.keys() and runs_as_assigned:
        later = [key for key in AT_NEXT_START if getattr(new.config.pool, key) != getattr(at_start, key)]
        but = f", but for {', '.join(later)}, which the next `pool up` takes" if later else ""
        return Result(f"Nothing to change: the pool runs as {new.path} says{but}.", changed=False)

    await transaction.context.inventory.measure_budget(new.config)
    transaction.needed &= new.config.managed.keys()
    early, late = _plan(transaction, specs, dropped=old.config.models.keys() - new.config.models.keys())
    stranded = list(_stranded_names(state, new.config, early))
    lines += [*_describe(early + late), *stranded, *_shortfalls(new.config, specs)]
    for line in [*lines, *new.warnings()]:
        transaction.say("", line)
    transaction.require_budget(early + late)
    if request.dry_run:
        return Result("Nothing was changed: this was a dry run.", changed=False, differences=lines)

    transaction.require_consent(early + late, stranded)
    await _offer(transaction, old, _without_aliases(new.config, but=old.config.models) | old.config.models)
    outdated = await _connect_urls(transaction, new)
    await transaction.run(early)
    await _offer(transaction, new, _without_aliases(old.config, but=new.config.models) | new.config.models)
    await transaction.run(late)
    await _disconnect_urls(transaction, outdated)
    await transaction.stage(lambda desired: replace(desired, catalog=new))
    await transaction.context.sync_router()
    return Result(f"Applied {new.path}.", differences=lines)


async def _assign(state: PoolState, new: Catalog) -> dict[str, EngineSpec]:
    """A model may take another model's GPU only if it is new, has become servable, or has a higher min_gpus."""
    old = state.desired.catalog
    before = {name: model.min_gpus for name, model in old.config.managed.items() if name not in old.unservable}
    no_preempt = [name for name, model in new.config.managed.items() if before.get(name, -1) >= model.min_gpus]
    current = {gpu: replica.model for replica in state.desired.managed for gpu in replica.gpus}
    gpus = sorted(state.available_gpus(), key=lambda gpu: gpu.id in current)  # Free GPUs are handed out first.
    specs = await asyncio.to_thread(resolver.assign, new, gpus, current, no_preempt)
    for name, reason in new.unservable.items():
        if name not in old.unservable or old.config.models[name] != new.config.models[name]:
            raise PoolError(f"{name} cannot be served: {reason}. Nothing was changed.")
    return specs


def _plan(transaction: Transaction, specs: dict[str, EngineSpec], dropped: set[str]) -> tuple[list[Step], list[Step]]:
    """Returns the steps before and after callers switch catalogs. The later ones take each dropped model's last GPU."""
    state, counts = transaction.state, transaction.state.desired.gpu_counts()
    current = {gpu: replica.spec for replica in state.desired.managed for gpu in replica.gpus}

    def order(gpu: str) -> _Order:
        before, after = current.get(gpu), specs.get(gpu)
        if before is None:
            return _Order.GROW if after and counts[after.model] else _Order.START
        if not after or after.model != before.model:
            return _Order.HAND_OVER
        return _Order.SHRINK if before.tiers and before.tiers.exceeds(after.tiers) else _Order.RESTART

    gpus = [gpu for gpu in state.gpus if specs.get(gpu) != current.get(gpu)]
    gpus.sort(key=lambda gpu: (order(gpu), state.serves(gpu)))
    last = {current[gpu].model: gpu for gpu in gpus if gpu in current and current[gpu].model in dropped}.values()
    planner = transaction.planner()
    early = [step for gpu in gpus if gpu not in last for step in planner.assign(gpu, specs.get(gpu))]
    return early, [step for gpu in last for step in planner.assign(gpu, specs.get(gpu))]


def _describe(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        before, after = (replica.model if replica else "free" for replica in (step.old, step.new))
        yield (
            f"{step.gpu}: restart {after}"
            if step.old and step.new and before == after
            else f"{step.gpu}: {before} -> {after}"
        )
        if step.outage:
            yield describe_outage(step)


def _shortfalls(config: Config, specs: dict[str, EngineSpec]) -> Iterator[str]:
    counts = Counter(spec.model for spec in specs.values())
    for name, model in config.managed.items():
        if counts[name] < model.min_gpus:
            yield describe_shortfall(name, counts[name], model.min_gpus)


def _stranded_names(state: PoolState, new: Config, early: list[Step]) -> Iterator[str]:
    """Describes each name that is served now, and would be switched to a model with no ready replica."""
    ready, before = state.serving_counts(), state.config.owners
    serving = {*ready, *(step.new.model for step in early if step.new)}
    for name, owner in new.owners.items():
        if before.get(name) in ready and owner not in serving and not new.models[owner].urls:
            yield f"{name} would move to {owner} while that has no ready replica, and answer 503 until it has one."


def _without_aliases(config: Config, but: Container[str]) -> dict[str, Model]:
    return {name: it.model_copy(update={"aliases": []}) for name, it in config.models.items() if name not in but}


async def _offer(transaction: Transaction, catalog: Catalog, models: dict[str, Model]) -> None:
    """Offers callers a mix of the old and the new models, with the other settings of `catalog`."""
    mixed = replace(catalog, config=catalog.config.model_copy(update={"models": models}))
    await transaction.stage(lambda desired: replace(desired, catalog=mixed))


async def _connect_urls(transaction: Transaction, new: Catalog) -> list[DesiredReplica]:
    """Adds the replicas at new `urls`, and returns the replicas at `urls` that are no longer wanted."""
    state, wanted, were_ready = transaction.state, resolver.url_replicas(new), transaction.state.serving_counts()
    current = [replica for replica in state.desired.replicas if replica.endpoint]
    added, outdated = _missing_from(current, wanted), _missing_from(wanted, current)
    await transaction.stage(lambda desired: replace(desired, replicas=(*desired.replicas, *added)))
    await until(lambda: all((live := state.live(replica)) and live.has_been_checked for replica in added))
    for replica in filter(None, map(state.live, added)):
        transaction.say(replica.desired.title, "ready" if replica.is_ready else f"down: {describe_replica(replica)}")
    staying = {it.model for it in state.serving() if it.desired.endpoint and it.desired not in outdated}
    for name, model in new.config.models.items():
        if model.urls and were_ready[name] and not (name in staying or transaction.options.force):
            raise PoolError(f"None of the new urls of {name} answers. Correct them, or accept the outage with --force.")
    return outdated


async def _disconnect_urls(transaction: Transaction, outdated: list[DesiredReplica]) -> None:
    await transaction.stage(
        lambda desired: replace(desired, replicas=tuple(it for it in desired.replicas if it not in outdated)),
        vacated=(replica.location for replica in outdated),
    )
    for replica in outdated:
        await transaction.until_gone(replica)


def _missing_from(known: list[DesiredReplica], replicas: list[DesiredReplica]) -> list[DesiredReplica]:
    return [it for it in replicas if all((it.spec, it.endpoint) != (other.spec, other.endpoint) for other in known)]
