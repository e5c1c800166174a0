"""Builds the dashboard's view of a running pool."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pool.admin.view import History, Notice, OperationSummary, View
from pool.control.operations.operation import Operation
from pool.control.plane import ControlPlane
from pool.domain.status import Status
from pool.node.preflight.report import Finding, Level, Report
from pool.telemetry.traffic import SPAN_S, Span, p99, share

LEAST_SPANS = 12  # The charts leave out the time before the pool started, but show at least this many spans.
ENDED_OPERATIONS = 5


def view_of(plane: ControlPlane, status: Status, uptime_s: float, only_model: str | None = None) -> View:
    """With `only_model`, the histories of the other models are left out."""
    traffic, report, now = plane.traffic, plane.context.checks.report, plane.environment.clock()
    spans = max(int(uptime_s // SPAN_S) + 1, LEAST_SPANS)
    used = (it.name for it in status.models if traffic.models[it.name].has_requests and only_model in (None, it.name))
    findings = list(_findings(report)) if report else []
    operations = list(plane.queue.operations.values())
    ended = [it for it in reversed(operations) if it.ended.is_set()][:ENDED_OPERATIONS]
    return View(
        status,
        SPAN_S,
        {name: _history(traffic.models[name].history(now)[-spans:]) for name in used},
        _notices(findings),
        sum(finding.result is Level.PASSED for _, finding in findings),
        list(reversed(plane.journal.events)),
        _history(traffic.history(now)[-spans:]),
        time.time() - now % SPAN_S,
        {gpu.id: gpu.findings for gpu in report.gpus} if report else {},
        [_summary(it) for it in (*(it for it in operations if not it.ended.is_set()), *ended)],
    )


def _findings(report: Report) -> Iterator[tuple[str, Finding]]:
    groups = [("Host", report.host), ("Fabric", report.fabric), *((f"#{it.index}", it.findings) for it in report.gpus)]
    return ((subject, finding) for subject, findings in groups for finding in findings)


def _notices(findings: Sequence[tuple[str, Finding]]) -> list[Notice]:
    """Returns the findings that did not pass, worst first."""
    subjects: defaultdict[Finding, list[str]] = defaultdict(list)
    for subject, finding in findings:
        if finding.result is not Level.PASSED:
            subjects[finding].append(subject)
    notices = (Notice(", ".join(dict.fromkeys(each)), it.result, f"{it.check}: {it}") for it, each in subjects.items())
    return sorted(notices, key=lambda notice: -list(Level).index(notice.level))


def _history(spans: Sequence[Span]) -> History:
    return History(
        [p99(it.ttfts) for it in spans],
        [p99(it.ttfts + it.flex_ttfts) if it.flex_ttfts else None for it in spans],
        [share(it.refused, it.refused + it.admitted) for it in spans],
        [share(it.flex, it.admitted) for it in spans],
        [it.output_tokens / SPAN_S for it in spans],
        [share(it.cached_tokens, it.prompt_tokens) for it in spans],
        [it.served / SPAN_S for it in spans],
        [it.missed / SPAN_S for it in spans],
        [it.refused / SPAN_S for it in spans],
        [(it.failed + it.unavailable) / SPAN_S for it in spans],
        [it.batch_output_tokens / SPAN_S for it in spans],
    )


def _summary(operation: Operation) -> OperationSummary:
    if operation.ended.is_set():
        text = operation.result.message if operation.result else str(operation.error)
    else:
        text = next((f"{it.subject}: {it.text}".removeprefix(": ") for it in reversed(operation.progress)), "")
    return OperationSummary(operation.id, operation.name, operation.phase, text)
