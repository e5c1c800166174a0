"""Replaces `--config FILE` in vllm_args with the flags that the YAML file holds, so that the pool sees every flag."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pool.config.text_file import read_text
from pool.config.toml_file import MAX_FILE_BYTES
from pool.config.vllm_flags import reject_reserved
from pool.errors import UsageError

# vLLM's other switches all have a --no- form.
ONLY_ON = {
    "--aggregate-engine-logging",
    "--data-parallel-multi-port-external-lb",
    "--disable-log-stats",
    "--grpc",
    "--headless",
    "--hf-token",
}


def expanded(args: list[Any], base: Path, key: str) -> list[Any]:
    """Returns the file's flags and then the others, which win as they do in vLLM. `key` is the place of `args`."""
    places = [index for index, arg in enumerate(args) if str(arg).partition("=")[0] == "--config"]
    if not places:
        return args
    before, (flag, *after) = args[: places[0]], args[places[0] :]
    name = flag.partition("=")[2] or (str(after.pop(0)) if after else "")
    if len(places) > 1 or not name.lower().endswith((".yaml", ".yml")) or not name.isprintable():
        raise UsageError(f'In {key}, give --config once, and follow it with a YAML file such as "vllm.yaml".')
    name = os.path.expanduser(name)
    path = Path(name) if os.path.exists(name) else base / name  # vLLM itself looks in the working directory.
    flags = [part for setting, value in _settings(path, key).items() for part in _flag(setting, value)]
    try:
        return [*reject_reserved(flags), *before, *after]
    except ValueError as error:
        raise UsageError(f"{path}, which {key} names, has a mistake: {error}.") from None


def _settings(path: Path, key: str) -> dict[Any, Any]:
    try:
        settings = yaml.safe_load(read_text(path, MAX_FILE_BYTES, f"--config in {key}")) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)  # The error's own text would quote the line, which may be secret.
        raise UsageError(f"{path} is not valid YAML{f' (line {mark.line + 1})' if mark else ''}. Correct it.") from None
    if not isinstance(settings, dict) or "config" in settings:
        raise UsageError(f"{path} must hold one flag on each line, such as `max-num-seqs: 64`, and no other config.")
    return settings


def _flag(setting: object, value: object) -> Iterator[str]:
    name = str(setting).replace("_", "-").lstrip("-")
    if value is False:
        if f"--{name}" not in ONLY_ON and not name.startswith("no-"):
            yield f"--no-{name}"
    elif value != []:
        yield f"--{name}"
        for each in value if isinstance(value, list) else [] if value is True else [value]:
            yield json.dumps(each, default=str) if isinstance(each, dict) else str(each)
