"""What the dashboard and `pool status --watch` show beyond the status: charts, findings, operations and events."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Self

from msgspec import Struct

from pool.control.operations.messages import Phase
from pool.control.operations.operation import Operation
from pool.control.plane import ControlPlane
from pool.domain.status import Status
from pool.node.preflight.report import Finding, Level, Report
from pool.telemetry.journal import Event
from pool.telemetry.traffic import SPAN_S, Span, p99, share

LEAST_SPANS = 12  # The charts leave out the time before the pool started, but show at least this many spans.
ENDED_OPERATIONS = 5


class History(Struct, frozen=True):
    """One value for each span of time, oldest first. A value is None if no request in that span gave one."""

    ttft_p99_s: list[float | None]
    ttft_p99_all_s: list[float | None]
    refused_share: list[float | None]
    flex_share: list[float | None]
    output_tokens_per_s: list[float]
    cached_share: list[float | None]
    served_per_s: list[float] = []
    missed_per_s: list[float] = []
    refused_per_s: list[float] = []
    failed_per_s: list[float] = []
    batch_tokens_per_s: list[float] = []

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        return cls(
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


class Notice(Struct, frozen=True):
    """A preflight finding. `subject` lists all the GPUs that share the finding."""

    subject: str
    level: Level
    text: str


class OperationSummary(Struct, frozen=True):
    id: str
    name: str
    phase: Phase
    text: str  # Its outcome, or else its last line of progress.

    @classmethod
    def of(cls, operation: Operation) -> Self:
        if operation.ended.is_set():
            text = operation.result.message if operation.result else str(operation.error)
        else:
            text = next((f"{it.subject}: {it.text}".removeprefix(": ") for it in reversed(operation.progress)), "")
        return cls(operation.id, operation.name, operation.phase, text)


class View(Struct, frozen=True):
    status: Status
    span_s: float
    histories: dict[str, History]  # Only the models that have had requests are included.
    notices: list[Notice]
    checks_passed: int
    events: list[Event]  # The newest comes first.
    history: History | None = None  # Of all the models together.
    history_ends_at: float = 0  # Unix time.
    findings: dict[str, list[Finding]] = {}  # The key is a GPU's id.
    operations: list[OperationSummary] = []  # The unfinished ones, and then the latest that have ended.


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
        {name: History.of(traffic.models[name].history(now)[-spans:]) for name in used},
        _notices(findings),
        sum(finding.result is Level.PASSED for _, finding in findings),
        list(reversed(plane.journal.events)),
        History.of(traffic.history(now)[-spans:]),
        time.time() - now % SPAN_S,
        {gpu.id: gpu.findings for gpu in report.gpus} if report else {},
        [OperationSummary.of(it) for it in (*(it for it in operations if not it.ended.is_set()), *ended)],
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
