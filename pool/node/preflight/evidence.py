"""The readings and test results of preflight. A running pool adds to them, to compare a new GPU with the others."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import combinations

from msgspec import Struct

from pool.domain.fabric import Fabric
from pool.domain.gpu import Vitals

Group = frozenset[str]  # GPU ids


class Job(StrEnum):
    COMPUTE = "compute"  # tests one GPU
    PEER = "peer"  # tests two GPUs
    COLLECTIVE = "collective"  # tests two or more GPUs


class Outcome(StrEnum):
    PASSED = "passed"
    WRONG = "wrong"
    HUNG = "hung"
    CRASHED = "crashed"
    NOT_RUN = "not run"


class Result(Struct, frozen=True):
    outcome: Outcome
    detail: str = ""
    gb_per_s: tuple[float, ...] = ()  # for a peer copy, one speed for each direction
    direct: bool = True  # False if a copy went through host memory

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
    after: Vitals  # read after the probes, but with the fastest link speeds seen, since an idle link may slow down
    in_use: bool = False  # an engine was using the GPU


@dataclass
class Evidence:
    readings: dict[str, Readings] = field(default_factory=dict)
    results: dict[Job, Results] = field(default_factory=lambda: {job: {} for job in Job})
    gpus_on_bus: list[str] = field(default_factory=list)
    balances_numa: bool | None = None

    def fabric(self, skipped: Collection[str]) -> Fabric:
        jobs = [job for job in (Job.PEER, Job.COLLECTIVE) if job not in skipped]
        return Fabric(frozenset(group for job in jobs for group, it in self.results[job].items() if it.failed))

    def failed_together(self, *gpus: str) -> bool:
        return self.fabric(skipped=()).has_fault(gpus)

    def missing_pass(self, gpus: Collection[str], skipped: Collection[str]) -> tuple[Job, Result] | None:
        """Returns a test that keeps these GPUs from forming a group, with its result, or None if they have passed.

        Every pair must have passed its peer copies, and all must have passed one all-reduce, alone or with others.
        """
        untested, group, reduces = Result(Outcome.NOT_RUN), Group(gpus), self.results[Job.COLLECTIVE]
        tests = [(Job.PEER, self.results[Job.PEER].get(Group(pair), untested)) for pair in combinations(gpus, 2)]
        if len(group) > 1:
            wider = next((it for tested, it in reduces.items() if tested >= group and it.passed), untested)
            tests.append((Job.COLLECTIVE, reduces.get(group, wider)))
        missing = ((job, result) for job, result in tests if job not in skipped and not result.passed)
        return max(missing, key=lambda test: test[1].failed, default=None)

    def forget(self, gpu_id: str) -> None:
        """Drops a GPU's evidence. If it was in a group of three or more that passed, the others keep that result."""
        self.readings.pop(gpu_id, None)
        for results in self.results.values():
            for group in [group for group in results if gpu_id in group]:
                result = results.pop(group)
                if result.passed and len(group) > 2:
                    results[group - {gpu_id}] = result
