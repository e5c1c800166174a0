"""What `pool check` reports. These fields are its JSON, and programs rely on them."""

from enum import StrEnum

from msgspec import Struct


class Level(StrEnum):
    """From best to worst."""

    PASSED = "passed"
    NOT_RUN = "not run"
    WARNING = "warning"
    FAILED = "failed"


class Finding(Struct, frozen=True):
    check: str
    result: Level
    detail: str
    cure: str = ""

    def __str__(self) -> str:
        return f"{self.detail}; {self.cure}" if self.cure else self.detail


class GpuReport(Struct, frozen=True):
    index: int
    id: str
    pci_address: str | None
    numa_node: int | None
    path: list[str]  # PCI addresses, from the root port to the card
    usable: bool
    findings: list[Finding]

    def at(self, level: Level) -> list[Finding]:
        return [finding for finding in self.findings if finding.result is level]


class PairReport(Struct, frozen=True):
    gpus: tuple[str, str]
    result: Level
    gb_per_s: float | None  # the slower way
    detail: str


class ModelRead(Struct, frozen=True):
    name: str
    weight_bytes: int | None = None  # None: it is not downloaded
    gb_per_s: float | None = None  # of the disk that holds it
    read_s: float | None = None  # projected, for one replica alone


class StorageReport(Struct, frozen=True):
    findings: list[Finding]  # one for each disk
    models: list[ModelRead]


class Report(Struct, frozen=True):
    ok: bool  # nothing failed
    simulated: bool
    host: list[Finding]
    gpus: list[GpuReport]
    fabric: list[Finding]
    pairs: list[PairReport]  # peer copies
    storage: StorageReport | None = None
