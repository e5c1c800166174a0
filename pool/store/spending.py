"""What each key has spent. A copy in spending.json upholds budgets and credit if the ledger is damaged."""

import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from msgspec import field

from pool.errors import PoolError
from pool.store import ledger, versioned
from pool.store.clock import SteadyClock
from router.questions import Spent

VERSION = 1
HISTORY_S = 62 * ledger.DAY_S  # past months are kept, because the clock may return to them


class SpendingFile(versioned.Versioned):
    earliest_date: float
    month: str  # YYYY-MM
    spent_nano: dict[str, dict[str, int]]  # by month, then by key name
    spent_ever_nano: dict[str, int] = field(default_factory=dict)


class Sums(NamedTuple):
    """Nano-dollars by key name."""

    month: Counter[str]
    ever: Counter[str]

    def of(self, name: str, credit_limit_nano: int | None) -> Spent:
        return Spent(self.month[name], None if credit_limit_nano is None else credit_limit_nano - self.ever[name])


class Spending:
    def __init__(self, ledger_path: Path, date: Callable[[], float] = time.time) -> None:
        """Takes each total from the ledger or from spending.json, whichever is larger. Raises if neither is usable."""
        self.path = ledger_path.with_name(ledger.SPENDING_FILE)
        saved, damage = None, None
        try:
            saved = versioned.load(self.path, SpendingFile, VERSION, "Restore it, or move it away to forget its sums")
        except versioned.DamagedError as error:
            damage = error
        self.clock = SteadyClock(date, saved.earliest_date if saved else None)
        self._month = saved.month if saved else ""
        since = _month_of(self.clock.earliest - HISTORY_S)
        copies = saved.spent_nano if saved else {}
        self._months = {month: Counter(spent) for month, spent in copies.items() if month >= since}
        self._ever = Counter(saved.spent_ever_nano if saved else {})
        self.ledger_has_keys = False
        try:
            with ledger.connected(ledger_path) as stored:
                for month, spent in stored.spent_by_month(since).items():
                    self._months[month] = self._months.get(month, Counter()) | spent
                self._ever |= (ever := stored.spent_ever())
                self.ledger_has_keys = bool(ever)
        except PoolError:
            if not saved:
                raise
        if damage and not self.ledger_has_keys:
            raise damage

    @property
    def month_ends_at(self) -> float:
        today = datetime.fromtimestamp(self.clock.date, UTC)
        return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC).timestamp()

    def sums(self) -> Sums:
        """The caller may add to the counters."""
        previous, self._month = self._month, _month_of(self.clock.date)
        spent = self._months.setdefault(self._month, Counter())
        if previous > self._month:  # the clock was ahead, so the later month's requests were really made in this month
            spent.update(self._months.get(previous))
        return Sums(spent, self._ever)

    def snapshot(self) -> SpendingFile:
        months = {month: dict(spent) for month, spent in self._months.items()}
        return SpendingFile(VERSION, self.clock.earliest, self._month, months, dict(self._ever))


def _month_of(date: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(date))
