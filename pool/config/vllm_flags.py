"""Reads vLLM's flags as vLLM does: `--a-b X`, `--a-b=X` and `--a_b X` are the same."""

from collections.abc import Sequence
from itertools import takewhile

# vLLM enforces a thinking budget with the strings that open and close reasoning, which these parsers do not have.
PARSERS_WITHOUT_BUDGET = (None, "openai_gptoss", "granite", "hunyuan_a13b", "minimax_m2_append_think", "muse_glimmer")
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # The values that --max-lora-rank takes.
OFFLOAD_FLAGS = ("--kv-transfer-config", "--kv-offloading-size", "--kv-offloading-backend")

_LISTENS = "the pool gives each engine a private socket"
_RESERVED = {
    "--host": _LISTENS,
    "--port": _LISTENS,
    "--uds": _LISTENS,
    "--api-key": _LISTENS,
    "--model": "source names the model",
    "--served-model-name": "the table's name and aliases name the model",
}
_PARALLEL = ("--tensor-parallel-size", "-tp", "--pipeline-parallel-size", "-pp", "--data-parallel-size", "-dp")


def flag_value(args: Sequence[str], flag: str) -> str | None:
    """Returns a flag's last value: "" if the flag has no value, and None if the flag is absent."""
    for index in reversed(range(len(args))):
        name, equals, value = args[index].partition("=")
        if name.replace("_", "-") == flag:
            following = args[index + 1] if index + 1 < len(args) else "--"
            return value if equals else "" if following.startswith("--") else following
    return None


def flag_values(args: Sequence[str], flag: str) -> list[str]:
    """Returns the values of a flag that takes several."""
    if not (first := flag_value(args, flag)):
        return []
    start = max(index for index, arg in enumerate(args) if arg.partition("=")[0].replace("_", "-") == flag)
    return list(takewhile(lambda arg: not arg.startswith("-"), args[start + 1 :])) or [first]


def reject_reserved(args: list[str]) -> list[str]:
    for arg in args:
        if arg.startswith("--") and " " in arg.partition("=")[0]:
            raise ValueError(f"give a flag and its value as two items: {arg.split(maxsplit=1)}")
    for flag, reason in _RESERVED.items():
        if flag_value(args, flag) is not None:
            raise ValueError(f"remove {flag}, because {reason}")
    for flag in _PARALLEL:
        if flag_value(args, flag) not in (None, "1"):
            raise ValueError(f"remove {flag}, because each replica has one GPU; min_gpus adds replicas")
    if (share := flag_value(args, "--gpu-memory-utilization")) is not None and not _is_share(share):
        raise ValueError("--gpu-memory-utilization takes a number above 0 and at most 1")
    return args


def _is_share(text: str) -> bool:
    try:
        return 0 < float(text) <= 1
    except ValueError:
        return False
