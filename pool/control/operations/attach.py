"""The first part of `pool add-gpu --attach`: takes a GPU from the LIQID chassis, and waits for the host to see it."""

import asyncio
import contextlib

from pool.config.schema import FabricTable
from pool.control.operations.messages import Result
from pool.control.operations.transaction import Transaction
from pool.domain.gpu import Gpu
from pool.errors import PoolError, UsageError
from pool.node.hardware.liqid.chassis import Chassis
from pool.node.hardware.liqid.client import Client, FabricError, connect
from pool.node.hardware.simulated import CpuHost

SCAN_S, RESCAN_AFTER_S = 1.0, 10.0
READ_AGAIN_S = 10.0


async def describe_attach(transaction: Transaction, wanted: str | None, model: str) -> Result:
    settings, vendor = _settings(transaction), transaction.context.inventory.host.vendor
    async with connect(settings) as client:
        chassis = await Chassis.read(client, settings.machine)
    edits = chassis.edits_for(chassis.choose(wanted, vendor))
    lines = [*(f"{edit.what} ({', '.join(edit.calls[:3])})" for edit in edits), f"checking it, and loading {model}"]
    for line in lines:
        transaction.say("", f"The pool would be {line}.")
    return Result("Nothing was changed: this was a dry run.", model=model, changed=False, differences=lines)


async def attach(transaction: Transaction, wanted: str | None) -> str:
    """Connects a free GPU of the chassis to this host, and returns the chassis's name for it."""
    settings, context = _settings(transaction), transaction.context
    await context.fabric_editor.cancel_leftover()
    async with connect(settings) as client:
        chassis = await Chassis.read(client, settings.machine)
        gpu = chassis.choose(wanted, context.inventory.host.vendor)
        # A commit that is called off, or whose answer is lost, may still take effect.
        transaction.irreversible_note = f"Before you try again, see in `pool gpus` whether {gpu.name} is still free."
        stays = f"{gpu.name} stays attached to this host, where `pool add-gpu` without --attach can take it."
        try:
            for edit in chassis.edits_for(gpu):
                transaction.say("fabric", edit.what)
                await context.fabric_editor.make(client, settings, edit)
        except FabricError:
            if (after := await _read_again(client, settings)) and gpu.name in after.attached:
                transaction.irreversible_note = stays
            raise
        transaction.irreversible_note, after = stays, await _read_again(client, settings)
    if after and chassis.has_p2p and not after.has_p2p:
        transaction.say("", "Warning: the machine's P2P setting is off now. Turn it on in LIQID's interface.")
    return gpu.name


async def _read_again(client: Client, settings: FabricTable) -> Chassis | None:
    with contextlib.suppress(FabricError, TimeoutError):
        async with asyncio.timeout(READ_AGAIN_S):
            return await Chassis.read(client, settings.machine)
    return None


async def arrival(transaction: Transaction, name: str, known: set[str]) -> Gpu:
    """Waits for a GPU that is not among the `known` ones. The fabric does not tell at which address it will be."""
    inventory, clock, wait_s = transaction.context.inventory, transaction.context.clock, _settings(transaction).wait_s
    started_at, has_rescanned = clock(), False
    transaction.say("fabric", f"waiting for the host to see {name}")
    while True:
        await inventory.scan()
        new, waited_s = [gpu for gpu in transaction.state.gpus.values() if gpu.id not in known], clock() - started_at
        # A GPU looks unusable while the driver is still setting it up.
        if found := [gpu for gpu in new if gpu.usable or waited_s >= wait_s]:
            return found[0]
        if waited_s >= wait_s and has_rescanned:
            raise PoolError(await _why_unseen(transaction, name, wait_s))
        if waited_s >= min(RESCAN_AFTER_S, wait_s / 2) and not has_rescanned:
            has_rescanned = True
            await asyncio.to_thread(inventory.host.rescan_bus)
        await asyncio.sleep(SCAN_S)


async def _why_unseen(transaction: Transaction, name: str, wait_s: float) -> str:
    known = {gpu.pci_address for gpu in transaction.state.gpus.values()}
    on_bus = await asyncio.to_thread(transaction.context.inventory.host.gpus_on_bus)
    if left := [address for address in on_bus if address not in known]:
        cure = f"The driver did not take the GPUs at {', '.join(left)}. `sudo dmesg` gives its reason."
    else:
        cure = (
            "Run `echo 1 | sudo tee /sys/bus/pci/rescan`, or else reboot, and check that fabric.machine is this host."
        )
    return f"The host has not seen {name} after {wait_s:g} s. {cure} Another --attach would take another GPU."


def _settings(transaction: Transaction) -> FabricTable:
    host = transaction.context.inventory.host
    if not (settings := transaction.state.config.fabric):
        raise UsageError(
            "--attach needs a [fabric] table in models.toml, with address, machine and credentials_env. "
            "Add it, and run `pool apply`."
        )
    if isinstance(host, CpuHost):
        raise UsageError("A pool of CPU slots cannot use a GPU. Leave out --attach.")
    if host.selection:
        raise PoolError(f"{host.selection.settings} would hide a new GPU from the pool. Start the pool without that.")
    return settings
