"""A card, and the facts that can be read of it without running anything on it. None means unknown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

MI350P_MEMORY_BYTES = 144 << 30

Variables = dict[str, str | None]  # for an environment; None removes one


@dataclass(frozen=True)
class Gpu:
    id: str  # GPU-<hex>, from the hardware: an index would shift when a card is added
    name: str
    pci_address: str | None = None
    memory_bytes: int | None = None
    numa_node: int | None = None
    problems: tuple[str, ...] = ()  # each with its cure
    cpus: tuple[int, ...] = ()  # those of its NUMA node
    env: Variables = field(default_factory=dict)  # confines an engine to it
    device: Path | None = None  # its sysfs folder, which every pool on the host locks
    tuning: Mapping[str, str] = field(default_factory=dict)  # its maker's advice; the operator's environment wins

    @property
    def usable(self) -> bool:
        return not self.problems


class Errors(NamedTuple):
    """Counted since the driver was loaded."""

    corrected: int
    uncorrected: int


@dataclass(frozen=True)
class Hop:
    """A PCIe device on the way to a card, or the card itself."""

    address: str
    width: int | None = None
    max_width: int | None = None
    gt_per_s: float | None = None
    max_gt_per_s: float | None = None
    aer: Errors | None = None
    redirects: bool | None = None  # ACS sends peers' traffic through the CPU


@dataclass(frozen=True)
class Vitals:
    path: tuple[Hop, ...] = ()  # from the root port to the card
    ecc: Errors | None = None
    used_bytes: int | None = None
    iommu: str | None = None  # "off", "passthrough" or "translating"


class Sensors(msgspec.Struct, frozen=True):
    """A card at one moment. A sensor that is missing reads None, never zero."""

    memory_used_bytes: int | None = None
    load: float | None = None  # 0 to 1
    temperature_c: float | None = None  # junction, else edge, else memory
    power_w: float | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    pcie_corrected: int | None = None  # of every hop from the root port
    pcie_uncorrected: int | None = None

    def with_errors(self, ecc: Errors | None, pcie: Errors | None) -> "Sensors":
        counts: dict[str, int] = {}
        if ecc:
            counts |= {"ecc_corrected": ecc.corrected, "ecc_uncorrected": ecc.uncorrected}
        if pcie:
            counts |= {"pcie_corrected": pcie.corrected, "pcie_uncorrected": pcie.uncorrected}
        return msgspec.structs.replace(self, **counts)


def is_called(wanted: str, gpu_id: str, index: int, pci_address: str | None) -> bool:
    """Whether an operator's word for a card means this one."""
    names = [gpu_id, gpu_id.removeprefix("GPU-"), str(index)]
    if pci_address:
        names += [pci_address, pci_address.removeprefix("0000:"), f"0000{pci_address}"]  # as lspci and nvidia-smi
    return wanted.strip().lower() in (name.lower() for name in names)
