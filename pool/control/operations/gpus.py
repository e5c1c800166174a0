"""The operations behind `pool add-gpu`, `remove-gpu`, `move`, `restart` and `check`."""

import asyncio
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import msgspec

from pool.control.operations.messages import AddGpu, Move, RemoveGpu, Restart, Result
from pool.control.operations.transaction import Transaction
from pool.control.resolver import RefusedError, resolve
from pool.domain.descriptions import describe_gpu
from pool.domain.desired import Availability
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import MAX_GPUS, CpuHost, StubHost
from pool.node.preflight import storage
from pool.scheduling.placement import by_need, describe_shortfall

DETACHING = (
    "Detaching a GPU from the host can end the engines of all other GPUs, which then load again. "
    "Do that at a quiet time, or after `pool down`."
)
_ADD_ORDER = [Availability.NEW, Availability.AVAILABLE, Availability.REMOVED]


async def add_gpu(transaction: Transaction, request: AddGpu, refusals: Mapping[str, int]) -> Result:
    """`refusals` counts each model's recent 429s, which show where another GPU is needed most."""
    state = transaction.state
    name = _model_named(state, request.model) if request.model is not None else None
    await transaction.context.inventory.scan()
    gpu = state.find_gpu(request.gpu) if request.gpu is not None else _free_gpu(state) or await _plug_in(transaction)
    if model := state.model_on(gpu.id):
        raise PoolError(f"{gpu.id} already serves {model}. To change that, use `pool move`.")
    spec = await _spec_for(state, name, gpu) if name else await _neediest(transaction, gpu, refusals)
    transaction.say(gpu.id, f"checking it, for {spec.model}")
    try:
        await transaction.check(gpu)
    except PoolError:
        if state.desired.quarantine_cause(gpu.id):
            await transaction.commit()  # A simulated GPU that failed stays plugged in, as a real GPU would.
        raise
    await transaction.run(transaction.planner().assign(gpu.id, spec))
    return Result(f"{gpu.id} serves {spec.model}.", gpu.id, spec.model)


async def remove_gpu(transaction: Transaction, request: RemoveGpu) -> Result:
    gpu = transaction.state.find_gpu(request.gpu)
    await _reassign(transaction, gpu, None)
    await transaction.stage(lambda desired: replace(desired, removed=desired.removed | {gpu.id}))
    return Result(f"{gpu.id} is out of the pool until `pool add-gpu`.\n{DETACHING}", gpu.id)


async def move(transaction: Transaction, request: Move) -> Result:
    state = transaction.state
    gpu, name = state.find_gpu(request.gpu), _model_named(state, request.model)
    if (replica := state.desired.on_gpu(gpu.id)) is None:
        raise PoolError(f"{gpu.id} is {describe_gpu(state, gpu)[0]}. Use `pool add-gpu {gpu.id} --model NAME`.")
    if replica.model != name:
        await _reassign(transaction, gpu, await _spec_for(state, name, gpu))
    return Result(f"{gpu.id} serves {name}.", gpu.id, name)


async def restart(transaction: Transaction, request: Restart) -> Result:
    state = transaction.state
    name = _model_named(state, request.model) if request.model is not None else None
    gpus = [state.find_gpu(request.gpu).id] if request.gpu is not None else list(state.gpus)
    replicas = {gpu: it for gpu in gpus if (it := state.desired.on_gpu(gpu)) and name in (None, it.model)}
    if not replicas:
        raise PoolError(f"{request.gpu or name or 'The pool'} has no engine to restart. `pool add-gpu` starts one.")
    planner, now = transaction.planner(), transaction.context.clock()
    plans = [planner.plan(gpu, replace(replicas[gpu], restarted_at=now)) for gpu in sorted(replicas, key=state.serves)]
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


async def _reassign(transaction: Transaction, gpu: Gpu, spec: EngineSpec | None) -> None:
    state, donor = transaction.state, transaction.state.model_on(gpu.id)
    await transaction.run(transaction.planner().assign(gpu.id, spec))
    if donor and (min_gpus := state.desired.shortfalls().get(donor)):
        transaction.say("", describe_shortfall(donor, state.desired.gpu_counts()[donor], min_gpus))


def _model_named(state: PoolState, wanted: str) -> str:
    names = state.config.owners
    if wanted not in names:
        raise UsageError(
            f"The pool has no model {wanted[:200]!r}.{did_you_mean(wanted[:200], names)} "
            "`pool status` lists the models; one that is new in models.toml needs `pool apply`."
        )
    if state.config.models[names[wanted]].urls:
        raise UsageError(f"{names[wanted]} runs at its urls, and takes no GPU. Name another model.")
    return names[wanted]


def _free_gpu(state: PoolState) -> Gpu | None:
    free = filter(state.is_free, state.gpus.values())
    return min(free, key=lambda gpu: _ADD_ORDER.index(state.desired.availability(gpu.id)), default=None)


async def _plug_in(transaction: Transaction) -> Gpu:
    """Adds a simulated GPU to a stub host. On any other host it raises, because no GPU is free."""
    state, inventory, host = transaction.state, transaction.context.inventory, transaction.context.inventory.host
    if not isinstance(host, StubHost):
        raise PoolError(await _why_none_is_free(state, host))
    if host.count == MAX_GPUS:
        raise PoolError(f"A stub pool holds at most {MAX_GPUS} GPUs. Free one with `pool remove-gpu`.")
    counts = (state.desired.stub_gpus or (host.count,))[0], host.count + 1
    await transaction.stage(lambda desired: replace(desired, stub_gpus=counts))
    await inventory.scan()
    transaction.say((gpu := host.gpus()[-1]).id, "a new simulated GPU is plugged in")
    return gpu


async def _why_none_is_free(state: PoolState, host: Host) -> str:
    if isinstance(host, CpuHost):
        return "No slot is free. Start the pool with a larger --cpu, or use `pool move`."
    lines = ["No GPU is free. Attach one, and run this again once `pool gpus` lists it."]
    known = {gpu.pci_address for gpu in state.gpus.values()}
    if left := [address for address in await asyncio.to_thread(host.gpus_on_bus) if address not in known]:
        lines.append(f"The driver did not take the GPUs at {', '.join(left)}. `sudo dmesg` gives its reason.")
    idle = [(gpu.id, *describe_gpu(state, gpu)) for gpu in state.gpus.values() if not state.model_on(gpu.id)]
    return "\n".join(lines + [f"{gpu} is {word}: {detail}. Name it to test it again." for gpu, word, detail in idle])


async def _spec_for(state: PoolState, name: str, gpu: Gpu) -> EngineSpec:
    if state.desired.gpu_counts()[name] >= (state.config.models[name].max_gpus or math.inf):
        raise RefusedError(name, "it has all the GPUs that max_gpus allows; raise that, and run `pool apply`")
    spec = await asyncio.to_thread(resolve, state.desired.catalog, name, gpu)
    if problems := state.budget_problems({gpu.id: spec}):
        raise RefusedError(name, " ".join(["the host has no room for its KV tiers.", *problems]).removesuffix("."))
    return spec


async def _neediest(transaction: Transaction, gpu: Gpu, refusals: Mapping[str, int]) -> EngineSpec:
    state = transaction.state
    for name in by_need(state.config.managed, state.desired.gpu_counts(), refusals):
        try:
            return await _spec_for(state, name, gpu)
        except RefusedError as refusal:
            transaction.say("", str(refusal))
    raise PoolError(
        f"No model can take {gpu.id}. Add a model to models.toml or raise a max_gpus, and run `pool apply`."
    )
