"""What the dashboard and `pool status --watch` show."""

from msgspec import Struct

from pool.domain.status import Status
from pool.node.preflight.report import Level
from pool.telemetry.journal import Event


class History(Struct, frozen=True):
    """A value for each span, oldest first. None where no request gave one."""

    ttft_p99_s: list[float | None]
    ttft_p99_all_s: list[float | None]
    refused_share: list[float | None]
    flex_share: list[float | None]
    output_tokens_per_s: list[float]
    cached_share: list[float | None]


class Notice(Struct, frozen=True):
    """A preflight finding, once for all that it concerns."""

    subject: str
    level: Level
    text: str


class View(Struct, frozen=True):
    status: Status
    span_s: float
    histories: dict[str, History]  # of the models that have had requests
    notices: list[Notice]
    checks_passed: int
    events: list[Event]  # newest first
