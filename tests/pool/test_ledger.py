"""The ledger, and `pool usage`."""

import asyncio
import codecs
import csv
import json
import os
import shutil
import sqlite3
from contextlib import ExitStack, closing
from functools import partial

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from pool.cli import app
from pool.config.schema import PoolTable
from pool.errors import PoolError, UsageError
from pool.store import keys, ledger, versioned
from pool.store.key_watcher import KeyWatcher
from pool.store.ledger import DAY_S
from pool.store.ledger_writer import LedgerWriter
from router.protocol import KeySpec, Outcome, Record, Usage
from tests.release.interface import RELEASE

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


class Running:
    """A pool's ledger and keys, on clocks that the test sets. The key `a` has a budget."""

    def __init__(self, path, date=NEW_YEAR - 5 * DAY_S):
        self.path, self.date = path, date
        key = keys.Key(KeySpec("a", "digest", budget_nano=10), "", 0)
        versioned.save(path.with_name("keys.json"), keys.Keys(keys.VERSION, [key], {"a": keys.Account(100)}))
        self.start()

    def start(self):
        self.now = 0
        self.writer = LedgerWriter(self.path, lambda: self.date)
        self.key_watcher = KeyWatcher(self.path.with_name("keys.json"), self.writer)

    async def restart(self):
        await self.writer.close()
        self.start()

    async def wait(self, seconds):
        for step_s in (0, seconds):
            self.now, self.date = self.now + step_s, self.date + step_s
            await self.writer.step(self.now, PoolTable())

    async def bill(self):
        self.writer.note([record(self.date)])
        await self.wait(10)

    @property
    def spent(self):
        return self.key_watcher.access(PoolTable(), self.now).spent_nano["a"]


@pytest.fixture
async def pool(path):
    await (running := Running(path)).bill()
    yield running
    await running.writer.close()


async def test_spending_outlives_a_restart_and_ends_with_the_month(pool):
    await pool.restart()
    await pool.wait(NEW_YEAR - pool.date - 1)
    assert (pool.spent, pool.writer.spending.month_ends_at) == (7, NEW_YEAR)
    await pool.wait(1)
    assert (pool.spent, pool.writer.spending.month_ends_at) == (0, NEW_YEAR + 31 * DAY_S)


async def test_a_month_that_began_while_the_pool_was_down_resets_budgets(pool):
    await pool.writer.close()
    pool.date += 10 * DAY_S
    pool.start()
    await pool.wait(10)
    assert (pool.spent, pool.writer.problem) == (0, "")


@pytest.mark.parametrize("days", [6, 32, 4000, -32, -4000])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_clock_jump_returns_no_budget_and_prunes_no_row(pool, path, days, restarts):
    pool.date += days * DAY_S
    await pool.bill()
    assert pool.spent == 14 and "clock has jumped" in pool.writer.problem
    pool.date -= days * DAY_S
    if restarts:
        await pool.restart()
    await pool.wait(10)
    assert (pool.spent, pool.writer.problem, rows_in(path)) == (14, "", 2)
    assert totals(path, "day") == [("2026-12-27", 2, 14)]
    await pool.wait(6 * DAY_S)
    assert pool.spent == 0


@pytest.mark.parametrize("days", [32, 4000, -32, -4000])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_start_on_a_wrong_clock_loses_no_spending_and_no_row(pool, path, days, restarts):
    pool.date += days * DAY_S
    for _ in range(2):
        await pool.restart()
        await pool.bill()
    pool.date -= days * DAY_S
    if restarts:
        await pool.restart()
    await pool.wait(10)
    assert (pool.spent, rows_in(path)) == (21, 3)
    await pool.restart()
    assert pool.spent == 21
    await pool.wait(40 * DAY_S)
    assert pool.spent == 0


async def test_a_jump_that_lasts_a_day_is_followed(pool, path):
    pool.date += 40 * DAY_S
    await pool.wait(DAY_S - 10)
    assert (pool.spent, rows_in(path)) == (7, 1)
    await pool.wait(10)
    assert (pool.spent, rows_in(path), pool.writer.problem) == (0, 0, "")


def zero_page(path, page):
    with path.open("r+b") as file:
        file.seek(page * 4096)
        file.write(bytes(4096))


DAMAGES = [*(partial(zero_page, page=page) for page in range(6)), partial(os.truncate, length=0)]


@pytest.mark.parametrize("damage", [*DAMAGES, partial(os.truncate, length=8192)])
@pytest.mark.parametrize("is_running", [False, True])
async def test_damage_is_named_and_returns_no_budget(pool, path, caplog, damage, is_running):
    pool.writer.note(record(pool.date + index, cost_nano=0) for index in range(150))
    await pool.restart()
    if is_running:
        damage(path)
        await pool.wait(10)
    else:
        await pool.writer.close()
        damage(path)
        pool.start()
    assert pool.spent == 7 and "damaged. Move it away" in pool.writer.problem and "damaged" in caplog.text
    for command in (["usage"], ["keys", "list"]):
        caplog.clear()
        result = await asyncio.to_thread(CliRunner().invoke, app, command)
        assert "damaged" in f"{result.exception}{caplog.text}"
    await pool.bill()
    path.rename(path.with_name("damaged.db"))
    await pool.wait(10)
    assert (pool.spent, pool.writer.problem) == (14, "")
    await pool.restart()
    assert (pool.spent, pool.writer.problem) == (14, "")


async def test_a_crash_and_then_damage_returns_no_budget(pool, path):
    shutil.copytree(path.parent, copy := path.parent / "crashed")
    os.truncate(copy / path.name, 0)
    assert Running(copy / path.name).spent == 7


async def test_a_large_ledger_is_checked_in_batches(pool, path, monkeypatch):
    monkeypatch.setattr(ledger, "CHECKED_AT_ONCE", 100)
    pool.writer.note(record(pool.date + index) for index in range(500))
    await pool.writer.close()
    zero_page(path, path.stat().st_size // 4096 - 1)
    pool.start()
    assert pool.writer.problem == ""
    for _ in range(5):
        await pool.wait(10)
    assert "damaged" in pool.writer.problem


@pytest.mark.parametrize("damage", [DAMAGES[0], DAMAGES[2], DAMAGES[-1]])
def test_the_pool_does_not_start_if_spending_cannot_be_known(path, damage):
    shutil.copytree(RELEASE / "state", path.parent, dirs_exist_ok=True)
    damage(path)
    with pytest.raises(PoolError, match="damaged"):
        LedgerWriter(path)


@pytest.mark.parametrize("lose", [lambda copy: copy.unlink(), lambda copy: copy.write_text("{")])
async def test_the_ledger_restores_spending_that_its_copy_lacks(pool, path, lose):
    await pool.writer.close()
    lose(path.with_name("spending.json"))
    pool.start()
    assert pool.spent == 7


def test_the_pool_does_not_start_if_the_only_record_of_spending_is_damaged(path):
    path.with_name("spending.json").write_text("{")
    with pytest.raises(PoolError, match=r"spending\.json"):
        LedgerWriter(path)


@pytest.mark.parametrize("pragma", ["", "PRAGMA journal_mode = WAL"])
async def test_a_ledger_whose_creation_was_cut_short_is_created_again(path, caplog, pragma):
    with closing(sqlite3.connect(path)) as database:
        database.execute(pragma)
    await keep(path, record(1))
    assert (rows_in(path), caplog.text) == (1, "")


async def test_a_new_ledger_does_not_inherit_the_log_of_a_moved_one(pool, path):
    shutil.copytree(path.parent, copy := path.parent / "crashed")
    (copy / path.name).unlink()
    restarted = Running(copy / path.name)
    assert (restarted.spent, restarted.writer.problem, rows_in(copy / path.name)) == (7, "", 0)


async def test_a_key_is_told_the_cost_of_its_own_requests_only_and_at_once(path):
    ledger_writer, records = LedgerWriter(path), [record(1), record(2, key="b"), record(3, outcome=Outcome.FAILED)]
    ledger_writer.note(records)
    costs = await ledger_writer.costs("a", [each.id for each in records] + ["') OR 1 --"])
    assert costs == {records[0].id: 7, records[2].id: 0}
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


async def test_an_upgrade_is_refused_while_records_are_held_even_in_the_middle_of_another_write(path):
    ledger_writer = LedgerWriter(path)
    ledger_writer._ledger._db.execute("PRAGMA max_page_count = 5")
    ledger_writer.note(map(record, range(1000)))
    with ExitStack() as undo:
        refusal, _ = await asyncio.gather(ledger_writer.pause(undo), ledger_writer.write(), return_exceptions=True)
    assert "would lose requests" in str(refusal)
    ledger_writer._ledger._db.execute("PRAGMA max_page_count = 5000")
    await ledger_writer.close()
    assert rows_in(path) == 1000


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
        database.execute("PRAGMA user_version = 99")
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


async def test_format_1_keeps_its_totals_and_gains_the_tier_of_the_rows_that_it_still_has(path):
    shutil.copy(RELEASE / "state/ledger.db", path)
    with closing(sqlite3.connect(path)) as database, database:
        billed = "SELECT id FROM requests WHERE cost_nano_usd > 0 ORDER BY id LIMIT 1"
        database.execute(f"DELETE FROM requests WHERE id = ({billed})")
        database.execute(f"UPDATE requests SET tier = 'flex' WHERE id = ({billed})")
        rows = database.execute("SELECT * FROM requests").fetchall()
    with ledger.reading(path) as book:
        before = book.usage(["day", "key", "model"])
    assert [tier for tier, *_ in totals(path, "tier")] == [None]
    await keep(path)
    with ledger.reading(path) as book, closing(sqlite3.connect(path)) as database:
        assert book.usage(["day", "key", "model"]) == before
        assert database.execute("SELECT * FROM requests").fetchall() == [(*row, None, None) for row in rows]
    assert [it[:2] for it in totals(path, "tier")] == [
        (None, 1),
        ("flex", 1),
        ("standard", sum(it["requests"] for it in before) - 2),
    ]


async def test_the_totals_keep_the_tier_and_whether_the_sla_was_met(path):
    kinds = {"in_time": True}, {"in_time": True, "on_pace": False}, {"flex": True}, {"flex": True, "batch": "b"}
    await keep(path, *(replace(record(at), **fields) for at, fields in enumerate(kinds)))
    expected = [("batch", None), ("flex", None), ("standard", "met"), ("standard", "missed")]
    assert totals(path, "tier", "sla") == [(*each, 1, 7) for each in expected]
    with ledger.reading(path) as book:
        assert [book.request(record(at).id)["met_sla"] for at in range(3)] == [True, False, None]
