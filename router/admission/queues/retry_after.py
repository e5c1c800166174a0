"""Chooses Retry-After. Refused requests are spread over the time that their work needs, so their retries succeed."""

import math

SOONEST_S = 1.0
LATEST_S = 60.0  # the SDKs ignore a longer Retry-After
_GOLDEN = 0.6180339887


class RetrySlots:
    def __init__(self) -> None:
        self._booked_until = -math.inf
        self._overflow = 0

    def book(self, work_s: float, now: float) -> float:
        """Reserves the next free slot for a refused request, and returns the seconds until that slot."""
        slot = max(self._booked_until + work_s, now + SOONEST_S)
        if slot <= now + LATEST_S:
            self._booked_until = slot
            return slot - now
        self._overflow += 1  # multiples of the golden ratio cover a range evenly, however many there are
        return LATEST_S * (1 + self._overflow * _GOLDEN % 1) / 2
