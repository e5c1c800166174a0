"""Reads a PCI device's attributes from sysfs. A missing or unreadable file gives an empty result, not an error."""

import re
from collections.abc import Iterator
from pathlib import Path

from pool.domain.gpu import Errors, Hop

DEVICES = "bus/pci/devices"

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_FIRST_EXTENDED_CAPABILITY, _CONFIG_BYTES = 0x100, 0x1000
_ACS, _ACS_REDIRECTS = 0x000D, 0b1100  # the capability's id; its request and completion redirect bits


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    return int(found) if (found := text(path)).isdecimal() else None


def counts(path: Path) -> dict[str, int]:
    """Parses a file of `name 12` or `name: 12` lines."""
    pairs = (line.split() for line in text(path).splitlines())
    return {pair[0].rstrip(":"): int(pair[1]) for pair in pairs if len(pair) == 2 and pair[1].isdecimal()}


def cpus_near(sysfs: Path, device: Path, numa_node: int | None) -> tuple[int, ...]:
    cpulist = text(device / "local_cpulist") or text(sysfs / f"devices/system/node/node{numa_node}/cpulist")
    ranges = [part.split("-") for part in cpulist.split(",") if re.fullmatch(r"\d+(-\d+)?", part)]
    return tuple(cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))


def devices(sysfs: Path, vendor: str, classes: tuple[str, ...]) -> Iterator[str]:
    for device in sorted((sysfs / DEVICES).glob("*.0")):
        if text(device / "vendor") == vendor and text(device / "class").startswith(classes):
            yield device.name


def path_to(device: Path) -> tuple[Hop, ...]:
    """Returns every hop from the root port to a GPU. An MI350P has its own bridges, which hide the slot's link."""
    return tuple(map(_hop, _devices_on_path(device)))


def pcie_errors(device: Path) -> Errors | None:
    """Sums the PCIe errors on the path to a GPU, because a bad slot shows errors at the GPU's first bridge."""
    found = [errors for errors in map(_aer, _devices_on_path(device)) if errors]
    return Errors(*map(sum, zip(*found, strict=True))) if found else None


def iommu(sysfs: Path, device: Path) -> str | None:
    if kind := text(device / "iommu_group/type"):
        return "passthrough" if kind == "identity" else "translating"
    return "off" if (sysfs / "kernel/iommu_groups").is_dir() and not (device / "iommu_group").exists() else None


def _devices_on_path(device: Path) -> list[Path]:
    device = device.resolve()
    return [each for each in [*reversed(device.parents), device] if _ADDRESS.fullmatch(each.name)]


def _hop(device: Path) -> Hop:
    def width(name: str) -> int | None:
        lanes = number(device / f"{name}_link_width")
        return lanes if lanes and lanes <= 32 else None  # a device with no link reads 0 or 255

    def speed(name: str) -> float | None:
        found = re.match(r"\d+(\.\d+)?", text(device / f"{name}_link_speed"))
        return float(found[0]) if found else None

    links = width("current"), width("max"), speed("current"), speed("max")
    return Hop(device.name, *links, _aer(device), _redirects(device))


def _aer(device: Path) -> Errors | None:
    found: dict[str, int] = {}
    for kind in ("correctable", "nonfatal", "fatal"):
        found |= counts(device / f"aer_dev_{kind}")
    if not found:
        return None
    return Errors(found.get("TOTAL_ERR_COR", 0), found.get("TOTAL_ERR_NONFATAL", 0) + found.get("TOTAL_ERR_FATAL", 0))


def _redirects(device: Path) -> bool | None:
    """Whether ACS redirects a device's peer traffic. Only root can read the PCI configuration space that says so."""
    try:
        config = (device / "config").read_bytes()
    except OSError:
        return None
    if len(config) < _CONFIG_BYTES:
        return None
    at, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while at and at not in seen:
        seen.add(at)
        header = int.from_bytes(config[at : at + 4], "little")
        if header & 0xFFFF == _ACS:
            return bool(int.from_bytes(config[at + 6 : at + 8], "little") & _ACS_REDIRECTS)
        at = header >> 20 & ~3
    return False
