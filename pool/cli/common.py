"""Helpers that several commands share."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, NamedTuple, get_type_hints

import typer

from pool.admin.client import AdminClient, NotRunningError
from pool.cli.output import say
from pool.config import models_file
from pool.config.locations import Locations
from pool.domain.status import Status
from pool.errors import PoolError
from pool.store.folder import StateFolder

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def amount(metavar: str, least: float, most: float, meaning: str) -> typer.models.OptionInfo:
    """Returns an option that takes a number within a range. Typer's own check of the range lets NaN through."""

    def refuse_nan(value: float | None) -> float | None:
        if value is not None and math.isnan(value):
            raise typer.BadParameter("it takes a number, not nan.")
        return value

    option: typer.models.OptionInfo = typer.Option(
        metavar=metavar, min=least, max=most, help=meaning, callback=refuse_nan
    )
    return option


def with_options_of(options: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the signature of a dataclass, because Typer reads a command's options from its signature."""

    def lend(command: Callable[..., None]) -> Callable[..., None]:
        command.__signature__ = inspect.signature(options)  # type: ignore[attr-defined]
        command.__annotations__ = get_type_hints(options, include_extras=True)
        return command

    return lend


def state_folder() -> StateFolder:
    return StateFolder(Locations().state_dir)


class Known(NamedTuple):
    """The models that a command knows of, and where it found them."""

    where: str
    owners: dict[str, str]  # The model that each name and alias stands for.
    unpriced: list[str]


def known_models(status: Status | None) -> Known | None:
    """Returns the running pool's models, or else those of models.toml, or None if that cannot be read."""
    if status:
        owners = {each: model.name for model in status.models for each in (model.name, *model.aliases)}
        return Known("the pool", owners, [model.name for model in status.models if not model.priced])
    try:
        config = models_file.load(path := models_file.locate(Locations()))
    except PoolError:
        return None
    return Known(str(path), config.owners, [name for name, model in config.models.items() if not model.price])


def refresh_pool(unconfirmed: str = "") -> Status | None:
    """Makes a running pool read its keys and write its ledger. Returns None if no pool is running.

    A pool that does not answer gives a warning, or an error that begins with `unconfirmed` if that is given.
    """
    try:
        status = AdminClient(state_folder()).refresh()
    except NotRunningError:
        return None
    except PoolError as error:
        if unconfirmed:
            raise PoolError(f"{unconfirmed} {error}") from None
        say(f"Warning: {error}", aside=True)
        return None
    for problem in status.problems:
        say(f"Warning: {problem}", aside=True)
    return status
