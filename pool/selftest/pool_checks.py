"""The checks that send no request: the state of the pool and its models, the preflight findings, and the sensors."""

import math
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pool.config.schema import Config
from pool.domain.backend import Backend
from pool.domain.gpu import Sensors
from pool.domain.status import GpuState, ModelStatus, Status
from pool.node.preflight.passive import ECC_FIX
from pool.node.preflight.report import Finding, Level, Report
from pool.selftest.results import Check, severity, worst
from router.protocol import Circuit

HOT_C = 95.0
MAX_NAMED = 4

_ACCEPT_FABRIC = 'a replica on one GPU does not need it, and skip_checks = ["peer", "collective"] accepts it'


def own_parts(status: Status) -> Check:
    if status.problems:
        return Check("pool", Level.FAILED, " ".join(status.problems))
    if not any(model.ready_replicas for model in status.models):
        return Check("pool", Level.FAILED, "no model is ready", "wait with `pool status --wait 3600`, and test again")
    return Check("pool", Level.PASSED, f"gpu-pool {status.version} reports no problem")


def unservable(model: str, reason: str, config: Config) -> Check:
    if config.models[model].base:  # The reason may give the path of a customer's adapter.
        return Check(f"{model}: replicas", Level.FAILED, "it is not served", quoted=reason)
    return Check(f"{model}: replicas", Level.FAILED, f"it is not served: {reason}")


def replicas(model: ModelStatus, status: Status, is_named: bool) -> Check:
    """A model with no replica fails only if the command names it."""
    name, own = f"{model.name}: replicas", [it for it in status.replicas if it.model == (model.base or model.name)]
    if not own:
        level = Level.FAILED if is_named else Level.NOT_RUN
        return Check(name, level, model.detail, "call it once, and test again" * model.on_demand)
    if unwell := [it for it in own if it.state != "ready" or it.circuit is Circuit.OPEN]:
        labels = {gpu for it in unwell for gpu in it.gpus}
        why = [it.detail for it in status.gpus if it.id in labels]
        why += [it.detail for it in status.urls if it.model == model.name]
        detail = f"{len(unwell)} of {len(own)} do not serve: {', '.join(it.label for it in unwell[:MAX_NAMED])}"
        return Check(name, Level.FAILED, detail, "see `pool status`", quoted=next(filter(None, why), ""))
    if not model.ready_replicas:
        return Check(name, Level.FAILED, "no replica has it loaded", "see `pool status`", quoted=model.detail)
    versions = ", ".join(sorted({it.vllm_version for it in own if it.vllm_version}))
    detail = f"{model.ready_replicas} ready" + f", on vLLM {versions}" * bool(versions)
    return Check(name, Level.WARNING if model.warnings else Level.PASSED, "; ".join([detail, *model.warnings]))


def preflight(report: Report, status: Status) -> Iterator[Check]:
    if not report.gpus:
        yield Check("preflight", Level.NOT_RUN, "the pool has no GPU")
        return
    yield _summary("preflight: host", [*report.host, *(report.storage.findings if report.storage else ())])
    for gpu in report.gpus:
        check = _summary(f"preflight: #{gpu.index} {gpu.id}", [it for it in gpu.findings if it.check != "quarantine"])
        if check.result is Level.PASSED and any(it.id == gpu.id and it.model for it in status.gpus):
            check = replace(check, detail=f"{check.detail}; it is serving, so these results are from before then")
        if held := next((it for it in status.gpus if it.id == gpu.id and it.state is GpuState.QUARANTINED), None):
            cause = f": {check.detail}" * (check.result is Level.FAILED)
            cure = check.cure or f"once that is fixed, run `pool add-gpu {gpu.id}`"
            check = Check(
                check.name, Level.FAILED, f"it is quarantined{cause}", cure, quoted="" if cause else held.detail
            )
        yield check
    yield _fabric(report)


def sensors(readings: Sequence[Status]) -> Check:
    """`readings` were taken before, during and after the load."""
    first, last = readings[0], readings[-1]
    if not first.gpus or first.backend == Backend.CPU:
        return Check("sensors", Level.NOT_RUN, "the pool has no GPU")
    before = {gpu.id: _uncorrected(gpu.sensors) for gpu in first.gpus}
    if erring := [f"#{it.index}" for it in last.gpus if _uncorrected(it.sensors) > before.get(it.id, math.inf)]:
        return Check("sensors", Level.FAILED, f"uncorrectable ECC or PCIe errors came on {', '.join(erring)}", ECC_FIX)
    seen = [gpu.sensors for reading in readings for gpu in reading.gpus]
    hottest_c = max(filter(None, (it.temperature_c for it in seen)), default=None)
    most_w = max(filter(None, (it.power_w for it in seen)), default=None)
    figures = {"highest_temperature_c": hottest_c, "highest_power_w": most_w}
    detail = f"a GPU reached at most {hottest_c or 0:.0f} °C and {most_w or 0:.0f} W"
    if silent := [f"#{it.index}" for it in last.gpus if None in (it.sensors.temperature_c, it.sensors.power_w)]:
        detail = f"the driver gives no temperature or no power for {', '.join(silent)}"
        return Check("sensors", Level.WARNING, detail, "update the driver, or watch them with amd-smi", figures)
    if (hottest_c or 0) >= HOT_C:
        return Check("sensors", Level.WARNING, detail, "check the chassis's fans and its air flow", figures)
    if last.bmc_problem:
        return Check("sensors", Level.WARNING, f"{detail}, but the BMC cannot be read", "", figures, last.bmc_problem)
    return Check("sensors", Level.PASSED, detail, figures=figures)


def _fabric(report: Report) -> Check:
    """The pool serves around a fabric that corrupts data or hangs, but such hardware has not been proven."""
    check = _summary("fabric", report.fabric)
    good = {gpu.id for gpu in report.gpus if gpu.usable}
    has_bad_pair = any(pair.result is Level.FAILED and good.issuperset(pair.gpus) for pair in report.pairs)
    faulty = {finding.check for finding in report.fabric if finding.result is Level.WARNING}
    if "collective" in faulty or ("peer" in faulty and has_bad_pair):  # Slow copies alone stay a warning.
        return Check(check.name, Level.FAILED, check.detail, f"{check.cure}; {_ACCEPT_FABRIC}")
    return replace(check, detail=f"{check.detail}; only idle GPUs were probed again")


def _summary(name: str, findings: list[Finding]) -> Check:
    """A finding that did not run is named, but does not hide those that passed."""
    ran = [it for it in findings if it.result is not Level.NOT_RUN]
    if notable := sorted((it for it in ran if it.result is not Level.PASSED), key=lambda it: -severity(it.result)):
        return Check(name, notable[0].result, "; ".join(it.detail for it in notable), notable[0].cure)
    passed, not_run = (
        ", ".join(dict.fromkeys(it.check for it in findings if it.result is each))
        for each in (Level.PASSED, Level.NOT_RUN)
    )
    detail = "; ".join(filter(None, (passed and f"passed: {passed}", not_run and f"not run: {not_run}")))
    return Check(name, worst(it.result for it in ran), detail)


def _uncorrected(sensors: Sensors) -> int:
    return (sensors.ecc_uncorrected or 0) + (sensors.pcie_uncorrected or 0)
