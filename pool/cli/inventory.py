"""`pool gpus`: lists the host's GPUs, and the free GPUs of the fabric's chassis."""

import asyncio
from itertools import starmap
from typing import Any

from pool.cli.output import say, say_json, say_table
from pool.config import models_file
from pool.config.locations import Locations
from pool.config.schema import FabricTable
from pool.domain.gpu import Gpu
from pool.errors import PoolError
from pool.node.hardware.detection import detect, no_gpu_advice
from pool.node.hardware.liqid.chassis import Chassis
from pool.node.hardware.liqid.client import connect

CHASSIS_TIMEOUT_S = 15.0

_JSON_FIELDS = ("id", "name", "pci_address", "memory_bytes", "numa_node", "usable", "problems")


def problem_lines(gpus: list[Gpu]) -> list[str]:
    return [f"{gpu.id} is unusable: {problem}." for gpu in gpus for problem in gpu.problems]


def show_gpus(locations: Locations, as_json: bool) -> None:
    gpus = (host := detect(locations.sysfs)).gpus()
    if as_json:
        rows = [{"index": index} | {key: getattr(gpu, key) for key in _JSON_FIELDS} for index, gpu in enumerate(gpus)]
        return say_json({"gpus": rows, "chassis_gpus": _in_chassis(locations, host.vendor)})
    if not gpus:
        say(no_gpu_advice(locations.sysfs))
    else:
        say_table(("#", "GPU", "TYPE", "PCI ADDRESS", "MEMORY", "NUMA", "USABLE"), starmap(_row, enumerate(gpus)))
        if notes := list(filter(None, [*problem_lines(gpus), host.describe_selection()])):
            say("\n".join(["", *notes]))
    if free := _in_chassis(locations, host.vendor):
        say("\nFree in the chassis, for `pool add-gpu --attach`:")
        cells = [(it["name"], it["pci_id"], it["state"], it["problem"] or "") for it in free]
        say_table(("NAME", "PCI ID", "STATE", ""), cells)
    elif free is not None:
        say("\nThe chassis has no free GPU.")


def _in_chassis(locations: Locations, vendor: str) -> list[dict[str, Any]] | None:
    """Returns None if no fabric is set up, or if it cannot be read. The host's own GPUs are listed all the same."""
    try:
        if not (settings := models_file.load(models_file.locate(locations)).fabric):
            return None
        free = asyncio.run(_read(settings)).free
    except (PoolError, TimeoutError) as error:
        say(f"Warning: no chassis is listed. {str(error) or 'The fabric did not answer in time.'}", aside=True)
        return None
    return [
        {"name": gpu.name, "pci_id": gpu.pci_id, "state": gpu.state, "problem": gpu.obstacle(vendor) or None}
        for gpu in free
    ]


async def _read(settings: FabricTable) -> Chassis:
    async with asyncio.timeout(CHASSIS_TIMEOUT_S), connect(settings) as client:
        return await Chassis.read(client, settings.machine)


def _row(index: int, gpu: Gpu) -> tuple[object, ...]:
    memory = "unknown" if gpu.memory_bytes is None else f"{gpu.memory_bytes / 2**30:.0f} GiB"
    return index, gpu.id, gpu.name, gpu.pci_address, memory, gpu.numa_node, "yes" if gpu.usable else "no"
