"""What several commands share."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Annotated, NamedTuple, get_type_hints

import typer

from pool.admin import client
from pool.cli.output import say
from pool.config import models_file
from pool.config.schema import Locations
from pool.control.operations.messages import Refresh
from pool.domain.status import Status
from pool.errors import PoolError
from pool.store.folder import StateFolder

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def with_options_of(options: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Typer reads a command's options from its signature. This lends it that of a dataclass."""

    def lend(command: Callable[..., None]) -> Callable[..., None]:
        command.__signature__ = inspect.signature(options)  # type: ignore[attr-defined]
        command.__annotations__ = get_type_hints(options, include_extras=True)
        return command

    return lend


def state_folder() -> StateFolder:
    return StateFolder(Locations().state_dir)


class Known(NamedTuple):
    """The models, as a command that needs no running pool finds them."""

    where: str
    owners: dict[str, str]  # by name and alias
    unpriced: list[str]


def known_models(status: Status | None) -> Known | None:
    """Those of the running pool, else those of the catalog, if it can be read."""
    if status:
        owners = {each: model.name for model in status.models for each in (model.name, *model.aliases)}
        return Known("the pool", owners, [model.name for model in status.models if not model.priced])
    try:
        config = models_file.load(path := models_file.locate(Locations()))
    except PoolError:
        return None
    return Known(str(path), config.owners, [name for name, model in config.models.items() if not model.price])


def refresh_pool() -> Status | None:
    """Once this returns, a running pool has read its keys and written its ledger."""
    try:
        status = asyncio.run(client.ask(state_folder(), Refresh()))
    except client.NotRunningError:
        return None
    except PoolError as error:
        say(f"Warning: {error}", aside=True)
        return None
    for problem in status.problems:
        say(f"Warning: {problem}", aside=True)
    return status
