"""A GPU, and the facts that can be read without running anything on it. None always means unknown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec

from pool.sizing import gpu_types

MI350P_MEMORY_BYTES = gpu_types.DEFAULT.memory_bytes

Variables = dict[str, str | None]  # Environment variables. None unsets a variable.

# How RCCL and NCCL are set up on one host with a PCIe fabric, both for preflight and for a group's engine.
COLLECTIVE_SETTINGS = {
    "HSA_FORCE_FINE_GRAIN_PCIE": "1",  # RCCL needs it for peers on PCIe.
    "NCCL_RAS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}


@dataclass(frozen=True)
class Gpu:
    id: str  # GPU-<hex>, read from the hardware, because an index shifts when a GPU is added.
    name: str
    pci_address: str | None = None
    memory_bytes: int | None = None
    numa_node: int | None = None
    problems: tuple[str, ...] = ()  # Why the GPU cannot be used, each with its fix.
    cpus: tuple[int, ...] = ()  # The CPUs of the GPU's NUMA node.
    env: Variables = field(default_factory=dict)  # These variables confine an engine to this GPU.
    device: Path | None = None  # The GPU's sysfs folder, which every pool on the host uses as its lock.
    # The environment variables that the GPU's vendor recommends. The operator's variables override them.
    tuning: Mapping[str, str] = field(default_factory=dict)

    @property
    def usable(self) -> bool:
        return not self.problems


class Errors(NamedTuple):
    """Error counts since the driver was loaded."""

    corrected: int
    uncorrected: int


@dataclass(frozen=True)
class Hop:
    """A PCIe device on the path to a GPU, or the GPU itself."""

    address: str
    width: int | None = None
    max_width: int | None = None
    gt_per_s: float | None = None
    max_gt_per_s: float | None = None
    aer: Errors | None = None
    redirects: bool | None = None  # Whether ACS sends peer traffic through the CPU.


@dataclass(frozen=True)
class Vitals:
    """The readings that preflight judges a GPU by."""

    path: tuple[Hop, ...] = ()  # From the root port to the GPU.
    ecc: Errors | None = None
    used_bytes: int | None = None
    iommu: str | None = None  # "off", "passthrough" or "translating"


class Sensors(msgspec.Struct, frozen=True):
    """A GPU's sensors at one moment. A sensor that is missing reads None, never zero."""

    memory_used_bytes: int | None = None
    load: float | None = None  # 0 to 1
    temperature_c: float | None = None  # The junction sensor, or else the edge or memory sensor.
    power_w: float | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    pcie_corrected: int | None = None  # Summed over every hop from the root port.
    pcie_uncorrected: int | None = None

    def with_errors(self, ecc: Errors | None, pcie: Errors | None) -> "Sensors":
        counts: dict[str, int] = {}
        if ecc:
            counts |= {"ecc_corrected": ecc.corrected, "ecc_uncorrected": ecc.uncorrected}
        if pcie:
            counts |= {"pcie_corrected": pcie.corrected, "pcie_uncorrected": pcie.uncorrected}
        return msgspec.structs.replace(self, **counts)


def matches_gpu(wanted: str, gpu_id: str, index: int, pci_address: str | None) -> bool:
    """Returns whether `wanted` is this GPU's id, index or PCI address, in any usual spelling."""
    names = [gpu_id, gpu_id.removeprefix("GPU-"), str(index)]
    if pci_address:
        names += [pci_address, pci_address.removeprefix("0000:"), f"0000{pci_address}"]  # As lspci and nvidia-smi.
    return wanted.strip().lower() in (name.lower() for name in names)
