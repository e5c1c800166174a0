"""`pool logs`."""

import contextlib
import os
import textwrap
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from pool.admin.client import AdminClient, NotRunningError
from pool.cli.output import printable, say_json
from pool.domain.gpu import matches_gpu
from pool.domain.status import Status
from pool.errors import PoolError, UsageError
from pool.node import logs
from pool.store.folder import StateFolder

POLL_S = 0.2


def show_log(state: StateFolder, gpu: str, count: int, follow: bool, as_json: bool) -> None:
    if follow and as_json:
        raise UsageError("--follow prints lines as they come, so it cannot be used with --json.")
    names = _resolve(state, gpu)
    # Where several engines are meant, each line starts with the name of its log.
    prefixes = {state.log(name): f"{name}: " * (len(names) > 1) for name in names}
    lines = [prefix + line for log, prefix in prefixes.items() for line in _tail(log, count)]
    if as_json:
        return say_json({"name": names[0], "names": names, "lines": lines})
    for line in lines:
        print(printable(line), flush=True)
    if follow:
        _follow(prefixes)


def _tail(log: Path, count: int) -> list[str]:
    return logs.tail(log, 2 * logs.MAX_LOG_BYTES)[-count:] if count else []


def _resolve(state: StateFolder, wanted: str) -> list[str]:
    """Returns the logs that a name stands for. Without a running pool, a GPU's id stands for all that it has."""
    names = {path.stem.lower(): path.stem for path in sorted(state.logs.glob("*.log"))}
    if not names:
        raise PoolError(f"There are no logs in {state.logs} yet. `pool up` writes them.")
    named = [name for key, name in names.items() if key == wanted.lower()]
    is_gpu = wanted.upper().startswith("GPU-")
    if is_gpu or not named:
        with contextlib.suppress(PoolError if named else NotRunningError):
            if found := _of_running(AdminClient(state).status(), wanted, names.values()):
                return found
    if found := named or [name for key, name in names.items() if is_gpu and key.startswith(f"{wanted.lower()}-")]:
        return found
    raise UsageError(
        f"There is no log of {wanted!r}. Use one of {', '.join(names.values())}; "
        "or, while the pool runs, a GPU's index or a model's name."
    )


def _of_running(status: Status, wanted: str, names: Collection[str]) -> list[str]:
    """Returns the logs of the engines that a GPU or a model has now."""
    for gpu in status.gpus:
        if matches_gpu(wanted, gpu.id, gpu.index, gpu.pci_address):
            own = dict.fromkeys(replica.log for replica in status.replicas if gpu.id in replica.gpus)
            if not (found := [name for name in own or [gpu.id] if name in names]):
                detail = gpu.detail or "it has no model"
                raise PoolError(f"{gpu.id} has no log yet. It is {gpu.state}: {detail}. A group logs on its first GPU.")
            return found
    bases = [model.base or model.name for model in status.models if wanted in (model.name, *model.aliases)]
    found = list(dict.fromkeys(it.log for it in status.replicas if it.model in bases and it.log in names))
    if bases and not found:
        raise PoolError(f"{wanted} has no engine in this pool now, and so no log. `pool status` says why.")
    return found


def _follow(prefixes: Mapping[Path, str]) -> None:
    with contextlib.ExitStack() as stack:
        files = {log: stack.enter_context(log.open(errors="replace")) for log in prefixes}
        for file in files.values():
            file.seek(0, os.SEEK_END)
        while True:
            for log, file in files.items():
                if log.stat().st_size < file.tell():  # The log was rotated.
                    file.seek(0)
                print(printable(textwrap.indent(file.read(), prefixes[log])), end="", flush=True)
            time.sleep(POLL_S)
