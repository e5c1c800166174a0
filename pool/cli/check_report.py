"""Prints a preflight report: tables of the GPUs and GPU pairs by socket, then the findings that need attention."""

from collections import defaultdict
from itertools import groupby

from pool.cli.output import say, say_table
from pool.node.preflight.report import Finding, GpuReport, Level, ModelRead, PairReport, Report
from pool.sizing.fit import gigabytes

_CHECKS = ("setup", "link", "aer", "ecc", "memory", "compute", "peer", "collective")
_MARKS = {Level.PASSED: "ok", Level.NOT_RUN: "-", Level.WARNING: "warn", Level.FAILED: "FAIL"}


def say_report(report: Report) -> None:
    gpus = sorted(report.gpus, key=lambda gpu: (gpu.numa_node or 0, gpu.path))
    say()
    say_table(("SOCKET", "#", "GPU", "PCIE PATH", *map(str.upper, _CHECKS)), map(_gpu_row, gpus))
    say("A dash is a check that did not run.")
    if report.pairs:
        _say_matrix(gpus, report.pairs)
    if report.storage and any(model.read_s is not None for model in report.storage.models):
        say("\nProjected time for one replica alone to read its weights. Compiling and warming up come on top.")
        say_table(("MODEL", "WEIGHTS", "READ"), map(_read_row, report.storage.models))
    say()
    host = [*report.host, *(report.storage.findings if report.storage else ())]
    scoped = [("host", each) for each in host] + [("fabric", each) for each in report.fabric]
    rows = [(scope, it.check, it.result, it) for scope, it in scoped]
    say_table(("OF", "CHECK", "RESULT", ""), rows + _notable(gpus))
    usable = sum(gpu.usable for gpu in gpus)
    say(f"\n{usable} of {len(gpus)} {'simulated ' * report.simulated}GPUs can serve.")


def _gpu_row(gpu: GpuReport) -> tuple[object, ...]:
    marks = {finding.check: _MARKS[finding.result] for finding in gpu.findings}
    path = " > ".join(address.removeprefix("0000:") for address in gpu.path) or gpu.pci_address
    return gpu.numa_node, gpu.index, gpu.id, path, *map(marks.get, _CHECKS)


def _read_row(model: ModelRead) -> tuple[object, ...]:
    weights = "not downloaded" if model.weight_bytes is None else gigabytes(model.weight_bytes)
    return model.name, weights, None if model.read_s is None else f"{model.read_s:,.1f} s"


def _say_matrix(gpus: list[GpuReport], pairs: list[PairReport]) -> None:
    cells = {frozenset(pair.gpus): _cell(pair) for pair in pairs}
    sockets = [list(group) for _, group in groupby(gpus, key=lambda gpu: gpu.numa_node)]

    def across(cell_by_gpu: dict[str, str]) -> list[str]:
        return [cell for socket in sockets for cell in ("|", *(cell_by_gpu[gpu.id] for gpu in socket))]

    def row(gpu: GpuReport) -> list[object]:
        own = {it.id: "." if it is gpu else cells.get(frozenset((gpu.id, it.id)), "-") for it in gpus}
        return [gpu.numa_node, gpu.index, *across(own)]

    say("\nPeer copies in GB/s, the slower way. X: it failed. !: it is slow, or goes through host memory.")
    say_table(("SOCKET", "#", *across({gpu.id: str(gpu.index) for gpu in gpus})), map(row, gpus))


def _cell(pair: PairReport) -> str:
    if pair.gb_per_s is None:
        return "X" if pair.result is Level.FAILED else "-"
    return f"{pair.gb_per_s:.0f}{'!' * (pair.result is Level.WARNING)}"


def _notable(gpus: list[GpuReport]) -> list[tuple[str, str, Level, Finding]]:
    """Returns one row for each distinct finding that did not pass. The worst come last, nearest the shell prompt."""
    affected: defaultdict[Finding, list[int]] = defaultdict(list)
    for gpu in gpus:
        for finding in gpu.findings:
            if finding.result is not Level.PASSED and (gpu.usable or finding.result is not Level.NOT_RUN):
                affected[finding].append(gpu.index)
    rows = [(_name(indices, len(gpus)), it.check, it.result, it) for it, indices in affected.items()]
    return sorted(rows, key=lambda row: list(Level).index(row[2]))


def _name(indices: list[int], count: int) -> str:
    if len(indices) > 4:
        return "all GPUs" if len(indices) == count else f"{len(indices)} GPUs"
    return " ".join(f"#{index}" for index in sorted(indices))
