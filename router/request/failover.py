"""Decides whether a request gets another attempt after an engine failed it, and which replicas were to blame."""

import logging

from router.admission.replica.state import ReplicaState
from router.admission.ticket import Demand, Line
from router.errors import ApiError, EngineError, Fault
from router.request.attempt import Attempt
from router.upstream.connection import Engine

MAX_REPLICAS = 8  # that may fail one request
# The request may be what crashed its engines, so it stops after this many crashes in a row with no output between
# them, or this many in all.
MAX_CRASHES_IN_A_ROW, MAX_CRASHES = 2, 3
MAX_BUSY_WAIT_S = 5.0

log = logging.getLogger(__name__)


class Failover:
    def __init__(self, request_id: str) -> None:
        self.crashed: list[Engine] = []  # the engines that crashed in a row
        self._request_id = request_id
        self._crashes = 0
        self._suspects: list[tuple[ReplicaState, Fault]] = []
        self._refusal: ApiError | None = None

    @property
    def is_last_chance(self) -> bool:
        """Whether one more crash would end the request."""
        return len(self.crashed) + 1 >= MAX_CRASHES_IN_A_ROW or self._crashes + 1 >= MAX_CRASHES

    def note_output(self, now: float) -> None:
        """Blames the replicas that failed the request, now that another has shown that it can be served."""
        for replica, fault in self._suspects:
            replica.breaker.note_failure(now, is_busy=fault is Fault.BUSY)
        self._suspects, self.crashed, self._refusal = [], [], None

    def note_fault(self, attempt: Attempt, error: EngineError, now: float) -> None:
        replica, fault = attempt.replica, error.fault
        assert replica
        log.warning("replica %s: %s", replica.name, error, extra={"request_id": self._request_id})
        if fault in (Fault.MOVED, Fault.DECLINED) or attempt.ticket.terms.line is Line.NONE:
            return  # many engines cannot count tokens, and are healthy all the same
        replica.breaker.note_fault(str(error))
        if fault is Fault.UNREACHABLE:
            replica.breaker.note_failure(now, is_certain=True)
        else:
            self._suspects.append((replica, fault))
        if fault is Fault.BUSY:
            self._refusal = error.for_caller
        elif fault is Fault.CRASH and attempt.engine and attempt.was_clean:  # an engine that was failing is no evidence
            self.crashed.append(attempt.engine)
            self._crashes += 1

    def prepare_retry(self, attempt: Attempt, demand: Demand, error: EngineError, now: float) -> bool:
        """Sets the demand up for another attempt, or returns False if there must be none."""
        assert attempt.replica
        if len(self.crashed) >= MAX_CRASHES_IN_A_ROW or self._crashes >= MAX_CRASHES:
            return False
        before = frozenset() if attempt.has_output else demand.avoided
        demand.avoided = before | {attempt.replica.name}
        demand.is_retry |= error.fault is not Fault.BUSY
        if len(demand.avoided) < MAX_REPLICAS and attempt.model.admission.fleet.others(demand.avoided):
            return True
        terms = attempt.ticket.terms
        if not (self._refusal and terms.line is Line.TURNS and now < terms.give_up_at) or demand.can_fall_back:
            return False
        # Load never refuses a protected request, so it waits until the engines may have room.
        wait_s = min(float(dict(self._refusal.headers)[b"retry-after"]), MAX_BUSY_WAIT_S)
        demand.avoided, demand.not_before, demand.is_retry = frozenset(), now + max(wait_s, 1), True
        self._suspects, self._refusal = [], None
        return True

    def final_error(self, last: EngineError) -> ApiError:
        """Returns the caller's error. If some replica was only busy, a retry may succeed, and a 429 says so."""
        error = self._refusal if self._refusal and len(self.crashed) < MAX_CRASHES_IN_A_ROW else last.for_caller
        no_retry = [(b"x-should-retry", b"false")] * (len(self.crashed) >= MAX_CRASHES_IN_A_ROW)
        # Raising the original, which the engine's error refers to, would make a reference cycle.
        return ApiError(error.status, error.body, error.headers + no_retry, error.code).because(error.reason or "")
