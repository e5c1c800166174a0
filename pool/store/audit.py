"""audit.jsonl: one line for each change to the keys, the admin token or the running pool, with who made it."""

import json
import logging
import os
import pwd
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from pool.errors import PoolError
from pool.store.versioned import SaveError, Versioned
from router.units import utc

VERSION = 1
MAX_READ = 10_000

log = logging.getLogger(__name__)


class Actor(NamedTuple):
    name: str
    via: str  # How the change reached the pool. The pool itself establishes this, whatever name a caller gives.

    @classmethod
    def of_command(cls) -> "Actor":
        return cls(os.environ.get("SUDO_USER") or user_name(), "command")


THE_POOL = Actor("gpu-pool", "controller")


class Entry(Versioned):
    at: str
    actor: str
    via: str
    action: str
    subject: str  # A key's name, an operation's id, or a file.
    details: dict[str, Any]


def user_name() -> str:
    with suppress(KeyError):  # A container's user may have no name.
        return pwd.getpwuid(os.geteuid()).pw_name
    return f"#{os.geteuid()}"


def record(path: Path, actor: Actor, action: str, subject: str = "", **details: Any) -> None:
    entry = msgspec.structs.asdict(Entry(VERSION, utc(time.time()), *actor, action, subject, details))
    line = f"{json.dumps(entry, ensure_ascii=False)}\n".encode(errors="replace")  # A caller's text may be no Unicode.
    try:
        with open(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
            is_torn = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"  # as a full disk leaves it
            file.write(b"\n" + line if is_torn else line)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise SaveError(f"Cannot write {path}: {error.strerror}. Make space, or mend its permissions.") from None


def read(path: Path, limit: int, subject: str | None = None) -> list[Entry]:
    """Returns the last entries, oldest first."""
    entries: deque[Entry] = deque(maxlen=limit)
    try:
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    if subject in (None, (entry := msgspec.json.decode(line, type=Entry)).subject):
                        entries.append(entry)
    except OSError as error:
        raise PoolError(f"Cannot read {path}: {error.strerror}. Run this as the pool's user.") from None
    return list(entries)


class AuditWriter:
    """Records a running pool's changes in order, off the event loop. A full disk must not keep it from healing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1)

    def record(self, actor: Actor, action: str, subject: str = "", **details: Any) -> None:
        def write() -> None:
            try:
                record(self._path, actor, action, subject, **details)
            except PoolError as error:
                log.error("ERROR: %s It lacks this change by %s: %s %s", error, actor.name, action, subject)

        self._thread.submit(write)
