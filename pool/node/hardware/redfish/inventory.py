"""Reads the host's parts and finds its sensors. Ids vary by vendor, so everything is found by following links."""

from typing import NamedTuple

from pool.domain.machine import Machine
from pool.node.hardware.redfish.client import BmcError, Client
from pool.node.hardware.redfish.document import Document

MAX_MEMBERS = 64

_SOURCES = ("Power", "Thermal", "EnvironmentMetrics", "ThermalSubsystem", "PowerSubsystem", "Sensors")


class Inventory(NamedTuple):
    machine: Machine  # without sensor readings
    chassis: Document  # a link to the host's own chassis; adding nested chassis would count power twice
    sensors: list[Document]  # links to the sensors
    problem: str  # why the inventory is incomplete; empty if it is complete


async def take_inventory(client: Client) -> Inventory:
    root = await client.get("/redfish/v1/")
    systems = await client.members(root["Systems"], MAX_MEMBERS)
    system = next((each for each in systems if each["BiosVersion"]), systems[0] if systems else Document())
    reference, chassis = await _first(client, system["Links"]["Chassis"], root["Chassis"], _SOURCES)
    if not (system or chassis):
        raise BmcError(client.problem or "The BMC lists no system or chassis. Check bmc.url, and that Redfish is on.")
    _, manager = await _first(client, system["Links"]["ManagedBy"], root["Managers"], ("FirmwareVersion",))
    machine = Machine(
        manufacturer=system["Manufacturer"].text or chassis["Manufacturer"].text,
        model=system["Model"].text or chassis["Model"].text,
        serial=system["SerialNumber"].text or chassis["SerialNumber"].text,
        bios=system["BiosVersion"].text,
        bmc_firmware=manager["FirmwareVersion"].text,
        processors=await _processors(client, system),
        memory_gib=await _memory_gib(client, system),
    )
    sensors = await client.references(chassis["Sensors"])
    return Inventory(machine, reference, sensors, client.problem)


async def _first(client: Client, own: Document, every: Document, keys: tuple[str, ...]) -> tuple[Document, Document]:
    """Finds the first member with any of `keys`, among the system's own links or else in the whole collection."""
    for reference in (own.items or await client.references(every))[:MAX_MEMBERS]:
        member = await client.follow(reference)
        if any(member[key] for key in keys):
            return reference, member
    return Document(), Document()


async def _processors(client: Client, system: Document) -> list[str]:
    members = await client.members(system["Processors"], MAX_MEMBERS)
    cpus = [each for each in members if each.present and each["ProcessorType"].text in ("CPU", None)]
    summary = system["ProcessorSummary"]
    models = [each["Model"].text for each in cpus] or [None] * int(summary.number("Count", 1, MAX_MEMBERS) or 0)
    return [model or summary["Model"].text or "unknown" for model in models]


async def _memory_gib(client: Client, system: Document) -> float | None:
    if total := system["MemorySummary"].number("TotalSystemMemoryGiB", 1, 1e6):
        return total
    modules = await client.members(system["Memory"], MAX_MEMBERS)
    return sum(each.number("CapacityMiB", 1, 1e9) or 0 for each in modules) / 1024 or None
