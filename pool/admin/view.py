"""What the dashboard and `pool status --watch` show beyond the status: charts, findings, operations and events."""

from msgspec import Struct

from pool.control.operations.messages import Phase
from pool.domain.status import Status
from pool.node.preflight.report import Finding, Level
from pool.telemetry.journal import Event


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
