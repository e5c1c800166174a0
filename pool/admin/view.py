"""What the dashboard and `pool status --watch` show."""

from msgspec import Struct

from pool.domain.status import Status
from pool.node.preflight.report import Level
from pool.telemetry.journal import Event


class History(Struct, frozen=True):
    """One value for each span of time, oldest first. A value is None if no request in that span gave one."""

    ttft_p99_s: list[float | None]
    ttft_p99_all_s: list[float | None]
    refused_share: list[float | None]
    flex_share: list[float | None]
    output_tokens_per_s: list[float]
    cached_share: list[float | None]


class Notice(Struct, frozen=True):
    """A preflight finding. `subject` lists all the GPUs that share the finding."""

    subject: str
    level: Level
    text: str


class View(Struct, frozen=True):
    status: Status
    span_s: float
    histories: dict[str, History]  # Only the models that have had requests are included.
    notices: list[Notice]
    checks_passed: int
    events: list[Event]  # The newest comes first.
