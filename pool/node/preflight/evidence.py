"""What has been read and tried. A running pool adds to it, so a new card is judged beside the old ones."""

from dataclasses import dataclass, field
from enum import StrEnum

from msgspec import Struct

from pool.domain.gpu import Vitals

Group = frozenset[str]  # GPU ids


class Job(StrEnum):
    COMPUTE = "compute"  # one card
    PEER = "peer"  # two
    COLLECTIVE = "collective"  # two or more


class Outcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    HUNG = "hung"
    CRASHED = "crashed"
    NOT_RUN = "not run"


class Result(Struct, frozen=True):
    outcome: Outcome
    detail: str = ""
    gb_per_s: tuple[float, ...] = ()  # of a copy: each way
    direct: bool = True  # false: a copy went through host memory

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    @property
    def failed(self) -> bool:
        return self.outcome not in (Outcome.PASSED, Outcome.NOT_RUN)


Results = dict[Group, Result]


@dataclass
class Readings:
    before: Vitals
    after: Vitals  # the probes; its links are the fastest seen meanwhile, since an idle one may slow down
    in_use: bool = False  # an engine held the card


@dataclass
class Evidence:
    readings: dict[str, Readings] = field(default_factory=dict)
    results: dict[Job, Results] = field(default_factory=lambda: {job: {} for job in Job})
    gpus_on_bus: list[str] = field(default_factory=list)
    balances_numa: bool | None = None

    def forget(self, gpu_id: str) -> None:
        """Its partners keep nothing of it either, except that they passed as members of a larger group."""
        self.readings.pop(gpu_id, None)
        for results in self.results.values():
            for group in [group for group in results if gpu_id in group]:
                result = results.pop(group)
                if result.passed and len(group) > 2:
                    results[group - {gpu_id}] = result
