"""The common interface to AMD, NVIDIA and simulated GPUs. Its methods may block."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pool.domain.gpu import Errors, Gpu, Sensors, Variables, Vitals
from pool.node.hardware import sysfs
from pool.node.hardware.visibility import Selection


class Host(ABC):
    vendor = "0x1002"  # The PCI id of the GPUs' maker. This one is AMD's.
    selection: Selection | None = None  # Set if the operator has given the pool only some of the GPUs.

    @abstractmethod
    def gpus(self) -> list[Gpu]:
        """Returns the GPUs that the pool may use, in PCI order."""

    def describe_selection(self) -> str:
        """Says which GPUs the operator's variables leave to the pool, or returns "" if none is set."""
        return ""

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

    def plug_in_stubs(self, growth: tuple[int, int] | None) -> bool:
        """Gives a simulated host the GPUs that DesiredState.stub_gpus records, and returns whether that applied."""
        return False

    def gpus_on_bus(self) -> list[str]:
        """Returns the PCI addresses of all GPUs, including those that the driver did not claim."""
        return []

    def balances_numa(self) -> bool | None:
        return None

    def rescan_bus(self) -> None:  # noqa: B027 (a simulated host has no bus)
        """Asks the kernel to look for new PCI devices. Only root may, so for anyone else this does nothing."""


class PciHost(Host):
    pci_classes: tuple[str, ...]

    def __init__(self, root: Path) -> None:
        self.sysfs = root

    def select(self, environ: Mapping[str, str]) -> None:
        """Leaves out the GPUs that the environment hides from a program."""
        self.selection = Selection.read(self.selecting_variables(environ), self.every_gpu())

    def gpus(self) -> list[Gpu]:
        gpus = (gpu for gpu in self.every_gpu() if not self.selection or self.selection.includes(gpu))
        return sorted(gpus, key=lambda gpu: (gpu.pci_address is None, gpu.pci_address))

    def describe_selection(self) -> str:
        return self.selection.describe(gpus) if self.selection and (gpus := self.every_gpu()) else ""

    def gpus_on_bus(self) -> list[str]:
        hidden = (
            {it.pci_address for it in self.every_gpu() if not self.selection.includes(it)} if self.selection else ()
        )
        return [it for it in sysfs.devices(self.sysfs, self.vendor, self.pci_classes) if it not in hidden]

    def vitals(self, gpu: Gpu) -> Vitals:
        path, iommu = (sysfs.path_to(gpu.device), sysfs.iommu(self.sysfs, gpu.device)) if gpu.device else ((), None)
        return Vitals(path, self.ecc(gpu), self.used_bytes(gpu), iommu)

    def balances_numa(self) -> bool | None:
        setting = sysfs.number(self.sysfs.parent / "proc/sys/kernel/numa_balancing")
        return None if setting is None else setting > 0

    def rescan_bus(self) -> None:
        with suppress(OSError):
            (self.sysfs / "bus/pci/rescan").write_text("1")

    @abstractmethod
    def every_gpu(self) -> list[Gpu]:
        """Returns all the GPUs that the driver offers, in the order in which the vendor's runtime numbers them."""

    @abstractmethod
    def selecting_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables with which the vendor's runtime would hide GPUs, in the order that it applies them."""

    @abstractmethod
    def ecc(self, gpu: Gpu) -> Errors | None: ...

    @abstractmethod
    def used_bytes(self, gpu: Gpu) -> int | None: ...
