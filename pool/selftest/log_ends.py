"""Takes the ends of the logs for a report, without any prompt.

No pattern can find a prompt, and an error message may quote one anywhere. So lines are kept whole only where no request
can have reached them: in an engine's last start, and in the logs of parts that see no requests. Of any other line,
only the pieces that are known to be harmless are kept. With vLLM's version, a line's source position tells its message.
"""

import re
from collections.abc import Collection
from itertools import groupby
from pathlib import Path

from pool.node import logs
from pool.selftest.redaction import plain_arguments

MAX_LOGS, MAX_LINES, MAX_LINE_LENGTH = 200, 200, 1000
LEFT_OUT = "(left out)"

# The logs of downloads and upgrades see no requests either, but may name an adapter that the catalog no longer has.
_SEES_NO_REQUESTS = ("probe", "ray")
_HAS_LOADED = re.compile(rf"{re.escape(logs.LOADED)}|Application startup complete")
# These start-up lines may quote flags or a chat template, and a line that names a request has no place in a start.
_QUOTES = re.compile(r"non-default args|chat.template|\b(prompt|messages|content|input)['\"]?\s?[=:]", re.IGNORECASE)
_HARMLESS = re.compile(
    r"^\[pool\] (?:the engine [\w ,]+|error: the engine hung[\w ,]+)$"
    r"|^(?:\(\w{1,30} pid=\d+\) )?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d :-]+\[[\w./-]+\.py:\d+\]"
    r'|^\{"at": [\d.]+, "level": "\w+"'
    r"|Traceback \(most recent call last\)"
    r"|(?<=/)(?:vllm|torch|aiter|triton|router|pool)/[\w/]+\.py\\?\", line \d+"
    r"|\b(?:Runtime|Value|Type|Key|Index|Assertion|Attribute|Timeout|OutOfMemory|OS|EngineDead|Accelerator)Error\b"
    r"|\b(?:Import|ModuleNotFound|Connection|GatedRepo|RepositoryNotFound)Error\b|\b[45]\d\d (?:Client|Server) Error"
    r"|No space left on device|cannot open shared object file"
    r"|\b(?:HIP|CUDA|NCCL) (?:error|out of memory)|\bhipError\w+|HSA_STATUS_\w+|illegal memory access"
    r"|Memory access fault by GPU node-\d+|Segmentation fault|GPU Hang|\[aiter\] (?:start|finish) build"
    r"|(?:Avg \w+ throughput|Running|Waiting|GPU KV cache usage|Prefix cache hit rate): [\d.]{1,9}(?:%| reqs| tokens/s)"
    r"|replica [0-9a-f]{12}\b|fell silent|failed a probe"
)


def log_ends(folder: Path, current: Collection[str]) -> list[dict[str, object]]:
    """`current` names the engines' logs whose last start had the settings that the report's redactor knows.

    An earlier start may quote other secrets. The log of requests is left out altogether, as it names the customers.
    """
    paths = sorted(path for path in folder.glob("*.log") if path.stem != "requests")[:MAX_LOGS]
    return [{"name": path.stem, "lines": _end_of(path, path.stem in current)} for path in paths]


def _end_of(path: Path, is_current: bool) -> list[str]:
    lines = [line for line in logs.tail(path) if line.strip()]
    whole = range(len(lines)) if path.stem in _SEES_NO_REQUESTS else _last_start(lines) if is_current else ()
    kept = (line if at in whole and not _QUOTES.search(line) else _pieces_of(line) for at, line in enumerate(lines))
    return [line[:MAX_LINE_LENGTH] for line, _ in groupby(kept)][-MAX_LINES:]


def _last_start(lines: list[str]) -> range:
    """Returns the places of the lines that an engine printed from its last start until it had loaded."""
    first = max((at + 1 for at, line in enumerate(lines) if line.startswith(logs.START_LINE)), default=len(lines))
    return range(first, next((at + 1 for at in range(first, len(lines)) if _HAS_LOADED.search(lines[at])), len(lines)))


def _pieces_of(line: str) -> str:
    if line.startswith(logs.START_LINE):
        return logs.START_LINE + " ".join(plain_arguments(line.split()[2:]))
    return " ... ".join(_HARMLESS.findall(line[: 8 * MAX_LINE_LENGTH])) or LEFT_OUT
