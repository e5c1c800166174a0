"""Reads a text file in UTF-8 or UTF-16, whichever the user's editor saved."""

import codecs
from pathlib import Path

from pool.errors import UsageError


def read_text(path: Path, max_bytes: int, named_by: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. {named_by} names the file.") from None
    if len(data) > max_bytes:
        raise UsageError(f"{path} is over the limit of {max_bytes >> 20} MiB. Use a shorter file.")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path} is not UTF-8 (line {line}). Save it as UTF-8.") from None
