"""The folder that holds files and batches: batches.db, and beside it each file under its id. Every method blocks."""

import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from router import errors
from router.batches.objects import KEEP_S, Batch, File, Line, Mistake, Mistakes, Result, Status
from router.protocol import Record

VERSION = 1
MAX_FILES = MAX_BATCHES = 10_000  # of one key
MAX_UNFINISHED = 100  # batches of one key
RESERVE_BYTES, RESERVE_SHARE = 10**9, 0.05  # the smaller part of the disk stays free for the ledger and the logs
JOURNAL_BYTES = 100_000  # with less free, a file must go before its deletion can be recorded
ORPHAN_S = 3600  # longer than any upload may take
LOCK_WAIT_S = 20.0

FAILURES = (sqlite3.Error, OSError)

# A result file has a row from its batch's start, with the length that has been committed, and no expiry yet.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS files (
    id TEXT PRIMARY KEY, filename TEXT, purpose TEXT, bytes INT, created_at INT, expires_at INT, owner TEXT
);
CREATE INDEX IF NOT EXISTS files_by_owner ON files (owner, id);
CREATE TABLE IF NOT EXISTS batches (id TEXT PRIMARY KEY, owner TEXT, ended_at INT, keep_output_s INT, json TEXT);
CREATE INDEX IF NOT EXISTS batches_by_owner ON batches (owner, id);
CREATE INDEX IF NOT EXISTS batches_by_end ON batches (ended_at, owner);
CREATE TABLE IF NOT EXISTS lines (
    batch TEXT, rank BLOB, number INT, custom_id TEXT, offset INT, size INT,
    most_prompt_tokens INT, most_output_tokens INT, PRIMARY KEY (batch, rank, number)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS charges (n INTEGER PRIMARY KEY, record TEXT);
PRAGMA user_version = {VERSION};
COMMIT;
"""
_FILE = "SELECT id, filename, purpose, bytes, created_at, expires_at FROM files WHERE owner = ? AND expires_at > ?"
_IN_USE = "SELECT json_extract(json, '$.input_file_id') FROM batches WHERE ended_at IS NULL"
_ENDS = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)

_decode = msgspec.json.Decoder(Batch).decode


class Unfinished(NamedTuple):
    owner: str
    batch: Batch


class BatchStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.database = folder / "batches.db"

    def path_of(self, file_id: str) -> Path:
        return self.folder / file_id

    # Files

    def require_space(self) -> None:
        self.folder.mkdir(0o700, exist_ok=True)
        total, _, free = shutil.disk_usage(self.folder)
        if free < min(RESERVE_BYTES, RESERVE_SHARE * total):
            raise OSError(f"the disk is nearly full, with {free / 1e6:,.0f} MB free")

    def require_quota(self, owner: str, more_bytes: int, key_bytes: int) -> None:
        with self._open() as db:
            _require_quota(db, owner, more_bytes, key_bytes)

    def add_file(self, owner: str, file: File, key_bytes: int) -> None:
        """The file's bytes are already at its path."""
        self._sync_folder()
        with self._transaction() as db:
            _require_quota(db, owner, file.bytes, key_bytes)
            if db.execute("SELECT count(*) FROM files WHERE owner = ?", [owner]).fetchone()[0] >= MAX_FILES:
                raise errors.api_error(400, "too_many_files", f"A key may keep {MAX_FILES:,} files. Delete some.")
            db.execute("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?)", [*msgspec.structs.astuple(file)[:6], owner])

    def file(self, owner: str, file_id: str, date: float) -> File | None:
        with self._open() as db:
            return next((File(*row) for row in db.execute(f"{_FILE} AND id = ?", [owner, date, file_id])), None)

    def files(
        self, owner: str, purpose: str | None, after: str | None, count: int, is_newest_first: bool, date: float
    ) -> list[File]:
        query = f"{_FILE} AND purpose = coalesce(?, purpose) {_page(after, is_newest_first)}"
        with self._open() as db:
            return [File(*row) for row in db.execute(query, [owner, date, purpose, after, count])]

    def delete_file(self, owner: str, file_id: str, date: float) -> bool:
        if not self.file(owner, file_id, date):
            return False
        if shutil.disk_usage(self.folder).free < JOURNAL_BYTES:
            self.path_of(file_id).unlink(missing_ok=True)
        with self._transaction() as db:
            db.execute("UPDATE files SET expires_at = 0 WHERE id = ?", [file_id])
        self._remove_expired(0)
        return True

    # Batches

    def add_batch(self, owner: str, batch: Batch, keep_output_s: int, key_bytes: int) -> Batch:
        self.require_space()
        with self._transaction() as db:
            (listed_bytes,) = db.execute("SELECT total(length(json)) FROM batches WHERE owner = ?", [owner]).fetchone()
            _require_quota(db, owner, listed_bytes, key_bytes)
            unfinished = "SELECT count(*) FROM batches WHERE ended_at IS NULL AND owner = ?"
            if db.execute(unfinished, [owner]).fetchone()[0] >= MAX_UNFINISHED:
                message = f"A key may have {MAX_UNFINISHED} unfinished batches. Wait for one to end, or cancel one."
                raise errors.api_error(429, "too_many_batches", message, retry_after_s=60)
            oldest = f"SELECT id FROM batches WHERE owner = ? ORDER BY id DESC LIMIT -1 OFFSET {MAX_BATCHES - 1}"
            db.execute(f"DELETE FROM batches WHERE id IN ({oldest}) AND ended_at IS NOT NULL", [owner])
            usable = f"{_FILE} AND id = ? AND purpose = 'batch'"
            if not db.execute(usable, [owner, batch.created_at, batch.input_file_id]).fetchone():
                message = (
                    f"The input file {errors.quoted(batch.input_file_id)} was not found. Upload it with purpose batch."
                )
                batch.errors = Mistakes([Mistake("invalid_request", message, param="input_file_id")])
                batch.enter(Status.FAILED, batch.created_at)
            db.execute("INSERT INTO batches VALUES (?, ?, NULL, ?, '')", [batch.id, owner, keep_output_s])
            _save(db, batch)
        return batch

    def batch(self, owner: str, batch_id: str) -> Batch | None:
        with self._open() as db:
            rows = db.execute("SELECT json FROM batches WHERE owner = ? AND id = ?", [owner, batch_id])
            return next((_decode(json) for (json,) in rows), None)

    def batches(self, owner: str, after: str | None, count: int, is_newest_first: bool) -> list[Batch]:
        query = f"SELECT json FROM batches WHERE owner = ? {_page(after, is_newest_first)}"
        with self._open() as db:
            return [_decode(json) for (json,) in db.execute(query, [owner, after, count])]

    def cancel(self, batch_id: str, date: float) -> Batch:
        with self._changing(batch_id) as (_, batch):
            if batch.status in (Status.VALIDATING, Status.IN_PROGRESS):
                batch.enter(Status.CANCELLING, date)
        return batch

    # The runner's steps

    def unfinished(self) -> list[Unfinished]:
        """Returns them oldest first."""
        with self._open() as db:
            rows = db.execute("SELECT owner, json FROM batches WHERE ended_at IS NULL ORDER BY +id")
            return [Unfinished(owner, _decode(json)) for owner, json in rows]

    def begin(self, owner: str, batch_id: str, model: str, lines: Sequence[Line], date: float) -> None:
        for file_id in _result_files(batch_id):
            self.path_of(file_id).touch(0o600)
        self._sync_folder()
        with self._changing(batch_id) as (db, batch):
            if batch.status is Status.VALIDATING:
                batch.model, batch.request_counts.total = model, len(lines)
                batch.enter(Status.IN_PROGRESS, date)
                db.executemany("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, ?, ?)", ((batch_id, *it) for it in lines))
                for file_id, kind in zip(_result_files(batch_id), ("output", "error"), strict=True):
                    row = file_id, f"{batch_id}_{kind}.jsonl", int(date), owner
                    db.execute("INSERT INTO files VALUES (?, ?, 'batch_output', 0, ?, NULL, ?)", row)

    def lines(self, batch_id: str, after: Line | None, count: int) -> list[Line]:
        """Returns the next lines that have no result."""
        query = """SELECT rank, number, custom_id, offset, size, most_prompt_tokens, most_output_tokens FROM lines
                   WHERE batch = ? AND (rank, number) > (?, ?) ORDER BY rank, number LIMIT ?"""
        with self._open() as db:
            return [Line(*row) for row in db.execute(query, [batch_id, *(after or (b"", 0))[:2], count])]

    def commit(self, batch_id: str, results: Sequence[Result]) -> None:
        sizes = {
            file_id: self._append(file_id, texts)
            for file_id, is_success in zip(_result_files(batch_id), (True, False), strict=True)
            if (texts := [result.json for result in results if result.is_success == is_success])
        }
        with self._changing(batch_id) as (db, batch):
            for result in results:
                batch.count(result)
            db.executemany("UPDATE files SET bytes = ?2 WHERE id = ?1", sizes.items())
            done = ((batch_id, result.line.rank, result.line.number) for result in results)
            db.executemany("DELETE FROM lines WHERE batch = ? AND rank = ? AND number = ?", done)
            charges = ([msgspec.json.encode(result.record)] for result in results if result.record)
            db.executemany("INSERT INTO charges VALUES (NULL, ?)", charges)

    def end(self, batch_id: str, status: Status, mistakes: list[Mistake], date: float) -> None:
        """Ends a batch, and offers the result files that have lines."""
        with self._changing(batch_id) as (db, batch):
            db.execute("DELETE FROM lines WHERE batch = ?", [batch_id])
            (keep_s,) = db.execute("SELECT keep_output_s FROM batches WHERE id = ?", [batch_id]).fetchone()
            offered: list[str | None] = []
            for file_id in _result_files(batch_id):
                if size := self.path_of(file_id).exists() and _size_of(db, file_id):
                    os.truncate(self.path_of(file_id), size)
                times = int(date), int(date) + keep_s if size else 0
                db.execute("UPDATE files SET created_at = ?, expires_at = ? WHERE id = ?", [*times, file_id])
                offered.append(file_id if size else None)
            batch.output_file_id, batch.error_file_id = offered
            batch.errors = Mistakes(mistakes) if mistakes else None
            batch.enter(Status.CANCELLED if batch.status is Status.CANCELLING else status, date)
            batch.finalizing_at = batch.completed_at
        self._remove_expired(0)

    # The control plane's steps

    def charges(self, count: int) -> tuple[list[Record], int]:
        """Returns the oldest records that are still to be billed, and the number of the last."""
        with self._open() as db:
            rows = db.execute("SELECT n, record FROM charges ORDER BY n LIMIT ?", [count]).fetchall()
        return [msgspec.json.decode(record, type=Record) for _, record in rows], rows[-1][0] if rows else 0

    def forget_charges(self, last: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM charges WHERE n <= ?", [last])

    def sweep(self, date: float) -> None:
        """Deletes what has expired, and the files of uploads that a crash cut short."""
        self._remove_expired(date)
        with self._transaction() as db:
            db.execute("DELETE FROM batches WHERE ended_at < ?", [date - KEEP_S])
        known = set(self.listed_files(self.database))
        for path in self.folder.glob("file-*"):
            with suppress(FileNotFoundError):
                if path.name not in known and path.stat().st_mtime < date - ORPHAN_S:
                    path.unlink()

    @contextmanager
    def keeping_files(self) -> Iterator[None]:
        """No file leaves the folder during the block, so that a backup finds all that its database lists."""
        with (self.folder / "removal.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @staticmethod
    def listed_files(database: Path) -> list[str]:
        with closing(sqlite3.connect(database)) as db:
            return [file_id for (file_id,) in db.execute("SELECT id FROM files")]

    def _remove_expired(self, date: float) -> None:
        """An input file stays, unseen, for as long as a batch needs it."""
        with (self.folder / "removal.lock").open("a") as lock, suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            with self._transaction() as db:
                delete = f"DELETE FROM files WHERE expires_at <= ? AND id NOT IN ({_IN_USE}) RETURNING id"
                removed = db.execute(delete, [date]).fetchall()
            for (file_id,) in removed:
                self.path_of(file_id).unlink(missing_ok=True)

    def _append(self, file_id: str, texts: list[bytes]) -> int:
        """Writes after the file's committed part, in place of what a crash has left there. Returns the new length."""
        with self._open() as db, self.path_of(file_id).open("r+b") as file:
            file.seek(file.truncate(_size_of(db, file_id)))
            file.writelines(texts)
            file.flush()
            os.fsync(file.fileno())
            return file.tell()

    def _sync_folder(self) -> None:
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    @contextmanager
    def _changing(self, batch_id: str) -> Iterator[tuple[sqlite3.Connection, Batch]]:
        with self._transaction() as db:
            yield db, (batch := _decode(db.execute("SELECT json FROM batches WHERE id = ?", [batch_id]).fetchone()[0]))
            _save(db, batch)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._open() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        self.folder.mkdir(0o700, exist_ok=True)
        with closing(sqlite3.connect(self.database, LOCK_WAIT_S)) as db:
            if (version := db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise sqlite3.DatabaseError(f"it has format {version}, from a newer gpu-pool")
            if not version:
                db.executescript(_SCHEMA)
            yield db


def _result_files(batch_id: str) -> tuple[str, str]:
    """Returns the ids of a batch's output file and error file."""
    stem = batch_id.replace("batch_", "file-")
    return f"{stem}-output", f"{stem}-error"


def _page(after: str | None, is_newest_first: bool) -> str:
    """Ids begin with their time, so a cursor still works after its file has been deleted."""
    beyond, direction = ("<", "DESC") if is_newest_first else (">", "ASC")
    return f"AND {f'id {beyond} ?' if after else '? IS NULL'} ORDER BY id {direction} LIMIT ?"


def _save(db: sqlite3.Connection, batch: Batch) -> None:
    ended_at = getattr(batch, f"{batch.status}_at") if batch.status in _ENDS else None
    row = msgspec.json.encode(batch).decode(), ended_at, batch.id
    db.execute("UPDATE batches SET json = ?, ended_at = ? WHERE id = ?", row)


def _size_of(db: sqlite3.Connection, file_id: str) -> int:
    return int(db.execute("SELECT total(bytes) FROM files WHERE id = ?", [file_id]).fetchone()[0])


def _require_quota(db: sqlite3.Connection, owner: str, more_bytes: int, key_bytes: int) -> None:
    (used,) = db.execute("SELECT total(bytes) FROM files WHERE owner = ?", [owner]).fetchone()
    if used + more_bytes > key_bytes:
        message = (
            f"A key's files may take {key_bytes / 1e6:,g} MB, and this key's would take {(used + more_bytes) / 1e6:,g} "
            "MB. Delete some with DELETE /v1/files/{id}, or ask the operator for more."
        )
        raise errors.api_error(400, "storage_quota_exceeded", message)
