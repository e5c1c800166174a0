"""Finds the model to be sized (the subject) and its shape from a name, without fetching its weights."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path

from pool.config import models_file
from pool.config.schema import Config, Model
from pool.config.values import MAX_NAME_LENGTH, is_path
from pool.domain.backend import Backend
from pool.domain.gpu import Gpu
from pool.domain.traits import Traits
from pool.domain.weights import Weights
from pool.engines.vllm import command
from pool.engines.vllm.tasks import task_of
from pool.errors import PoolError, UsageError, did_you_mean
from pool.node.weights import adapters, hub, traits
from pool.sizing import model_files
from pool.sizing import shape as shapes
from pool.sizing.architecture import Architecture
from pool.sizing.gpu_types import GpuType
from pool.sizing.shape import Shape

MAX_PATH_LENGTH = 1024
MAX_POINTER_BYTES = 1024  # git LFS leaves a file this small in place of weights that it has not fetched


class Origin(StrEnum):
    FILES = "files"
    CONFIG = "config"
    BUILT_IN = "built-in"
    GUESS = "guess"


@dataclass(frozen=True)
class Subject:
    name: str
    config: Config  # a catalog that has an entry called `name`
    shape: Shape
    origin: Origin
    notes: tuple[str, ...] = ()
    traits: Traits = field(default_factory=Traits)
    adapter: str | None = None  # set if an adapter of this model was asked for

    @property
    def entry(self) -> Model:
        return self.config.models[self.name]

    @property
    def source(self) -> str:
        return self.config.source_of(self.name)

    def changed(self, **settings: object) -> "Subject":
        """Returns the subject with other values in its entry."""
        models = self.config.models | {self.name: self.entry.model_copy(update=settings)}
        return replace(self, config=self.config.model_copy(update={"models": models}))

    def arguments(self, card: GpuType, backend: Backend = Backend.GPU) -> list[str]:
        weights, gpu = Weights(self.shape, self.source, self.traits), Gpu("", "", memory_bytes=card.memory_bytes)
        return command.arguments(self.config, self.name, backend, weights, gpu)


class Finder:
    def __init__(self, catalog: Path, base: Path) -> None:
        """`base` is where to look for a model folder that the catalog does not name."""
        self._catalogs = {path: models_file.load(path) for path in dict.fromkeys((catalog, models_file.SHIPPED))}
        self._own, self._base = self._catalogs[catalog], base

    def find(self, wanted: str) -> Subject:
        wanted = wanted.strip()
        if not (0 < len(wanted) <= MAX_PATH_LENGTH and wanted.isprintable()):
            raise UsageError(f"A model's name has 1 to {MAX_PATH_LENGTH:,} printable characters. {_FORMS}")
        for path, config in self._catalogs.items():
            any_case = {each.casefold(): name for each, name in config.owners.items()}
            if name := config.owners.get(wanted) or any_case.get(wanted.casefold()):
                subject = self._examine(base := config.base_of(name), config, path.parent, listed=True)
                return subject if base == name else _with_adapter(subject, name, path.parent)
        config = self._own.model_copy(update={"models": {wanted: Model()}})
        return self._examine(wanted, config, self._base, listed=False)

    def _examine(self, name: str, config: Config, base: Path, listed: bool) -> Subject:
        source = config.source_of(name)
        revision = config.revision_of(name)
        hub.keep_quiet()
        try:
            if folder := hub.local_folder(source, base) or hub.cached_folder(source, revision):
                return _of_files(name, config, *_in_folder(folder), traits.in_folder(folder))
            if source in shapes.SHIPPED_SOURCES:
                return Subject(name, config, shapes.from_name(source), Origin.BUILT_IN)
            if "/" in source or is_path(source):
                weights = hub.locate(source, revision, base)
                return _of_files(name, config, weights.shape, Origin.FILES, weights.traits)
        except PoolError as error:
            if listed and not (folder or is_path(source)) and (guess := shapes.guess(source)):
                subject = _of_files(name, config, guess, Origin.GUESS, Traits())
                return replace(subject, notes=(f"Its files were not read: {error}.",))
            reason = str(error) if listed else str(error).replace("correct source", "correct the name")
            raise UsageError(f"Cannot size {name:.{MAX_NAME_LENGTH}}: {reason}.\n{_FORMS}") from None
        close = "" if listed else did_you_mean(name, [each for it in self._catalogs.values() for each in it.owners])
        if guess := shapes.guess(source):
            return Subject(name, config, guess, Origin.GUESS, (f"No catalog has that name.{close}",) if close else ())
        if listed:
            raise UsageError(f"Cannot size {name}: its entry names no files. Set its source to a Hub id or a folder.")
        raise UsageError(f"{name!r:.{MAX_NAME_LENGTH}} is not a known model.{close} {_FORMS}")


_FORMS = "Give a catalog name, a Hub id such as org/repo, a folder, or a size such as 72b-fp8."


def _with_adapter(base: Subject, name: str, folder: Path) -> Subject:
    note = f"{name} is an adapter, and runs on the replicas of {base.name}."
    try:
        adapters.locate(base.config, name, folder, Weights(base.shape, base.source, base.traits))
    except PoolError as error:
        note += f" The pool would not serve it as it is: {error}."
    return replace(base, notes=(*base.notes, note), adapter=name)


def _of_files(name: str, config: Config, shape: Shape, origin: Origin, found: Traits) -> Subject:
    """Returns a subject whose entry names the task that its files show. A model that is not served is still sized."""
    notes: tuple[str, ...] = ()
    try:
        task = task_of(config, name, found)
    except PoolError as error:
        task, notes = "generate", (f"The pool would not serve it as it is: {error}.",)
    return Subject(name, config, shape, origin, notes, found).changed(task=task)


def _in_folder(folder: Path) -> tuple[Shape, Origin]:
    path = next((folder / name for name in model_files.CONFIGS if (folder / name).is_file()), None)
    if path is None:
        hub.reject_adapter(folder)
        raise PoolError(f"{folder} holds no config.json")
    architecture = Architecture(model_files.read_config(path))
    if not architecture.has_dimensions:
        raise PoolError(f"{path} lacks num_hidden_layers, num_attention_heads or hidden_size; use the model's own file")
    if file_bytes := _file_bytes(folder):
        return architecture.shape(file_bytes), Origin.FILES
    return architecture.shape(None), Origin.CONFIG


def _file_bytes(folder: Path) -> int | None:
    """Returns the size of the weight files, from their index if the folder holds only some or none of them."""
    sizes = model_files.weights_in(folder).values()
    held = sum(sizes) if max(sizes, default=0) > MAX_POINTER_BYTES else None
    if held and model_files.is_complete(folder):
        return held
    for index in sorted(folder.glob("*.index.json")):
        metadata = model_files.read_json(index).get("metadata")
        if isinstance(metadata, dict) and isinstance(total := metadata.get("total_size"), int) and 0 < total < 1e15:
            return total
    return held
