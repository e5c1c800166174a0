"""From `pool up` to the first loads: preflight, then placement on the cards that passed."""

import asyncio

from pool.control.preflight import Inspector
from pool.control.reconciler import Standing
from pool.control.state import Fleet
from pool.errors import PoolError
from pool.node.preflight.checks import OnProgress
from pool.node.preflight.report import Level, Report
from pool.scheduling.placement import place


async def open_pool(fleet: Fleet, inspector: Inspector, say: OnProgress) -> Report | None:
    config, stored, report = fleet.lineup.config, fleet.target, None
    if config.managed:
        report = await inspector.at_start(say)
        _stop_if_unfit(fleet, report)
        gpus, content = [card.gpu for card in fleet.members()], stored.content(config.managed)
        placed = await asyncio.to_thread(fleet.lineup.settle, gpus, stored.assignments, content)
        await fleet.measure_room()
        if problems := fleet.lack_of_room({fleet.cards[gpu_id]: recipe for gpu_id, recipe in placed.items()}):
            raise PoolError("\n".join(problems))
        for gpu_id, recipe in placed.items():
            fleet.cards[gpu_id].assign(recipe)
        # A refused model keeps its claim, so that it gets its card once the operator has applied the cure.
        stored.assignments |= place(config.managed, [gpu.id for gpu in gpus], stored.assignments, content=content)
    fleet.save()
    fleet.is_open = True
    return report


def _stop_if_unfit(fleet: Fleet, report: Report) -> None:
    if faults := [f"{each}." for each in report.fabric if each.result is Level.FAILED]:
        raise PoolError("\n".join(["strict_fabric is set, and the fabric did not pass. See `pool check`.", *faults]))
    cards = fleet.cards.values()
    if not (fleet.members() or fleet.externals or any(card.standing is Standing.REMOVED for card in cards)):
        raise PoolError("\n".join(["No GPU can be used.", *(f"{card.gpu.id}: {card.detail}." for card in cards)]))
