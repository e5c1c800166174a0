"""Asks a `vllm` command what it is. This blocks for as long as vLLM takes to import, which is 10 s or more."""

import concurrent.futures
import logging
import signal
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pool.domain.vllm_build import QUESTIONS, Build
from pool.node import logs
from pool.node.child import Child

TIMEOUT_S = 120.0
MAX_ANSWER_BYTES = 4 << 20

log = logging.getLogger(__name__)


def ask(program: Sequence[str], env: Mapping[str, str]) -> Build:
    with tempfile.TemporaryDirectory(prefix="pool-vllm-", ignore_cleanup_errors=True) as folder:
        answers = [Path(folder, str(number)) for number in range(len(QUESTIONS))]
        children = [Child.start([*program, *args], path, env) for args, path in zip(QUESTIONS, answers, strict=True)]
        concurrent.futures.wait([child.exited for child in children], TIMEOUT_S)
        failures = list(map(_failure_of, QUESTIONS, children, answers))
        texts = [
            "" if failure else "\n".join(logs.tail(path, MAX_ANSWER_BYTES))
            for failure, path in zip(failures, answers, strict=True)
        ]
        return replace(Build.parse(*texts), failure=next(filter(None, failures), ""))


def _failure_of(question: Sequence[str], child: Child, output: Path) -> str:
    if child.exited.done() and child.exited.result() == 0:
        return ""
    cause = " | ".join(logs.error_lines(output)) if child.exited.done() else f"it took over {TIMEOUT_S:g} s"
    child.signal(signal.SIGKILL)
    failure = f"`vllm {' '.join(question)}` failed: {cause or 'it printed nothing'}"
    log.warning("%s", failure)
    return failure
