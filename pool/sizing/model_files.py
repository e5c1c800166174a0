"""Selects the files of a model repository that vLLM needs, and checks that a folder has them."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pool.errors import PoolError
from pool.sizing.architecture import Architecture
from pool.sizing.model_config import Keys
from pool.sizing.shape import Shape, from_name

CONFIGS = ("config.json", "params.json")
QUANTIZATION = "hf_quant_config.json"

# In vLLM's order of preference. A repository often holds the same weights in several of these formats.
_WEIGHTS = ("consolidated*.safetensors", "*.safetensors", "pytorch_model*.bin")
_TOKENIZERS = ("tokenizer.*", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".py")


def weight_files(names: Collection[str]) -> list[str]:
    forms = ([name for name in names if "/" not in name and fnmatch(name, pattern)] for pattern in _WEIGHTS)
    return next(filter(None, forms), [])


def supporting_files(names: Collection[str]) -> list[str]:
    """Returns the configuration and tokenizer files, and an embedding model's numbered modules such as 1_Pooling/."""
    return [
        name
        for name in names
        if (name[0].isdigit() if "/" in name else name.endswith(_SMALL) or name.startswith("tokenizer."))
    ]


def weights_in(folder: Path) -> dict[str, int]:
    """Returns the size of each weight file in a folder. Broken symlinks are skipped."""
    names = weight_files(sorted(path.name for path in folder.iterdir() if path.is_file()))
    return {name: (folder / name).stat().st_size for name in names}


def has_tokenizer(names: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for name in names for pattern in _TOKENIZERS)


def is_complete(folder: Path) -> bool:
    """Whether a folder has all shards of its weights. After an interrupted download it does not."""
    weights = weights_in(folder)
    for shards in map(_shards_in, folder.glob("*.index.json")):
        if shards & set(weights):
            return all((folder / shard).is_file() for shard in shards)
    counts = (int(count) for name in weights for count in re.findall(r"-of-(\d+)", name))
    return len(weights) >= max(counts, default=1)


def _shards_in(index: Path) -> set[str]:
    """Returns the shards that an index file lists, or nothing if it is not an index (such as a macOS ._ file)."""
    with suppress(PoolError, KeyError, AttributeError):
        return set(map(str, read_json(index)["weight_map"].values()))
    return set()


def shape_of(folder: Path) -> Shape:
    config = next((folder / name for name in CONFIGS if (folder / name).is_file()), None)
    weights = weights_in(folder)
    if config is None or not weights:
        raise PoolError(f"{folder} holds no {'weights' if config else 'config.json'}; set source to a model's folder")
    if not is_complete(folder):
        raise PoolError(f"{folder} lacks some of its shards of weights; copy or download it again")
    return Architecture(read_config(config)).shape(sum(weights.values()))


def shape_or_guess(source: str) -> Shape:
    """Returns the shape of a folder's files, or of its config alone, or else a guess from its name. For the stub."""
    with suppress(PoolError, OSError):
        return shape_of(Path(source))
    for name in CONFIGS:
        with suppress(PoolError):
            architecture = Architecture(read_config(Path(source, name)))
            if architecture.has_dimensions:
                return architecture.shape(None)
    return from_name(source)


def read_config(path: Path) -> dict[str, Any]:
    """Returns a model's config, with the quantization that NVIDIA's ModelOpt may have left in a file beside it."""
    config, beside = read_json(path), path.with_name(QUANTIZATION)
    if config.get("quantization_config") or not beside.is_file():
        return config
    scheme = Keys(read_json(beside)).part("quantization").given
    return config | {"quantization_config": {"quant_method": "modelopt", **scheme}}


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise PoolError(f"{path} cannot be read ({error}); restore or delete it") from None
    if not isinstance(document, dict):
        raise PoolError(f"{path} is not a JSON object; restore or delete it")
    return document
