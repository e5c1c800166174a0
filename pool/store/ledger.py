"""The SQLite ledger: one row for each request, and daily totals that remain when old rows are pruned."""

import json
import logging
import math
import operator
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from pool.domain.records import met_sla, missed_targets
from pool.errors import PoolError
from pool.store.folder import StateFolder, write_atomically
from pool.store.ledger_schema import READ_1, TOTALS, VERSION, migration
from router.protocol import Outcome, Record, Usage

DAY_S = 86_400
MAX_HELD_ROWS = 200_000
PRUNED_AT_ONCE = 5000
CHECKED_AT_ONCE = 50_000  # about 10 MB
SPENDING_FILE = "spending.json"
DAMAGE_FIX = "The file is damaged. Move it away to start a new ledger, or stop the pool and restore a backup."
GROUPS = ("day", "key", "model", "tier", "sla")
MAX_NAMESAKES = 20

_NO_DETAILS = dict.fromkeys(("turn", "protected", "slices", "never_started"), 0) | dict.fromkeys(
    ("conversation", "missed", "client_request_id", "ttft_target_s", "pace_target")
)
_ADD_TO_DAY = f"""
INSERT INTO days ({", ".join(GROUPS + TOTALS)}) VALUES (date(? * {DAY_S}, 'unixepoch'), ?, ?, ?, ?{", ?" * len(TOTALS)})
ON CONFLICT DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in TOTALS)}
"""
_NO_USAGE = Usage()
# What an outcome adds to (requests, refused, failed). Any other outcome is a refusal.
_COUNTS = {Outcome.COMPLETED: (1, 0, 0), Outcome.ABANDONED: (1, 0, 0), Outcome.FAILED: (0, 0, 1)}
_VERDICTS = {True: "met", False: "missed", None: ""}

Row = tuple[object, ...]
Group = tuple[int, str, str, str, str]  # as in GROUPS

log = logging.getLogger(__name__)


class Entries:
    """Rows and daily totals that wait to be written. Rows past MAX_HELD_ROWS are dropped, but still totalled."""

    def __init__(self) -> None:
        self.rows: list[tuple[Row, Row | None]] = []  # each request's row, and its details
        self.days: dict[Group, Sequence[int]] = {}
        self.dropped = 0

    @property
    def requests(self) -> int:
        return len(self.rows) + self.dropped

    def add(self, it: Record) -> None:
        usage = it.usage or _NO_USAGE
        tokens = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        day = int(it.ended_at // DAY_S), it.key, it.model or "", it.tier, _VERDICTS[has_met := met_sla(it)]
        self._add_to(day, (*_COUNTS.get(it.outcome, (0, 1, 0)), *tokens, it.cost_nano))
        if len(self.rows) >= MAX_HELD_ROWS:
            self.dropped += 1
            return
        what = it.id, it.ended_at, it.key, it.route, it.model, it.fell_back_from, it.replica
        how = it.tier, str(it.outcome), it.code
        timings = it.queue_s, it.ttft_s, int(it.ttft_estimated), it.duration_s
        why = (
            it.reason,
            it.lost_replica,
            it.flex_because and str(it.flex_because),
            it.choice and str(it.choice),
            it.beside,
        )
        forecast = it.predicted_ttft_s, it.predicted_cached_tokens, it.traceparent and it.traceparent[3:35]
        row = *what, *how, *tokens, int(usage.estimated), it.cost_nano, *timings, *why, *forecast, has_met, it.batch
        self.rows.append((row, _details(it)))

    def extend(self, later: "Entries") -> None:
        self.rows += later.rows
        self.dropped += later.dropped + len(self.rows[MAX_HELD_ROWS:])
        del self.rows[MAX_HELD_ROWS:]
        for day, totals in later.days.items():
            self._add_to(day, totals)

    def _add_to(self, day: Group, totals: Sequence[int]) -> None:
        before = self.days.get(day)
        self.days[day] = tuple(map(operator.add, before, totals)) if before else totals


class Ledger:
    """The queries on an open ledger. Each may raise sqlite3.Error."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    def close(self) -> None:
        with closing(self._db), suppress(sqlite3.Error):  # without a checkpoint, a moved file would lack its last rows
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def write(self, entries: Entries) -> None:
        with self._db:
            self._insert("requests", [row for row, _ in entries.rows])
            self._insert("details", [details for _, details in entries.rows if details])
            self._db.executemany(_ADD_TO_DAY, [(*day, *totals) for day, totals in entries.days.items()])

    def write_once(self, records: list[Record]) -> list[Record]:
        """Writes the records that the ledger does not have yet, and returns those."""
        query = "SELECT id FROM requests WHERE id IN (SELECT value FROM json_each(?))"
        known = {request_id for (request_id,) in self._db.execute(query, [json.dumps([it.id for it in records])])}
        entries = Entries()
        for record in (news := [it for it in records if it.id not in known]):
            entries.add(record)
        self.write(entries)
        return news

    def prune(self, before: float, max_bytes: float) -> bool:
        """Deletes a batch of the oldest rows if they are too old or the file is too large. Returns whether any went."""
        used_pages = self._pragma("page_count") - self._pragma("freelist_count")
        is_full = used_pages * self._pragma("page_size") > max_bytes
        # An id starts with its time in hexadecimal milliseconds, so "g" sorts after every id.
        below = "g" if is_full else f"{max(int(before * 1000), 0):012x}"
        # An id that was made while the clock was behind looks too old, so `ended_at` has to agree.
        oldest = f"SELECT id FROM requests WHERE id < ? AND ended_at < ? ORDER BY id LIMIT {PRUNED_AT_ONCE}"
        limits = below, math.inf if is_full else before
        with self._db:
            return self._db.execute(f"DELETE FROM requests WHERE id IN ({oldest})", limits).rowcount > 0

    def scan(self, after_id: str) -> str:
        """Reads the daily totals and the next batch of rows. Returns the batch's last id, or "" at the table's end."""
        self._db.execute("SELECT count(*) FROM days").fetchone()
        batch_end = f"SELECT id FROM {{}} WHERE id > ? ORDER BY id LIMIT 1 OFFSET {CHECKED_AT_ONCE - 1}"
        if self._has_details():
            self._db.execute(batch_end.format("details"), [after_id]).fetchone()
        self.ids_for(after_id)  # This reads a path through the index.
        return str(next(self._db.execute(batch_end.format("requests"), [after_id]), [""])[0])

    def costs(self, key: str, request_ids: list[str]) -> dict[str, int]:
        query = "SELECT id, cost_nano_usd FROM requests WHERE id IN (SELECT value FROM json_each(?)) AND key = ?"
        return dict(self._db.execute(query, [json.dumps(request_ids), key]))

    def request(self, request_id: str) -> dict[str, Any] | None:
        if (row := self._find("requests", request_id)) is None:
            return None
        details = self._find("details", request_id) if self._has_details() else None
        has_met = None if row["met_sla"] is None else bool(row["met_sla"])
        return row | _NO_DETAILS | (details or {}) | {"met_sla": has_met}

    def ids_for(self, client_request_id: str) -> list[str]:
        """Returns the ids of the latest requests to which their callers gave this id, newest first."""
        if self._pragma("user_version") < 3:
            return []
        query = f"SELECT id FROM details WHERE client_request_id = ? ORDER BY id DESC LIMIT {MAX_NAMESAKES}"
        return [request_id for (request_id,) in self._db.execute(query, [client_request_id])]

    def spent_by_month(self, since: str) -> dict[str, Counter[str]]:
        """Returns nano-dollars by month (YYYY-MM) and key name, from the month `since` on."""
        query = "SELECT substr(day, 1, 7), key, sum(cost_nano_usd) FROM days WHERE day >= ? AND key != '' GROUP BY 1, 2"
        months: dict[str, Counter[str]] = defaultdict(Counter)
        for month, key, spent_nano in self._db.execute(query, [since]):
            months[month][key] = spent_nano
        return months

    def spent_ever(self) -> Counter[str]:
        """Returns nano-dollars by key name, for every key that has made a request."""
        return Counter(dict(self._db.execute("SELECT key, sum(cost_nano_usd) FROM days WHERE key != '' GROUP BY 1")))

    def usage(
        self, by: Sequence[str], since: str = "", until: str = "9", key: str | None = None, model: str | None = None
    ) -> list[dict[str, Any]]:
        """Returns totals grouped `by` some of GROUPS. `since` and `until` are UTC days, and both are included."""
        order = ", ".join(name for name in GROUPS if name in by)
        columns = [f"nullif({name}, '')" for name in by] + [f"sum({name})" for name in TOTALS]
        query = f"""
            SELECT {", ".join(columns)} FROM days
            WHERE day BETWEEN ? AND ? AND key = coalesce(?, key) AND model = coalesce(?, model)
            GROUP BY {order} ORDER BY {order}"""
        names = (*by, *TOTALS)
        return [dict(zip(names, row, strict=True)) for row in self._db.execute(query, [since, until, key, model])]

    def _has_details(self) -> bool:
        return bool(self._db.execute("SELECT 1 FROM sqlite_master WHERE name = 'details'").fetchone())

    def _insert(self, table: str, rows: list[Row]) -> None:
        if rows:
            self._db.executemany(f"INSERT OR IGNORE INTO {table} VALUES (?{', ?' * (len(rows[0]) - 1)})", rows)

    def _find(self, table: str, request_id: str) -> dict[str, Any] | None:
        found = self._db.execute(f"SELECT * FROM {table} WHERE id = ?", [request_id])
        return next((dict(zip((column[0] for column in found.description), row, strict=True)) for row in found), None)

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])


def for_writing(path: Path) -> Ledger:
    """Opens the ledger, and creates it if there is none."""
    if is_missing(path):
        for suffix in ("-wal", "-shm"):  # SQLite would replay a moved ledger's log into the new file
            Path(f"{path}{suffix}").unlink(missing_ok=True)
        with closing(sqlite3.connect(":memory:")) as empty:
            write_atomically(path, empty.executescript(migration(0)).connection.serialize())  # never left empty
    database = sqlite3.connect(path, check_same_thread=False)
    try:
        version = _version(database, path)
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8000000"
        )
        if version < VERSION:
            database.executescript(migration(version))
    except BaseException:
        database.close()
        raise
    return Ledger(database)


@contextmanager
def reading(path: Path) -> Iterator[Ledger]:
    """Opens the ledger for a command, and warns of damage that the command's own queries did not meet."""
    with connected(path) as ledger:
        yield ledger
    try:
        check(path)
    except PoolError as error:
        log.warning("Warning: %s", error)


@contextmanager
def connected(path: Path) -> Iterator[Ledger]:
    """Opens the ledger for queries, whose failures become PoolError. A missing ledger reads as an empty one."""
    try:
        with closing(sqlite3.connect(":memory:" if is_missing(path) else f"{path.as_uri()}?mode=rw", uri=True)) as db:
            if version := _version(db, path):
                yield Ledger(db.executescript(READ_1).connection if version == 1 else db)
                return
        with closing(sqlite3.connect(":memory:")) as empty:
            yield Ledger(empty.executescript(migration(0)).connection)
    except (sqlite3.Error, OSError) as error:
        fix = DAMAGE_FIX if is_damage(error) else "Run this as the pool's user, with space on that disk."
        raise PoolError(f"Cannot read {path}: {error}. {fix}") from None


def check(path: Path, after_id: str = "") -> str:
    """Reads the totals and one batch of rows, and raises PoolError at damage. Returns the next batch's `after_id`."""
    with connected(path) as ledger:  # a new connection has no cached pages that could hide the damage
        return ledger.scan(after_id)


def is_missing(path: Path) -> bool:
    """Returns whether the ledger is still to be created. An empty file is damage if a pool has run in its folder."""
    if not path.exists():
        return True
    is_empty = path.stat().st_size == 0
    if is_empty and (path.with_name(SPENDING_FILE).exists() or StateFolder(path.parent).desired_state.exists()):
        raise sqlite3.DatabaseError("the file is empty")
    return is_empty


def is_damage(error: Exception) -> bool:
    return type(error) is sqlite3.DatabaseError  # a full disk, a lock and the like raise subclasses


def _details(it: Record) -> Row | None:
    missed = ",".join(missed_targets(it)) or None
    if not (it.conversation or it.slices or missed or it.client_request_id):
        return None
    turn, targets = (it.conversation, it.turn, int(it.protected)), (it.ttft_target_s, it.pace_target)
    return it.id, *turn, it.slices, missed, int(it.never_started), it.client_request_id, *targets


def _version(database: sqlite3.Connection, path: Path) -> int:
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > VERSION:
        raise PoolError(f"{path} has format {version}, from a newer gpu-pool. Upgrade, or move the file away.")
    return version
