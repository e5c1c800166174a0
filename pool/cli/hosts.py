"""Chooses between real GPUs, simulated GPUs and CPU slots for `pool up` and `pool check`."""

from dataclasses import dataclass
from pathlib import Path

from pool.domain.backend import Backend
from pool.errors import UsageError
from pool.node.hardware.detection import detect
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import CpuHost, Plant, StubHost


@dataclass(frozen=True)
class HostOptions:
    stub: int | None
    cpu: int | None
    plants: list[str]

    def __post_init__(self) -> None:
        if self.stub and self.cpu:
            raise UsageError("Use --stub or --cpu, not both.")
        if self.plants and not self.stub:
            raise UsageError("--plant gives a simulated GPU a fault, so it needs --stub.")

    @property
    def backend(self) -> Backend:
        return Backend.STUB if self.stub else Backend.CPU if self.cpu else Backend.GPU

    def host(self, sysfs: Path) -> Host:
        if self.stub:
            return StubHost(self.stub, list(map(Plant.parse, self.plants)))
        return CpuHost(self.cpu) if self.cpu else detect(sysfs)
