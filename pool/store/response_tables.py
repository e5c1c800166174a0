"""Stored responses, in an SQLite database that is a file or only in memory. Each method may raise sqlite3.Error.

The turns of a conversation repeat each other, so a key's equal items are stored once, with a count of their uses. The
oldest responses can then go without harm to the later turns.
"""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from pool.errors import PoolError
from router.body.reader import MAX_BODY_BYTES
from router.questions import REPEAT_MARK, Item, Keep, ListInput

VERSION = 1
ROW_BYTES = 400  # what a row takes beside its JSON, with its entries in the indexes
PRUNED_AT_ONCE = 1000

_SIZES = "".join(
    f"""
    CREATE TRIGGER add_{table} AFTER INSERT ON {table} BEGIN
        INSERT INTO owners VALUES (new.owner, new.bytes) ON CONFLICT DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER subtract_{table} AFTER DELETE ON {table} BEGIN
        UPDATE owners SET bytes = bytes - old.bytes WHERE owner = old.owner;
        DELETE FROM owners WHERE owner = old.owner AND bytes = 0;
    END;"""
    for table in ("responses", "items")
)
# `layout` lists the numbers of a response's settings, input, output and streamed items. An item's JSON has a table of
# its own, so that counting a use does not rewrite it.
_SCHEMA = f"""
BEGIN;
CREATE TABLE responses (
    n INTEGER PRIMARY KEY, owner TEXT, id TEXT, created_at REAL, bytes INT, layout TEXT, fields BLOB, UNIQUE (owner, id)
);
CREATE INDEX responses_in_order ON responses (owner, n);
CREATE INDEX responses_by_age ON responses (created_at);
CREATE TABLE items (
    n INTEGER PRIMARY KEY, owner TEXT, digest TEXT, id TEXT, bytes INT, uses INT, UNIQUE (owner, digest)
);
CREATE INDEX items_by_id ON items (owner, id);
CREATE TABLE contents (n INTEGER PRIMARY KEY, json BLOB);
CREATE TABLE owners (owner TEXT PRIMARY KEY, bytes INT);
{_SIZES}
CREATE TRIGGER release AFTER DELETE ON responses BEGIN
    UPDATE items SET uses = uses - 1 WHERE n IN (SELECT atom FROM json_tree(old.layout));
    DELETE FROM items WHERE n IN (SELECT atom FROM json_tree(old.layout)) AND uses = 0;
END;
CREATE TRIGGER forget AFTER DELETE ON items BEGIN DELETE FROM contents WHERE n = old.n; END;
PRAGMA user_version = {VERSION};
COMMIT;
"""
_ANY_OF = "IN (SELECT value FROM json_each(?))"


class ResponseTables:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database
        database.executescript("PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA trusted_schema = ON")
        if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
            raise PoolError(f"it has format {version}, from a newer gpu-pool")
        if not version:
            database.executescript(_SCHEMA)

    @classmethod
    def in_memory(cls, image: bytes = b"") -> Self:
        database = sqlite3.connect(":memory:")
        if image:  # A database that was deserialized cannot grow beyond 1 GiB, so only a copy of it is used.
            with closing(sqlite3.connect(":memory:")) as original:
                original.deserialize(image)
                original.backup(database)
        return cls(database)

    @classmethod
    def in_file(cls, path: Path) -> Self:
        path.touch(0o600)
        return cls(
            sqlite3.connect(path).executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL").connection
        )

    def image(self) -> bytes:
        return self._db.serialize()

    def close(self) -> None:
        self._db.close()

    def add(self, keep: Keep, created_at: float, max_bytes: float) -> None:
        """Stores a response. To make room, the key that holds the most loses its oldest responses."""
        with self._db:
            self._db.execute("DELETE FROM responses WHERE owner = ? AND id = ?", [keep.owner, keep.id])
            numbers = self._use(keep.owner, keep.items)
            parts = [keep.settings], keep.input, keep.output, keep.streamed
            layout = json.dumps([[numbers[item.digest] for item in part] for part in parts])
            row = keep.owner, keep.id, created_at, ROW_BYTES + len(layout) + len(keep.fields), layout, keep.fields
            self._db.execute("INSERT INTO responses VALUES (NULL, ?, ?, ?, ?, ?, ?)", row)
            self._shrink_to(max_bytes)

    def find(self, owner: str, response_id: str, with_input: bool) -> Keep | None:
        query = "SELECT layout, fields FROM responses WHERE owner = ? AND id = ?"
        if not (row := self._db.execute(query, [owner, response_id]).fetchone()):
            return None
        settings, inputs, *outputs = json.loads(row[0])
        parts: list[list[int]] = [settings, inputs if with_input else [], *outputs]
        items = self._load(number for part in parts for number in part)
        (own_settings,), *lists = ([items[number] for number in part] for part in parts)
        return Keep(owner, response_id, row[1], own_settings, *lists)

    def list_input(self, page: ListInput) -> list[Item] | None:
        """A message that was sent twice has the same id twice, and a cursor must tell the two apart."""
        query = "SELECT layout FROM responses WHERE owner = ? AND id = ?"
        if not (row := self._db.execute(query, [page.owner, page.id]).fetchone()):
            return None
        numbers, by_id = json.loads(row[0])[1], dict[str, int]()
        ids = dict(self._db.execute(f"SELECT n, id FROM items WHERE n {_ANY_OF}", [json.dumps(numbers)]))
        for index, number in enumerate(numbers):
            by_id[f"{ids[number]}{REPEAT_MARK}{index}" if ids[number] in by_id else ids[number]] = number
        order = list(reversed(by_id) if page.is_newest_first else by_id)
        start = order.index(page.after) + 1 if page.after in by_id else len(order) if page.after else 0
        items = self._load(by_id[each] for each in order[start : start + page.count])
        return [replace(items[by_id[each]], id=each) for each in order[start : start + page.count]]

    def find_items(self, owner: str, ids: list[str]) -> list[Item] | None:
        """Returns the newest item for each id that has one, or None if no request could hold them all."""
        query = f"SELECT max(n), bytes FROM items WHERE owner = ? AND id {_ANY_OF} GROUP BY id"
        sizes = dict(self._db.execute(query, [owner, json.dumps(ids)]))
        is_too_large = sum(size - ROW_BYTES for size in sizes.values()) > MAX_BODY_BYTES
        return None if is_too_large else list(self._load(sizes).values())

    def delete(self, owner: str, response_id: str) -> bool:
        return self._erase("DELETE FROM responses WHERE owner = ? AND id = ?", owner, response_id)

    def prune(self, before: float, max_bytes: float) -> bool:
        """Deletes a batch of the responses that are too old, and returns whether there were any."""
        with self._db:
            self._shrink_to(max_bytes)
        oldest = f"SELECT n FROM responses WHERE created_at < ? LIMIT {PRUNED_AT_ONCE}"
        return self._erase(f"DELETE FROM responses WHERE n IN ({oldest})", before)

    def try_writing(self) -> None:
        self._db.execute(f"PRAGMA user_version = {VERSION}")

    def everything(self) -> Iterator[tuple[Keep, float]]:
        for owner, response_id, created_at in self._db.execute(
            "SELECT owner, id, created_at FROM responses ORDER BY n"
        ):
            if keep := self.find(owner, response_id, with_input=True):
                yield keep, created_at

    def _use(self, owner: str, items: list[Item]) -> dict[str, int]:
        """Counts one more use of each item, and returns their numbers by digest."""
        unique = {item.digest: item for item in items}
        query = f"UPDATE items SET uses = uses + 1 WHERE owner = ? AND digest {_ANY_OF} RETURNING digest, n"
        numbers = dict(self._db.execute(query, [owner, json.dumps(list(unique))]).fetchall())
        for item in (item for item in unique.values() if item.digest not in numbers):
            row = owner, item.digest, item.id, ROW_BYTES + len(item.json)
            numbers[item.digest] = self._db.execute("INSERT INTO items VALUES (NULL, ?, ?, ?, ?, 1)", row).lastrowid
            self._db.execute("INSERT INTO contents VALUES (?, ?)", [numbers[item.digest], item.json])
        return numbers

    def _load(self, numbers: Iterable[int]) -> dict[int, Item]:
        query = f"SELECT n, id, digest, json FROM items JOIN contents USING (n) WHERE n {_ANY_OF}"
        return {number: Item(*fields) for number, *fields in self._db.execute(query, [json.dumps(list(numbers))])}

    def _shrink_to(self, max_bytes: float) -> None:
        largest = "SELECT owner FROM owners ORDER BY bytes DESC LIMIT 1"
        oldest = f"DELETE FROM responses WHERE n = (SELECT min(n) FROM responses WHERE owner = ({largest}))"
        while self._db.execute("SELECT total(bytes) FROM owners").fetchone()[0] > max_bytes:
            if not self._db.execute(oldest).rowcount:
                break

    def _erase(self, statement: str, *values: object) -> bool:
        with self._db:
            has_erased = self._db.execute(statement, values).rowcount > 0
        if has_erased:  # the log would keep a copy of the prompt
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return has_erased
