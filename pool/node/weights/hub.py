"""Finds a model in a folder, in the Hub's cache, or on the Hub. A local model needs no network call."""

import errno
import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.logging import set_verbosity
from huggingface_hub.utils.tqdm import disable_progress_bars

from pool.config.values import is_path
from pool.domain.adapter import Adapter
from pool.domain.weights import Download, Weights
from pool.errors import PoolError
from pool.node.weights import traits
from pool.sizing import adapter_files, model_files
from pool.sizing.architecture import Architecture
from pool.sizing.fit import gigabytes

SPARE_DISK_BYTES = 1 << 30

T = TypeVar("T")


def keep_quiet() -> None:
    """Turns off the Hub client's telemetry, progress bars and warnings."""
    constants.HF_HUB_DISABLE_TELEMETRY = True
    disable_progress_bars()
    set_verbosity(logging.ERROR)


def locate(source: str, revision: str, base: Path) -> Weights:
    """Finds a model's weights. A PoolError's message completes the sentence "the model is not served: ..."."""
    with readable():
        if folder := local_folder(source, base):
            return _in_folder(folder)
        if folder := cached_folder(source, revision):
            return _completed(source, folder, base)
    return ask(source, base, partial(_on_hub, source, revision))


@contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PoolError(f"{error.filename} cannot be read ({error.strerror}); let the pool's user read it") from None


def ask(source: str, base: Path, question: Callable[[], T]) -> T:
    """Asks the Hub about a source that is not on this host, and explains any failure."""
    if is_path(source):
        raise PoolError(f"the folder {base / os.path.expanduser(source)} does not exist; correct source")
    if constants.HF_HUB_OFFLINE:
        raise PoolError(f"{source} is not in {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE is set; unset it")
    try:
        return question()
    except PoolError:
        raise
    except Exception as error:  # the Hub's client lets its HTTP library's errors through
        raise PoolError(_explain(source, error)) from error


def list_files(repository: str, revision: str) -> dict[str, hub.RepoFile]:
    with suppress(errors.HfHubHTTPError):  # without a network this fails at once; the listing would retry for 23 s
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, model_files.CONFIGS[0], revision=revision))
    tree = hub.list_repo_tree(repository, recursive=True, revision=revision)
    return {entry.path: entry for entry in tree if isinstance(entry, hub.RepoFile)}


def download_of(repository: str, revision: str, files: Sequence[hub.RepoFile]) -> Download:
    blobs = frozenset(it.lfs.sha256 if it.lfs else it.blob_id for it in files)
    return Download(repository, revision, tuple(it.path for it in files), blobs, sum(it.size for it in files))


def on_this_host(source: str, revision: str, base: Path) -> Weights | None:
    """Returns a model's weights if they are in a folder or in the cache. It never calls the Hub."""
    folder = local_folder(source, base) or cached_folder(source, revision)
    return _in_folder(folder) if folder else None


def local_folder(source: str, base: Path) -> Path | None:
    folder = base / os.path.expanduser(source)
    return folder if os.path.isdir(folder) else None


def cached_folder(repository: str, revision: str, names: Iterable[str] = model_files.CONFIGS) -> Path | None:
    """Returns the cached folder that has one of these files, and all of its weights."""
    try:
        configs = [hub.try_to_load_from_cache(repository, name, revision=revision) for name in names]
    except errors.HFValidationError:
        return None
    folders = (Path(config).parent for config in configs if isinstance(config, str))
    return next(filter(model_files.is_complete, folders), None)


def blobs_of(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}" / "blobs"


def fetched_bytes(download: Download) -> int:
    try:
        own = (it for it in blobs_of(download.repository).iterdir() if it.name.partition(".")[0] in download.blobs)
        return min(sum(path.stat().st_blocks * 512 for path in own), download.total_bytes)
    except OSError:  # the download has not started, or a file was just renamed
        return 0


def missing_bytes(download: Download) -> int:
    return download.total_bytes - fetched_bytes(download)


def free_space() -> tuple[Path, int]:
    cache = Path(constants.HF_HUB_CACHE)
    return cache, shutil.disk_usage(next(each for each in (cache, *cache.parents) if each.exists())).free


def require_space(weights: Weights | Adapter, after: Iterable[Weights | Adapter]) -> None:
    if not isinstance(weights.location, Download):
        return
    own = missing_bytes(weights.location)
    others = {each.location for each in after} - {weights.location}
    earlier = sum(missing_bytes(each) for each in others if isinstance(each, Download))
    cache, free = free_space()
    if own + earlier + SPARE_DISK_BYTES > free:
        taken = f", of which the models before it need {gigabytes(earlier)}" if earlier else ""
        raise PoolError(
            f"its download needs {gigabytes(own)}, and {cache} has {gigabytes(free)} free{taken}; "
            "make space, or set HF_HOME to a larger disk"
        )


def reject_adapter(source: str | Path, names: Collection[str] = ()) -> None:
    """Raises if a folder, or a repository with files of these names, holds an adapter and no model."""
    held = [
        name for name in (adapter_files.CONFIG, "config.json") if name in names or os.path.isfile(Path(source, name))
    ]
    if held == [adapter_files.CONFIG]:
        raise PoolError(
            f"{source} is a LoRA adapter; set base to the catalog's name for the model that it was made for"
        )


def _in_folder(folder: Path) -> Weights:
    reject_adapter(folder)
    return Weights(model_files.shape_of(folder), folder, traits.in_folder(folder))


def _completed(repository: str, cached: Path, base: Path) -> Weights:
    """Returns a cached model. If another tool fetched only its weights, the tokenizer comes from the same commit."""
    if not model_files.has_tokenizer(path.name for path in cached.iterdir() if path.is_file()):
        with suppress(PoolError):
            found = ask(repository, base, partial(_on_hub, repository, cached.name))
            if isinstance(found.location, Download) and model_files.has_tokenizer(found.location.names):
                return found
    return _in_folder(cached)


def _on_hub(repository: str, revision: str) -> Weights:
    entries = list_files(repository, revision)
    sizes = {name: entry.size for name, entry in entries.items()}
    weights = model_files.weight_files(sizes)
    config = next((name for name in model_files.CONFIGS if name in sizes), None)
    if config is None or not weights:
        reject_adapter(repository, sizes)
        raise PoolError(f"{repository} holds no {'safetensors weights' if config else 'config.json'}; correct source")
    # Anyone can list a gated repository. Only a request for its weights shows whether access is granted.
    hub.get_hf_file_metadata(hub.hf_hub_url(repository, weights[0], revision=revision))
    found = traits.read(sizes, lambda name: Path(hub.hf_hub_download(repository, name, revision=revision)))
    download = download_of(
        repository, revision, [entries[it] for it in (*model_files.supporting_files(sizes), *weights)]
    )
    return Weights(Architecture(found.config).shape(sum(sizes[name] for name in weights)), download, found)


def _explain(repository: str, error: Exception) -> str:
    page = f"https://huggingface.co/{repository}"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.GatedRepoError):
        return f"{repository} is gated; accept its terms at {page}, and set HF_TOKEN to a token of that account"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no such revision; correct revision"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return f"{repository} is neither a folder nor a model on the Hub; correct source, or set HF_TOKEN if private"
    if status in (401, 403):
        return f"the Hub refused access to {repository} ({status}); set HF_TOKEN to a token that may read {page}"
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.ENOTDIR):
        return f"{constants.HF_HUB_CACHE} cannot be written ({error.strerror}); fix that, or set HF_HOME elsewhere"
    cause = status or str(error).partition("\n")[0] or type(error).__name__
    return f"the Hub cannot be reached for {repository} ({cause}); check the network, or set source to a folder"
