"""Reads power, temperatures and fans. Redfish repeats them in several schemas, so each comes from the first that has
it: the older schema (one document), then the newer schema, then individual sensors (one request each)."""

import re
from collections import Counter
from typing import NamedTuple

import msgspec

from pool.domain.machine import Machine
from pool.node.hardware.redfish.client import BmcError, Client
from pool.node.hardware.redfish.document import Document
from pool.node.hardware.redfish.inventory import MAX_MEMBERS, Inventory

_CELSIUS = (-50, 200)
_RPM = (0, 100_000)
_WATTS = (1, 1e6)  # a running host always draws power, so 0 means no reading
_INLET = re.compile("inlet|intake|ambient", re.IGNORECASE)
_WHOLE_HOST = re.compile(r"(power_)?((pwr|power)[ _]?(sys|system|total)|(sys|system|total)[ _]?(pwr|power))", re.I)


class _Reading(NamedTuple):
    sensor: Document
    value: float | None

    @property
    def name(self) -> str:
        keys = ("Name", "DeviceName", "FanName", "Id", "PhysicalContext")
        return next((name for key in keys if (name := self.sensor[key].text)), "unnamed")


async def take_readings(client: Client, inventory: Inventory) -> Machine:
    if not (chassis := await client.follow(inventory.chassis)):
        raise BmcError(client.problem or "The BMC shows no chassis with sensors. Check that bmc.user may read them.")
    thermal = await client.follow(chassis["Thermal"])
    temperatures = [_Reading(it, it.number("ReadingCelsius", *_CELSIUS)) for it in thermal["Temperatures"].items]
    fans = [_Reading(it, _rpm(it)) for it in thermal["Fans"].items]
    if not (temperatures and fans):
        subsystem = await client.follow(chassis["ThermalSubsystem"])
        temperatures = temperatures or _temperatures(await client.follow(subsystem["ThermalMetrics"]))
        fans = fans or [_Reading(it, _rpm(it)) for it in await client.members(subsystem["Fans"], MAX_MEMBERS)]

    sensors = [] if temperatures else [await client.follow(each) for each in inventory.sensors]
    thermometers = [it for it in sensors if _has_type(it, "Temperature", "Cel")]
    temperatures += [_Reading(it, it.number("Reading", *_CELSIUS)) for it in thermometers]
    fans = fans or [_Reading(it, _rpm(it)) for it in sensors if it["SpeedRPM"] or _has_type(it, "Rotational", "RPM")]
    return msgspec.structs.replace(
        inventory.machine,
        power_w=await _power_w(client, chassis, inventory.sensors),
        inlet_c=_inlet_c(temperatures),
        temperatures=_by_name(temperatures),
        fans_rpm=_by_name(fans),
    )


async def _power_w(client: Client, chassis: Document, sensors: list[Document]) -> float | None:
    power = await client.follow(chassis["Power"])
    for control in power["PowerControl"].items[:1]:  # later entries are included in the first
        if watts := control.number("PowerConsumedWatts", *_WATTS):
            return watts
    if watts := (await client.follow(chassis["EnvironmentMetrics"]))["PowerWatts"].number("Reading", *_WATTS):
        return watts
    for sensor in sensors:  # only the name distinguishes the whole host's sensor from a component's
        named = _WHOLE_HOST.fullmatch((sensor.link or "").rstrip("/").rpartition("/")[2])
        if named and (watts := (await client.follow(sensor)).number("Reading", *_WATTS)):
            return watts
    inputs = [it.number("PowerInputWatts", 0, 1e6) for it in power["PowerSupplies"].items if it.present]
    inputs = inputs or await _supply_inputs(client, await client.follow(chassis["PowerSubsystem"]))
    return None if None in inputs else sum(filter(None, inputs)) or None  # a partial sum would mislead


async def _supply_inputs(client: Client, subsystem: Document) -> list[float | None]:
    supplies = await client.members(subsystem["PowerSupplies"], MAX_MEMBERS)
    metrics = [await client.follow(each["Metrics"]) for each in supplies if each.present]
    return [each["InputPowerWatts"].number("Reading", 0, 1e6) for each in metrics]


def _temperatures(metrics: Document) -> list[_Reading]:
    summary = metrics["TemperatureSummaryCelsius"]
    places = [place for place in ("Intake", "Ambient", "Internal", "Exhaust") if summary[place]]
    listed = [_Reading(it, it.number("Reading", *_CELSIUS)) for it in metrics["TemperatureReadingsCelsius"].items]
    return listed or [_Reading(Document({"Name": it}), summary[it].number("Reading", *_CELSIUS)) for it in places]


def _has_type(sensor: Document, kind: str, units: str) -> bool:
    """Whether a sensor has this type or these units. AMI omits the units, and DMTF's example omits the type."""
    return sensor["ReadingType"].text == kind or sensor["ReadingUnits"].text == units


def _rpm(fan: Document) -> float | None:
    if _has_type(fan, "Rotational", "RPM"):
        return fan.number("Reading", *_RPM)
    return (fan["SpeedPercent"] or fan).number("SpeedRPM", *_RPM) if fan.present else None


def _inlet_c(temperatures: list[_Reading]) -> float | None:
    """Returns the lowest inlet temperature, because boards inside the host have their own, warmer inlets."""
    marked = [it for it in temperatures if it.sensor["PhysicalContext"].text == "Intake"]
    if not 0 < len(marked) < len(temperatures):  # AMI marks every sensor as an intake
        marked = [it for it in temperatures if _INLET.search(it.name)]
    return min((it.value for it in marked if it.value is not None), default=None)


def _by_name(readings: list[_Reading]) -> dict[str, float | None]:
    found, seen = {}, Counter[str]()
    for reading in readings:
        name = reading.name
        seen[name] += 1
        found[name if seen[name] == 1 else f"{name} ({seen[name]})"] = reading.value
    return found
