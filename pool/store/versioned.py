"""Reads and writes a JSON file that states the version of its format."""

from pathlib import Path
from typing import TypeVar

import msgspec

from pool.errors import PoolError
from pool.store.folder import write_atomically


class Versioned(msgspec.Struct):
    version: int


class SaveError(PoolError):
    pass


class DamagedError(PoolError):
    pass


T = TypeVar("T", bound=Versioned)


def version_of(path: Path, fix: str) -> int | None:
    header = _read(path, Versioned, fix)
    return header.version if header else None


def load(path: Path, kind: type[T], newest_version: int, fix: str) -> T | None:
    """Returns None if the file does not exist. `fix` tells the operator what to do about a damaged file."""
    if (version := version_of(path, fix) or 0) > newest_version:
        raise PoolError(f"{path} has format {version}, from a newer gpu-pool. Upgrade, or move the file away.")
    return _read(path, kind, fix)


def save(path: Path, contents: Versioned) -> None:
    try:
        write_atomically(path, msgspec.json.format(msgspec.json.encode(contents, order="deterministic")) + b"\n")
    except OSError as error:
        raise SaveError(f"Cannot write {path}: {error.strerror}. Make space, or mend its permissions.") from None


def _read(path: Path, kind: type[T], fix: str) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        raise PoolError(f"{path} belongs to another user. Run this as that user, or change its owner.") from None
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamagedError(f"Cannot read {path}: {error}. {fix}.") from None
