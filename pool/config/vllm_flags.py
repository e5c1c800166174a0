"""Reads vLLM's flags as vLLM does: `--a-b X`, `--a-b=X`, `--a_b X`, `--a-b.key X` and `--a X` are one flag."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile

# vLLM enforces a thinking budget with the strings that open and close reasoning, which these parsers do not have.
PARSERS_WITHOUT_BUDGET = (None, "openai_gptoss", "granite", "hunyuan_a13b", "minimax_m2_append_think", "muse_glimmer")
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank takes.
MAX_GPUS_PER_REPLICA = 64
POOL_MAX_LORA_RANK = 64  # The pool's own default for that flag.
OFFLOAD_FLAGS = ("--kv-transfer-config", "--kv-offloading-size", "--kv-offloading-backend")
# Each of these is a whole flag, and so does not abbreviate the longer flag that starts with it.
WHOLE_FLAGS = {
    "--chat-template",
    "--config",
    "--data-parallel-size",
    "--grpc",
    "--kv-cache-dtype",
    "--kv-cache-metrics",
    "--long-prefill-token-threshold",
    "--model",
    "--numa-bind",
    "--quantization",
    "--reasoning-parser",
    "--tokenizer",
    "--watermark",
}
SHORT_FLAGS = {
    "--attention-config": "-ac",
    "--data-parallel-size": "-dp",
    "--pipeline-parallel-size": "-pp",
    "--quantization": "-q",
    "--tensor-parallel-size": "-tp",
}

_FLAG = re.compile(r"--?[A-Za-z][\w-]*")
_LISTENS = "the pool gives each engine a private socket"
_RESERVED = {
    "--host": _LISTENS,
    "--port": _LISTENS,
    "--uds": _LISTENS,
    "--api-key": _LISTENS,
    "--model": "source names the model",
    "--served-model-name": "the table's name and aliases name the model",
}
_PARALLEL = {
    "--tensor-parallel-size": "gpus_per_replica sets it",
    "--pipeline-parallel-size": "gpus_per_replica splits a model over several GPUs",
    "--data-parallel-size": "min_gpus adds replicas",
}


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """Returns a flag's last value: "" if the flag has no value, and None if the flag is absent."""
    values = _last_values(tuple(args), flag)
    return None if values is None else next(iter(values), "")


def flag_number(args: Sequence[str], flag: str) -> int | None:
    """Returns a flag's number, such as 4096, 4.5k (4,500) or 4K (4,096), or None if it is absent, 0 or invalid."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+(?=\D))?)([kmgKMG]?)", flag_value(args, flag) or "")):
        return None
    power = " kmg".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power) or None


def flag_values(args: Sequence[str], flag: str) -> list[str]:
    """Returns the values of a flag that takes several."""
    return list(filter(None, _last_values(tuple(args), flag) or ()))


def mentions(args: Sequence[str], flag: str) -> bool:
    """Returns whether a flag is given, or is turned off by its --no- form."""
    return any(_spells(arg, each) for arg in args for each in (flag, f"--no-{flag[2:]}"))


def adapter_names(args: Sequence[str]) -> list[str]:
    """Returns the names of the adapters in --lora-modules, each of which is given as NAME=PATH or as JSON."""
    return [_adapter_name(module) for module in flag_values(args, "--lora-modules")]


def reject_reserved(args: list[str]) -> list[str]:
    for arg in args:
        if arg.startswith("--") and " " in arg.partition("=")[0]:
            raise ValueError(f"give a flag and its value as two items: {arg.split(maxsplit=1)}")
    for flag, reason in _RESERVED.items():
        if flag_value(args, flag) is not None:
            raise ValueError(f"remove {flag}, because {reason}")
    for flag, reason in _PARALLEL.items():
        if flag_value(args, flag) not in (None, "1"):
            raise ValueError(f"remove {flag}, because {reason}")
    if (share := flag_value(args, "--gpu-memory-utilization")) is not None and not _is_share(share):
        raise ValueError("--gpu-memory-utilization takes a number above 0 and at most 1")
    return args


@lru_cache(maxsize=4096)  # Every snapshot asks again for the same flags of the same engines.
def _last_values(args: tuple[str, ...], flag: str) -> tuple[str, ...] | None:
    for index in reversed(range(len(args))):
        if _spells(args[index], flag):
            _, equals, value = args[index].partition("=")
            return (value,) if equals else tuple(takewhile(lambda arg: not _FLAG.match(arg), args[index + 1 :]))
    return None


def _spells(arg: str, flag: str) -> bool:
    """Returns whether an argument is a spelling of a flag. An ambiguous prefix counts too, and vLLM refuses it."""
    if not (found := _FLAG.match(arg)):
        return False
    name = found[0].replace("_", "-")
    return name == flag if name in WHOLE_FLAGS else flag.startswith(name) or SHORT_FLAGS.get(flag, "").startswith(name)


def _adapter_name(module: str) -> str:
    try:
        return str(json.loads(module)["name"])
    except (ValueError, TypeError, KeyError):
        return module.partition("=")[0]


def _is_share(text: str) -> bool:
    try:
        return 0 < float(text) <= 1
    except ValueError:
        return False
