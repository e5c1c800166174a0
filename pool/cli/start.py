"""pool up"""

import asyncio
import logging
import os
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pool.cli.hosts import HostOptions
from pool.cli.inventory import problem_lines
from pool.cli.output import Sayer, say
from pool.cli.progress import Progress, refusal_lines
from pool.config import models_file
from pool.config.schema import Locations
from pool.control import ports
from pool.control.main import ControlPlane
from pool.control.resolver import Resolver, api_keys
from pool.domain.backend import Backend
from pool.errors import PoolError
from pool.node.hardware.detection import no_gpu_advice
from pool.node.hardware.host import Host
from pool.node.hardware.simulated import StubHost
from pool.node.weights import hub
from pool.store import keys, target
from pool.store.folder import StateFolder
from pool.store.target import Target


def start(locations: Locations, flags: dict[str, Any], cards: HostOptions) -> None:
    if (path := models_file.locate(locations)) is models_file.SHIPPED:
        say("There is no models.toml here, so the pool uses the shipped catalog.")
        say(f"To change it: cp {shlex.quote(str(path))} models.toml")
    read = partial(_read, locations if path is models_file.SHIPPED else Locations(config=path), flags, cards.backend)
    lineup, host, state = read(), cards.host(locations.sysfs), StateFolder(locations.state_dir)
    hub.keep_quiet()
    _log_to_terminal()

    has_keys = bool(keys.load(state.keys).keys)
    with state.owned(), ports.listening(lineup.config.pool, has_keys=has_keys) as sockets:
        stored = target.load(state.target)
        if isinstance(host, StubHost):
            _plug_in_again(host, stored)
        if lineup.config.managed:
            _refuse_what_cannot_work(host, lineup, stored, locations.sysfs)
        with state.running():
            try:
                asyncio.run(_run(partial(ControlPlane, host, lineup, read, stored, state, sockets)))
            except* PoolError as failures:
                raise failures.exceptions[0] from None
    say("Stopped.")


async def _run(make_plane: Callable[[], ControlPlane]) -> None:
    plane = make_plane()
    await plane.run(Progress(plane))


def _read(locations: Locations, flags: dict[str, Any], backend: Backend) -> Resolver:
    path = models_file.locate(locations)
    config = models_file.load(path, flags)
    return Resolver(config, backend, path, api_keys(config, os.environ))


def _plug_in_again(host: StubHost, stored: Target) -> None:
    """The same --stub is the same host, so it still has the cards that were added to it."""
    if stored.plugged and stored.plugged[0] == host.count:
        say(f"`pool add-gpu` has grown these {host.count} simulated cards to {stored.plugged[1]}.")
        host.count = stored.plugged[1]
    else:
        stored.plugged = None


def _refuse_what_cannot_work(host: Host, lineup: Resolver, stored: Target, sysfs: Path) -> None:
    """Before any process starts, and before the minutes that preflight may take."""
    config, gpus = lineup.config, host.gpus()
    if not gpus:
        raise PoolError(no_gpu_advice(sysfs))
    if not (usable := [gpu for gpu in gpus if gpu.usable]):
        raise PoolError("\n".join(["No GPU can be used.", *problem_lines(gpus)]))
    if (
        not lineup.settle(usable, stored.assignments, stored.content(config.managed))
        and config.managed == config.models
    ):
        say("\n".join(refusal_lines(lineup)))
        raise PoolError("No model can be served. The lines above give the cure for each.")


def _log_to_terminal() -> None:
    logger = logging.getLogger("pool")
    logger.setLevel(logging.INFO)
    logger.addHandler(Sayer())
