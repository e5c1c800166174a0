"""What the folder of files and batches holds after crashes, deletions and the passing of time."""

import os
import sqlite3
from contextlib import closing

import pytest

from pool.control.batches import Batches
from pool.errors import PoolError
from pool.store import ledger
from pool.store.ledger_writer import LedgerWriter
from router.batches import store as batch_store
from router.batches.objects import KEEP_S, Batch, File, Line, Result, Status
from router.errors import ApiError
from router.protocol import Outcome, Record, Usage
from tests.batches.conftest import CHAT

LINES = [Line(b"", number, str(number), 0, 1, 1, 1) for number in (1, 2, 3)]


def upload(store, file_id, size=10, owner="a"):
    store.require_space()
    store.path_of(file_id).write_bytes(bytes(size))
    store.add_file(owner, File(file_id, "in.jsonl", "batch", size, 0, 100), key_bytes=100)


def result(line):
    record = Record(str(line.number), Outcome.COMPLETED, "m", usage=Usage(5, 0, 1), cost_nano=7, key="a", batch="b")
    return Result(line, b"%d\n" % line.number, True, record)


def running(folder):
    upload(store := batch_store.BatchStore(folder), "file-in")
    store.add_batch("a", Batch("batch_1", CHAT, "file-in", None, 0, 50), keep_output_s=60, key_bytes=100)
    store.begin("a", "batch_1", "m", LINES, 1)
    return store


@pytest.fixture
def store(tmp_path):
    return running(tmp_path / "batches")


def stored(store):
    return sorted(path.name for path in store.folder.glob("file-*"))


def test_a_crash_between_the_file_and_the_database_leaves_each_line_one_result(store, monkeypatch):
    store.commit("batch_1", [result(LINES[0])])
    with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
        crash.setattr(batch_store, "_save", lambda *_: 1 / 0)
        store.commit("batch_1", [result(LINES[1])])
    assert store.lines("batch_1", None, 9) == LINES[1:] and store.files("a", "batch_output", None, 9, True, 2) == []
    store.commit("batch_1", [result(LINES[2]), result(LINES[1])])
    store.end("batch_1", Status.COMPLETED, [], 10)
    batch = store.batch("a", "batch_1")
    assert store.path_of(batch.output_file_id).read_bytes() == b"1\n3\n2\n" and batch.error_file_id is None
    assert (batch.request_counts.completed, batch.usage.total_tokens, len(store.charges(9)[0])) == (3, 18, 3)


async def test_a_charge_that_was_billed_just_before_a_crash_is_not_billed_again(store, tmp_path, monkeypatch):
    store.commit("batch_1", list(map(result, LINES)))
    wanted, path = [], tmp_path / "ledger.db"
    with monkeypatch.context() as crash, pytest.raises(PoolError, match="cannot be used"):
        crash.setattr(batch_store.BatchStore, "forget_charges", lambda *_: os.stat(""))
        await Batches(store.folder, first := LedgerWriter(path), wanted.append).step(0)
    await first.close()
    await Batches(store.folder, writer := LedgerWriter(path), wanted.append).step(0)
    assert (wanted, store.charges(9)[0], writer.spending.sums().ever["a"]) == ([False, True], [], 21)
    with ledger.reading(path) as book:
        assert [(it["tier"], it["requests"], it["cost_nano_usd"]) for it in book.usage(["tier"])] == [("batch", 3, 21)]
    await writer.close()


def test_a_deleted_input_stays_unseen_until_its_batch_ends_and_everything_expires(store):
    assert store.delete_file("a", "file-in", 2) and not store.delete_file("a", "file-in", 2)
    assert store.file("a", "file-in", 2) is None and "file-in" in stored(store)
    store.commit("batch_1", list(map(result, LINES)))
    store.end("batch_1", Status.COMPLETED, [], 10)
    assert stored(store) == ["file-1-output"]
    assert store.file("a", "file-1-output", 69) and not store.file("a", "file-1-output", 70)
    for name, written_at in (("file-cut-short", 0), ("file-uploading", KEEP_S)):
        store.path_of(name).touch()
        os.utime(store.path_of(name), (written_at, written_at))
    store.sweep(KEEP_S + 11)
    assert (stored(store), store.batch("a", "batch_1")) == (["file-uploading"], None)


def test_no_file_leaves_while_a_backup_reads_them(store):
    upload(store, "file-2")
    with store.keeping_files():
        assert store.delete_file("a", "file-2", 2) and "file-2" in stored(store)
    store.sweep(2)
    assert "file-2" not in stored(store)


def test_each_key_has_its_own_quota_and_its_own_limit_on_batches(store, monkeypatch):
    with pytest.raises(ApiError) as refusal:
        upload(store, "file-2", size=91)
    assert refusal.value.code == "storage_quota_exceeded"
    upload(store, "file-3", size=100, owner="b")
    monkeypatch.setattr(batch_store, "MAX_UNFINISHED", 1)
    with pytest.raises(ApiError) as refusal:
        store.add_batch("a", Batch("batch_2", CHAT, "file-in", None, 0, 50), 60, 10**6)
    assert refusal.value.code == "too_many_batches"
    assert store.add_batch("b", Batch("batch_3", CHAT, "file-in", None, 0, 50), 60, 10**6).status is Status.FAILED


def test_a_newer_format_is_not_touched(store):
    with closing(sqlite3.connect(store.database)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(sqlite3.Error, match="newer gpu-pool"):
        store.unfinished()


def test_a_batch_needs_room_on_the_disk_and_in_its_keys_quota(store, monkeypatch):
    new = Batch("batch_2", CHAT, "file-in", None, 0, 50)
    with pytest.raises(ApiError) as refusal:
        store.add_batch("a", new, 60, key_bytes=100)
    assert refusal.value.code == "storage_quota_exceeded"
    monkeypatch.setattr("shutil.disk_usage", lambda _: (10**12, 0, 10**8))
    with pytest.raises(OSError, match="nearly full"):
        store.add_batch("a", new, 60, key_bytes=10**6)
