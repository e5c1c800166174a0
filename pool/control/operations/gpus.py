"""pool add-gpu, remove-gpu, move and restart. Each returns its last word."""

import asyncio
import math
from collections.abc import Mapping

from pool.control.operations.messages import AddGpu, Done, Move, RemoveGpu, Restart
from pool.control.operations.transaction import Change
from pool.control.reconciler import Card, Standing
from pool.control.resolver import RefusedError
from pool.control.state import Fleet
from pool.domain.engine_spec import EngineSpec
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.hardware.simulated import MAX_GPUS, CpuHost, StubHost
from pool.scheduling.placement import by_need, describe_shortfall
from pool.scheduling.rollout import Step

DETACHING = (
    "Detaching a card from the host can end the engines of all other cards, which then load again. "
    "Do that at a quiet time, or after `pool down`."
)


async def add_gpu(change: Change, order: AddGpu, refusals: Mapping[str, int]) -> Done:
    fleet = change.fleet
    name = _model_called(fleet, order.model) if order.model is not None else None
    await fleet.rescan()
    card = fleet.find(order.gpu) if order.gpu is not None else _free_card(fleet) or await _plug_in(change)
    if card.model:
        raise PoolError(f"{card.gpu.id} already serves {card.model}. To change that, use `pool move`.")
    if name:
        recipe = await _recipe_for(fleet, name, card)
    else:
        recipe = await _neediest(change, card, refusals)
    change.say(card.gpu.id, f"checking it, for {recipe.model}")
    await change.check(card)
    change.set_standing(card, Standing.MEMBER)
    await change.take([Step(card, recipe)])
    return Done(f"{card.gpu.id} serves {recipe.model}.", card.gpu.id, recipe.model)


async def remove_gpu(change: Change, order: RemoveGpu) -> Done:
    card = change.fleet.find(order.gpu)
    await _take_for_good(change, change.planner().plan(card, None))
    change.set_standing(card, Standing.REMOVED)
    return Done(f"{card.gpu.id} is out of the pool until `pool add-gpu`.\n{DETACHING}", card.gpu.id)


async def move(change: Change, order: Move) -> Done:
    fleet = change.fleet
    card, name = fleet.find(order.gpu), _model_called(fleet, order.model)
    if not card.recipe:
        raise PoolError(f"{card.gpu.id} is {card.state}. Use `pool add-gpu {card.gpu.id} --model NAME`.")
    if card.recipe.model != name:
        await _take_for_good(change, change.planner().plan(card, await _recipe_for(fleet, name, card)))
    return Done(f"{card.gpu.id} serves {name}.", card.gpu.id, name)


async def restart(change: Change, order: Restart) -> Done:
    fleet = change.fleet
    name = _model_called(fleet, order.model) if order.model is not None else None
    cards = [fleet.find(order.gpu)] if order.gpu is not None else list(fleet.cards.values())
    cards = [card for card in cards if card.recipe and name in (None, card.recipe.model)]
    if not cards:
        raise PoolError(f"{order.gpu or name or 'The pool'} has no engine to restart. `pool add-gpu` starts one.")
    planner = change.planner()
    plans = [planner.plan(card, card.recipe) for card in sorted(cards, key=lambda card: card.is_ready)]
    change.require_consent(step for plan in plans for step in plan)
    for plan in plans:
        await change.take(plan)
        change.commit()  # there is no undoing a restart
    return Done(f"Restarted {len(cards)} engine{'s' * (len(cards) > 1)}.", order.gpu and cards[0].gpu.id, name)


async def _take_for_good(change: Change, steps: list[Step]) -> None:
    donor = steps[-1].card.model
    await change.take(steps)
    for step in steps[:-1]:  # a card that took over stays
        change.set_standing(step.card, Standing.MEMBER)
    if donor and (least := change.fleet.shortfalls().get(donor)):
        change.say("", describe_shortfall(donor, change.fleet.card_counts()[donor], least))


def _model_called(fleet: Fleet, wanted: str) -> str:
    models, names = fleet.catalog.models, fleet.catalog.owners
    if wanted not in names:
        raise UsageError(
            f"The pool has no model {wanted[:200]!r}.{did_you_mean(wanted[:200], names)} "
            "`pool status` lists the models; one that is new in models.toml needs `pool apply`."
        )
    if models[names[wanted]].urls:
        raise UsageError(f"{names[wanted]} runs at its urls, and takes no card. Name another model.")
    return names[wanted]


def _free_card(fleet: Fleet) -> Card | None:
    order = [Standing.NEW, Standing.MEMBER, Standing.REMOVED]
    free = (card for card in fleet.cards.values() if card.is_free)
    return min(free, key=lambda card: order.index(card.standing), default=None)


async def _plug_in(change: Change) -> Card:
    fleet, host = change.fleet, change.fleet.host
    if not isinstance(host, StubHost):
        raise PoolError(await _no_free_card(fleet))
    if host.count == MAX_GPUS:
        raise PoolError(f"A stub pool holds at most {MAX_GPUS} cards. Free one with `pool remove-gpu`.")
    before, card = fleet.target.plugged, None

    async def unplug() -> None:
        if not (card and card.quarantine):
            host.count, fleet.target.plugged = host.count - 1, before
            await fleet.rescan()

    fleet.target.plugged = before[0] if before else host.count, host.count + 1
    host.count += 1
    change.on_undo(unplug)
    await fleet.rescan()
    card = fleet.cards[host.gpus()[-1].id]
    change.say(card.gpu.id, "a new simulated card is plugged in")
    return card


async def _no_free_card(fleet: Fleet) -> str:
    if isinstance(fleet.host, CpuHost):
        return "No slot is free. Start the pool with a larger --cpu, or use `pool move`."
    lines = ["No card is free. Attach one, and run this again once `pool gpus` lists it."]
    known = {card.gpu.pci_address for card in fleet.cards.values()}
    if left := [address for address in await asyncio.to_thread(fleet.host.gpus_on_bus) if address not in known]:
        lines.append(f"The driver did not take the cards at {', '.join(left)}. `sudo dmesg` gives its reason.")
    idle = (card for card in fleet.cards.values() if not card.model)
    return "\n".join(lines + [f"{it.gpu.id} is {it.state}: {it.detail}. Name it to test it again." for it in idle])


async def _recipe_for(fleet: Fleet, name: str, card: Card) -> EngineSpec:
    if fleet.card_counts()[name] >= (fleet.catalog.models[name].max_gpus or math.inf):
        raise RefusedError(name, "it has all the cards that max_gpus allows; raise that, and run `pool apply`")
    recipe = await asyncio.to_thread(fleet.lineup.recipe, name, card.gpu)
    if problems := fleet.lack_of_room({card: recipe}):
        raise RefusedError(name, " ".join(["the host has no room for its KV tiers.", *problems]).removesuffix("."))
    return recipe


async def _neediest(change: Change, card: Card, refusals: Mapping[str, int]) -> EngineSpec:
    fleet = change.fleet
    for name in by_need(fleet.catalog.managed, fleet.card_counts(), refusals):
        try:
            return await _recipe_for(fleet, name, card)
        except RefusedError as refusal:
            change.say("", str(refusal))
    raise PoolError(
        f"No model can take {card.gpu.id}. Add a model to models.toml or raise a max_gpus, and run `pool apply`."
    )
