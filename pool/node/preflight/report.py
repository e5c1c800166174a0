"""The report of `pool check`. These fields are its JSON output, and programs rely on them."""

from enum import StrEnum

from msgspec import Struct


class Level(StrEnum):
    """The result of a check, ordered from best to worst."""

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
    path: list[str]  # PCI addresses, from the root port to the GPU
    usable: bool
    findings: list[Finding]

    def at(self, level: Level) -> list[Finding]:
        return [finding for finding in self.findings if finding.result is level]


class PairReport(Struct, frozen=True):
    gpus: tuple[str, str]
    result: Level
    gb_per_s: float | None  # in the slower direction
    detail: str


class ModelRead(Struct, frozen=True):
    name: str
    weight_bytes: int | None = None  # None if the model is not downloaded
    gb_per_s: float | None = None  # the read speed of the disk that holds the weights
    read_s: float | None = None  # the projected read time when only one replica is loading


class StorageReport(Struct, frozen=True):
    findings: list[Finding]  # one for each disk
    models: list[ModelRead]


class Report(Struct, frozen=True):
    ok: bool  # True if no check failed
    simulated: bool
    host: list[Finding]
    gpus: list[GpuReport]
    fabric: list[Finding]
    pairs: list[PairReport]  # the results of the peer copy tests
    storage: StorageReport | None = None
