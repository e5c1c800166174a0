"""What each key has spent in each month. A copy in spending.json upholds the budgets if the ledger is damaged."""

import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from pool.errors import PoolError
from pool.store import ledger, versioned
from pool.store.clock import SteadyClock

VERSION = 1
HISTORY_S = 62 * ledger.DAY_S  # past months are kept, because the clock may return to them


class SpendingFile(versioned.Versioned):
    earliest_date: float
    month: str  # YYYY-MM
    spent_nano: dict[str, dict[str, int]]  # by month, then by key name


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
        self.ledger_has_keys = False
        try:
            with ledger.connected(ledger_path) as stored:
                for month, spent in stored.spent_by_month(since).items():
                    self._months[month] = self._months.get(month, Counter()) | spent
                self.ledger_has_keys = stored.has_keys()
        except PoolError:
            if not saved:
                raise
        if damage and not self.ledger_has_keys:
            raise damage

    @property
    def month_ends_at(self) -> float:
        today = datetime.fromtimestamp(self.clock.date, UTC)
        return datetime(today.year + today.month // 12, today.month % 12 + 1, 1, tzinfo=UTC).timestamp()

    def this_month(self) -> Counter[str]:
        """Returns the current month's nano-dollars by key name. The caller may add to the counter."""
        previous, self._month = self._month, _month_of(self.clock.date)
        spent = self._months.setdefault(self._month, Counter())
        if previous > self._month:  # the clock was ahead, so the later month's requests were really made in this month
            spent.update(self._months.get(previous))
        return spent

    def snapshot(self) -> SpendingFile:
        months = {month: dict(spent) for month, spent in self._months.items()}
        return SpendingFile(VERSION, self.clock.earliest, self._month, months)


def _month_of(date: float) -> str:
    return time.strftime("%Y-%m", time.gmtime(date))
