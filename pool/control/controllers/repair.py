"""Repair: quarantines GPUs that go bad, and starts their model on a spare GPU."""

import asyncio
import logging
from collections import deque
from functools import partial

from pool.control.operations.messages import Result
from pool.control.operations.queue import OperationQueue
from pool.control.operations.transaction import Context, Transaction
from pool.control.resolver import resolve_in
from pool.control.waiting import until
from pool.domain.desired import DesiredReplica, Placement
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Errors
from pool.domain.replica import STABLE_S, Replica
from pool.node.preflight.passive import ECC_FIX, MANY_CORRECTED
from pool.scheduling.layout import Layout, Need
from pool.store.versioned import SaveError

ECC_WINDOW_S = 3600.0
MAX_FAILURES = 3
AFTER_FAILURE_S = 30.0
RECONCILE_S = 1.0

log = logging.getLogger(__name__)


class EccTrend:
    """One GPU's ECC error counts over the last hour."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, Errors]] = deque()

    def alarm(self, errors: Errors, now: float) -> str | None:
        """Records a sample, and returns why the GPU must be quarantined, if it must."""
        samples = self._samples
        if samples and any(new < old for new, old in zip(errors, samples[-1][1], strict=True)):
            samples.clear()  # The GPU was reset.
        samples.append((now, errors))
        while samples[0][0] < now - ECC_WINDOW_S:
            samples.popleft()
        if errors.uncorrected:
            return f"it has had {errors.uncorrected:,} uncorrectable ECC errors"
        rise = errors.corrected - samples[0][1].corrected
        return f"its corrected ECC errors rose by {rise:,} within an hour" if rise >= MANY_CORRECTED else None


class Repair:
    def __init__(self, context: Context, queue: OperationQueue) -> None:
        self._context, self._state = context, context.state
        self._queue = queue
        self._trends: dict[str, EccTrend] = {}
        self._failing: set[Replica] = set()  # A spare has been requested for each of these replicas.
        self._need_spare: deque[DesiredReplica] = deque()
        self._spares: dict[str, DesiredReplica] = {}  # The key is the id of the replica that the spare covers for.

    async def watch_ecc(self, now: float) -> None:
        state, host = self._state, self._context.inventory.host
        used = (
            []
            if "ecc" in state.config.pool.skip_checks
            else [it for it in state.gpus.values() if state.desired.on_gpu(it.id)]
        )
        self._trends = {gpu.id: self._trends.get(gpu.id) or EccTrend() for gpu in used}
        for gpu in used:
            errors = await asyncio.to_thread(host.ecc, gpu)
            if errors and (cause := self._trends[gpu.id].alarm(errors, now)) and (lost := state.desired.on_gpu(gpu.id)):
                await self._context.checks.quarantine(gpu.id, f"{cause}; {ECC_FIX}")
                self._need_spare += lost

    async def watch_failures(self, now: float) -> None:
        """Tries a failing model on a spare GPU, and quarantines the first GPU once the model works elsewhere.

        The failures of a group, or of one model on a shared GPU, convict no GPU. Such a replica is stopped instead.
        """
        live = list(filter(None, map(self._state.live, self._state.desired.managed)))
        failing = [replica for replica in live if len(replica.backoff.failed_launches) >= MAX_FAILURES]
        self._need_spare += (replica.desired for replica in failing if replica not in self._failing)
        self._failing = set(failing)
        for replica in failing:
            if replica.is_failing and (healthy := next((it for it in live if _clears_model(it, replica, now)), None)):
                if not replica.desired.is_alone:
                    name = f"the release of {replica.desired.location}"
                    await self._queue.run_background(name, partial(self._give_up, replica.desired))
                    continue
                gpu, backoff = replica.desired.gpus[0], replica.backoff
                what = "keeps crashing on it, but runs" if backoff.had_served else "fails to start on it, but starts"
                cause = f"{replica.model} {what} on {healthy.desired.gpus[0]} ({backoff.error_lines})"
                await self._context.checks.quarantine(
                    gpu, f"{cause}; see `pool logs {gpu}`, then reset or replace the GPU"
                )

    async def manage_spares(self, now: float) -> None:
        """Starts the next spare that was requested, and stops each spare whose first replica has recovered."""
        await until(lambda: self._state.is_reconciled, RECONCILE_S)  # A lost group must first give up its other GPUs.
        lost = self._need_spare.popleft() if self._need_spare else None
        if lost and not self._spare_for(lost.spec):
            if not self._queue.is_idle:  # The running operation may only have borrowed the free GPUs.
                self._need_spare.append(lost)
        elif lost:
            self._queue.cancel_background()
            name = f"the replacement of {lost.gpus[0]}"
            operation = await self._queue.run_background(name, partial(self._start_spare, lost))
            if operation.is_cancelled or not operation.has_started or isinstance(operation.error, SaveError):
                self._need_spare.append(lost)
                await asyncio.sleep(0 if operation.is_cancelled else AFTER_FAILURE_S)
            elif operation.error:
                log.warning("No GPU took the place of %s: %s", lost.gpus[0], operation.error)
        for covered_id, spare in list(self._spares.items()):
            covered = self._state.replicas.get(covered_id)
            if covered and covered.is_ready and not covered.backoff.failed_launches and self._queue.is_idle:
                await self._queue.run_background(f"the release of {spare.gpus[0]}", partial(self._stop_spare, spare))
                del self._spares[covered_id]
            elif all(replica.id != covered_id for replica in self._state.desired.replicas):
                del self._spares[covered_id]

    async def adopt_held(self, now: float) -> None:
        """Gives a held replica's GPU to its model for good, once no other replica of that model is desired."""
        if self._queue.is_idle and (orphan := next(filter(self._is_orphan, self._state.replicas.values()), None)):
            name = f"the adoption of {orphan.desired.location}"
            if error := (await self._queue.run_background(name, partial(self._adopt, orphan))).error:
                log.warning("%s could not keep %s: %s", orphan.model, orphan.desired.location, error)
                await asyncio.sleep(AFTER_FAILURE_S)

    def _is_orphan(self, replica: Replica) -> bool:
        return replica.is_held and all(other.model != replica.model for other in self._state.desired.replicas)

    async def _adopt(self, orphan: Replica, transaction: Transaction) -> Result:
        if not self._is_orphan(orphan):
            return Result("The replica is no longer held.", changed=False)
        catalog, adopted, gpu = self._state.desired.catalog, orphan.desired, orphan.desired.gpus[0]
        if not catalog.is_current(adopted.spec):  # It runs with the settings of a `pool apply` that was rolled back.
            spec = await resolve_in(self._state, orphan.model, self._state.gpus[gpu])
            if (need := Need.of_spec(spec)) == Need.of_spec(adopted.spec):
                adopted = DesiredReplica(spec, adopted.gpus)
            elif found := next(Layout.of(self._state).without([adopted.placement]).choices(need), None):
                await transaction.run(transaction.planner().start(DesiredReplica(spec, found.gpus)))
                return Result(f"{orphan.model} has a new replica.", found.gpus[0], orphan.model)
        displaced = [orphan.desired, *transaction.planner().displaced_by(adopted)]
        await transaction.stage(lambda desired: desired.replacing(displaced, adopted))
        log.info("%s keeps %s, because it has no other GPU.", orphan.model, gpu)
        return Result(f"{gpu} serves {orphan.model}.", gpu, orphan.model)

    def _spare_for(self, spec: EngineSpec) -> Placement | None:
        return Layout.of(self._state).place_for(spec)

    async def _start_spare(self, lost: DesiredReplica, transaction: Transaction) -> Result:
        desired, replica = self._state.desired, self._state.live(lost)
        model = self._state.config.models.get(lost.model)
        may_grow = model and model.can_grow(desired.gpu_counts()[lost.model])  # A rollback may have lowered max_gpus.
        is_lost = any(map(desired.quarantine_cause, lost.gpus))
        is_needed = (is_lost and may_grow) or (replica and replica.backoff.failed_launches)
        if not (is_needed and desired.catalog.is_current(lost.spec) and (found := self._spare_for(lost.spec))):
            return Result("No spare GPU is needed any more.", changed=False)
        spare = DesiredReplica(lost.spec, found.gpus)
        log.info("%s takes the place of %s.", spare.location, lost.location)
        await transaction.run(transaction.planner().plan((), spare))
        self._spares[lost.id] = spare
        return Result(f"{spare.location} serves {lost.model}.", spare.gpus[0], lost.model)

    async def _stop_spare(self, spare: DesiredReplica, transaction: Transaction) -> Result:
        model, count = self._state.config.models.get(spare.model), Layout.of(self._state).count(spare.model)
        if self._state.live(spare) and model and count > (model.max_replicas if model.max_gpus else model.min_replicas):
            await transaction.run(transaction.planner().plan([spare]))
        return Result(f"{spare.location} is a spare again.", spare.gpus[0])

    async def _give_up(self, failing: DesiredReplica, transaction: Transaction) -> Result:
        """Stops a replica that works on other GPUs, and tests the free GPUs, so that a faulty one is found."""
        if self._state.live(failing):
            log.warning("%s fails on %s but works elsewhere, so it is stopped there.", failing.model, failing.location)
            await transaction.run(transaction.planner().plan([failing]))
            await self._context.checks.recheck(partial(transaction.say, "preflight"))
        return Result(f"{failing.model} has left {failing.location}.", failing.gpus[0], failing.model)


def _clears_model(other: Replica, failing: Replica, now: float) -> bool:
    """Returns whether `other` proves that the model works, so that the fault lies with the failing replica's GPU.

    Only a start since the failures began counts, because the weights or vLLM may have changed before then.
    """
    if failing.backoff.is_doubtful:
        return False
    if not other.is_ready or other.ready_at is None or other.desired.spec != failing.desired.spec:
        return False
    has_lasted = not failing.backoff.had_served or now >= other.ready_at + STABLE_S
    return has_lasted and other.ready_at >= failing.backoff.failed_launches[0]
