"""Runs preflight inside a running pool: chooses which GPUs are tested together, and quarantines those that fail."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pool.control.state_writer import StateWriter
from pool.control.waiting import until
from pool.domain.desired import DesiredState, Quarantine
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.errors import PoolError
from pool.node.engine_process import LOCK_WAIT_S
from pool.node.hardware.host import Host
from pool.node.preflight.checks import OnProgress, Preflight, runner_for
from pool.node.preflight.evidence import Evidence, Group, Job, Outcome
from pool.node.preflight.report import Finding, GpuReport, Level, Report
from pool.store.folder import try_lock

PARTNER_DRAIN_S = 30.0
MAX_PARTNERS = 3  # Two partners can show that a fault follows the new GPU, but the first may be on another socket.
MAX_GROUP_TRIES = 3  # Other GPUs are chosen for a group that fails its checks, up to this many times.

_HELD = "another pool's engine holds it; stop that pool, then run `pool add-gpu`"
_TRANSIENT = ("setup", "memory")  # Every `pool up` makes these checks again, so their quarantines are not stored.

log = logging.getLogger(__name__)


class GroupError(PoolError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The group was not formed: {reason}.")
        self.reason = reason


class GpuChecks:
    def __init__(self, state: PoolState, writer: StateWriter, host: Host, probe_log: Path) -> None:
        self.report: Report | None = None  # The latest report.
        self._state = state
        self._writer = writer
        self._host = host
        self._probe_log = probe_log
        self.evidence = Evidence()

    async def at_start(self, on_progress: OnProgress) -> Report:
        """Tests the available GPUs. If there is none, the quarantined GPUs get another chance."""
        state, preflight = self._state, await self._preflight(on_progress)
        gpus = state.available_gpus() or [gpu for gpu in state.gpus.values() if gpu.id not in state.desired.removed]
        with self._testing(gpus):
            # The dying engines of a killed pool may hold their locks for a moment longer.
            await until(lambda: not any(_is_locked(gpu.device) for gpu in gpus if gpu.device), LOCK_WAIT_S)
            await preflight.examine(gpus)
        found = {each.id: each for each in preflight.report({}).gpus}
        for gpu in gpus:
            if self.evidence.readings[gpu.id].in_use:
                await self._suspend(gpu.id, _HELD)
            elif gpu.id in state.desired.quarantined and gpu.id in found and not self._still_owed(found[gpu.id]):
                await self._writer.amend(partial(DesiredState.without_quarantine, gpu=gpu.id))
        return await self._conclude(preflight, gpus)

    async def admit(self, gpu: Gpu, on_progress: OnProgress) -> None:
        """Tests a GPU alone and with partners, and raises unless the GPU may serve."""
        state, preflight = self._state, await self._preflight(on_progress)
        self.evidence.forget(gpu.id)
        with self._testing([gpu]):
            async with preflight.holding([gpu]) as idle:
                if not idle:
                    raise PoolError(f"{gpu.id} cannot be used: {_HELD}.")
                partners = await self._with_partners(gpu, preflight, on_progress) if await preflight.alone(idle) else []
        report = await self._conclude(preflight, [gpu, *filter(state.is_free, partners)])
        own = next((each for each in report.gpus if each.id == gpu.id), None)
        if own is None:
            raise PoolError(f"{gpu.id} left the host while it was tested. Check its slot, and `sudo dmesg`.")
        if not own.usable:
            cause = state.desired.quarantine_cause(gpu.id) or "; ".join(gpu.problems)
            raise PoolError(f"{gpu.id} is quarantined: {cause}.")
        if owed := self._still_owed(own):
            raise PoolError(
                f"{gpu.id} stays in quarantine until it passes the {owed.check} check, which it failed: {owed}. "
                "That needs a free GPU or a model with two replicas; or name the check in skip_checks."
            )
        faults = [str(each) for each in own.at(Level.WARNING) if each.check in (Job.PEER, Job.COLLECTIVE)]
        faults += [pair.detail for pair in report.pairs if gpu.id in pair.gpus and pair.result is Level.WARNING]
        if faults and state.config.pool.strict_fabric:
            raise PoolError(f"{gpu.id} was not added, because strict_fabric is set: {faults[0]}.")
        for line in state.warnings.get(gpu.id) or ["passed its checks"]:
            on_progress(line)

    def have_passed(self, gpus: Sequence[str]) -> bool:
        """Returns whether these GPUs have passed the fabric's checks together. One GPU alone needs none."""
        return not self.evidence.missing_pass(gpus, self._state.config.pool.skip_checks)

    async def require_group(self, ids: Sequence[str], on_progress: OnProgress) -> None:
        """Tests idle GPUs together unless they have passed together already, and raises unless they pass."""
        if self.have_passed(ids):
            return
        gpus, preflight = [self._state.gpus[gpu] for gpu in ids], await self._preflight(on_progress)
        with self._testing(gpus):
            async with preflight.holding(gpus) as idle:
                await preflight.together(idle)
        await self._conclude(preflight, gpus)
        if missing := self.evidence.missing_pass(ids, self._state.config.pool.skip_checks):
            (job, result), names = missing, ", ".join(ids)
            if result.failed:
                raise GroupError(f"{names} failed the {job} check together ({result.detail}); see `pool check`")
            raise GroupError(
                f"the {job} check did not run on {names} ({result.detail or 'a GPU is in use, or failed a check'}); "
                f"set probe_python, or name {job} in skip_checks"
            )

    def restore(self, evidence: Evidence, report: Report | None) -> None:
        """Goes on with what the version before an upgrade had found."""
        self.evidence, self.report = evidence, report
        self.note_fabric()

    def note_fabric(self) -> None:
        self._state.fabric = self.evidence.fabric(self._state.config.pool.skip_checks)

    async def recheck(self, on_progress: OnProgress) -> Report:
        """Tests the idle GPUs again. The GPUs that serve are only read, and keep their last probe results."""
        state, preflight = self._state, await self._preflight(on_progress)
        idle = [gpu for gpu in state.gpus.values() if not state.occupants(gpu.id)]
        await preflight.read([gpu for gpu in state.gpus.values() if gpu not in idle])
        with self._testing(idle):
            await preflight.examine(idle)
        return await self._conclude(preflight, [gpu for gpu in idle if not state.desired.quarantine_cause(gpu.id)])

    async def quarantine(self, gpu: str, cause: str, must_pass: tuple[str, ...] = ()) -> None:
        self._announce(gpu, cause)
        before = self._state.desired.quarantined.get(gpu, Quarantine(""))
        quarantine = Quarantine(cause, must_pass or before.must_pass)
        await self._writer.amend(lambda desired: desired.with_quarantine(gpu, quarantine))

    async def _suspend(self, gpu: str, cause: str) -> None:
        self._announce(gpu, cause)
        await self._writer.amend(lambda desired: replace(desired, suspended={**desired.suspended, gpu: cause}))

    def _announce(self, gpu: str, cause: str) -> None:
        if self._state.started:  # During startup, `pool up` lists the quarantined GPUs itself.
            log.warning("%s is quarantined: %s.", gpu, cause)

    def _still_owed(self, report: GpuReport) -> Finding | None:
        """Returns a probe that the GPU failed before its quarantine, and has not passed since."""
        quarantine = self._state.desired.quarantined.get(report.id, Quarantine(""))
        owed = set(quarantine.must_pass) - set(self._state.config.pool.skip_checks)
        # A GPU that is alone on its socket can never pass a test of pairs if the fabric does not join the sockets.
        is_lone = sum(gpu.numa_node == report.numa_node for gpu in self._state.gpus.values()) == 1
        enough = (Level.PASSED, Level.WARNING) if is_lone else (Level.PASSED,)
        return next((it for it in report.findings if it.check in owed and it.result not in enough), None)

    async def _with_partners(self, gpu: Gpu, preflight: Preflight, on_progress: OnProgress) -> list[Gpu]:
        """Runs the peer and collective probes with one partner after another, and returns the GPUs that were tried."""
        state = self._state
        partners: list[Gpu] = []
        tried: list[Gpu] = []
        while len(partners) < MAX_PARTNERS and (partner := self._next_partner(gpu, tried)):
            tried.append(partner)
            on_progress(
                f"testing it with {partner.id}, which is {'free' if state.is_free(partner) else 'drained meanwhile'}"
            )
            async with self._borrowed(partner, preflight) as is_fit:
                if is_fit:
                    idle = list(filter(state.is_free, partners))
                    partners.append(partner)
                    await preflight.together([gpu, *idle, partner])
                    if not (self.evidence.failed_together(gpu.id, partner.id) and preflight.usable([gpu])):
                        break
                elif state.occupants(partner.id):
                    on_progress(f"{partner.id} did not drain within {PARTNER_DRAIN_S:g} s")
                    break
        return tried

    def _next_partner(self, gpu: Gpu, tried: list[Gpu]) -> Gpu | None:
        """Returns a free GPU, or else the least busy GPU whose model has another ready replica.

        After a failure the GPU's own socket comes first, since only there is a failure sure not to be the fabric's.
        """
        state, counts = self._state, self._state.serving_counts()
        spare = [replica for replica in state.serving() if counts[replica.model] > 1]
        spare.sort(key=lambda replica: (replica.in_flight, -counts[replica.model]))
        # Testing with a GPU of a group, or with a shared GPU, would drain more than that one GPU's work.
        busy = (state.gpus[replica.desired.gpus[0]] for replica in spare if replica.desired.is_alone)
        untried = [it for it in (*filter(state.is_free, state.gpus.values()), *busy) if it not in (gpu, *tried)]
        return min(untried, key=lambda it: bool(tried) and it.numa_node != gpu.numa_node, default=None)

    @contextlib.asynccontextmanager
    async def _borrowed(self, partner: Gpu, preflight: Preflight) -> AsyncIterator[bool]:
        """Yields whether the partner is fit to test with. Its engine stays: the probe fits beside it."""
        with self._testing([partner]):
            if replicas := self._state.replicas_on(partner.id):
                yield await until(lambda: all(replica.is_drained for replica in replicas), PARTNER_DRAIN_S)
            else:
                async with preflight.holding([partner]) as idle:
                    yield bool(await preflight.alone(idle))

    async def _conclude(self, preflight: Preflight, examined: list[Gpu]) -> Report:
        """Makes the report, and quarantines each of the examined GPUs that failed."""
        state, ids = self._state, {gpu.id for gpu in examined}
        self.report = preflight.report({gpu: state.desired.quarantine_cause(gpu) for gpu in state.gpus.keys() - ids})
        self.note_fabric()
        for each in self.report.gpus:
            if each.id in state.gpus and each.id in self.evidence.readings:
                state.warnings[each.id] = tuple(_warnings(each)) if each.usable else ()
                if each.id in ids and (failures := each.at(Level.FAILED)):
                    await self._quarantine_for(state.gpus[each.id], failures)
        return self.report

    async def _quarantine_for(self, gpu: Gpu, failures: list[Finding]) -> None:
        lasting, cause = {it.check for it in failures if it.check not in _TRANSIENT}, "; ".join(map(str, failures))
        alone = self.evidence.results[Job.COMPUTE].get(Group([gpu.id]))
        if alone and alone.outcome is Outcome.CRASHED:  # A probe that crashes may be a fault of the software.
            lasting.discard(Job.COMPUTE)
        if lasting:
            await self.quarantine(gpu.id, cause, tuple(sorted(lasting.intersection(Job))))
        elif not (self._state.desired.quarantine_cause(gpu.id) or gpu.problems):
            await self._suspend(gpu.id, cause)

    async def _preflight(self, on_progress: OnProgress) -> Preflight:
        runner = await asyncio.to_thread(runner_for, self._host, self._state.config, self._probe_log)
        return Preflight(self._host, runner, self._state.config, self.evidence, on_progress)

    @contextlib.contextmanager
    def _testing(self, gpus: list[Gpu]) -> Iterator[None]:
        self._state.under_test |= {gpu.id for gpu in gpus}
        try:
            yield
        finally:
            self._state.under_test -= {gpu.id for gpu in gpus}


def _warnings(report: GpuReport) -> Iterator[str]:
    yield from map(str, report.at(Level.WARNING))
    not_run = {finding.check: finding for finding in report.at(Level.NOT_RUN)}
    if "compute" in not_run:
        yield f"the GPU and the fabric are unchecked: {not_run['compute']}"
    elif "peer" in not_run:
        yield f"the fabric is unchecked: {not_run['peer']}"


def _is_locked(device: Path) -> bool:
    if (lock := try_lock(device)) is not None:
        os.close(lock)
    return lock is None
