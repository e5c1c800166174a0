"""The start of a pool: from the stored state, through preflight, to the first placement of models."""

import asyncio
from dataclasses import replace

from pool.control import resolver
from pool.control.gpu_checks import MAX_GROUP_TRIES, GroupError
from pool.control.operations.transaction import Context
from pool.domain.catalog import Catalog
from pool.domain.descriptions import describe_gpu
from pool.domain.desired import DesiredReplica, DesiredState, new_replica_id
from pool.domain.pool_state import PoolState
from pool.errors import PoolError
from pool.node.hardware.host import Host
from pool.node.preflight.checks import OnProgress
from pool.node.preflight.report import Level, Report
from pool.scheduling.layout import Layout
from pool.scheduling.placement import place
from pool.store.desired_state import StoredState


def initial_state(catalog: Catalog, stored: StoredState, host: Host) -> PoolState:
    """Returns the state before preflight, in which each stored replica is only a reservation. It blocks."""
    stub_gpus = stored.stub_gpus if host.plug_in_stubs(stored.stub_gpus) else None
    gpus = {gpu.id: gpu for gpu in host.gpus()}
    reserved = (*stored.reserved, *stored.replicas)  # A model that could not run last time has the older claim.
    desired = stored.restored(catalog, tuple(resolver.url_replicas(catalog)))
    return PoolState(replace(desired, reserved=reserved, stub_gpus=stub_gpus, admitted=frozenset(gpus)), gpus)


def left_short(desired: DesiredState) -> list[str]:
    """Returns the models that a command left below min_gpus, which may take no GPU from another model."""
    models = desired.catalog.config.managed
    return [name for name, model in models.items() if desired.no_preempt.get(name) == model.min_gpus]


async def place_models(context: Context, on_progress: OnProgress) -> Report | None:
    """Runs preflight, and places the models on the GPUs that pass. Raises if the pool cannot serve at all."""
    state = context.state
    if not state.config.managed:
        return None
    _require_usable(state, await context.checks.at_start(on_progress))
    replicas = await _assign(context, on_progress)
    await context.inventory.measure_budget()
    if problems := state.budget_problems({replica.id: replica.spec for replica in replicas}):
        raise PoolError("\n".join(problems))

    # An unservable model keeps a reservation, so that it gets its GPU once the operator has fixed the cause.
    desired, layout = state.desired, Layout(state.available_gpus(), state.fabric)
    claims = place(state.config.managed, layout, desired.reserved, left_short(desired))
    reserved = [it for it in desired.reserved if not set(it.gpus) <= {gpu.id for gpu in layout.gpus}] + [
        replace(it, id=it.id or new_replica_id()) for it in claims if it.model in desired.catalog.unservable
    ]
    await context.writer.amend(lambda it: replace(it, replicas=(*it.replicas, *replicas), reserved=tuple(reserved)))
    return context.checks.report


async def _assign(context: Context, on_progress: OnProgress) -> list[DesiredReplica]:
    """Places the models. If a group fails its checks, they are placed again around the fault that has been found."""
    state, catalog = context.state, context.state.desired.catalog
    for _ in range(MAX_GROUP_TRIES):
        layout, previous = Layout(state.available_gpus(), state.fabric), state.desired.reserved
        replicas = await asyncio.to_thread(resolver.assign, catalog, layout, previous, left_short(state.desired))
        passed, failures = [], {}
        for replica in replicas:
            try:
                await context.checks.require_group(replica.gpus, on_progress)
                passed.append(replica)
            except GroupError as error:
                failures[replica.model] = error.reason
        if not failures:
            break
    catalog.unservable.update({name: why for name, why in failures.items() if all(it.model != name for it in passed)})
    return passed


def _require_usable(state: PoolState, report: Report) -> None:
    if faults := [f"{finding}." for finding in report.fabric if finding.result is Level.FAILED]:
        raise PoolError("\n".join(["strict_fabric is set, and the fabric did not pass. See `pool check`.", *faults]))
    if not (state.available_gpus() or state.desired.replicas or state.desired.removed & state.gpus.keys()):
        causes = (f"{gpu.id}: {describe_gpu(state, gpu)[1]}." for gpu in state.gpus.values())
        raise PoolError("\n".join(["No GPU can be used.", *causes]))
