"""`pool usage`: reports requests, tokens and cost from the ledger."""

import csv
import io
import operator
import re
import sys
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

from typer import Option

from pool.cli.common import Json, known_models, refresh_pool, state_folder
from pool.cli.output import say, say_json, say_table
from pool.errors import UsageError
from pool.store import ledger
from pool.store.ledger import GROUPS, TOTALS

# Matches cells that a spreadsheet would run as a formula, or convert to a number or a date.
_NOT_TEXT = re.compile(r"[=+\-@'\t\r\uff1d\uff0b\uff0d\uff20]|[\d.$(][\d\s.,:/%eE+()-]*$|(true|false)$", re.IGNORECASE)
_COLUMNS = (*TOTALS[:-1], "cost_usd")
_totals_of = operator.itemgetter(*TOTALS)


@dataclass(frozen=True)
class UsageOptions:
    """Show requests, tokens and cost from the ledger. Needs no running pool."""

    by: Annotated[str, Option(metavar="GROUPS", help="Any of key, model and day.")] = "key,model,day"
    month: Annotated[str | None, Option(metavar="YYYY-MM", help="Only this month.")] = None
    since: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The first day, in UTC.")] = None
    until: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The last day.")] = None
    key: Annotated[str | None, Option(metavar="NAME", help="Only this key.")] = None
    model: Annotated[str | None, Option(metavar="NAME", help="Only this model, by name or alias.")] = None
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False
    as_json: Json = False


def show_usage(options: UsageOptions) -> None:
    by = list(dict.fromkeys(re.findall(r"[^\s,;]+", options.by.lower())))
    if not by or set(by) - set(GROUPS):
        raise UsageError(f"--by {options.by!r} is not a grouping. Use some of key, model and day, with commas.")
    if options.as_csv and options.as_json:
        raise UsageError("Use --csv or --json, not both.")
    period = _period(options)
    status = refresh_pool()
    with ledger.reading(state_folder().ledger) as reader:
        rows = reader.usage(by, *period, options.key, options.model)
        # The ledger stores no aliases. The name is tried as given first, since it may be that of a removed model.
        if options.model and not rows and (known := known_models(status)):
            rows = reader.usage(by, *period, options.key, known.owners.get(options.model, options.model))
    if options.as_json:
        say_json({"rows": [row | {"cost_usd": row["cost_nano_usd"] / 1e9} for row in rows]})
    elif options.as_csv:
        _say_csv(by, rows)
    elif rows:
        total = dict.fromkeys(by, "") | {by[0]: "Total"} | {name: sum(row[name] for row in rows) for name in TOTALS}
        header = [name.replace("_", " ").upper() for name in (*by, *_COLUMNS)]
        say_table(header, ([*map(row.get, by), *_figures(row)] for row in (*rows, total)))
    else:
        is_filtered = options.month or options.since or options.until or options.key or options.model
        say("No request fits those options. `pool usage` shows all." if is_filtered else "The ledger is empty.")


def _period(options: UsageOptions) -> tuple[str, str]:
    if options.month is not None:
        if options.since or options.until:
            raise UsageError("Use --month, or --since and --until.")
        first = _day(f"{options.month}-01", "--month takes a month, such as 2026-12.")
        return first, f"{first[:8]}31"
    since, until = (
        otherwise if given is None else _day(given, f"{flag} takes a day, such as 2026-12-01.")
        for flag, given, otherwise in (("--since", options.since, ""), ("--until", options.until, "9999-12-31"))
    )
    if since > until:
        raise UsageError("--since is after --until. Swap them.")
    return since, until


def _day(text: str, otherwise: str) -> str:
    try:
        return date.fromisoformat(text.strip()).isoformat()
    except ValueError:
        raise UsageError(otherwise) from None


def _figures(row: dict[str, Any]) -> list[object]:
    *counts, nano = _totals_of(row)
    return [*counts, f"{nano // 10**9}.{nano % 10**9:09d}"]


def _say_csv(by: list[str], rows: list[dict[str, Any]]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow([*by, *_COLUMNS])
    writer.writerows(
        [*(row[name] if name == "day" else _as_text(row[name]) for name in by), *_figures(row)] for row in rows
    )
    # Excel needs a byte order mark to read UTF-8. Other programs dislike the mark, so ASCII output has none.
    sys.stdout.buffer.write(text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig"))


def _as_text(name: str | None) -> str:
    """Escapes a name for spreadsheets. Each part after a semicolon is escaped too, as many locales split there."""
    return ";".join(f"'{part}" if _NOT_TEXT.match(part.lstrip(' "')) else part for part in (name or "").split(";"))
