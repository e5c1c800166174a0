"""The ledger, and `pool usage`."""

import codecs
import csv
import json
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from pool.cli import app
from pool.errors import PoolError, UsageError
from pool.store import ledger
from pool.store.ledger import DAY_S
from pool.store.ledger_writer import LedgerWriter
from router.protocol import CostsWanted, Outcome, Record, Usage

NEW_YEAR = 1_798_761_600  # 2027


def record(at, key="a", model="m", outcome=Outcome.COMPLETED, cost_nano=7):
    billed = {"usage": Usage(10, 4, 2), "cost_nano": cost_nano} if outcome is Outcome.COMPLETED else {}
    return Record(f"{round(at * 1000):012x}{key}", outcome, model, key=key, ended_at=at, **billed)


def totals(path, *by):
    with ledger.reading(path) as book:
        return [(*(row[name] for name in by), row["requests"], row["cost_nano_usd"]) for row in book.usage(by)]


def rows_in(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT count(*) FROM requests").fetchone()[0]


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("POOL_STATE_DIR", str(tmp_path))
    return tmp_path / "ledger.db"


async def keep(path, *records):
    ledger_writer = LedgerWriter(path)
    ledger_writer.note(records)
    await ledger_writer.close()


async def test_spending_outlives_a_restart_and_ends_with_the_month(path):
    await keep(path, record(NEW_YEAR - 32 * DAY_S), record(NEW_YEAR - 9))
    now = NEW_YEAR - 1
    ledger_writer = LedgerWriter(path, lambda: now)
    ledger_writer.note([record(now)])
    await ledger_writer.write()
    assert (ledger_writer.spent_nano(["a", "b"]), ledger_writer.month_ends_at) == ({"a": 14, "b": 0}, NEW_YEAR)
    now = NEW_YEAR
    assert (ledger_writer.spent_nano(["a"]), ledger_writer.month_ends_at) == ({"a": 0}, NEW_YEAR + 31 * DAY_S)
    await ledger_writer.close()


async def test_a_key_is_told_the_cost_of_its_own_requests_only_and_at_once(path):
    ledger_writer, records = LedgerWriter(path), [record(1), record(2, key="b"), record(3, outcome=Outcome.FAILED)]
    ledger_writer.note(records)
    costs = await ledger_writer.costs(CostsWanted(5, "a", [each.id for each in records] + ["') OR 1 --"]))
    assert (costs.serial, costs.nano) == (5, {records[0].id: 7, records[2].id: 0})
    await ledger_writer.close()


async def test_a_full_disk_is_reported_and_loses_no_total(path, monkeypatch, caplog):
    monkeypatch.setattr(ledger, "MAX_HELD_ROWS", 1500)
    ledger_writer = LedgerWriter(path)
    ledger_writer._ledger._db.execute("PRAGMA max_page_count = 5")
    for start in (0, 1000):
        ledger_writer.note(map(record, range(start, start + 1000)))
        await ledger_writer.write()
    assert (
        "disk is full. 2,000 requests are held" in ledger_writer.problem and caplog.text.count("cannot be written") == 1
    )
    ledger_writer._ledger._db.execute("PRAGMA max_page_count = 5000")
    await ledger_writer.close()
    assert (ledger_writer.problem, totals(path, "key"), rows_in(path)) == ("", [("a", 2000, 14_000)], 1500)


async def test_a_ledger_that_is_moved_away_keeps_its_rows_and_a_new_one_begins(path, caplog):
    ledger_writer = LedgerWriter(path)
    ledger_writer.note([record(1)])
    await ledger_writer.write()
    moved = path.rename(path.with_name("moved.db"))
    ledger_writer.note([record(2), record(3)])
    await ledger_writer.close()
    assert (rows_in(moved), rows_in(path), "moved or deleted" in caplog.text) == (1, 2, True)


async def test_old_rows_go_by_age_and_by_size_and_their_totals_stay(path):
    await keep(path, *(record(NEW_YEAR + second) for second in range(20_000)))
    with closing(ledger.for_writing(path)) as book:
        while book.prune(before=NEW_YEAR + 6000, max_bytes=1e9):
            pass
        assert rows_in(path) == 14_000
        while book.prune(before=0, max_bytes=500_000):
            pass
    assert (rows_in(path), totals(path, "day")) == (4000, [("2027-01-01", 20_000, 140_000)])


@pytest.mark.parametrize("opening", [LedgerWriter, lambda path: totals(path, "key")])
def test_a_damaged_or_newer_ledger_is_named_and_left_alone(path, opening):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(PoolError, match="newer"):
        opening(path)
    path.write_text("x" * 500)
    with pytest.raises(PoolError, match="damaged"):
        opening(path)
    assert path.read_text() == "x" * 500


def usage(*args):
    return CliRunner().invoke(app, ["usage", *args], catch_exceptions=False)


def test_usage_groups_and_filters(path):
    assert json.loads(usage("--json").stdout) == {"rows": []} and not path.exists()
    entries = ledger.Entries()
    for each in [
        record(NEW_YEAR - 1),
        record(NEW_YEAR),
        record(NEW_YEAR, "b"),
        record(NEW_YEAR + 1, outcome=Outcome.LIMITED),
    ]:
        entries.add(each)
    with closing(ledger.for_writing(path)) as book:
        book.write(entries)
    (row,) = json.loads(usage("--json", "--key", "a", "--month", "2027-01").stdout)["rows"]
    assert row == {"key": "a", "model": "m", "day": "2027-01-01", "requests": 1, "refused": 1, "failed": 0} | {
        "prompt_tokens": 10,
        "cached_tokens": 4,
        "completion_tokens": 2,
        "cost_nano_usd": 7,
        "cost_usd": 7e-9,
    }
    table = [line.split() for line in usage("--by", "Key").stdout.splitlines()]
    assert [(line[0], line[-1]) for line in table[1:]] == [
        ("a", "0.000000014"),
        ("b", "0.000000007"),
        ("Total", "0.000000021"),
    ]
    for wrong in (["--by", "week"], ["--since", "1/2/27"], ["--month", "2027-13"], ["--csv", "--json"]):
        with pytest.raises(UsageError):
            usage(*wrong)


def test_usage_takes_an_alias_of_the_catalog(path, monkeypatch):
    (catalog := path.with_name("models.toml")).write_text('[models.m]\naliases = ["large"]')
    monkeypatch.setenv("POOL_CONFIG", str(catalog))
    (entries := ledger.Entries()).add(record(NEW_YEAR))
    with closing(ledger.for_writing(path)) as book:
        book.write(entries)
    assert [row["model"] for row in json.loads(usage("--json", "--model", "large").stdout)["rows"]] == ["m"]
    assert "No request fits" in usage("--model", "other").stdout


def test_names_stay_text_in_a_spreadsheet(path):
    names = {"=1+1": "'=1+1", "007": "'007", 'é, "b"': 'é, "b"', "x;@a": "x;'@a", "7b-team": "7b-team"}
    entries = ledger.Entries()
    for name in names:
        entries.add(record(1, name, "-m"))
    with closing(ledger.for_writing(path)) as book:
        book.write(entries)
    data = usage("--csv").stdout_bytes
    rows = list(csv.DictReader(data.decode("utf-8-sig").splitlines()))
    assert data.startswith(codecs.BOM_UTF8)
    assert {(row["key"], row["model"]) for row in rows} == {(each, "'-m") for each in names.values()}
