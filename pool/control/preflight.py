"""Preflight within a running pool: which cards are tested, against which, and what follows from the verdict."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator

from pool.control.reconciler import Card, Standing
from pool.control.state import STEP_S, Fleet
from pool.errors import PoolError
from pool.node.engine_process import LOCK_WAIT_S
from pool.node.preflight.checks import OnProgress, Preflight, runner_for
from pool.node.preflight.evidence import Evidence, Group, Job, Outcome
from pool.node.preflight.report import Finding, GpuReport, Level, Report
from pool.store.folder import try_lock

PARTNER_DRAIN_S = 30.0
MAX_PARTNERS = 2  # enough to see whether a fault follows the card

_HELD = "another pool's engine holds it; stop that pool, then run `pool add-gpu`"
_TRANSIENT = ("setup", "memory")  # looked at afresh by every `pool up`, so a quarantine for these is not stored


async def until(condition: Callable[[], object], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110 (the fleet moves in steps, too)
        await asyncio.sleep(STEP_S / 2)
    return bool(condition())


class Inspector:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._evidence = Evidence()
        self.report: Report | None = None  # the latest

    async def at_start(self, say: OnProgress) -> Report:
        """With no other card, those in quarantine get another chance: only a running pool could lift it."""
        fleet, preflight = self._fleet, self._examiner(say)
        cards = fleet.members() or [card for card in fleet.cards.values() if card.standing is Standing.MEMBER]
        with _checking(*cards):
            await until(lambda: not any(map(_is_held, cards)), LOCK_WAIT_S)  # a killed pool's engines are still dying
            await preflight.examine([card.gpu for card in cards])
        found = {each.id: each for each in preflight.report({}).gpus}
        for card in cards:
            if self._evidence.readings[card.gpu.id].in_use:
                fleet.quarantine(card, card.quarantine or _HELD, lasting=False)
            elif card.gpu.id in found and not self._still_owed(found[card.gpu.id]):
                card.quarantine = ""
                fleet.target.quarantined.pop(card.gpu.id, None)
                fleet.target.must_pass.pop(card.gpu.id, None)
        return self._conclude(preflight, cards)

    async def admit(self, card: Card, say: OnProgress) -> None:
        """Raises unless the card may serve."""
        preflight, gpu_id = self._examiner(say), card.gpu.id
        self._evidence.forget(gpu_id)
        with _checking(card):
            async with preflight.holding([card.gpu]) as idle:
                if not idle:
                    raise PoolError(f"{gpu_id} cannot be used: {_HELD}.")
                partners = await self._with_partners(card, preflight, say) if await preflight.alone(idle) else []
        report = self._conclude(preflight, [card, *(each for each in partners if each.is_free)])
        own = next((each for each in report.gpus if each.id == gpu_id), None)
        if own is None:
            raise PoolError(f"{gpu_id} left the host while it was tested. Check its slot, and `sudo dmesg`.")
        if not own.usable:
            raise PoolError(f"{gpu_id} is quarantined: {card.quarantine or card.detail}.")
        if owed := self._still_owed(own):
            raise PoolError(
                f"{gpu_id} stays in quarantine until it passes the {owed.check} check, which it failed: {owed}. "
                "That needs a free card or a model with two replicas; or name the check in skip_checks."
            )
        faults = [str(each) for each in own.at(Level.WARNING) if each.check in (Job.PEER, Job.COLLECTIVE)]
        faults += [pair.detail for pair in report.pairs if gpu_id in pair.gpus and pair.result is Level.WARNING]
        if faults and self._fleet.catalog.pool.strict_fabric:
            raise PoolError(f"{gpu_id} was not added, because strict_fabric is set: {faults[0]}.")
        for line in card.warnings or ["passed its checks"]:
            say(line)

    async def recheck(self, say: OnProgress) -> Report:
        """A free card that fails is quarantined. Cards that serve are only read, and keep their last probes."""
        cards, preflight = list(self._fleet.cards.values()), self._examiner(say)
        idle = [card for card in cards if not card.model]
        await preflight.read([card.gpu for card in cards if card.model])
        with _checking(*idle):
            await preflight.examine([card.gpu for card in idle])
        return self._conclude(preflight, [card for card in idle if not card.quarantine])

    def _still_owed(self, report: GpuReport) -> Finding | None:
        """A probe that the card once failed, and has not passed now."""
        fleet = self._fleet
        owed = set(fleet.target.must_pass.get(report.id, ())) - set(fleet.catalog.pool.skip_checks)
        return next((it for it in report.findings if it.check in owed and it.result is not Level.PASSED), None)

    async def _with_partners(self, card: Card, preflight: Preflight, say: OnProgress) -> list[Card]:
        partners: list[Card] = []
        tried: list[Card] = []
        while len(partners) < MAX_PARTNERS and (partner := self._partner(but=[card, *tried])):
            tried.append(partner)
            say(f"testing it with {partner.gpu.id}, which is {'free' if partner.is_free else 'drained meanwhile'}")
            async with self._borrowed(partner, preflight) as is_fit:
                if is_fit:
                    idle = [each.gpu for each in partners if each.is_free]
                    partners.append(partner)
                    if await preflight.together([card.gpu, *idle, partner.gpu]):
                        break
                elif partner.model:
                    say(f"{partner.gpu.id} did not drain within {PARTNER_DRAIN_S:g} s")
                    break
        return tried

    def _partner(self, but: list[Card]) -> Card | None:
        """A free card; else the least busy of those whose model has another replica."""
        ready, cards = self._fleet.ready_replicas(), [card for card in self._fleet.cards.values() if card not in but]
        spared = [card for card in cards if card.is_ready and ready[card.model] > 1]
        least_busy = min(spared, key=lambda card: (card.in_flight, -ready[card.model]), default=None)
        return next((card for card in cards if card.is_free), least_busy)

    @contextlib.asynccontextmanager
    async def _borrowed(self, partner: Card, preflight: Preflight) -> AsyncIterator[bool]:
        """A serving card keeps its engine: the probe fits in the memory that vLLM leaves."""
        with _checking(partner):
            if deployment := partner.deployment:
                yield await until(lambda: deployment.is_drained, PARTNER_DRAIN_S)
            else:
                async with preflight.holding([partner.gpu]) as idle:
                    yield bool(await preflight.alone(idle))

    def _conclude(self, preflight: Preflight, examined: list[Card]) -> Report:
        report = self.report = preflight.report(
            {it.gpu.id: it.quarantine for it in self._fleet.cards.values() if it not in examined}
        )
        for each in report.gpus:
            if (card := self._fleet.cards.get(each.id)) and each.id in self._evidence.readings:
                card.warnings = tuple(_warnings(each)) if each.usable else ()
                if card in examined and (failures := each.at(Level.FAILED)):
                    self._condemn(card, failures)
        return report

    def _condemn(self, card: Card, failures: list[Finding]) -> None:
        lasting = {failure.check for failure in failures if failure.check not in _TRANSIENT}
        alone = self._evidence.results[Job.COMPUTE].get(Group([card.gpu.id]))
        if alone and alone.outcome is Outcome.CRASHED:  # the software may be at fault
            lasting.discard(Job.COMPUTE)
        if probes := sorted(lasting.intersection(Job)):
            self._fleet.target.must_pass[card.gpu.id] = probes
        if lasting or not (card.quarantine or card.gpu.problems):
            self._fleet.quarantine(card, "; ".join(map(str, failures)), bool(lasting))

    def _examiner(self, say: OnProgress) -> Preflight:
        fleet = self._fleet
        runner = runner_for(fleet.host, fleet.lineup.config, fleet.state.log("probe"))
        return Preflight(fleet.host, runner, fleet.catalog, self._evidence, say)


def _warnings(report: GpuReport) -> Iterator[str]:
    yield from map(str, report.at(Level.WARNING))
    not_run = {finding.check: finding for finding in report.at(Level.NOT_RUN)}
    if "compute" in not_run:
        yield f"the card and the fabric are unchecked: {not_run['compute']}"
    elif "peer" in not_run:
        yield f"the fabric is unchecked: {not_run['peer']}"


@contextlib.contextmanager
def _checking(*cards: Card) -> Iterator[None]:
    for card in cards:
        card.checking = True
    try:
        yield
    finally:
        for card in cards:
            card.checking = False


def _is_held(card: Card) -> bool:
    if card.gpu.device is None:
        return False
    if (lock := try_lock(card.gpu.device)) is not None:
        os.close(lock)
    return lock is None
