"""`pool add-gpu`: checks one more GPU, and gives it to the model that needs it most."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from pool.control.gpu_checks import MAX_GROUP_TRIES, GroupError
from pool.control.operations.attach import arrival, attach, describe_attach
from pool.control.operations.gpus import describe_service, model_named, spec_for
from pool.control.operations.messages import AddGpu, Result
from pool.control.operations.transaction import Transaction
from pool.control.resolver import CannotPlaceError
from pool.domain.descriptions import describe_gpu
from pool.domain.desired import Availability, DesiredReplica
from pool.domain.engine_spec import EngineSpec
from pool.domain.gpu import Gpu
from pool.domain.pool_state import PoolState
from pool.errors import PoolError, UsageError
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import MAX_GPUS, CpuHost, StubHost
from pool.scheduling.layout import Layout, Need
from pool.scheduling.placement import by_need, describe_gap

_ADD_ORDER = [Availability.NEW, Availability.AVAILABLE, Availability.REMOVED]


async def add_gpu(transaction: Transaction, request: AddGpu, refusals: Mapping[str, int]) -> Result:
    """`refusals` counts each model's recent 429s, which show where another GPU is needed most."""
    state = transaction.state
    if request.dry_run and not request.attach:
        raise UsageError("--dry-run shows what --attach would do. Add --attach, or leave out --dry-run.")
    name = model_named(state, request.model) if request.model is not None else None
    await transaction.context.inventory.scan()
    named = state.find_gpu(request.gpu) if request.gpu is not None and not request.attach else None
    idle = [gpu for gpu in Layout.of(state).free if gpu != named]
    names = [name] if name else by_need(state.config.managed, state.desired.gpu_counts(), refusals, bool(idle))
    if request.attach:
        taker = await _taker(transaction, names)
        if request.dry_run:
            return await describe_attach(transaction, request.gpu, taker)
        named = await _from_chassis(transaction, request.gpu)
    gpu = named or await _next_gpu(transaction, names, bool(name))
    is_occupied = bool(state.occupants(gpu.id))
    if is_occupied:
        names = _with_room_on(state, gpu, names)
    spec = await spec_for(state, name, gpu) if name else await _neediest(transaction, gpu, names)
    if not is_occupied:
        await _admit(transaction, gpu, spec.model)
    if not (replica := await _replica_with(transaction, gpu, spec)):
        return await _keep_for(transaction, gpu, spec)
    await transaction.run(transaction.planner().plan((), replica))
    if spec.share < 1 and not name:
        await _fill(transaction, gpu)
    return Result(describe_service(state, gpu.id), gpu.id, spec.model)


async def _taker(transaction: Transaction, names: list[str]) -> str:
    """Returns the model that would get one more GPU like the host's others. No GPU is attached for nothing."""
    gpus = transaction.state.gpus.values()
    if not (like := max(gpus, key=lambda gpu: gpu.memory_bytes or 0, default=None)):
        raise PoolError("The pool has no GPU yet. Attach the first one in LIQID's interface, and restart the pool.")
    return (await _neediest(transaction, replace(like, id="another GPU"), names)).model


async def _from_chassis(transaction: Transaction, wanted: str | None) -> Gpu:
    known = set(transaction.state.gpus)
    name = await attach(transaction, wanted)
    if isinstance(transaction.context.inventory.host, StubHost):
        return await _plug_in(transaction)
    gpu = await arrival(transaction, name, known)
    transaction.say("fabric", f"{name} is {gpu.id}")
    return gpu


async def _next_gpu(transaction: Transaction, names: list[str], is_named: bool) -> Gpu:
    """Chooses the GPU to add. The free GPUs that wait to become a group are left alone until the group is complete."""
    state, layout = transaction.state, Layout.of(transaction.state)
    free = sorted(filter(state.is_free, state.gpus.values()), key=lambda it: _ADD_ORDER.index(_standing(state, it)))
    name = next((name for name in names if is_named or name not in state.desired.catalog.unservable), None)
    if name and (need := Need.of(name, state.config.models[name])) != Need(name):
        unchecked = [gpu for gpu in free if _standing(state, gpu) is not Availability.AVAILABLE]
        if unchecked and _standing(state, unchecked[0]) is Availability.NEW:
            return unchecked[0]
        if found := next(layout.choices(need), None):
            return state.gpus[found.gpus[0]]
        if need.gpus > 1 and not (free := unchecked) and not isinstance(transaction.context.inventory.host, StubHost):
            transaction.say(
                "", f"{name} needs {describe_gap(layout, need)}. --model gives a free GPU to another model."
            )
    return free[0] if free else await _plug_in(transaction)


def _standing(state: PoolState, gpu: Gpu) -> Availability:
    return state.desired.availability(gpu.id)


def _with_room_on(state: PoolState, gpu: Gpu, names: list[str]) -> list[str]:
    """Returns the models that could join those on a GPU that is in use, and raises if none could."""
    layout = Layout.of(state)
    if fitting := [name for name in names if any(layout.choices(Need.of(name, state.config.models[name]), gpu.id))]:
        return fitting
    raise PoolError(f"{gpu.id} already serves {', '.join(state.models_on(gpu.id))}. To change that, use `pool move`.")


async def _neediest(transaction: Transaction, gpu: Gpu, names: list[str]) -> EngineSpec:
    for name in names:
        try:
            return await spec_for(transaction.state, name, gpu)
        except CannotPlaceError as refusal:
            transaction.say("", str(refusal))
    raise PoolError(
        f"No model can take {gpu.id}. Add a model to models.toml or raise a max_gpus, and run `pool apply`."
    )


async def _admit(transaction: Transaction, gpu: Gpu, model: str) -> None:
    transaction.say(gpu.id, f"checking it, for {model}")
    try:
        await transaction.check(gpu)
    except PoolError:
        if transaction.state.desired.quarantine_cause(gpu.id):
            await transaction.commit()  # A simulated GPU that failed stays plugged in, as a real GPU would.
        raise


async def _replica_with(transaction: Transaction, gpu: Gpu, spec: EngineSpec) -> DesiredReplica | None:
    """Returns a replica that has this GPU, or None if too few free GPUs pass the checks together with it."""
    for tries_left in reversed(range(MAX_GROUP_TRIES)):
        layout = Layout.of(transaction.state)
        layout = replace(layout, gpus=[gpu, *(each for each in layout.gpus if each.id != gpu.id)])
        if not (found := next(layout.choices(Need.of_spec(spec), including=gpu.id), None)):
            break
        replica = DesiredReplica(spec, found.gpus)
        try:
            await transaction.require_group(replica)
        except GroupError as error:
            if not (tries_left and transaction.state.fabric.has_fault(found.gpus)):
                raise
            transaction.say("", str(error))
        else:
            return replica
    return None


async def _keep_for(transaction: Transaction, gpu: Gpu, spec: EngineSpec) -> Result:
    """Makes the GPU available, so that it joins the group that a later GPU completes."""
    await transaction.stage(lambda it: replace(it, admitted=it.admitted | {gpu.id}, removed=it.removed - {gpu.id}))
    gap = describe_gap(Layout.of(transaction.state), Need.of_spec(spec))
    return Result(f"{gpu.id} waits for its group. {spec.model} needs {gap}.", gpu.id, spec.model)


async def _fill(transaction: Transaction, gpu: Gpu) -> None:
    """Starts the other waiting models that fit on a shared GPU."""
    state = transaction.state
    for name in state.desired.shortfalls():
        layout = Layout.of(state, state.desired.availability(gpu.id))  # The GPU becomes available only at the commit.
        if any(layout.choices(Need.of(name, state.config.models[name]), gpu.id)):
            try:
                spec = await spec_for(state, name, gpu)
            except CannotPlaceError as refusal:
                transaction.say("", str(refusal))
            else:
                await transaction.run(transaction.planner().plan((), DesiredReplica(spec, (gpu.id,))))


async def _plug_in(transaction: Transaction) -> Gpu:
    """Adds a simulated GPU to a stub host. On any other host it raises, because no GPU is free."""
    state, inventory, host = transaction.state, transaction.context.inventory, transaction.context.inventory.host
    if not isinstance(host, StubHost):
        raise PoolError(await _why_none_is_free(state, host))
    if host.count == MAX_GPUS:
        raise PoolError(f"A stub pool holds at most {MAX_GPUS} GPUs. Free one with `pool remove-gpu`.")
    counts = host.first_count, host.count + 1
    await transaction.stage(lambda desired: replace(desired, stub_gpus=counts))
    await inventory.scan()
    transaction.say((gpu := host.gpus()[-1]).id, "a new simulated GPU is plugged in")
    return gpu


async def _why_none_is_free(state: PoolState, host: Host) -> str:
    if isinstance(host, CpuHost):
        return "No slot is free. Start the pool with a larger --cpu, or use `pool move`."
    lines = ["No GPU is free. Attach one, and run this again once `pool gpus` lists it."]
    lines += ["`pool add-gpu --attach` takes one from the chassis."] * bool(state.config.fabric)
    lines += filter(None, [await asyncio.to_thread(host.describe_selection)])
    known = {gpu.pci_address for gpu in state.gpus.values()}
    if left := [address for address in await asyncio.to_thread(host.gpus_on_bus) if address not in known]:
        lines.append(f"The driver did not take the GPUs at {', '.join(left)}. `sudo dmesg` gives its reason.")
    idle = [(gpu.id, *describe_gpu(state, gpu)) for gpu in state.gpus.values() if not state.occupants(gpu.id)]
    return "\n".join(lines + [f"{gpu} is {word}: {detail}. Name it to test it again." for gpu, word, detail in idle])
