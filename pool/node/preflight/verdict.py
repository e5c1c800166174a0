"""Turns preflight evidence into a report. A check that did not run is never shown as passed."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from pool.config.schema import PoolTable
from pool.domain.gpu import Gpu
from pool.node.preflight import passive
from pool.node.preflight.blame import Slot, faulty_gpus, over_proven_routes
from pool.node.preflight.evidence import Evidence, Group, Job, Outcome, Result
from pool.node.preflight.report import Finding, GpuReport, Level, PairReport, Report

SLOW_SHARE = 0.5  # a pair is slow below this share of the median for its kind (same socket, or across sockets)
MAX_NAMED = 4

_REPLACE = "reseat the GPU, and replace it if it fails again"
_FABRIC_FIX = "check the switches' P2P setting, ACS and iommu=pt; no replica will span the fault"
_BAD_AER = "aer", Level.FAILED
_TESTS = {Job.PEER: "peer copies", Job.COLLECTIVE: "the all-reduce"}


class ReportBuilder:
    def __init__(self, gpus: Sequence[Gpu], evidence: Evidence, settings: PoolTable, quarantined: Mapping[str, str]):
        self._gpus = {gpu.id: gpu for gpu in gpus}
        self._evidence = evidence
        self._settings = settings
        self._quarantined = quarantined
        root_ports = {gpu: it.after.path[0].address for gpu, it in evidence.readings.items() if it.after.path}
        slots = {gpu.id: Slot(gpu.numa_node, root_ports.get(gpu.id)) for gpu in gpus}
        self._faulty = {job: faulty_gpus(over_proven_routes(evidence.results[job], slots)) for job in _TESTS}
        uses = Counter(hop.address for each in evidence.readings.values() for hop in each.after.path)
        self._shared = {address for address, count in uses.items() if count > 1}

    def is_usable(self, gpu: Gpu) -> bool:
        return all(finding.result is not Level.FAILED for finding in self._findings(gpu))

    def report(self, simulated: bool) -> Report:
        gpus = [self._gpu_report(index, gpu) for index, gpu in enumerate(self._gpus.values())]
        pairs, good = list(self._pairs()), {gpu.id for gpu in gpus if gpu.usable}
        fabric = [*self._uplinks(), self._copies(pairs, good), self._collective(good)]
        fabric = [self._apply_strict_fabric(self._unless_skipped(each), good) for each in fabric]
        ok = len(good) == len(gpus) and all(each.result is not Level.FAILED for each in fabric)
        host = list(passive.check_host(list(self._gpus.values()), self._evidence))
        return Report(ok, simulated, host, gpus, fabric, pairs)

    def _gpu_report(self, index: int, gpu: Gpu) -> GpuReport:
        readings = self._evidence.readings.get(gpu.id)
        path = [hop.address for hop in readings.after.path] if readings else []
        findings, usable = self._findings(gpu), self.is_usable(gpu)
        if usable and (cause := self._quarantined.get(gpu.id)):
            fix = f"once that is fixed, `pool add-gpu {gpu.id}` returns it"
            findings.append(Finding("quarantine", Level.FAILED, f"it is quarantined: {cause}", fix))
            usable = False
        return GpuReport(index, gpu.id, gpu.pci_address, gpu.numa_node, path, usable, findings)

    def _findings(self, gpu: Gpu) -> list[Finding]:
        readings = self._evidence.readings.get(gpu.id)
        if readings is None:
            return [Finding("setup", Level.NOT_RUN, "it has not been examined")]
        untried = "an engine is using the GPU" if readings.in_use else "an earlier check did not pass"
        probed = [self._compute(gpu, untried), *(self._with_others(gpu, job, untried) for job in _TESTS)]
        read = passive.check_gpu(gpu, readings, self._shared)
        if any(each.result is Level.WARNING for each in probed):  # A fabric that refuses a copy logs that as an error.
            read = [replace(it, result=Level.WARNING) if (it.check, it.result) == _BAD_AER else it for it in read]
        return [self._unless_skipped(each) for each in read + probed]

    def _compute(self, gpu: Gpu, untried: str) -> Finding:
        results = self._evidence.results[Job.COMPUTE]
        result = results.get(Group([gpu.id]))
        if result is None:
            return Finding("compute", Level.NOT_RUN, untried)
        if result.passed:
            return Finding("compute", Level.PASSED, "its memory and a matrix product are right")
        # If the probe runs on no GPU at all, the software is more likely at fault than the GPUs.
        if result.outcome is Outcome.WRONG or (result.failed and any(each.passed for each in results.values())):
            doubt = "if vLLM's environment is sound (`pool logs probe`), " if result.outcome is Outcome.CRASHED else ""
            return Finding("compute", Level.FAILED, f"it fails alone: {result.detail}", doubt + _REPLACE)
        fix = "set probe_python to the Python of vLLM's environment, or raise probe_timeout_s"
        return Finding("compute", Level.NOT_RUN, f"the probe did not run: {result.detail}", fix)

    def _with_others(self, gpu: Gpu, job: Job, untried: str) -> Finding:
        results, faulty = self._evidence.results[job], self._faulty[job]
        if partners := faulty.get(gpu.id):
            cause = results[Group([gpu.id, partners[0]])].detail
            detail = f"{_TESTS[job]} failed with {len(partners)} GPUs, though the fabric works for others: {cause}"
            return Finding(job, Level.FAILED, detail, _REPLACE)
        bad = {*faulty, *(each for each, cause in self._quarantined.items() if cause)} - {gpu.id}
        own = [result for group, result in results.items() if gpu.id in group and not group & bad]
        if failed := [each for each in own if each.failed]:
            detail = f"{_TESTS[job]} failed between it and good GPUs: {failed[0].detail}"
            return Finding(job, Level.WARNING, detail, _FABRIC_FIX)
        if any(each.passed for each in own):
            return Finding(job, Level.PASSED, f"{_TESTS[job]} came out right")
        if not_run := next((each for each in own if each.detail), None):
            return Finding(job, Level.NOT_RUN, not_run.detail)
        computes = Job.COMPUTE in self._settings.skip_checks or self._compute(gpu, untried).result is Level.PASSED
        was_ready = computes and gpu.id not in self._faulty[Job.PEER]
        return Finding(job, Level.NOT_RUN, "no good GPU could be spared to test it with" if was_ready else untried)

    def _pairs(self) -> Iterator[PairReport]:
        results = {ids: it for ids, it in self._evidence.results[Job.PEER].items() if ids <= self._gpus.keys()}
        speeds: defaultdict[int, list[float]] = defaultdict(list)
        for group, result in results.items():
            speeds[self._sockets(group)] += result.gb_per_s
        usual = {sockets: statistics.median(found) for sockets, found in speeds.items() if found}
        for group, result in results.items():
            level, detail = _judge_copy(result, usual.get(self._sockets(group), 0))
            speed = round(min(result.gb_per_s), 1) if result.gb_per_s else None
            yield PairReport((min(group), max(group)), level, speed, detail)

    def _uplinks(self) -> Iterator[Finding]:
        found = {
            check(readings, {hop.address})
            for readings in self._evidence.readings.values()
            for hop in readings.after.path
            for check in (passive.link, passive.aer)
            if hop.address in self._shared
        }
        for each in sorted(found, key=str):
            if each.result in (Level.WARNING, Level.FAILED):
                yield Finding(each.check, Level.WARNING, f"on a shared uplink, {each.detail}", "reseat its cable")

    def _copies(self, pairs: list[PairReport], good: set[str]) -> Finding:
        tried = [pair for pair in pairs if good.issuperset(pair.gpus) and pair.result is not Level.NOT_RUN]
        if bad := [pair for pair in tried if pair.result is not Level.PASSED]:
            named = ", ".join(self._name(Group(pair.gpus)) for pair in bad[:MAX_NAMED])
            detail = f"peer copies are faulty for {len(bad)} of {len(tried)} pairs ({named}): {bad[0].detail}"
            return Finding("peer", Level.WARNING, detail, _FABRIC_FIX)
        if not tried:
            return Finding("peer", Level.NOT_RUN, "no pair of good GPUs was tested")
        return Finding("peer", Level.PASSED, f"{len(tried)} of {len(good) * (len(good) - 1) // 2} pairs were tested")

    def _collective(self, good: set[str]) -> Finding:
        tried = {group: it for group, it in self._evidence.results[Job.COLLECTIVE].items() if group <= good}
        if group := min((group for group, it in tried.items() if it.failed), key=len, default=None):
            detail = f"the all-reduce failed across {self._name(group)}: {tried[group].detail}"
            return Finding("collective", Level.WARNING, detail, _FABRIC_FIX)
        if group := max((group for group, it in tried.items() if it.passed), key=len, default=None):
            return Finding("collective", Level.PASSED, f"{len(group)} GPUs, at {min(tried[group].gb_per_s):.1f} GB/s")
        return Finding("collective", Level.NOT_RUN, "no group of good GPUs was tested")

    def _unless_skipped(self, finding: Finding) -> Finding:
        skipped = finding.check in self._settings.skip_checks
        return Finding(finding.check, Level.NOT_RUN, "skip_checks names it") if skipped else finding

    def _apply_strict_fabric(self, finding: Finding, good: set[str]) -> Finding:
        """With strict_fabric, fails a fabric check that gave a warning, or that could have run but did not."""
        idle = [each for each, readings in self._evidence.readings.items() if each in good and not readings.in_use]
        missed = finding.result is Level.NOT_RUN and len(idle) > 1 and finding.check not in self._settings.skip_checks
        if self._settings.strict_fabric and (missed or finding.result is Level.WARNING):
            return replace(finding, result=Level.FAILED)
        return finding

    def _sockets(self, group: Group) -> int:
        return len({self._gpus[each].numa_node for each in group})

    def _name(self, group: Group) -> str:
        indices = [str(index) for index, each in enumerate(self._gpus) if each in group]
        return f"#{' and #'.join(indices)}" if len(group) == 2 else f"{len(group)} GPUs"


def _judge_copy(result: Result, usual_gb_per_s: float) -> tuple[Level, str]:
    if not result.passed:
        return Level.FAILED if result.failed else Level.NOT_RUN, result.detail
    if not result.direct:
        return Level.WARNING, "they have no peer access, so copies go through host memory"
    if (speed := min(result.gb_per_s)) < SLOW_SHARE * usual_gb_per_s:
        return Level.WARNING, f"{speed:.1f} GB/s, where like pairs reach {usual_gb_per_s:.1f}"
    return Level.PASSED, ""
