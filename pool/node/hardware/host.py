"""The common interface to AMD, NVIDIA and simulated GPUs. Its methods may block."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from pool.domain.gpu import Errors, Gpu, Sensors, Variables, Vitals
from pool.node.hardware import sysfs


class Host(ABC):
    @abstractmethod
    def gpus(self) -> list[Gpu]:
        """Returns the host's GPUs in PCI order."""

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        """Returns the environment variables that make a process see only these GPUs, in this order."""
        return {}

    def vitals(self, gpu: Gpu) -> Vitals:
        return Vitals()

    def sensors(self, gpu: Gpu, busy: float = 0) -> Sensors:
        """Reads a GPU's sensors. A simulated GPU has none, and derives its readings from `busy` (0 to 1)."""
        return Sensors()

    def ecc(self, gpu: Gpu) -> Errors | None:
        return self.vitals(gpu).ecc

    def gpus_on_bus(self) -> list[str]:
        """Returns the PCI addresses of all GPUs, including those that the driver did not claim."""
        return []

    def balances_numa(self) -> bool | None:
        return None


class PciHost(Host):
    def __init__(self, root: Path) -> None:
        self.sysfs = root

    def vitals(self, gpu: Gpu) -> Vitals:
        path, iommu = (sysfs.path_to(gpu.device), sysfs.iommu(self.sysfs, gpu.device)) if gpu.device else ((), None)
        return Vitals(path, self.ecc(gpu), self.used_bytes(gpu), iommu)

    def balances_numa(self) -> bool | None:
        setting = sysfs.number(self.sysfs.parent / "proc/sys/kernel/numa_balancing")
        return None if setting is None else setting > 0

    @abstractmethod
    def ecc(self, gpu: Gpu) -> Errors | None: ...

    @abstractmethod
    def used_bytes(self, gpu: Gpu) -> int | None: ...
