"""A question about the ledger's totals. `pool usage` and the admin API both check and answer it here."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Any

from pool.errors import UsageError
from pool.store.ledger import GROUPS, Ledger

DEFAULT_GROUPS = "key,model,day"


@dataclass(frozen=True)
class UsageQuery:
    by: list[str]
    since: str
    until: str
    key: str | None
    model: str | None

    @classmethod
    def of(
        cls,
        by: str,
        month: str | None,
        since: str | None,
        until: str | None,
        key: str | None,
        model: str | None,
        mark: str,
    ) -> "UsageQuery":
        """`mark` precedes the name of a parameter in a message: "--" for a command."""
        groups = list(dict.fromkeys(re.findall(r"[^\s,;]+", by.lower())))
        if not groups or set(groups) - set(GROUPS):
            raise UsageError(f"{mark}by {by[:200]!r} is not a grouping. Use some of {', '.join(GROUPS)}, with commas.")
        if month is not None:
            if since or until:
                raise UsageError(f"Use {mark}month, or {mark}since and {mark}until.")
            first = _day(f"{month}-01", f"{mark}month takes a month, such as 2026-12.")
            return cls(groups, first, f"{first[:8]}31", key, model)
        first = "" if since is None else _day(since, f"{mark}since takes a day, such as 2026-12-01.")
        last = "9999-12-31" if until is None else _day(until, f"{mark}until takes a day, such as 2026-12-01.")
        if first > last:
            raise UsageError(f"{mark}since is after {mark}until. Swap them.")
        return cls(groups, first, last, key, model)

    def rows(self, ledger: Ledger, owner_of: Callable[[str], str]) -> list[dict[str, Any]]:
        """`owner_of` gives the model that an alias stands for."""
        rows = ledger.usage(self.by, self.since, self.until, self.key, self.model)
        # The ledger stores no aliases. The name is tried as given first, since it may be that of a removed model.
        if self.model and not rows:
            rows = ledger.usage(self.by, self.since, self.until, self.key, owner_of(self.model))
        return [row | {"cost_usd": row["cost_nano_usd"] / 1e9} for row in rows]


def _day(text: str, otherwise: str) -> str:
    try:
        return date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        raise UsageError(otherwise) from None
