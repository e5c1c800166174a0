"""A token bucket for a per-minute rate limit. The bucket refills evenly, and may be overdrawn."""

_HEADERS = b"x-ratelimit-limit-UNIT: %d\r\nx-ratelimit-remaining-UNIT: %%d\r\nx-ratelimit-reset-UNIT: %%.3fs\r\n"


class Bucket:
    def __init__(self, unit: bytes, per_minute: int, now: float) -> None:
        self.per_minute = per_minute
        self._header_template = _HEADERS.replace(b"UNIT", unit) % per_minute
        self._level, self._refilled_at = float(per_minute), now

    def take(self, amount: float, now: float) -> float:
        """Takes `amount` and returns 0, or returns the seconds to wait. A full bucket grants any amount, as a debt."""
        self.adjust(0, now)
        if self._level < amount and self._level < self.per_minute:
            return (min(amount, self.per_minute) - self._level) * 60 / self.per_minute
        self._level -= amount
        return 0

    def adjust(self, used: float, now: float) -> None:
        """Refills the bucket up to `now`, then subtracts `used`. A negative amount is a refund."""
        refilled = min(self._level + (now - self._refilled_at) * self.per_minute / 60, self.per_minute)
        self._level, self._refilled_at = min(refilled - used, self.per_minute), now

    def header_lines(self, refund: float) -> bytes:
        level = min(self._level + refund, self.per_minute)
        return self._header_template % (max(level, 0), 60 * (1 - level / self.per_minute))
