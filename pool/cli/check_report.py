"""Prints a preflight report: tables of the GPUs and GPU pairs by socket, then the findings that need attention."""

from collections import defaultdict
from itertools import groupby

from pool.cli.output import say, say_table
from pool.node.preflight.report import Finding, GpuReport, Level, ModelRead, PairReport, Report
from pool.sizing.fit import gigabytes

_CHECKS = ("setup", "link", "aer", "ecc", "memory", "compute", "peer", "collective")
_MARKS = {Level.PASSED: "ok", Level.NOT_RUN: "-", Level.WARNING: "warn", Level.FAILED: "FAIL"}


def say_report(report: Report) -> None:
    cards = sorted(report.gpus, key=lambda card: (card.numa_node or 0, card.path))
    say()
    say_table(("SOCKET", "#", "GPU", "PCIE PATH", *map(str.upper, _CHECKS)), map(_card_row, cards))
    say("A dash is a check that did not run.")
    if report.pairs:
        _say_matrix(cards, report.pairs)
    if report.storage and any(model.read_s is not None for model in report.storage.models):
        say("\nProjected time for one replica alone to read its weights. Compiling and warming up come on top.")
        say_table(("MODEL", "WEIGHTS", "READ"), map(_read_row, report.storage.models))
    say()
    host = [*report.host, *(report.storage.findings if report.storage else ())]
    scoped = [("host", each) for each in host] + [("fabric", each) for each in report.fabric]
    say_table(
        ("OF", "CHECK", "RESULT", ""), [(scope, it.check, it.result, it) for scope, it in scoped] + _notable(cards)
    )
    usable = sum(card.usable for card in cards)
    say(f"\n{usable} of {len(cards)} {'simulated ' * report.simulated}cards can serve.")


def _card_row(card: GpuReport) -> tuple[object, ...]:
    marks = {finding.check: _MARKS[finding.result] for finding in card.findings}
    path = " > ".join(address.removeprefix("0000:") for address in card.path) or card.pci_address
    return card.numa_node, card.index, card.id, path, *map(marks.get, _CHECKS)


def _read_row(model: ModelRead) -> tuple[object, ...]:
    weights = "not downloaded" if model.weight_bytes is None else gigabytes(model.weight_bytes)
    return model.name, weights, None if model.read_s is None else f"{model.read_s:,.1f} s"


def _say_matrix(cards: list[GpuReport], pairs: list[PairReport]) -> None:
    cells = {frozenset(pair.gpus): _cell(pair) for pair in pairs}
    sockets = [list(group) for _, group in groupby(cards, key=lambda card: card.numa_node)]

    def across(each_card: dict[str, str]) -> list[str]:
        return [cell for socket in sockets for cell in ("|", *(each_card[card.id] for card in socket))]

    def row(card: GpuReport) -> list[object]:
        own = {it.id: "." if it is card else cells.get(frozenset((card.id, it.id)), "-") for it in cards}
        return [card.numa_node, card.index, *across(own)]

    say("\nPeer copies in GB/s, the slower way. X: it failed. !: it is slow, or goes through host memory.")
    say_table(("SOCKET", "#", *across({card.id: str(card.index) for card in cards})), map(row, cards))


def _cell(pair: PairReport) -> str:
    if pair.gb_per_s is None:
        return "X" if pair.result is Level.FAILED else "-"
    return f"{pair.gb_per_s:.0f}{'!' * (pair.result is Level.WARNING)}"


def _notable(cards: list[GpuReport]) -> list[tuple[str, str, Level, Finding]]:
    """Returns one row for each distinct finding that did not pass. The worst come last, nearest the shell prompt."""
    concerned: defaultdict[Finding, list[int]] = defaultdict(list)
    for card in cards:
        for finding in card.findings:
            if finding.result is not Level.PASSED and (card.usable or finding.result is not Level.NOT_RUN):
                concerned[finding].append(card.index)
    rows = [(_name(indices, len(cards)), it.check, it.result, it) for it, indices in concerned.items()]
    return sorted(rows, key=lambda row: list(Level).index(row[2]))


def _name(indices: list[int], count: int) -> str:
    if len(indices) > 4:
        return "all cards" if len(indices) == count else f"{len(indices)} cards"
    return " ".join(f"#{index}" for index in sorted(indices))
