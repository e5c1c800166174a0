"""Printing. Names and log lines come from outside, so they are never read as markup or as terminal codes."""

import contextlib
import logging
import re
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec
from rich.cells import cell_len

COUNT_EVERY_S = 5.0

_COUNT = re.compile(r"\d+(?:%$|/\d+$| in flight$)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f](?:(?<=\x1b)\[[0-9;]*[A-Za-z])?")  # with a terminal code's tail


def printable(text: str) -> str:
    return _CONTROL.sub("", text)


def say(text: str = "", aside: bool = False) -> None:
    stream = sys.stderr if aside else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    with contextlib.suppress(OSError):  # a closed terminal must not stop a pool, nor a name that its locale lacks
        print(printable(text).encode(encoding, "replace").decode(encoding), file=stream, flush=True)


def say_json(value: object, indent: int = 2) -> None:
    """Always in UTF-8, whatever the locale."""
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")
    sys.stdout.buffer.flush()


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Never cuts or wraps a cell, so that an id can be copied and a line can be searched."""
    columns = map(_padded, zip(header, *rows, strict=True))
    say("\n".join(["  ".join(row).rstrip() for row in zip(*columns, strict=True)]))


def _padded(column: Sequence[object]) -> list[str]:
    cells = ["-" if cell is None else str(cell) for cell in column]
    widths = list(map(len if "".join(cells).isascii() else cell_len, cells))
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(cells, widths, strict=True)]


class Sayer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


class Narrator:
    """Prints what is new of each subject, with the time since the start. A count is shown only now and then."""

    def __init__(self, aside: bool = False) -> None:
        self._aside = aside  # standard output is kept for JSON
        self._started_at = time.monotonic()
        self._shown: dict[str, tuple[str, float]] = {}

    def tell(self, subject: str, text: str) -> None:
        elapsed_s = time.monotonic() - self._started_at
        shown, shown_at_s = self._shown.get(subject, ("", 0))
        only_counting = _COUNT.sub("", text) == _COUNT.sub("", shown) and elapsed_s - shown_at_s < COUNT_EVERY_S
        if not subject:
            say(text, self._aside)
        elif text != shown and not only_counting:
            self._shown[subject] = text, elapsed_s
            say(f"{elapsed_s:5.0f} s  {subject}: {text}", self._aside)
