"""Asks a `vllm` command what it is. This blocks for as long as vLLM takes to import, which is 10 s or more."""

import concurrent.futures
import signal
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from pool.domain.vllm_build import QUESTIONS, Build
from pool.node import logs
from pool.node.child import Child

TIMEOUT_S = 120.0
MAX_ANSWER_BYTES = 4 << 20


def ask(program: Sequence[str], env: Mapping[str, str]) -> Build:
    with tempfile.TemporaryDirectory(prefix="pool-vllm-", ignore_cleanup_errors=True) as folder:
        answers = [Path(folder, str(number)) for number in range(len(QUESTIONS))]
        children = [Child.start([*program, *args], log, env) for args, log in zip(QUESTIONS, answers, strict=True)]
        concurrent.futures.wait([child.exited for child in children], TIMEOUT_S)
        texts = [_output_of(child, log) for child, log in zip(children, answers, strict=True)]
        return Build.parse(*texts)


def _output_of(child: Child, log: Path) -> str:
    has_succeeded = child.exited.done() and child.exited.result() == 0
    child.signal(signal.SIGKILL)
    return "\n".join(logs.tail(log, MAX_ANSWER_BYTES)) if has_succeeded else ""
