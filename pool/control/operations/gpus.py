"""The operations behind `pool remove-gpu`, `move`, `restart` and `check`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec

from pool.control.operations.messages import Move, RemoveGpu, Restart, Result
from pool.control.operations.transaction import Transaction
from pool.control.resolver import CannotPlaceError, resolve_in
from pool.domain.descriptions import describe_gpu
from pool.domain.desired import Availability, DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.preflight import storage
from pool.scheduling.layout import Layout, Need
from pool.scheduling.moves import donors_with, surplus_replicas
from pool.scheduling.placement import describe_gap, describe_shortfall
from pool.scheduling.rollout import Step

DETACHING = (
    "Detaching a GPU from the host can end the engines of all other GPUs, which then load again. "
    "Do that at a quiet time, or after `pool down`."
)


async def remove_gpu(transaction: Transaction, request: RemoveGpu) -> Result:
    gpu = transaction.state.find_gpu(request.gpu)
    steps = transaction.planner().plan(transaction.state.occupants(gpu.id), avoided=gpu.id)
    await transaction.run(steps)
    await transaction.stage(lambda desired: replace(desired.cleared(gpu.id), removed=desired.removed | {gpu.id}))
    await _after_losses(transaction, steps)
    return Result(f"{gpu.id} is out of the pool until `pool add-gpu`.\n{DETACHING}", gpu.id)


async def move(transaction: Transaction, request: Move) -> Result:
    """Gives a GPU to another model. A group also takes free GPUs, and then more GPUs from the same model.

    If those are too few for a model below its min_gpus, it also takes what other models can spare.
    """
    state = transaction.state
    gpu, name = state.find_gpu(request.gpu), model_named(state, request.model)
    if not (occupants := state.desired.on_gpu(gpu.id)):
        raise PoolError(f"{gpu.id} is {describe_gpu(state, gpu)[0]}. Use `pool add-gpu {gpu.id} --model NAME`.")
    if all(replica.model != name for replica in occupants):
        spec, donors = await spec_for(state, name, gpu, replaced=occupants), donors_with(state, gpu.id)
        layout, need = Layout.of(state), Need.of_spec(spec)
        found = layout.claim(need, [donor.placement for donor in donors], including=gpu.id)
        if not found and name in state.desired.shortfalls():
            giving = {donor.model for donor in donors}
            donors += [it for model, spare in surplus_replicas(state).items() if model not in giving for it in spare]
            found = layout.claim(need, [donor.placement for donor in donors], including=gpu.id)
        if not found:
            gap = describe_gap(layout.without([donor.placement for donor in donors]), need)
            raise CannotPlaceError(name, f"it needs {gap}; `pool add-gpu --model {name}` adds one")
        steps = transaction.planner().start(DesiredReplica(spec, found.gpus), first=donors)
        await transaction.run(steps)
        await _after_losses(transaction, steps)
    return Result(describe_service(state, gpu.id), gpu.id, name)


async def restart(transaction: Transaction, request: Restart) -> Result:
    state = transaction.state
    name = model_named(state, request.model) if request.model is not None else None
    gpus = [state.find_gpu(request.gpu).id] if request.gpu is not None else list(state.gpus)
    replicas = {it.id: it for gpu in gpus for it in state.desired.on_gpu(gpu) if name in (None, it.model)}.values()
    if not replicas:
        raise PoolError(f"{request.gpu or name or 'The pool'} has no engine to restart. `pool add-gpu` starts one.")
    planner, now = transaction.planner(), transaction.context.clock()
    plans = [planner.plan([it], replace(it, restarted_at=now)) for it in sorted(replicas, key=state.serves)]
    transaction.require_consent(step for plan in plans for step in plan)
    for plan in plans:
        await transaction.run(plan)
        await transaction.commit()  # A later failure cannot undo this restart.
    return Result(f"Restarted {len(plans)} engine{'s' * (len(plans) > 1)}.", request.gpu and gpus[0], name)


async def check(transaction: Transaction) -> Result:
    context, catalog = transaction.context, transaction.state.desired.catalog
    await context.inventory.scan()
    report = await context.checks.recheck(partial(transaction.say, "preflight"))
    disks = await asyncio.to_thread(storage.examine, catalog.config, catalog.path.parent)
    transaction.operation.report = msgspec.structs.replace(report, storage=disks)
    return Result("The checks passed." if report.ok else "A check failed.", changed=False)


def describe_service(state: PoolState, gpu: str) -> str:
    others = ", ".join(each for replica in state.desired.on_gpu(gpu) for each in replica.gpus if each != gpu)
    return f"{gpu} serves {' and '.join(state.models_on(gpu))}{f', together with {others}' * bool(others)}."


def model_named(state: PoolState, wanted: str) -> str:
    names = state.config.owners
    if wanted not in names:
        raise UsageError(
            f"The pool has no model {wanted[:200]!r}.{did_you_mean(wanted[:200], names)} "
            "`pool status` lists the models; one that is new in models.toml needs `pool apply`."
        )
    if state.config.models[names[wanted]].urls:
        raise UsageError(f"{names[wanted]} runs at its urls, and takes no GPU. Name another model.")
    if base := state.config.models[names[wanted]].base:
        raise UsageError(f"{names[wanted]} is an adapter, and runs on the replicas of {base}. Name {base} instead.")
    return names[wanted]


async def spec_for(state: PoolState, name: str, gpu: Gpu, replaced: Sequence[DesiredReplica] = ()) -> EngineSpec:
    """Returns the spec for one more replica of a model, or raises CannotPlaceError if it can have none."""
    if not state.config.models[name].can_grow(state.desired.gpu_counts()[name]):
        raise CannotPlaceError(name, "it has all the GPUs that max_gpus allows; raise that, and run `pool apply`")
    spec = await resolve_in(state, name, gpu)
    if problems := state.budget_problems_for(name, [replica.id for replica in replaced]):
        raise CannotPlaceError(name, " ".join(["the host has no room for its KV tiers.", *problems]).removesuffix("."))
    return spec


async def _after_losses(transaction: Transaction, steps: list[Step]) -> None:
    """Loads each model that the steps took down again, if the GPUs that it freed now make room. Says what was lost."""
    state, old = transaction.state, [replica for step in steps for replica in step.old]
    for replica in (it for it in old if len(it.gpus) > 1):
        transaction.say("", f"{replica.model} has given up its whole replica on {replica.location}.")
    for spec in (replica.spec for step in steps for replica in step.outages):
        found = Layout.of(state, Availability.NEW).place_for(spec)
        if found and not state.budget_problems_for(spec.model):
            await transaction.run(transaction.planner().plan((), DesiredReplica(spec, found.gpus)))
    for name in sorted({replica.model for replica in old} & state.desired.shortfalls().keys()):
        transaction.say("", describe_shortfall(name, state.config.models[name], state.desired.gpu_counts()[name]))
