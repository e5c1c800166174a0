"""Prints the commands' output. Names and log lines come from outside, so terminal codes are stripped from them."""

import contextlib
import logging
import os
import queue
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

import msgspec
from rich.cells import cell_len

COUNT_EVERY_S = 5.0
MAX_BACKLOG = 10_000  # Lines beyond this many that wait for a blocked terminal are dropped.

_COUNT = re.compile(r"\d+(?:%$|/\d+$| in flight$)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f](?:(?<=\x1b)\[[0-9;]*[A-Za-z])?")  # A control code and its tail.
_backlog: queue.Queue[tuple[int, bytes]] | None = None


def printable(text: str) -> str:
    return _CONTROL.sub("", text)


def say(text: str = "", aside: bool = False) -> None:
    """Prints a line, on standard error if `aside` is set. A closed terminal or a narrow locale is never an error."""
    stream = sys.stderr if aside else sys.stdout
    encoding = getattr(stream, "encoding", None) or "utf-8"
    data = f"{printable(text)}\n".encode(encoding, "replace")
    with contextlib.suppress(OSError, queue.Full):
        if _backlog:
            _backlog.put_nowait((stream.fileno(), data))
        else:
            print(data.decode(encoding), end="", file=stream, flush=True)


@contextlib.contextmanager
def output_in_background() -> Iterator[None]:
    """Makes a thread do the printing, so that a paused terminal or a full pipe cannot block a running pool."""
    global _backlog
    backlog = _backlog = queue.Queue(MAX_BACKLOG)

    def write_all() -> None:
        for descriptor, data in iter(backlog.get, (-1, b"")):
            with contextlib.suppress(OSError):
                os.write(descriptor, data)

    (writer := threading.Thread(target=write_all, daemon=True)).start()
    try:
        yield
    finally:
        with contextlib.suppress(queue.Full):
            backlog.put_nowait((-1, b""))
        writer.join(timeout=2)
        _backlog = backlog if writer.is_alive() else None  # Printing would still block.


def say_json(value: object, indent: int = 2) -> None:
    """Prints JSON in UTF-8, whatever the locale."""
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value), indent=indent) + b"\n")
    sys.stdout.buffer.flush()


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. No cell is cut or wrapped, so that an id can be copied and a line can be searched."""
    columns = map(_padded, zip(header, *rows, strict=True))
    say("\n".join(["  ".join(row).rstrip() for row in zip(*columns, strict=True)]))


def gpus_cell(gpus: int, per_replica: int, share: float) -> str:
    """Returns a model's number of GPUs for a table, with the size of its groups or its share of each GPU."""
    if per_replica > 1:
        return f"{gpus} (in groups of {per_replica})"
    return f"{gpus} (at {share:.0%})" if share < 1 else str(gpus)


def _padded(column: Sequence[object]) -> list[str]:
    cells = ["-" if cell is None else str(cell) for cell in column]
    widths = list(map(len if "".join(cells).isascii() else cell_len, cells))
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(cells, widths, strict=True)]


class _TerminalHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


@contextlib.contextmanager
def logging_to_terminal() -> Iterator[None]:
    """Prints the pool's messages, and the warnings of every library, through `say`."""
    logging.getLogger("pool").setLevel(logging.INFO)
    logger = logging.getLogger()
    logger.addHandler(handler := _TerminalHandler())
    try:
        yield
    finally:
        logger.removeHandler(handler)


class Narrator:
    """Prints each subject's progress with the time since the start. A mere change of a count is shown only rarely."""

    def __init__(self, aside: bool = False) -> None:
        self._aside = aside  # With --json, progress goes to standard error.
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
