"""A replica's circuit breaker.

A failed attempt counts against a replica once another replica has served the same request, or if it broke a stream
that no replica could continue. Any complete answer clears the count, so a caller's bad requests cannot shut out a
replica that serves others. An open circuit lets one trial request through after a wait that doubles with each failure.
"""

import math

from router.admission import tuning
from router.protocol import Circuit


class CircuitBreaker:
    def __init__(self) -> None:
        self.faults = 0  # every failed attempt, whoever was to blame
        self.last_fault = ""
        self.failing_s = 0.0  # from the circuit's opening to its latest failure that a restart may cure
        self.is_closed = True
        self._failures = 0  # in a row
        self._breaks_streams = False  # its first token then proves nothing
        self._wait_s = 0.0
        self._opened_at = self._trial_at = -math.inf

    @property
    def is_clean(self) -> bool:
        return not self._failures

    def state(self, now: float) -> Circuit:
        return Circuit.CLOSED if self.is_closed else Circuit.HALF_OPEN if now >= self._trial_at else Circuit.OPEN

    def allows(self, now: float) -> bool:
        return self.is_closed or now >= self._trial_at

    def note_request(self, now: float) -> None:
        if not self.is_closed:
            self._trial_at = max(self._trial_at, now + tuning.FIRST_OPEN_S)

    def note_fault(self, cause: str) -> None:
        self.faults, self.last_fault = self.faults + 1, cause

    def note_failure(
        self, now: float, *, is_certain: bool = False, needs_restart: bool = True, had_output: bool = False
    ) -> None:
        """Counts a fault that was the replica's own. A certain failure, such as a refused connection, opens at once."""
        self._failures = max(self._failures + 1, tuning.FAILURES_TO_OPEN * is_certain)
        self._breaks_streams = had_output
        if self._failures < tuning.FAILURES_TO_OPEN:
            return
        if not needs_restart or not self._wait_s:
            self._opened_at = now
        # Requests that fail together double the wait only once.
        if self.is_closed or now >= self._trial_at - tuning.FIRST_OPEN_S:
            self._wait_s = min(max(2 * self._wait_s, tuning.FIRST_OPEN_S), tuning.LONGEST_OPEN_S)
            self._trial_at = now + self._wait_s
        self.is_closed, self.failing_s = False, now - self._opened_at

    def note_recovery(self) -> None:
        """Closes the circuit of a replica that the control plane has put back into the routing."""
        self.is_closed = True

    def note_output(self, sent_at: float) -> None:
        """Closes the circuit, unless the request is older than its opening. One more failure would open it again."""
        self.is_closed |= sent_at >= self._opened_at and not self._breaks_streams

    def note_success(self, sent_at: float) -> None:
        if self._failures and sent_at >= self._opened_at:
            self.is_closed, self._failures, self._wait_s, self.failing_s = True, 0, 0.0, 0.0
