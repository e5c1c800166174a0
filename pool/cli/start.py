"""`pool up`: checks what it can before any process starts, and then runs the pool."""

import asyncio
import os
import shlex
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pool.admin.server import serving
from pool.admin.status import StatusReporter
from pool.cli.hosts import HostOptions
from pool.cli.inventory import problem_lines
from pool.cli.output import logging_to_terminal, output_in_background, say
from pool.cli.progress import StartProgress, unservable_lines
from pool.config import models_file
from pool.config.locations import Locations
from pool.control import ports, resolver
from pool.control.holdings import Holdings
from pool.control.main import RunningPool
from pool.control.startup import initial_state, left_short
from pool.control.upgrade import facts
from pool.control.upgrade.upgrader import Takeover
from pool.domain.backend import Backend
from pool.domain.catalog import Catalog
from pool.domain.pool_state import PoolState
from pool.errors import PoolError
from pool.node.hardware.detection import no_gpu_advice
from pool.node.weights import hub
from pool.scheduling.layout import Layout
from pool.store import keys
from pool.store.desired_state import StateFile
from pool.store.folder import StateFolder

MAX_THREADS = 512  # There is one for every loop and replica, so a call that hangs keeps no other call waiting.


def start(locations: Locations, flags: dict[str, Any], options: HostOptions) -> None:
    hub.keep_quiet()
    if takeover := Takeover.of_this_process():
        _take_over(takeover, locations, flags, options)
    else:
        _start_afresh(locations, flags, options)
    say("Stopped.")


def _start_afresh(locations: Locations, flags: dict[str, Any], options: HostOptions) -> None:
    if (path := models_file.locate(locations)) is models_file.SHIPPED:
        say("There is no models.toml here, so the pool uses the shipped catalog.")
        say(f"To change it: cp {shlex.quote(str(path))} models.toml")
    read = partial(
        read_catalog, locations if path is models_file.SHIPPED else Locations(config=path), flags, options.backend
    )
    catalog, host, folder = read(), options.host(locations.sysfs), StateFolder(locations.state_dir)

    has_keys = bool(keys.load(folder.keys).keys)
    with logging_to_terminal(), folder.owned() as lock, ports.listening(catalog.config.pool, has_keys) as sockets:
        stored = StateFile(folder.desired_state).load()
        state = initial_state(catalog, stored, host)
        if stored.pending:
            say("The pool last stopped in the middle of a change, so it starts as it was before that change.")
        if state.gpus and (selection := host.describe_selection()):
            say(selection)
        if options.stub and state.desired.stub_gpus:
            say(f"`pool add-gpu` has grown these {options.stub} simulated GPUs to {len(state.gpus)}.")
        if catalog.config.managed:
            _refuse_what_cannot_work(state, locations.sysfs)
        with Holdings.opened(folder, sockets, lock) as holdings, output_in_background():
            asyncio.run(_run(partial(RunningPool, state, host, read, folder, holdings, None)))


def _take_over(takeover: Takeover, locations: Locations, flags: dict[str, Any], options: HostOptions) -> None:
    """Goes on with the catalog that was last applied, whatever models.toml says now."""
    handover, path = takeover.handover, takeover.handover.pool.catalog_path
    read = partial(read_catalog, Locations(config=path) if path else locations, flags, options.backend)
    catalog = _catalog_of(handover.pool.catalog, path or models_file.SHIPPED, flags, options.backend)
    host, folder = options.host(locations.sysfs), StateFolder(locations.state_dir)
    state = facts.state_from(handover.pool, catalog, host)
    holdings = Holdings.inherited(takeover.path.parent, handover.descriptors, handover.hash_seed)
    try:
        with logging_to_terminal(), output_in_background():
            asyncio.run(_run(partial(RunningPool, state, host, read, folder, holdings, takeover)))
    finally:
        if takeover.is_committed:  # Otherwise the old version returns, and needs the run folder.
            os.close(holdings.run_lock)
            folder.remove_run()


async def _run(make_pool: Callable[[], RunningPool]) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    reporter = StatusReporter(pool := make_pool())
    progress = StartProgress(pool, reporter)
    async with serving(pool, reporter):
        pool.plane.supervisor.every(0.2, "Showing progress", progress.step)
        await pool.run(progress.on_preflight, progress.on_started)


def read_catalog(locations: Locations, flags: dict[str, Any], backend: Backend) -> Catalog:
    path = models_file.locate(locations)
    return _catalog_of(models_file.read(path), path, flags, backend)


def _catalog_of(document: dict[str, Any], path: Path, flags: dict[str, Any], backend: Backend) -> Catalog:
    catalog = resolver.catalog_of(models_file.check(document, path, flags), backend, path, os.environ)
    return replace(catalog, document=document)


def _refuse_what_cannot_work(state: PoolState, sysfs: Path) -> None:
    """Raises if no GPU or no model can be used, without first spending the minutes that preflight may take."""
    catalog, gpus = state.desired.catalog, list(state.gpus.values())
    if not gpus:
        raise PoolError(no_gpu_advice(sysfs))
    if not (usable := [gpu for gpu in gpus if gpu.usable]):
        raise PoolError("\n".join(["No GPU can be used.", *problem_lines(gpus)]))
    replicas = resolver.assign(catalog, Layout(usable), state.desired.reserved, left_short(state.desired))
    waiting = catalog.config.managed.keys() - catalog.unservable.keys()  # `pool add-gpu` may complete a group.
    if not (replicas or waiting or state.desired.replicas):
        say("\n".join(unservable_lines(catalog)))
        raise PoolError("No model can be served. The lines above give the fix for each.")
