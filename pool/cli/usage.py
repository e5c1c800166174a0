"""`pool usage`: reports requests, tokens and cost from the ledger."""

import csv
import io
import operator
import re
import sys
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from pool.cli.common import Json, known_models, refresh_pool, state_folder
from pool.cli.output import say, say_json, say_table
from pool.errors import UsageError
from pool.store import ledger
from pool.store.ledger_schema import TOTALS
from pool.store.usage_query import DEFAULT_GROUPS, UsageQuery

# Matches cells that a spreadsheet would run as a formula, or convert to a number or a date.
_NOT_TEXT = re.compile(r"[=+\-@'\t\r\uff1d\uff0b\uff0d\uff20]|[\d.$(][\d\s.,:/%eE+()-]*$|(true|false)$", re.IGNORECASE)
_COLUMNS = (*TOTALS[:-1], "cost_usd")
_totals_of = operator.itemgetter(*TOTALS)


@dataclass(frozen=True)
class UsageOptions:
    """Show requests, tokens and cost from the ledger. Needs no running pool."""

    by: Annotated[str, Option(metavar="GROUPS", help="Group by any of key, model, day, tier and sla, with commas.")] = (
        DEFAULT_GROUPS
    )
    month: Annotated[str | None, Option(metavar="YYYY-MM", help="Only this month.")] = None
    since: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The first day, in UTC.")] = None
    until: Annotated[str | None, Option(metavar="YYYY-MM-DD", help="The last day.")] = None
    key: Annotated[str | None, Option(metavar="NAME", help="Only this key.")] = None
    model: Annotated[str | None, Option(metavar="NAME", help="Only this model, by name or alias.")] = None
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False
    as_json: Json = False


def show_usage(options: UsageOptions) -> None:
    query = UsageQuery.of(options.by, options.month, options.since, options.until, options.key, options.model, "--")
    if options.as_csv and options.as_json:
        raise UsageError("Use --csv or --json, not both.")
    status, by = refresh_pool(), query.by
    with ledger.reading(state_folder().ledger) as reader:
        rows = query.rows(
            reader, lambda name: known.owners.get(name, name) if (known := known_models(status)) else name
        )
    if options.as_json:
        say_json({"rows": rows})
    elif options.as_csv:
        _say_csv(by, rows)
    elif rows:
        total = dict.fromkeys(by, "") | {by[0]: "Total"} | {name: sum(row[name] for row in rows) for name in TOTALS}
        header = [name.replace("_", " ").upper() for name in (*by, *_COLUMNS)]
        say_table(header, ([*map(row.get, by), *_figures(row)] for row in (*rows, total)))
    else:
        is_filtered = options.month or options.since or options.until or options.key or options.model
        say("No request fits those options. `pool usage` shows all." if is_filtered else "The ledger is empty.")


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
