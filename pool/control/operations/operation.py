"""One operation's record: its id, deadline, phase, progress and outcome."""

import asyncio
import secrets
from collections import deque
from dataclasses import dataclass, field

from msgspec.structs import replace

from pool.control.operations.messages import OperationStatus, Options, Phase, Progress, Result
from pool.errors import PoolError
from pool.node.preflight.report import Report
from pool.store.audit import THE_POOL, Actor

MAX_PROGRESS_LINES = 2000


@dataclass(eq=False)
class Operation:
    name: str
    options: Options
    deadline: float
    is_background: bool = False  # One of the pool's own controllers submitted it.
    actor: Actor = THE_POOL
    id: str = field(default_factory=lambda: f"op-{secrets.token_hex(6)}")
    phase: Phase = Phase.QUEUED
    progress: deque[Progress] = field(default_factory=lambda: deque(maxlen=MAX_PROGRESS_LINES))
    result: Result | None = None
    report: Report | None = None
    error: PoolError | None = None
    has_started: bool = False
    is_cancelled: bool = False
    can_be_cancelled: bool = True
    timeout: asyncio.Timeout | None = None  # Enforces the deadline of the work, and later that of the rollback.
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    _last_texts: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        """How the operation is named to one that waits for it."""
        return f"{self.name} (which a command with --force cancels)" if self.is_background else self.name

    @property
    def last_line(self) -> int:
        return self.progress[-1].number if self.progress else 0

    def report_progress(self, subject: str, text: str) -> None:
        """Adds a line of progress, unless it repeats the last line about the same subject."""
        if not subject or self._last_texts.get(subject) != text:
            self._last_texts[subject] = text
            self.progress.append(Progress(self.last_line + 1, subject, text))

    def report_waiting_for(self, name: str) -> None:
        text = f"Waiting for {name} to finish."
        if not self.progress or self.progress[-1].text != text:
            self.report_progress("", text)

    def shorten_deadline(self, deadline: float) -> None:
        self.deadline = min(self.deadline, deadline)
        if self.timeout and not self.timeout.expired():
            self.timeout.reschedule(self.deadline)

    def status(self, now: float, after: int = 0) -> OperationStatus:
        """Describes the operation, with the lines of progress whose number is above `after`."""
        progress, error = [line for line in self.progress if line.number > after], self.error
        status = OperationStatus(self.id, self.name, self.phase, None, progress, actor=self.actor.name)
        if not self.ended.is_set():
            return replace(status, seconds_left=round(max(self.deadline - now, 0), 1))
        message, exit_status = (str(error), error.exit_status) if error else (None, 0)
        return replace(status, result=self.result, report=self.report, error=message, exit_status=exit_status)
