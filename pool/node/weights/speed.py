"""Measures how fast files can be read from storage, bypassing the page cache."""

import contextlib
import fcntl
import mmap
import os
import sys
import threading
import time
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from pathlib import Path

BLOCK_BYTES = 16 << 20
MAX_BYTES = 2 << 30
MAX_S = 2.0
GIVE_UP_S = 10.0


def bytes_per_s(paths: Sequence[Path]) -> float:
    """Returns the files' read speed. Raises OSError if direct reads are not possible or the storage hangs."""
    speed: Future[float] = Future()

    def measure() -> None:
        try:
            speed.set_result(_timed(paths))
        except OSError as error:
            speed.set_exception(error)

    # A read from a lost NFS server never returns, so it runs in a daemon thread that can be abandoned.
    threading.Thread(target=measure, daemon=True).start()
    return speed.result(GIVE_UP_S)


def _timed(paths: Sequence[Path]) -> float:
    total, started_at = 0, time.perf_counter()
    with contextlib.closing(_reads(paths)) as counts:
        for count in counts:
            total += count
            if total >= MAX_BYTES or time.perf_counter() - started_at >= MAX_S:
                break
    return total / (time.perf_counter() - started_at)


def _reads(paths: Sequence[Path]) -> Generator[int, None, None]:
    with mmap.mmap(-1, BLOCK_BYTES) as block:  # direct reads need a page-aligned buffer
        for path in paths:
            with open(os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0)), "rb", buffering=0) as file:
                if sys.platform == "darwin":
                    fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
                count = BLOCK_BYTES
                while count == BLOCK_BYTES:  # stop after a short read, because the next would be misaligned
                    yield (count := file.readinto(block))
