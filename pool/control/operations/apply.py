"""pool apply: from the catalog in force to the one in the file.

What is new comes up before callers are sent to it, and what is dropped goes last. So an alias or a model can move to
other engines with no request lost.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator
from enum import IntEnum, auto
from functools import partial

from pool.config.diff import AT_NEXT_START, differences
from pool.config.schema import Config, Model
from pool.control.external import External, terms_in
from pool.control.operations.messages import Apply, Done
from pool.control.operations.transaction import Change, describe_outage
from pool.control.preflight import until
from pool.control.reconciler import Card
from pool.control.resolver import Resolver
from pool.control.state import Fleet
from pool.domain.engine_spec import EngineSpec
from pool.engines.vllm.command import python_of_engine
from pool.errors import PoolError
from pool.scheduling.placement import describe_shortfall
from pool.scheduling.rollout import Step


class _Turn(IntEnum):
    SHRINK = auto()  # a restart that frees room for others' KV tiers
    GROW = auto()
    RESTART = auto()
    START = auto()  # of a new model, whose free card may have stood in for a restart
    HAND_OVER = auto()


async def apply(change: Change, order: Apply, reread: Callable[[], Resolver]) -> Done:
    fleet, old = change.fleet, change.fleet.lineup
    new = await asyncio.to_thread(reread)
    python_of_engine(new.config)  # a wrong probe_python would fail every later check
    placed = await _place(fleet, new)
    lines = list(differences(old.config, new.config))
    if not lines and new.refusals.keys() >= old.refusals.keys() and all(_runs_as_placed(fleet, placed)):
        later = [key for key in AT_NEXT_START if getattr(new.config.pool, key) != getattr(fleet.started_with, key)]
        but = f", but for {', '.join(later)}, which the next `pool up` takes" if later else ""
        return Done(f"Nothing to change: the pool runs as {new.path} says{but}.", changed=False)

    await fleet.measure_room(new.config)
    change.needed &= new.config.managed.keys()
    early, late = _plan(change, placed, dropped=old.config.models.keys() - new.config.models.keys())
    lines += _describe(early + late)
    stranded = list(_stranded_names(fleet, new.config, early))
    lines += [*stranded, *_shortfalls(new.config, placed)]
    for line in [*lines, *new.config.price_warnings()]:
        change.say("", line)
    change.require_room(early + late)
    if order.dry_run:
        return Done("Nothing was changed: this was a dry run.", changed=False, differences=lines)

    change.require_consent(early + late, stranded)
    _offer(change, old.config, _without_aliases(new.config, but=old.config.models) | old.config.models)
    outdated = await _connect(change, new)
    await change.take(early)
    _offer(change, new.config, _without_aliases(old.config, but=new.config.models) | new.config.models)
    await change.take(late)
    await _disconnect(change, outdated)
    change.on_undo(partial(setattr, fleet, "lineup", old))
    fleet.lineup, fleet.catalog = new, new.config
    fleet.has_served &= new.config.models.keys()
    await fleet.published()
    return Done(f"Applied {new.path}.", differences=lines)


async def _place(fleet: Fleet, new: Resolver) -> dict[str, EngineSpec]:
    """Only a model that is new, cured or asks for more may take another's card."""
    old, members = fleet.lineup, fleet.members()
    before = {name: model for name, model in old.config.managed.items() if name not in old.refusals}
    content = [
        name for name, it in new.config.managed.items() if name in before and before[name].min_gpus >= it.min_gpus
    ]
    gpus = [card.gpu for card in sorted(members, key=lambda card: card.recipe is not None)]  # free ones go first
    current = {card.gpu.id: card.recipe.model for card in members if card.recipe}
    placed = await asyncio.to_thread(new.settle, gpus, current, content)
    for name, reason in new.refusals.items():
        if name not in old.refusals or old.config.models[name] != new.config.models[name]:
            raise PoolError(f"{name} cannot be served: {reason}. Nothing was changed.")
    return placed


def _runs_as_placed(fleet: Fleet, placed: dict[str, EngineSpec]) -> list[bool]:
    return [placed.get(card.gpu.id) == card.recipe for card in fleet.members() if card.recipe]


def _plan(change: Change, placed: dict[str, EngineSpec], dropped: set[str]) -> tuple[list[Step], list[Step]]:
    """The steps before callers are switched to the new catalog, and after: those take a dropped model's last card."""
    counts = change.fleet.card_counts()
    wanted = {card: placed.get(card.gpu.id) for card in change.fleet.members()}

    def turn(card: Card) -> tuple[_Turn, bool]:
        before, after = card.recipe, wanted[card]
        if before is None:
            return _Turn.GROW if after and counts[after.model] else _Turn.START, False
        if not after or after.model != before.model:
            return _Turn.HAND_OVER, card.is_ready
        return _Turn.SHRINK if before.tiers and before.tiers.exceeds(after.tiers) else _Turn.RESTART, card.is_ready

    cards = sorted((card for card, recipe in wanted.items() if recipe != card.recipe), key=turn)
    last = [[card for card in cards if card.model == name][-1] for name in sorted(dropped) if counts[name]]
    planner = change.planner()
    early = [step for card in cards if card not in last for step in planner.plan(card, wanted[card])]
    return early, [step for card in last for step in planner.plan(card, wanted[card])]


def _describe(steps: list[Step]) -> Iterator[str]:
    models = {step.card: step.card.model for step in steps}
    for step in steps:
        before, after = models[step.card], step.recipe.model if step.recipe else None
        models[step.card] = after
        what = f"restart {after}" if before == after else f"{before or 'free'} -> {after or 'free'}"
        yield f"{step.card.gpu.id}: {what}"
        if step.outage:
            yield describe_outage(step)


def _shortfalls(config: Config, placed: dict[str, EngineSpec]) -> Iterator[str]:
    counts = Counter(recipe.model for recipe in placed.values())
    for name, model in config.managed.items():
        if counts[name] < model.min_gpus:
            yield describe_shortfall(name, counts[name], model.min_gpus)


def _stranded_names(fleet: Fleet, new: Config, early: list[Step]) -> Iterator[str]:
    """Names that are served now, and would be switched to a model that is not."""
    ready, before = fleet.ready_replicas(), fleet.catalog.owners
    serving = {*ready, *(step.recipe.model for step in early if step.recipe)}
    for name, owner in new.owners.items():
        if ready[before.get(name)] and owner not in serving and not new.models[owner].urls:
            yield f"{name} would move to {owner} while that has no ready replica, and answer 503 until it has one."


def _without_aliases(config: Config, but: Container[str]) -> dict[str, Model]:
    return {name: it.model_copy(update={"aliases": []}) for name, it in config.models.items() if name not in but}


def _offer(change: Change, config: Config, models: dict[str, Model]) -> None:
    change.on_undo(partial(setattr, change.fleet, "catalog", change.fleet.catalog))
    change.fleet.catalog = config.model_copy(update={"models": models})


async def _connect(change: Change, new: Resolver) -> list[External]:
    """Adds the new `urls` engines, and returns those that are no longer wanted."""
    fleet, wanted = change.fleet, terms_in(new.config, new.api_keys)
    outdated = [each for each in fleet.externals if each.terms not in wanted]
    added = [
        External(terms, label) for terms, label in wanted.items() if all(terms != it.terms for it in fleet.externals)
    ]
    were_ready = fleet.ready_replicas()
    fleet.externals += added
    change.on_undo(partial(_disconnect, change, added))
    await until(lambda: all(each.monitor.has_checked for each in added), math.inf)
    for each in added:
        change.say(f"{each.url}  {each.model}", "ready" if each.is_ready else f"down: {each.monitor.problem}")
    for name, model in new.config.models.items():
        stays_up = any(each.is_ready and each.model == name and each not in outdated for each in fleet.externals)
        if model.urls and were_ready[name] and not (stays_up or change.care.force):
            raise PoolError(f"None of the new urls of {name} answers. Correct them, or accept the outage with --force.")
    return outdated


async def _disconnect(change: Change, externals: list[External]) -> None:
    try:
        for each in externals:
            each.draining = True
            change.say(f"{each.url}  {each.model}", "draining")
        await until(lambda: all(each.is_drained for each in externals), change.care.drain_s)
    finally:
        for each in externals:
            each.draining = False
    change.fleet.externals = [each for each in change.fleet.externals if each not in externals]
    await asyncio.gather(*(each.monitor.close() for each in externals))
