"""Writes, reads and rotates the log files. Logs are best-effort: a disk error here never reaches the caller."""

import contextlib
import re
import shutil
from pathlib import Path

MAX_LOG_BYTES = 32 << 20
TAIL_BYTES = 256 << 10
OWN_PREFIX = "[pool] "
START_LINE = f"{OWN_PREFIX}starting "
LOADED = "the engine has loaded, and may get requests from here on"

_DECORATION = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|^ +\| |\(\w+ pid=\d+\) *|(?:INFO|WARNING|ERROR) [\d :-]+\[\S+\] *")
_ERROR_LINE = re.compile(r"^\S*(?:Error|Exception)\b.*:|\berror[:,]|not found|No such file|Permission denied")
_STAGE = re.compile(r"(Loading \w+ checkpoint shards|Capturing CUDA graphs)[^:]*: +(\d+%)")
_WEIGHTS_READ = re.compile(r"Loading weights took|Model loading took")


def write(log: Path, data: bytes) -> None:
    with contextlib.suppress(OSError), log.open("ab") as file:
        file.write(data)


def append(log: Path, message: str) -> None:
    """Adds one line of the pool's own to a process's log. Its readers rely on the prefix of each such line."""
    with contextlib.suppress(OSError):
        log.parent.mkdir(mode=0o700, exist_ok=True)  # An operator may have deleted the folder to make space.
    write(log, f"{OWN_PREFIX}{' '.join(message.splitlines())}\n".encode(errors="replace"))


def tail(log: Path, size: int = TAIL_BYTES) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - size))
            return file.read().decode(errors="replace").splitlines()
    except OSError:
        return []


def error_lines(log: Path) -> list[str]:
    """Returns the first and last errors since the last start. vLLM's last error only points back to its first."""
    lines = [_DECORATION.sub("", line).strip()[:400] for line in _since_last_start(tail(log)) if line.strip()]
    errors = list(dict.fromkeys(line for line in lines if _ERROR_LINE.search(line)))
    return errors[:2] + errors[2:][-1:] or lines[-3:]


def loading_stage(log: Path) -> str:
    stages = _STAGE.findall("\n".join(_since_last_start(tail(log, 16 << 10))))
    return "{}: {}".format(*stages[-1]).lower() if stages else "loading"


def has_read_weights(log: Path) -> bool:
    return any(map(_WEIGHTS_READ.search, _since_last_start(tail(log, 64 << 10))))


def rotate_all(folder: Path) -> None:
    """Copies each log that is too large to NAME.log.1 and empties it, so that `pool logs -f` keeps its open file."""
    for log in folder.glob("*.log"):
        with contextlib.suppress(OSError):
            if log.stat().st_size > MAX_LOG_BYTES:
                shutil.copyfile(log, f"{log}.1")
                log.write_bytes(b"")


def _since_last_start(lines: list[str]) -> list[str]:
    return lines[max((index + 1 for index, line in enumerate(lines) if line.startswith(START_LINE)), default=0) :]
