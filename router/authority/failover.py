"""Decides whether a request gets another attempt after an engine failed it, and which replicas were to blame."""

import logging
from typing import NamedTuple

from router.admission.replica.breaker import CircuitBreaker
from router.admission.ticket import Demand, Lane
from router.authority.attempt import Attempt
from router.authority.models import Engine
from router.errors import ApiError, EngineError, Fault

MAX_REPLICAS = 8  # that may fail one request
# The request may be what crashed its engines, so it stops after this many crashes in a row with no output between
# them, or this many in all.
MAX_CRASHES_IN_A_ROW, MAX_CRASHES = 2, 3
MAX_BUSY_WAIT_S = 5.0

log = logging.getLogger(__name__)


class _Suspect(NamedTuple):
    breaker: CircuitBreaker
    fault: Fault
    had_output: bool
    waited_s: float


class Failover:
    def __init__(self, request_id: str, began_at: float) -> None:
        self.began_at = began_at
        self.crashed: list[Engine] = []
        self._request_id = request_id
        self._crashes_in_a_row = 0
        self._suspects: list[_Suspect] = []
        self._refusal: ApiError | None = None

    @property
    def is_last_chance(self) -> bool:
        """Whether one more crash would end the request."""
        return self._crashes_in_a_row + 1 >= MAX_CRASHES_IN_A_ROW or len(self.crashed) + 1 >= MAX_CRASHES

    @property
    def is_dangerous(self) -> bool:
        """Whether so many engines have crashed under the request that it must not reach another."""
        return self._crashes_in_a_row >= MAX_CRASHES_IN_A_ROW or len(self.crashed) >= MAX_CRASHES

    def note_output(self, attempt: Attempt, now: float) -> None:
        """Blames the replicas that failed the request, now that another has shown that it can be served."""
        for breaker, fault, had_output, waited_s in self._suspects:
            is_slow_anywhere = fault is Fault.SILENT and not had_output and now - attempt.sent_at >= waited_s
            if not is_slow_anywhere:
                breaker.note_failure(now, needs_restart=fault is not Fault.BUSY, had_output=had_output)
        self._suspects, self._crashes_in_a_row, self._refusal = [], 0, None

    def note_fault(self, attempt: Attempt, error: EngineError, now: float) -> None:
        replica, fault = attempt.replica, error.fault
        assert replica
        log.warning("replica %s: %s", replica.name, error, extra={"request_id": self._request_id})
        if fault in (Fault.MOVED, Fault.DECLINED) or attempt.ticket.terms.lane is Lane.NONE:
            return  # many engines cannot count tokens, and are healthy all the same
        replica.breaker.note_fault(str(error))
        if fault is Fault.UNREACHABLE:
            replica.breaker.note_failure(now, is_certain=True)
        else:
            self._suspects.append(_Suspect(replica.breaker, fault, attempt.has_output, now - attempt.sent_at))
        if fault is Fault.BUSY:
            self._refusal = error.for_caller
        if fault is Fault.SILENT:  # enough time has passed to tell whether the earlier engines really went down
            self.crashed = [it for it in self.crashed if it.down_at >= self.began_at or it.spec.is_stuck]
            self._crashes_in_a_row = min(self._crashes_in_a_row, len(self.crashed))
        if fault in (Fault.CRASH, Fault.SILENT) and attempt.engine and attempt.was_clean:
            self.crashed.append(attempt.engine)  # an engine that was already failing is no evidence
            self._crashes_in_a_row += 1

    def prepare_retry(self, attempt: Attempt, demand: Demand, error: EngineError, now: float) -> bool:
        """Sets the demand up for another attempt, or returns False if there must be none."""
        assert attempt.replica
        if self.is_dangerous:
            return False
        before = frozenset() if attempt.has_output else demand.avoided
        demand.avoided = before | {attempt.replica.name}
        demand.is_retry |= error.fault.earns_retry
        if len(demand.avoided) < MAX_REPLICAS and attempt.model.admission.fleet.others(demand.avoided, demand.adapter):
            return True
        terms = attempt.ticket.terms
        if not (self._refusal and terms.lane is Lane.TURNS and now < terms.give_up_at) or demand.can_fall_back:
            return False
        # Load never refuses a protected request, so it waits until the engines may have room.
        wait_s = min(float(dict(self._refusal.headers)[b"retry-after"]), MAX_BUSY_WAIT_S)
        demand.avoided, demand.not_before, demand.is_retry = frozenset(), now + max(wait_s, 1), True
        self._suspects, self._refusal = [it for it in self._suspects if it.had_output], None
        return True

    def give_up(self, last: EngineError, now: float) -> ApiError:
        """Returns the caller's error. If some replica was only busy, a retry may succeed, and a 429 says so."""
        for suspect in self._suspects:
            if suspect.had_output:  # no other replica can ever confirm a break that cannot be continued
                suspect.breaker.note_failure(now, needs_restart=False, had_output=True)
        error = self._refusal if self._refusal and not self.is_dangerous else last.for_caller
        no_retry = [(b"x-should-retry", b"false")] * self.is_dangerous
        # Raising the original, which the engine's error refers to, would make a reference cycle.
        return ApiError(error.status, error.body, error.headers + no_retry, error.code).because(error.reason or "")
