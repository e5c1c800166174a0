"""One operation's changes to the desired state: it stages each step, waits for the reconciler, and can roll back."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from pool.control.fabric_editor import FabricEditor
from pool.control.gpu_checks import GpuChecks
from pool.control.inventory import Inventory
from pool.control.operations.operation import Operation
from pool.control.state_writer import Change, StateWriter
from pool.control.supervisor import Clock
from pool.control.waiting import POLL_S, until
from pool.domain.adapter import Adapter, catalog_name
from pool.domain.descriptions import describe_replica, model_warnings
from pool.domain.desired import Availability, DesiredReplica, DesiredState, Drain
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.domain.replica import Replica
from pool.domain.weights import Weights
from pool.errors import PoolError
from pool.node.weights.downloader import Downloader
from pool.scheduling.rollout import RolloutPlanner, Step, changes_of, describe_outages

RELOAD_S = 600.0  # A rollback waits the drain time plus this long for each engine that it brings back.
TIDY_S = 15.0


@dataclass(frozen=True)
class Context:
    """The parts of the control plane that operations and controllers work with."""

    state: PoolState
    writer: StateWriter
    inventory: Inventory
    checks: GpuChecks
    downloader: Downloader
    fabric_editor: FabricEditor
    sync_router: Callable[[], Awaitable[bool]]  # Returns once the router routes by the current state.
    clock: Clock


class Transaction:
    def __init__(self, context: Context, operation: Operation) -> None:
        self.context, self.operation = context, operation
        self.state, self.options, self.say = context.state, operation.options, operation.report_progress
        self.needed = set(self.state.config.managed)  # The models that must stay up.
        self.irreversible_note = ""  # Says what the operation has done that no rollback undoes.
        self._writer = context.writer
        self._checked: set[str] = set()
        self._were_ready: set[str] = set()  # A rollback waits only for the replicas that were seen ready.
        self._lost: set[str] = set()  # The models with a replica that the rollback could not bring back.
        self._quarantined = dict(self.state.desired.quarantined)
        self._rollback_drain = Drain(self.options.drain_s, protected=frozenset(self.state.serving_counts()))
        self._served_adapters = {name for replica in self.state.serving() for name in replica.adapters.loaded}
        self._has_staged = False

    def planner(self) -> RolloutPlanner:
        return RolloutPlanner(self.state, self.needed)

    def require_consent(self, steps: Iterable[Step], other_outages: Iterable[str] = ()) -> None:
        """Raises if the steps would cause an outage that the operator has not accepted with --force."""
        outages = [*(line for step in steps for line in describe_outages(step)), *other_outages]
        if outages and not self.options.force:
            fix = "Give the model a second replica first (`pool add-gpu --model NAME`), or accept that with --force."
            raise PoolError("\n".join([*outages, fix]))

    def require_budget(self, steps: list[Step]) -> None:
        """Raises unless the KV tiers fit the host after the last step, and after every step before it."""
        for count in range(len(steps), 0, -1):
            if problems := self.state.budget_problems(changes_of(steps[:count])):
                meanwhile = ["That is only while the change is under way. Make it in parts, or with the pool down."]
                raise PoolError("\n".join(problems + meanwhile * (count < len(steps))))

    async def check(self, gpu: Gpu) -> None:
        """Runs preflight on a GPU, and lifts its quarantine if it passes."""
        await self.context.checks.admit(gpu, partial(self.say, gpu.id))
        self._checked.add(gpu.id)
        if self.state.desired.quarantine_cause(gpu.id):
            await self.stage(lambda desired: desired.without_quarantine(gpu.id))

    async def require_group(self, replica: DesiredReplica) -> None:
        """Raises unless a replica's GPUs pass the fabric's checks together. Any replica on them must be leaving."""
        if not self.context.checks.have_passed(replica.gpus):
            for occupant in [it for gpu in replica.gpus for it in self.state.occupants(gpu)]:
                await self.until_gone(occupant)
            await self.context.checks.require_group(replica.gpus, partial(self.say, replica.title))

    async def run(self, steps: list[Step]) -> None:
        """Carries out a rollout. All weights are downloaded before any replica is drained."""
        self.require_consent(steps)
        self.require_budget(steps)
        for spec in (step.new.spec for step in steps if step.new):
            await self.download(spec.weights, spec.model, spec.source)
        for step in steps:
            await self._run_step(step)
            if step.new and any(each.old for each in steps) and not self.options.force:
                self._require_adapters(step.new)

    async def download(self, weights: Weights | Adapter, name: str, source: str) -> None:
        downloader = self.context.downloader
        if not await downloader.fetch_with_progress(weights, partial(self.say, name)):
            raise PoolError(f"The download of {source} failed: {downloader.failure(weights)}")

    async def stage(self, change: Change, evicted: Iterable[DesiredReplica] = ()) -> None:
        """Changes the desired state. The `evicted` replicas leave even if their models have no other."""
        self._were_ready |= {replica.desired.id for replica in self.state.serving()}
        drain = Drain(self.options.drain_s, frozenset(replica.id for replica in evicted))
        await self._writer.stage(lambda desired: replace(change(desired), drain=drain))
        self._has_staged = True

    async def commit(self) -> None:
        earlier = self.state.earlier
        await self._writer.commit(partial(_settled, earlier[0] if earlier else self.state.desired))

    async def until_ready(self, desired: DesiredReplica) -> None:
        """Waits until a replica serves, and raises if its engine fails or its GPU drops out."""
        where = desired.location
        while not ((replica := self.state.live(desired)) and replica.is_ready and not replica.adapters.pending):
            if all(other.id != desired.id for other in self.state.desired.replicas):
                causes = filter(None, map(self.state.desired.quarantine_cause, desired.gpus))
                raise PoolError(f"{where} dropped out: {next(causes, 'it has left the host')}.")
            if replica and replica.is_failing:
                cause = replica.backoff.error_lines
                raise PoolError(f"{desired.model} failed to start on {where} (`pool logs {desired.log_name}`): {cause}")
            leaving = [it for gpu in desired.gpus for it in self.state.replicas_on(gpu) if it.is_leaving]
            self._say_state(leaving[0] if leaving else replica)
            await asyncio.sleep(POLL_S)
        await self.context.sync_router()
        self.say(desired.title, "ready")
        for warning in model_warnings(self.state, desired.model):
            self.say(f"Warning for {desired.model}", warning)

    async def until_gone(self, desired: DesiredReplica, unless_held: bool = False) -> None:
        while (replica := self.state.replicas.get(desired.id)) and not (unless_held and replica.is_held):
            self._say_state(replica)
            await asyncio.sleep(POLL_S)
        if replica:
            self.say(desired.location, f"keeps serving {desired.model}, since no other replica does")

    def rollback_limit_s(self) -> float:
        return TIDY_S + len(self.state.earlier) * (self.options.drain_s + RELOAD_S)

    async def roll_back(self) -> None:
        """Restores the earlier values one at a time, so the surge replicas keep each model up on the way back too."""
        if self.state.earlier:
            self.say("", "Undoing the steps so far.")
        while self.state.earlier:
            later = self.state.desired.replicas
            await self._writer.restore_earlier(self._rollback_drain)
            restored = self.state.desired.replicas
            for desired in (it for it in restored if it not in later and it.id in self._were_ready):
                await self._until_back(desired)
            for desired in (it for it in later if all(it.id != other.id for other in restored)):
                await self.until_gone(desired, unless_held=True)

    async def finish_rollback(self) -> str:
        """Restores the committed value at once if the rollback ran out of time, and returns how the pool was left."""
        ran_out = bool(self.state.earlier)
        while self.state.earlier:
            await self._writer.restore_earlier(self._rollback_drain)
        if not self._has_staged:
            return ""
        await until(lambda: self.state.is_reconciled, TIDY_S)
        await self._writer.amend(lambda desired: replace(desired, drain=Drain()))
        for tidy in (self._writer.flush, self.context.inventory.scan, self.context.sync_router):
            with contextlib.suppress(PoolError, OSError):  # The background loops repeat all three.
                async with asyncio.timeout(TIDY_S):
                    await tidy()
        if self._lost:
            return f"A replica of {', '.join(sorted(self._lost))} did not come back. `pool status` says why."
        if ran_out:
            return "The pool is still going back to how it was. `pool status` shows how far it is."
        is_same = self.state.desired.quarantined == self._quarantined
        return "The pool is as it was." if is_same else "The other GPUs are as they were."

    async def _run_step(self, step: Step) -> None:
        state, checks, (old, new, _) = self.state, self.context.checks, step
        for gpu in new.gpus if new else ():
            if gpu not in self._checked and state.desired.availability(gpu) in (Availability.NEW, Availability.REMOVED):
                await self.check(state.gpus[gpu])
        evicted = [replica for replica in old if not self._must_stay_up(replica, step)]
        if new and not checks.have_passed(new.gpus):  # The checks need idle GPUs.
            await self.stage(lambda desired: desired.replacing(old, None), evicted)
            await self.require_group(new)
        await self.stage(lambda desired: desired.replacing(old, new), evicted)
        if new:
            await self.until_ready(new)
            return
        for replica in old:
            await self.until_gone(replica)
        await self.context.sync_router()
        for gpu in dict.fromkeys(gpu for replica in old for gpu in replica.gpus if not state.occupants(gpu)):
            self.say(gpu, "free")

    def _require_adapters(self, new: DesiredReplica) -> None:
        """Stops a rollout whose new engine refuses an adapter that was served when the operation began."""
        replica = self.state.live(new)
        for name, cause in replica.adapters.failures.items() if replica else ():
            if name in self._served_adapters:
                raise PoolError(
                    f"The new engine of {new.model} on {new.location} could not load {catalog_name(name)}: {cause}"
                )

    def _must_stay_up(self, old: DesiredReplica, step: Step) -> bool:
        """Returns whether an old replica must serve on if the others of its model fail. Raises if they have already."""
        is_accepted = self.options.force or any(replica.model == old.model for replica in step.outages)
        if is_accepted or old.model not in self.needed or not self.state.serves(old):
            return False
        if {it.desired.id for it in self.state.serving() if it.model == old.model} <= {it.id for it in step.old}:
            raise PoolError(f"{old.location} has become the only ready replica of {old.model}. See `pool status`.")
        return True

    async def _until_back(self, desired: DesiredReplica) -> None:
        """Waits for a restored replica. Its model counts as lost if the wait fails, or is cut short."""
        if desired.model in self._lost:  # Its other replicas are unlikely to start, and the reconciler keeps trying.
            return
        self._lost.add(desired.model)
        try:
            async with asyncio.timeout(limit_s := self.options.drain_s + RELOAD_S):
                await self.until_ready(desired)
            self._lost.remove(desired.model)
        except TimeoutError:
            self.say("", f"{desired.model} was not ready on {desired.location} after {limit_s:g} s.")
        except PoolError as error:
            self.say("", str(error))

    def _say_state(self, replica: Replica | None) -> None:
        if replica and (text := describe_replica(replica)):
            self.say(replica.desired.title, text)


def _settled(before: DesiredState, desired: DesiredState) -> DesiredState:
    """Marks each GPU that has a replica as available, and notes the models that were left below min_gpus."""
    used = {gpu for replica in desired.replicas for gpu in replica.gpus}
    has_moved = before.gpu_counts() != desired.gpu_counts()
    no_preempt = desired.shortfalls() if has_moved else desired.no_preempt
    return replace(desired, admitted=desired.admitted | used, removed=desired.removed - used, no_preempt=no_preempt)
