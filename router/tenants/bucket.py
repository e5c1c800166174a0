"""A token bucket for a per-minute rate limit. The bucket refills evenly, and may be overdrawn."""


class Bucket:
    def __init__(self, per_minute: int, now: float) -> None:
        self.per_minute = per_minute
        self.level, self.refilled_at = float(per_minute), now

    def take(self, amount: float, now: float) -> float:
        """Takes `amount` and returns 0, or returns the seconds to wait. A full bucket grants any amount, as a debt."""
        if now != self.refilled_at:
            self.adjust(0, now)
        if self.level < amount and self.level < self.per_minute:
            return (min(amount, self.per_minute) - self.level) * 60 / self.per_minute
        self.level -= amount
        return 0

    def adjust(self, used: float, now: float) -> None:
        """Refills the bucket up to `now`, then subtracts `used`. A negative amount is a refund."""
        refilled = min(self.level + (now - self.refilled_at) * self.per_minute / 60, self.per_minute)
        self.level, self.refilled_at = min(refilled - used, self.per_minute), now
