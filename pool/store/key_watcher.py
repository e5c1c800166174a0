"""Who may call a running pool. `pool keys` edits the file, and this follows it."""

import logging
import math
import time
from pathlib import Path

from pool.config.schema import PoolTable
from pool.errors import PoolError
from pool.store import keys
from pool.store.ledger_writer import LedgerWriter
from router.protocol import Access, KeySpec

SPEND_S = 2.0  # the router counts for itself, so it needs the ledger's sums only now and then

log = logging.getLogger(__name__)


class KeyWatcher:
    def __init__(self, path: Path) -> None:
        self.keys: tuple[KeySpec, ...] | None = None  # None: there has never been one
        self.problem = ""
        self._path = path
        self._stamp = self._file_stamp()
        self._spent_nano: dict[str, int] = {}
        self._spent_at, self._month_ends_at = -math.inf, 0.0
        self._read()

    def access(self, settings: PoolTable, ledger_writer: LedgerWriter) -> Access:
        self._follow()
        if time.monotonic() >= self._spent_at + SPEND_S or self._month_ends_at != ledger_writer.month_ends_at:
            self._spent_nano = ledger_writer.spent_nano(
                key.name for key in self.keys or () if key.budget_nano is not None
            )
            self._spent_at, self._month_ends_at = time.monotonic(), ledger_writer.month_ends_at
        origins = tuple(settings.cors_origins)
        return Access(self.keys, self._month_ends_at, self._spent_nano, settings.public_catalog, origins)

    def _follow(self) -> None:
        if (stamp := self._file_stamp()) != self._stamp:
            self._stamp, self._spent_at, self.problem = stamp, -math.inf, ""
            try:
                self._read()
            except PoolError as error:
                self.problem = f"{error} Until then, the pool keeps the keys that it had."
                log.error("ERROR: %s", self.problem)

    def _read(self) -> None:
        stored = keys.load(self._path)
        if stored.keys:
            self.keys = tuple(key.spec for key in stored.live)
        elif self.keys is not None:
            raise PoolError(f"{self._path} is gone or empty. Restore it from a backup.")

    def _file_stamp(self) -> object:
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size
