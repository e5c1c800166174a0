"""Takes the ends of the logs for a report, without any prompt.

No pattern can find a prompt, and an error message may quote one anywhere. So lines are kept whole only where no request
can have reached them: in an engine's start, and in the logs of parts that see no requests. Of any other line, only the
pieces that are known to be harmless are kept. With vLLM's version, a line's source position tells its message.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from pool.node import logs
from pool.selftest.redaction import plain_arguments

MAX_LOGS, MAX_LINES, MAX_LINE_LENGTH = 200, 200, 1000
LEFT_OUT = "(left out)"

_SEES_NO_REQUESTS = ("probe", "download", "ray", "upgrade")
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
    r"|\b(?:HIP|CUDA|NCCL) (?:error|out of memory)|\bhipError\w+|HSA_STATUS_\w+|illegal memory access"
    r"|Memory access fault by GPU node-\d+|Segmentation fault|GPU Hang|\[aiter\] (?:start|finish) build"
    r"|(?:Avg \w+ throughput|Running|Waiting|GPU KV cache usage|Prefix cache hit rate): [\d.]{1,9}(?:%| reqs| tokens/s)"
    r"|replica [0-9a-f]{12}\b|fell silent|failed a probe"
)


def log_ends(folder: Path) -> list[dict[str, object]]:
    """The log of requests is left out altogether, as it names the customers."""
    paths = sorted(path for path in folder.glob("*.log") if path.stem != "requests")[:MAX_LOGS]
    return [{"name": path.stem, "lines": _end_of(path)} for path in paths]


def _end_of(path: Path) -> list[str]:
    lines = [line[:MAX_LINE_LENGTH] for line in _without_prompts(path)]
    return [line for line, _ in groupby(lines)][-MAX_LINES:]


def _without_prompts(path: Path) -> Iterator[str]:
    is_safe, is_starting = path.stem in _SEES_NO_REQUESTS, False
    for line in filter(str.strip, logs.tail(path)):
        if line.startswith(logs.START_LINE):
            is_starting = path.stem.startswith("GPU-")  # Only an engine's log says where its start ends.
            yield logs.START_LINE + " ".join(plain_arguments(line.split()[2:]))
        elif (is_safe or is_starting) and not _QUOTES.search(line):
            is_starting = is_starting and not _HAS_LOADED.search(line)
            yield line
        else:
            yield " ... ".join(_HARMLESS.findall(line[: 8 * MAX_LINE_LENGTH])) or LEFT_OUT
