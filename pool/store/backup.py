"""A backup: one zip file with a consistent copy of all that the state folder keeps, except its logs."""

import logging
import os
import re
import shutil
import sqlite3
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from pool.errors import PoolError, UsageError
from pool.store import audit, keys, ledger, versioned
from pool.store.audit import Actor
from pool.store.desired_state import StateFile
from pool.store.folder import StateFolder, exclusively
from router.batches.store import BatchStore
from router.units import utc

VERSION = 1

_MANIFEST = "backup.json"
# Each is copied before those that follow. So the ledger has every charge that the batches no longer hold, the second
# copy of the spending is not ahead of the ledger, and the audit log has every change of the keys.
_PARTS = (
    "batches",
    ledger.SPENDING_FILE,
    "ledger.db",
    "responses.db",
    "target.json",
    "costs.json",
    "keys.json",
    "admin-token.json",
    "audit.jsonl",
)
_BATCH_FILE = re.compile(r"batches/(batches\.db|file-[0-9a-z-]+)")
_SIDE_FILES = ("", "-wal", "-shm", "-journal")

log = logging.getLogger(__name__)


class Manifest(versioned.Versioned):
    created_at: str
    made_by: str  # the version of gpu-pool


def create(folder: StateFolder, target: Path) -> list[str]:
    """Returns the parts that the backup has. The target is replaced only by a whole backup."""
    folder.require_own()
    if not (parts := [name for name in _PARTS if (folder.path / name).exists()]):
        raise PoolError(f"{folder.path} holds no pool's state. POOL_STATE_DIR names the state folder.")
    if target.exists() and not _is_backup(target):
        raise UsageError(f"{target} exists, and is not a backup. Give the name of a new file.")
    try:
        with tempfile.TemporaryDirectory(prefix=f".{target.name[:50]}-", dir=target.parent) as name:
            (draft := Path(name, "backup")).touch(0o600)
            with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
                archive.writestr(
                    _MANIFEST, msgspec.json.encode(Manifest(VERSION, utc(time.time()), version("gpu-pool")))
                )
                for part in parts:
                    _add(archive, folder, part, Path(name, "copy.db"))
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(target)
    except (OSError, sqlite3.Error) as error:
        raise PoolError(
            f"No backup was made: {error}. Check that the folder of {target} exists and has space."
        ) from None
    return parts


def restore(folder: StateFolder, source: Path, actor: Actor) -> tuple[Manifest, Path | None]:
    """Returns the backup's manifest, and the folder to which the state that it replaced was moved."""
    folder.require_own()
    with _opened(source) as (archive, manifest), folder.owned(), exclusively(folder.keys_lock):
        with tempfile.TemporaryDirectory(prefix=".restoring-", dir=folder.path) as name:
            _unpack(archive, staged := StateFolder(Path(name)))
            keys.load(staged.keys)
            StateFile(staged.desired_state).load()
            ledger.check(staged.ledger)
            aside = _move_aside(folder)
            for part in (part for part in reversed(_PARTS) if (staged.path / part).exists()):
                (staged.path / part).replace(folder.path / part)
        audit.record(folder.audit, actor, "pool.restore", source.name, made_at=manifest.created_at)
    return manifest, aside


def _add(archive: zipfile.ZipFile, folder: StateFolder, name: str, scratch: Path) -> None:
    path, store = folder.path / name, BatchStore(folder.batches)
    if path == folder.batches:
        with store.keeping_files():
            if store.database.exists():
                _add(archive, folder, f"{name}/{store.database.name}", scratch)
                for file_id in BatchStore.listed_files(scratch):
                    if store.path_of(file_id).exists():
                        _add(archive, folder, f"{name}/{file_id}", scratch)
                    else:
                        log.warning("Warning: %s is gone, so the backup lacks it too.", store.path_of(file_id))
    elif path.suffix == ".db":
        scratch.unlink(missing_ok=True)
        with closing(sqlite3.connect(path, 60)) as original, closing(sqlite3.connect(scratch)) as copy:
            original.backup(copy)
            if (verdict := copy.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise PoolError(f"No backup was made, because {path} is damaged ({verdict}). Keep your last backup.")
        archive.write(scratch, name)
    else:
        archive.write(path, name)


def _is_backup(path: Path) -> bool:
    with suppress(PoolError), _opened(path):
        return True
    return False


@contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, Manifest]]:
    try:
        with zipfile.ZipFile(path) as archive:
            if (manifest := msgspec.json.decode(archive.read(_MANIFEST), type=Manifest)).version > VERSION:
                raise PoolError(f"{path} has format {manifest.version}, from a newer gpu-pool. Upgrade first.")
            yield archive, manifest
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, msgspec.DecodeError):
        raise UsageError(
            f"{path} is damaged, or is not a file that `pool backup` wrote. Nothing was changed."
        ) from None
    except OSError as error:
        raise PoolError(f"{path} could not be restored: {error}.") from None


def _unpack(archive: zipfile.ZipFile, folder: StateFolder) -> None:
    members = [it for it in archive.infolist() if it.filename in _PARTS[1:] or _BATCH_FILE.fullmatch(it.filename)]
    if (size := sum(member.file_size for member in members)) > shutil.disk_usage(folder.path).free:
        raise PoolError(f"The backup needs {size / 1e6:,.0f} MB in the state folder. Make space. Nothing was changed.")
    for member in members:
        (path := folder.path / member.filename).parent.mkdir(0o700, exist_ok=True)
        path.touch(0o600)
        with archive.open(member) as packed, path.open("wb") as file:
            shutil.copyfileobj(packed, file)
            file.flush()
            os.fsync(file.fileno())


def _move_aside(folder: StateFolder) -> Path | None:
    paths = [path for part in _PARTS for ending in _SIDE_FILES if (path := folder.path / (part + ending)).exists()]
    if not paths:
        return None
    aside = Path(tempfile.mkdtemp(prefix=f"replaced-{time.strftime('%Y-%m-%d')}-", dir=folder.path))
    for path in paths:
        path.replace(aside / path.name)
    return aside
