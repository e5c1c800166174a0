"""The start of a pool: from the stored state, through preflight, to the first placement of models."""

import asyncio
from dataclasses import replace

from pool.control import resolver
from pool.control.operations.transaction import Context
from pool.domain.catalog import Catalog
from pool.domain.descriptions import describe_gpu
from pool.domain.desired import DesiredReplica, DesiredState, Placement, new_replica_id
from pool.domain.pool_state import PoolState
from pool.errors import PoolError
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import StubHost
from pool.node.preflight.checks import OnProgress
from pool.node.preflight.report import Level, Report
from pool.scheduling.placement import place
from pool.store.desired_state import StoredState


def initial_state(catalog: Catalog, stored: StoredState, host: Host) -> PoolState:
    """Returns the state before preflight, in which each stored replica is only a reservation. It blocks."""
    stub_gpus = stored.stub_gpus
    if isinstance(host, StubHost):  # The same `--stub N` is the same host, so it still has the GPUs that were added.
        stub_gpus = stub_gpus if stub_gpus and stub_gpus[0] == host.count else None
        host.count = stub_gpus[1] if stub_gpus else host.count
    gpus = {gpu.id: gpu for gpu in host.gpus()}
    reserved = tuple({placement.gpus: placement for placement in (*stored.replicas, *stored.reserved)}.values())
    desired = stored.restored(catalog, tuple(resolver.url_replicas(catalog)))
    return PoolState(replace(desired, reserved=reserved, stub_gpus=stub_gpus, admitted=frozenset(gpus)), gpus)


def previous_placement(desired: DesiredState) -> tuple[dict[str, str], list[str]]:
    """Returns the model that each GPU had before the start, and the models that may take no GPU from another."""
    models = desired.catalog.config.managed
    no_preempt = [name for name, model in models.items() if desired.no_preempt.get(name) == model.min_gpus]
    return {gpu: placement.model for placement in desired.reserved for gpu in placement.gpus}, no_preempt


async def place_models(context: Context, on_progress: OnProgress) -> Report | None:
    """Runs preflight, and places the models on the GPUs that pass. Raises if the pool cannot serve at all."""
    state = context.state
    if not state.config.managed:
        return None
    report = await context.checks.at_start(on_progress)
    _require_usable(state, report)
    gpus, (previous, no_preempt) = state.available_gpus(), previous_placement(state.desired)
    specs = await asyncio.to_thread(resolver.assign, state.desired.catalog, gpus, previous, no_preempt)
    await context.inventory.measure_budget()
    if problems := state.budget_problems(specs):
        raise PoolError("\n".join(problems))

    ids = {(it.model, it.gpus): it.id for it in state.desired.reserved}
    replicas = [
        DesiredReplica(spec, (gpu,), id=ids.get((spec.model, (gpu,))) or new_replica_id())
        for gpu, spec in specs.items()
    ]
    # An unservable model keeps a reservation, so that it gets its GPU once the operator has fixed the cause.
    claims = place(state.config.managed, [gpu.id for gpu in gpus], previous, no_preempt=no_preempt)
    reserved = [it for it in state.desired.reserved if not set(it.gpus) <= {gpu.id for gpu in gpus}] + [
        Placement(ids.get((model, (gpu,))) or new_replica_id(), model, (gpu,))
        for gpu, model in claims.items()
        if gpu not in specs or specs[gpu].model != model
    ]
    await context.writer.amend(lambda it: replace(it, replicas=(*it.replicas, *replicas), reserved=tuple(reserved)))
    return report


def _require_usable(state: PoolState, report: Report) -> None:
    if faults := [f"{finding}." for finding in report.fabric if finding.result is Level.FAILED]:
        raise PoolError("\n".join(["strict_fabric is set, and the fabric did not pass. See `pool check`.", *faults]))
    if not (state.available_gpus() or state.desired.replicas or state.desired.removed & state.gpus.keys()):
        causes = (f"{gpu.id}: {describe_gpu(state, gpu)[1]}." for gpu in state.gpus.values())
        raise PoolError("\n".join(["No GPU can be used.", *causes]))
