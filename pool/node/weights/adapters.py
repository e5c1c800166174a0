"""Finds a LoRA adapter in a folder, in the Hub's cache or on the Hub, and checks that its base can serve it."""

import hashlib
from functools import partial
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils._safetensors import SafetensorsFileMetadata

from pool.config.schema import Config
from pool.config.vllm_flags import LORA_RANKS, POOL_MAX_LORA_RANK, flag_number
from pool.domain.adapter import Adapter
from pool.domain.weights import Download, Weights
from pool.errors import PoolError
from pool.node.weights import hub
from pool.sizing.adapter_files import CONFIG, WEIGHTS, rank_of, require_match
from pool.sizing.model_files import read_json

_FIX = f"set source to what PEFT saved, which is {CONFIG} and {WEIGHTS}"


class _Files(NamedTuple):
    location: Path | Download
    config: Path
    header: SafetensorsFileMetadata
    weight_bytes: int


def locate(config: Config, name: str, folder: Path, base: Weights | None = None) -> Adapter:
    """Finds an adapter. A PoolError's message completes the sentence "the adapter is not served: ..."."""
    source, revision, base_name = config.source_of(name), config.revision_of(name), config.base_of(name)
    identity: list[object] = []
    with hub.readable():
        if local := hub.local_folder(source, folder):
            files = _in_folder(local)
            identity = [
                (it.st_size, it.st_mtime_ns, it.st_ino) for it in map(Path.stat, (files.config, local / WEIGHTS))
            ]
        elif cached := hub.cached_folder(source, revision, [CONFIG]):
            files = _in_folder(cached)
        else:
            files = hub.ask(source, folder, partial(_on_hub, source, revision))
    max_rank = flag_number(config.models[base_name].vllm_args, "--max-lora-rank") or POOL_MAX_LORA_RANK
    if (rank := rank_of(read_json(files.config))) > max_rank:
        raise PoolError(f"its rank is {rank}, and {base_name} takes {max_rank}; {_rank_fix(rank, base_name)}")
    if base and base.traits.config:  # Otherwise the base's shape is a guess.
        require_match({key: it.shape for key, it in files.header.tensors.items()}, base.shape)
    version = _digest(identity or [source, files.config.parent.name])  # The cache names a folder by its commit.
    return Adapter(name, base_name, version, files.location, files.weight_bytes)


def imagined(config: Config, name: str) -> Adapter:
    """Returns an adapter for the stub, which needs no files."""
    source, revision = config.source_of(name), config.revision_of(name)
    return Adapter(name, config.base_of(name), _digest([source, revision]), f"{source}@{revision}")


def _in_folder(folder: Path) -> _Files:
    if missing := [name for name in (CONFIG, WEIGHTS) if not (folder / name).is_file()]:
        raise PoolError(f"{folder} holds no {missing[0]}; {_FIX}")
    try:
        header, size = (
            huggingface_hub.parse_local_safetensors_file_metadata(folder / WEIGHTS),
            (folder / WEIGHTS).stat().st_size,
        )
    except SafetensorsParsingError:
        raise PoolError(f"{folder / WEIGHTS} is not a safetensors file; copy or download it again") from None
    if size < max((it.data_offsets[1] for it in header.tensors.values()), default=size + 1):
        raise PoolError(f"{folder / WEIGHTS} is cut short; copy or download it again")
    return _Files(folder, folder / CONFIG, header, size)


def _on_hub(repository: str, revision: str) -> _Files:
    entries = hub.list_files(repository, revision)
    if missing := [name for name in (CONFIG, WEIGHTS) if name not in entries]:
        raise PoolError(f"{repository} holds no {missing[0]}; {_FIX}")
    header = huggingface_hub.parse_safetensors_file_metadata(repository, WEIGHTS, revision=revision)
    config = Path(huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision))
    download = hub.download_of(repository, revision, [entries[CONFIG], entries[WEIGHTS]])
    return _Files(download, config, header, entries[WEIGHTS].size)


def _rank_fix(rank: int, base: str) -> str:
    if enough := next((each for each in LORA_RANKS if each >= rank), None):
        return f"add --max-lora-rank {enough} to the vllm_args of {base}"
    return "vLLM takes no such rank, so merge it into a model of its own"


def _digest(identity: list[object]) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
