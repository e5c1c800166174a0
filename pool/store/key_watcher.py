"""Follows keys.json, and tells the router who may call and what each key has spent."""

import asyncio
import logging
import math
from pathlib import Path

from pool.config.schema import PoolTable
from pool.errors import PoolError
from pool.store import keys
from pool.store.ledger_writer import LedgerWriter
from router.protocol import Access, Credit, KeySpec
from router.questions import Spent
from router.tenants.auth import digest_of

SPENDING_S = 2.0  # the router also counts spending itself, so it needs fresh sums only this often
OWN_WEIGHT = 0.01  # under overload, customers get their fair shares ahead of `pool selftest`

log = logging.getLogger(__name__)


class KeyWatcher:
    def __init__(self, path: Path, ledger_writer: LedgerWriter) -> None:
        """Raises PoolError if the key file cannot be read."""
        self.keys: tuple[KeySpec, ...] | None = None  # None: the pool is open, and asks for no key
        self.problem = ""
        self.own_secret = keys.new_secret()  # It is never stored, and only the admin API gives it out.
        # A self-test measures one model, and not its fallbacks.
        self._own_key = KeySpec(keys.OWN_NAME, digest_of(self.own_secret.encode()), weight=OWN_WEIGHT, falls_back=False)
        self._path = path
        self._spending = ledger_writer.spending
        self._spent_nano: dict[str, int] = {}
        self._credit_limits: dict[str, int] = {}
        self._credit: dict[str, Credit] = {}
        self._summed_at, self._month_ends_at = -math.inf, 0.0
        self._lock = asyncio.Lock()
        self._stamp = self._file_stamp()
        self._apply(keys.load(path), self._stamp)

    @property
    def has_lost_its_file(self) -> bool:
        """Whether the pool goes by keys that are only in its memory."""
        return bool(self.problem) and self.keys is not None

    async def refresh(self) -> None:
        """Reads the key file again if it has changed, or if the last read failed."""
        async with self._lock:
            if (stamp := await asyncio.to_thread(self._file_stamp)) != self._stamp:
                try:
                    self._apply(await asyncio.to_thread(keys.load, self._path), stamp)
                except PoolError as error:
                    self._stamp = object()  # equal to no file's stamp
                    self._report(f"{error} Until then, the pool keeps the keys that it had.")

    def access(self, settings: PoolTable, now: float) -> Access:
        """Returns the keys and their spending, for the router. `now` is monotonic."""
        self._spending.clock.tick(now)
        if now >= self._summed_at + SPENDING_S or self._month_ends_at != self._spending.month_ends_at:
            month, ever = self._spending.sums()
            self._spent_nano = {key.name: month[key.name] for key in self.keys or () if key.budget_nano is not None}
            self._credit = {name: Credit(limit, ever[name]) for name, limit in self._credit_limits.items()}
            self._summed_at, self._month_ends_at = now, self._spending.month_ends_at
        return Access(
            self.keys,
            self._month_ends_at,
            self._spent_nano,
            settings.public_catalog,
            tuple(settings.cors_origins),
            settings.list_aliases,
            settings.keep_alive_after_s,
            self._own_key,
            self._credit,
        )

    def spent(self, name: str) -> Spent:
        return self._spending.sums().of(name, self._credit_limits.get(name))

    def _apply(self, stored: keys.Keys, stamp: object) -> None:
        if stored.keys:
            self.keys, self.problem = tuple(key.spec for key in stored.live), ""
            live = {key.name for key in self.keys}
            self._credit_limits = {name: limit for name, limit in stored.credit_limits.items() if name in live}
        elif self.keys is not None:
            raise PoolError(f"{self._path} is gone or empty. Restore it from a backup.")
        elif stamp or self._spending.ledger_has_keys:
            cause = "holds no key" if stamp else "is missing, though the ledger has requests that were made with keys"
            self._report(
                f"The pool is open and asks for no key, because {self._path} {cause}. Restore that file, or run `pool "
                "keys create NAME`. To stay open, stop the pool and move both the key file and the ledger away."
            )
        else:
            self.problem = ""
        self._stamp, self._summed_at = stamp, -math.inf

    def _report(self, problem: str) -> None:
        if problem != self.problem:
            log.error("ERROR: %s", problem)
        self.problem = problem

    def _file_stamp(self) -> object:
        """Returns a value that changes whenever the key file does, or None if there is no file."""
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_ino, found.st_mtime_ns, found.st_ctime_ns, found.st_size
