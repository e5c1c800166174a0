"""`pool logs`."""

import contextlib
import os
import time
from pathlib import Path

from pool.admin.client import AdminClient, NotRunningError
from pool.cli.output import printable, say_json
from pool.domain.gpu import matches_gpu
from pool.errors import PoolError, UsageError
from pool.node import logs
from pool.store.folder import StateFolder

POLL_S = 0.2


def show_log(state: StateFolder, gpu: str, count: int, follow: bool, as_json: bool) -> None:
    if follow and as_json:
        raise UsageError("--follow prints lines as they come, so it cannot be used with --json.")
    name = _resolve(state, gpu)
    lines = logs.tail(state.log(name), 2 * logs.MAX_LOG_BYTES)[-count:] if count else []
    if as_json:
        return say_json({"name": name, "lines": lines})
    for line in lines:
        print(printable(line), flush=True)
    if follow:
        _follow(state.log(name))


def _resolve(state: StateFolder, wanted: str) -> str:
    names = {path.stem.lower(): path.stem for path in sorted(state.logs.glob("*.log"))}
    if not names:
        raise PoolError(f"There are no logs in {state.logs} yet. `pool up` writes them.")
    if wanted.lower() in names:
        return names[wanted.lower()]
    with contextlib.suppress(NotRunningError):
        for gpu in AdminClient(state).status().gpus:
            if matches_gpu(wanted, gpu.id, gpu.index, gpu.pci_address):
                if gpu.id.lower() not in names:
                    raise PoolError(f"{gpu.id} has no log yet. It is {gpu.state}: {gpu.detail or 'it has no model'}.")
                return gpu.id
    choices = ", ".join(names.values())
    raise UsageError(f"There is no log of {wanted!r}. Use one of {choices}; or, while the pool runs, a GPU's index.")


def _follow(log: Path) -> None:
    with log.open(errors="replace") as file:
        file.seek(0, os.SEEK_END)
        while True:
            if log.stat().st_size < file.tell():  # The log was rotated.
                file.seek(0)
            print(printable(file.read()), end="", flush=True)
            time.sleep(POLL_S)
