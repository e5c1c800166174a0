"""Chooses Retry-After. Refused requests are spread over the time that their work needs, so their retries succeed."""

import math

from router.admission.ticket import Caller

SOONEST_S = 1.0
LATEST_S = 60.0  # the SDKs ignore a longer Retry-After
_GOLDEN = 0.6180339887


class RetrySlots:
    """Each caller has its own slots, so that one caller's burst does not lengthen another's wait."""

    def __init__(self) -> None:
        self._booked_until: dict[Caller | None, float] = {}
        self._overflow = 0

    def book(self, caller: Caller | None, work_s: float, soonest_s: float, now: float) -> float:
        """Reserves the caller's next free slot for a refused request, and returns the seconds until that slot."""
        slot = max(self._booked_until.get(caller, -math.inf) + work_s, now + max(soonest_s, SOONEST_S))
        if slot <= now + LATEST_S:
            self._booked_until[caller] = slot
            return slot - now
        self._overflow += 1  # multiples of the golden ratio cover a range evenly, however many there are
        return LATEST_S * (1 + self._overflow * _GOLDEN % 1) / 2
