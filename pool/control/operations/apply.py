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
from pool.control.operations import adapters
from pool.control.operations.messages import Apply, Result
from pool.control.operations.transaction import Transaction
from pool.control.waiting import until
from pool.domain.catalog import Catalog
from pool.domain.descriptions import describe_replica, model_warnings
from pool.domain.desired import DesiredReplica
from pool.domain.fabric import Fabric
from pool.domain.pool_state import PoolState
from pool.engines.vllm.command import python_of_engine
from pool.errors import PoolError
from pool.scheduling.layout import Layout
from pool.scheduling.placement import describe_shortfall
from pool.scheduling.rollout import Step, describe_outages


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
    new = adapters.keeping_slots(state, await asyncio.to_thread(reread))
    await asyncio.to_thread(python_of_engine, new.config)  # A wrong probe_python would make every later check fail.
    wanted = await _assign(state, new, transaction.context.checks.evidence.fabric(new.config.pool.skip_checks))
    lines = [*differences(old.config, new.config), *adapters.describe_new_files(old, new), *_new_vllms(old, new)]
    running, short = state.desired.managed, state.desired.shortfalls()
    runs_as_assigned = all(it in wanted for it in running) and all(it in running for it in wanted if it.model in short)
    if not lines and new.unservable.keys() >= old.unservable.keys() and runs_as_assigned:
        later = [key for key in AT_NEXT_START if getattr(new.config.pool, key) != getattr(at_start, key)]
        but = f", but for {', '.join(later)}, which the next `pool up` takes" if later else ""
        return Result(f"Nothing to change: the pool runs as {new.path} says{but}.", changed=False)

    await transaction.context.inventory.measure_budget(new.config)
    transaction.needed &= new.config.managed.keys()
    remaining = {name for name, model in new.config.models.items() if not model.base}
    early, late = _plan(transaction, wanted, dropped=old.config.models.keys() - remaining)
    stranded = list(_stranded_names(state, new.config, early))
    lines += [*_describe(early + late), *stranded, *_shortfalls(new.config, wanted)]
    for line in [*lines, *new.warnings()]:
        transaction.say("", line)
    transaction.require_budget(early + late)
    if request.dry_run:
        return Result("Nothing was changed: this was a dry run.", changed=False, differences=lines)

    transaction.require_consent(early + late, stranded)
    await adapters.preload(transaction, new, wanted)
    await _offer(
        transaction,
        _with_checks(old, new.config.pool),
        _without_aliases(new.config, but=old.config.models) | old.config.models,
    )
    outdated = await _connect_urls(transaction, new)
    await transaction.run(early)
    await adapters.until_loaded(transaction, old)
    await _offer(transaction, new, _without_aliases(old.config, but=new.config.models) | new.config.models)
    await transaction.run(late)
    await _disconnect_urls(transaction, outdated)
    await transaction.stage(lambda desired: replace(desired, catalog=new, preloaded=()))
    await transaction.context.sync_router()
    return Result(f"Applied {new.path}.", differences=lines)


async def _assign(state: PoolState, new: Catalog, fabric: Fabric) -> list[DesiredReplica]:
    """A model may take another model's GPU only if it is new, has become servable, or has a higher min_gpus."""
    old = state.desired.catalog
    before = {name: model.min_gpus for name, model in old.config.managed.items() if name not in old.unservable}
    no_preempt = [name for name, model in new.config.managed.items() if before.get(name, -1) >= model.min_gpus]
    current = {replica.id: replica for replica in state.desired.managed}
    gpus = sorted(state.available_gpus(), key=lambda gpu: bool(state.desired.on_gpu(gpu.id)))  # Free GPUs come first.
    previous = [replica.placement for replica in current.values()]
    wanted = await asyncio.to_thread(resolver.assign, new, Layout(gpus, fabric), previous, no_preempt)
    for name, reason in new.unservable.items():
        if name not in old.unservable or old.config.models[name] != new.config.models[name]:
            raise PoolError(f"{name} cannot be served: {reason}. Nothing was changed.")
    _require_known_vllms(old, new)
    kept = {it.id: current[it.id] for it in wanted if it.id in current and current[it.id].spec == it.spec}
    return [kept.get(it.id) or DesiredReplica(it.spec, it.gpus) for it in wanted]


def _require_known_vllms(old: Catalog, new: Catalog) -> None:
    """A vLLM that no longer tells its version is broken or starved, so it must not replace engines that serve."""
    for name, spec in new.specs.items():
        before = old.specs.get(name, spec)
        if before.vllm_version and not spec.vllm_version and before.program == spec.program:
            cause = next((f" ({it.failure})" for it in new.builds.values() if it.failure), "")
            raise PoolError(
                f"The vLLM of {name} no longer tells its version{cause}. Nothing was changed. "
                "Mend that vLLM, and run `pool apply` again."
            )


def _plan(transaction: Transaction, wanted: list[DesiredReplica], dropped: set[str]) -> tuple[list[Step], list[Step]]:
    """Returns the steps before and after callers switch catalogs. The later ones stop dropped models' last replicas."""
    state, planner, counts = transaction.state, transaction.planner(), transaction.state.desired.gpu_counts()
    position = {gpu: index for index, gpu in enumerate(state.gpus)}
    outdated = sorted((it for it in state.staying() if it not in wanted), key=lambda it: it.model in dropped)
    to_start = [it for it in wanted if not planner.runs(it)]
    last = {it.model: it for it in sorted(outdated, key=state.serves) if it.model in dropped}.values()
    placed, stand_ins = {replica.model for replica in wanted}, list[DesiredReplica]()

    def pending() -> Iterator[Step]:
        steps = [Step(tuple(planner.displaced_by(new, outdated)), new) for new in to_start]
        displaced = {old.id for step in steps for old in step.old}
        yield from steps
        # A stand-in runs with the old settings, and leaves once its model's own replicas have started.
        finished = [it for it in stand_ins if all(new.model != it.model for new in to_start)]
        yield from (Step((it,), None) for it in (*outdated, *finished) if planner.runs(it) and it.id not in displaced)

    def order(step: Step) -> tuple[bool, _Order, bool, bool, int]:
        old, new, _ = step
        if not old:
            kind = _Order.GROW if new and counts[new.model] else _Order.START
        elif not new or any(it.model != new.model for it in old):
            kind = _Order.HAND_OVER
        else:
            shrinks = old[0].spec.tiers and old[0].spec.tiers.exceeds(new.spec.tiers)
            kind = _Order.SHRINK if shrinks else _Order.RESTART
        is_late, strands = any(it in last for it in old), bool(planner.last_ready(old))
        return is_late, kind, any(map(state.serves, old)), strands, position.get((new or old[0]).gpus[0], 0)

    early: list[Step] = []
    late: list[Step] = []
    while step := min(pending(), key=order, default=None):  # Each step changes what the next one would displace.
        phase = late if late or order(step)[0] else early
        is_stand_in = step.new is None and step.old[0] in stand_ins  # If it got a stand-in too, the plan would not end.
        phase += (planned := planner.plan(step.old, step.new, may_stand_in=() if is_stand_in else placed))
        stand_ins += [it.new for it in planned if it.new and it.new is not step.new and planner.runs(it.new)]
        to_start = [it for it in to_start if it is not step.new]
    return early, late


def _new_vllms(old: Catalog, new: Catalog) -> Iterator[str]:
    for name, spec in new.specs.items():
        if (before := old.specs.get(name, spec).vllm_version) != spec.vllm_version:
            yield f"~ {name}: vLLM {before or 'of unknown version'} -> {spec.vllm_version or 'unknown'}"


def _describe(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        subject = step.new or step.old[0]
        before, after = ", ".join(dict.fromkeys(it.model for it in step.old)), step.new.model if step.new else ""
        if before == after:
            yield f"{subject.location}: restart {after}"
        elif subject.spec.share < 1 and not (before and after):
            yield f"{subject.location}: {'start' if after else 'stop'} {subject.model}, on {subject.spec.share:g} of it"
        else:
            yield f"{subject.location}: {before or 'free'} -> {after or 'free'}"
        yield from describe_outages(step)


def _shortfalls(config: Config, wanted: list[DesiredReplica]) -> Iterator[str]:
    counts = Counter(replica.model for replica in wanted for _ in replica.gpus)
    for name, model in config.managed.items():
        if counts[name] < model.min_gpus:
            yield describe_shortfall(name, model, counts[name])


def _stranded_names(state: PoolState, new: Config, early: list[Step]) -> Iterator[str]:
    """Describes each name that is served now, and would be switched to a model with no ready replica."""
    ready, before = state.serving_counts(), {name: state.config.base_of(it) for name, it in state.config.owners.items()}
    serving = {*ready, *(step.new.model for step in early if step.new)}
    for name, owner in new.owners.items():
        if before.get(name) in ready and new.base_of(owner) not in serving and not new.models[owner].urls:
            base = new.base_of(owner)
            yield f"{name} would move to {base} while that has no ready replica, and answer 503 until it has one."


def _with_checks(catalog: Catalog, new: PoolTable) -> Catalog:
    """Returns the catalog with the new settings of preflight, which the new replicas must pass."""
    pool = catalog.config.pool.model_copy(
        update=new.model_dump(include={"skip_checks", "probe_python", "probe_timeout_s"})
    )
    return replace(catalog, config=catalog.config.model_copy(update={"pool": pool}))


def _without_aliases(config: Config, but: Container[str]) -> dict[str, Model]:
    """Returns the base models that are not in `but`, with no aliases, so that their replicas can start or drain."""
    others = {name: model for name, model in config.models.items() if name not in but and not model.base}
    return {name: model.model_copy(update={"aliases": []}) for name, model in others.items()}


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
        for warning in model_warnings(state, replica.model):
            transaction.say(f"Warning for {replica.model}", warning)
    staying = {it.model for it in state.serving() if it.desired.endpoint and it.desired not in outdated}
    for name, model in new.config.models.items():
        if model.urls and were_ready[name] and not (name in staying or transaction.options.force):
            raise PoolError(f"None of the new urls of {name} answers. Correct them, or accept the outage with --force.")
    return outdated


async def _disconnect_urls(transaction: Transaction, outdated: list[DesiredReplica]) -> None:
    await transaction.stage(lambda desired: desired.replacing(outdated, None), evicted=outdated)
    for replica in outdated:
        await transaction.until_gone(replica)


def _missing_from(known: list[DesiredReplica], replicas: list[DesiredReplica]) -> list[DesiredReplica]:
    return [it for it in replicas if all((it.spec, it.endpoint) != (other.spec, other.endpoint) for other in known)]
