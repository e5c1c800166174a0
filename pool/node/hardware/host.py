"""The seam behind which AMD's, NVIDIA's and simulated cards look alike. Its methods may block."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from pool.domain.gpu import Errors, Gpu, Sensors, Variables, Vitals
from pool.node.hardware import sysfs


class Host(ABC):
    @abstractmethod
    def gpus(self) -> list[Gpu]:
        """In PCI order."""

    def visible(self, gpus: Sequence[Gpu]) -> Variables:
        """Makes a process see these cards alone, in this order."""
        return {}

    def vitals(self, gpu: Gpu) -> Vitals:
        return Vitals()

    def sensors(self, gpu: Gpu, busy: float = 0) -> Sensors:
        """`busy`, from 0 to 1, is for a simulated card, which has nothing to measure."""
        return Sensors()

    def ecc(self, gpu: Gpu) -> Errors | None:
        return self.vitals(gpu).ecc

    def gpus_on_bus(self) -> list[str]:
        """By PCI address, whether or not the driver took them."""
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
