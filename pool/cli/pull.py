"""`pool pull`: downloads the weights of the catalog's models."""

import asyncio
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct

from pool.cli.output import Narrator, say, say_json, say_table
from pool.config import models_file
from pool.config.locations import Locations
from pool.config.schema import Config
from pool.domain.adapter import Adapter
from pool.domain.weights import Download, Weights
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.weights import adapters, hub
from pool.node.weights.downloader import Downloader
from pool.sizing.fit import gigabytes


class Pulled(Struct):
    """The result for one model. Its fields are the JSON output of `pool pull`."""

    name: str
    source: str
    state: Literal["present", "downloaded", "failed"] = "failed"
    weight_bytes: int | None = None
    path: str | None = None
    problem: str | None = None


def pull(locations: Locations, wanted: Sequence[str], as_json: bool) -> None:
    path = models_file.locate(locations)
    config = models_file.load(path)
    models = [Pulled(name, config.source_of(name)) for name in _chosen(config, wanted)]
    if path == models_file.SHIPPED and not locations.config:
        say(f"The catalog is {path}.", aside=as_json)
    hub.keep_quiet()
    narrator = Narrator(aside=as_json)
    try:
        found = _locate(models, config, path.parent, narrator)
        with tempfile.TemporaryDirectory() as scratch:
            asyncio.run(_fetch(found, Downloader(Path(scratch, "download.log")), narrator))
    except KeyboardInterrupt:
        raise PoolError("Interrupted. Run `pool pull` again, and it resumes.") from None
    if as_json:
        say_json({"models": models})
    elif models:
        rows = ((it.name, it.state, it.weight_bytes and gigabytes(it.weight_bytes), it.path) for it in models)
        say_table(("MODEL", "STATE", "WEIGHTS", "FOLDER"), rows)
    else:
        say("Nothing to download: every model of the catalog has urls.")
    if problems := [f"{it.name} was not downloaded: {it.problem}." for it in models if it.problem]:
        raise PoolError("\n".join(problems))


def _chosen(config: Config, wanted: Sequence[str]) -> list[str]:
    owners = config.owners
    for name in wanted:
        if name not in owners:
            hint = did_you_mean(name, owners) or " Add it to models.toml."
            raise UsageError(f"The catalog has no model {name[:100]!r}.{hint}")
        if config.models[owners[name]].urls:
            raise UsageError(f"{name} has no weights to download: someone else runs it, at its urls. Leave it out.")
    return list(dict.fromkeys(owners[name] for name in wanted)) or [
        name for name, it in config.models.items() if not it.urls
    ]


def _locate(
    models: list[Pulled], config: Config, base: Path, narrator: Narrator
) -> list[tuple[Pulled, Weights | Adapter]]:
    """Finds every model's weights before any download starts, so that a problem shows now and not hours later."""
    found: list[tuple[Pulled, Weights | Adapter]] = []
    for model in models:
        try:
            weights: Weights | Adapter
            if config.models[model.name].base:
                weights = adapters.locate(config, model.name, base)
            else:
                weights = hub.locate(model.source, config.revision_of(model.name), base)
            hub.require_space(weights, after=(earlier for _, earlier in found))
        except PoolError as error:
            model.problem = str(error)
            narrator.tell(model.name, model.problem)
        else:
            model.weight_bytes = (
                weights.weight_bytes if isinstance(weights, Adapter) else int(weights.shape.weight_bytes)
            )
            found.append((model, weights))
    return found


async def _fetch(found: list[tuple[Pulled, Weights | Adapter]], downloader: Downloader, narrator: Narrator) -> None:
    for model, weights in found:
        if await downloader.fetch_with_progress(weights, partial(narrator.tell, model.name)):
            model.state = "downloaded" if isinstance(weights.location, Download) else "present"
            model.path = downloader.path(weights)
        else:
            model.problem = f"{downloader.failure(weights)}; run `pool pull` again, and it resumes"
        narrator.tell(model.name, model.state)
