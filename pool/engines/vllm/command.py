"""Builds an engine's command line and environment. They are the same for vLLM and the stub, except for the program."""

import contextlib
import json
import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from pool.config import otel
from pool.config.schema import Config, Model
from pool.config.vllm_flags import LORA_RANKS, POOL_MAX_LORA_RANK, flag_number, flag_value, mentions
from pool.domain.backend import Backend
from pool.domain.gpu import MI350P_MEMORY_BYTES, Gpu
from pool.domain.vllm_build import UNASKED, Build
from pool.domain.weights import Weights
from pool.engines.vllm.families import Family, Tuning, family_of
from pool.engines.vllm.tasks import is_qwen3_reranker, task_of
from pool.errors import PoolError, UsageError
from pool.interpreter import python_module
from pool.sizing.fit import ADAPTER_MEMORY_SHARE, one_of
from pool.sizing.shape import Shape, from_name

Flags = dict[str, str | None]  # "" is a flag without a value; None leaves the flag out

_CPU_FLAGS: Flags = {"--dtype": "float32", "--enforce-eager": "", "--kv-cache-memory-bytes": "1G"}
_CPU_BATCH_TOKENS = 512
_ADAPTERS_IN_HOST_MEMORY = 64
_MOST_ADAPTER_SLOTS = {Backend.GPU: 32, Backend.STUB: 32, Backend.CPU: 4}
_TEMPLATES = Path(__file__).parent
_ANY_STUB = Family(tool_parser="llama3_json")  # The stub calls tools whatever the model's family.
_QWEN3_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "yes"],
    "is_original_qwen3_reranker": True,
}
_ALSO_SET_BY = {"--attention-backend": "--attention-config"}  # vLLM refuses a backend that is named twice.
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",  # the pool has already downloaded the model
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "VLLM_API_KEY": None,  # file permissions protect the socket instead
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # an allowed domain could redirect to any address
    "PYTHONUNBUFFERED": "1",
}
_PYTHONS = ("python", "python3")
_INSTALL = {
    Backend.GPU: "On ROCm, with Python 3.12: uv pip install vllm --extra-index-url https://wheels.vllm.ai/rocm/",
    Backend.CPU: "Install a CPU build of vLLM.",
}


def program(config: Config, name: str, backend: Backend) -> list[str]:
    if backend is Backend.STUB:
        return python_module("pool.engines.stub")
    setting = config.models[name].vllm or config.pool.vllm
    if found := _find(setting):
        return found
    raise PoolError(
        f"vLLM was not found: {setting!r}, which {name} needs, is not a command that can be run.\n"
        f"{_INSTALL[backend]}\n"
        "If it has an environment of its own, set POOL_VLLM to its `vllm` command.\n"
        "To try the pool without vLLM, run `pool up --stub 4`."
    )


def python_of_engine(config: Config) -> list[str] | None:
    """Returns the command for the Python interpreter that has vLLM's PyTorch, or None if it is not found."""
    if setting := config.pool.probe_python:
        if found := _find(setting):
            return found
        raise UsageError(f"probe_python is {setting!r}, which is not a command. Name the Python that runs vLLM.")
    settings = [model.vllm or config.pool.vllm for model in config.managed.values()] or [config.pool.vllm]
    return next(filter(None, (_python_of(Path(found[0])) for found in map(_find, settings) if found)), None)


def batch_budget(shape: Shape) -> int | None:
    """Returns a small batch token limit for a large model, whose long prefill steps would stall its streams."""
    return 1024 if shape.weight_bytes * shape.active_share >= 60e9 else None


def arguments(
    config: Config,
    name: str,
    backend: Backend,
    weights: Weights | None = None,
    gpu: Gpu | None = None,
    had_adapters: bool = False,
    build: Build = UNASKED,
) -> list[str]:
    """Returns the arguments that follow `vllm serve MODEL`. A flag in `vllm_args` overrides the pool's default.

    Without `weights`, the model is known only by its name. Raises if its files show that it cannot be served so.
    """
    model, source = config.models[name], config.source_of(name)
    weights = weights or Weights(from_name(source), source)
    task = task_of(config, name, weights.traits)
    flags: Flags = {
        "--served-model-name": name,
        "--revision": model.revision,  # vLLM is given a folder and ignores this, but a change replaces the engines
        "--max-model-len": str(model.context_length or "auto"),
        "--disable-uvicorn-access-log": "",
        "--otlp-traces-endpoint": otel.traces_endpoint(),
    }
    if task == "generate":
        family = family_of(weights.traits, source, name) or (_ANY_STUB if backend is Backend.STUB else Family())
        if missing_parser(config, name, weights, build):
            family = replace(family, tool_parser=None, reasoning_parser=None)
        parser = flag_value(model.vllm_args, "--tool-call-parser") or family.tool_parser
        is_timed = build.has("--enable-per-request-metrics") and not mentions(model.vllm_args, "--disable-log-stats")
        budget = _CPU_BATCH_TOKENS if backend is Backend.CPU else batch_budget(weights.shape)
        flags |= {
            "--enable-prompt-tokens-details": "",
            "--enable-per-request-metrics": "" if is_timed else None,  # reports the TTFT of unstreamed responses
            # A stream is continued from its token ids. The router removes any ids that a caller sends.
            "--enable-prompt-token-ids": "" if build.has("--enable-prompt-token-ids") else None,
            "--max-num-seqs": "16" if backend is Backend.CPU else "512",  # set, so that admission knows the limit
            "--max-num-batched-tokens": str(max(budget, family.min_batch_tokens)) if budget else None,
            "--enable-auto-tool-choice": "" if parser else None,
            "--tool-call-parser": parser,
            "--reasoning-parser": family.reasoning_parser,
            "--chat-template": str(_TEMPLATES / family.chat_template) if family.chat_template else None,
        }
    else:
        flags["--runner"] = "pooling"
    if task == "rerank" and is_qwen3_reranker(weights.traits):
        flags |= _qwen3_reranker_flags(model.vllm_args)
    if model.gpus_per_replica > 1:
        # vLLM's own all-reduce is made for xGMI and NVLink. Without it, RCCL carries the traffic, as in preflight.
        flags |= {"--tensor-parallel-size": str(model.gpus_per_replica), "--disable-custom-all-reduce": ""}
    if had_adapters or config.adapters_of(name):
        flags |= _adapter_flags(model, weights.shape, backend, gpu)
    flags |= _CPU_FLAGS if backend is Backend.CPU else _tuning(config, name, backend, weights, gpu).flags

    def overridden(flag: str) -> bool:
        return any(mentions(model.vllm_args, each) for each in {flag, _ALSO_SET_BY.get(flag, flag)})

    ours = [(flag, value) for flag, value in flags.items() if value is not None and not overridden(flag)]
    # The router already refuses other domains. vLLM treats an empty list as "allow all", so it gets an invalid domain.
    media = ["--allowed-media-domains", *(config.pool.media_domains or ["none.invalid"])]
    return ([] if overridden(media[0]) else media) + [part for pair in ours for part in pair if part] + model.vllm_args


def missing_parser(config: Config, name: str, weights: Weights, build: Build) -> str | None:
    """Returns the tool parser of the model's family if this vLLM is older than that, and so has none of its parsers."""
    family = family_of(weights.traits, config.source_of(name), name)
    parser = family.tool_parser if family else None
    return None if not parser or build.has_tool_parser(parser) else parser


def variables(config: Config, name: str, backend: Backend, weights: Weights, gpu: Gpu) -> dict[str, str]:
    """Returns a model's own variables: its `env`, and those that it needs on this GPU and the operator has not set."""
    needed = _tuning(config, name, backend, weights, gpu).env
    return {key: value for key, value in needed.items() if key not in os.environ} | config.models[name].env


def environment(inherited: Mapping[str, str], own: Mapping[str, str], gpu: Gpu) -> dict[str, str]:
    """Returns an engine's environment. `inherited` must be that of `pool up`, because Ray alters a replica's own."""
    pinning = {key: value for key, value in gpu.env.items() if key.endswith("_VISIBLE_DEVICES")}
    # vLLM's default OTLP protocol differs from OpenTelemetry's default.
    tracing = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": otel.protocol("TRACES")}
    merged = {**gpu.tuning, **inherited, **_PRIVATE, **tracing, **gpu.env, **own, **pinning}
    return {key: value for key, value in merged.items() if value is not None}


def _adapter_flags(model: Model, shape: Shape, backend: Backend, gpu: Gpu | None) -> Flags:
    """vLLM fixes its adapter slots when it starts, so they do not depend on the adapters that the model has now."""
    sizes = "--max-lora-rank", "--max-loras", "--max-cpu-loras"
    rank, slots, in_memory = (flag_number(model.vllm_args, flag) for flag in sizes)
    if flag_value(model.vllm_args, "--max-lora-rank") and rank not in LORA_RANKS:
        raise PoolError(f"--max-lora-rank takes {one_of(LORA_RANKS)}; correct vllm_args")
    for flag in sizes[1:]:
        if flag_value(model.vllm_args, flag) is not None and not flag_number(model.vllm_args, flag):
            raise PoolError(f"{flag} takes a whole number above 0; correct vllm_args")
    if slots and in_memory and in_memory < slots:
        raise PoolError("--max-cpu-loras must be at least --max-loras; correct vllm_args")
    room = ADAPTER_MEMORY_SHARE * model.gpu_share * ((gpu and gpu.memory_bytes) or MI350P_MEMORY_BYTES)
    fitting = int(room / max(shape.adapter_bytes(rank or POOL_MAX_LORA_RANK), 1))
    slots = slots or min(max(fitting, 1), _MOST_ADAPTER_SLOTS[backend], in_memory or _ADAPTERS_IN_HOST_MEMORY)
    return {
        "--enable-lora": "",
        "--max-loras": str(slots),
        "--max-lora-rank": str(POOL_MAX_LORA_RANK),
        "--max-cpu-loras": str(max(slots, _ADAPTERS_IN_HOST_MEMORY)),
    }


def _qwen3_reranker_flags(own: Sequence[str]) -> Flags:
    overrides = json.dumps(_QWEN3_RERANKER)
    if not mentions(own, "--hf-overrides"):
        return {"--hf-overrides": overrides, "--chat-template": str(_TEMPLATES / "qwen3_reranker.jinja")}
    if not any("architectures" in arg for arg in own):
        raise PoolError(f"--hf-overrides in vllm_args replaces those that make it a reranker; add {overrides} to yours")
    return {}  # The operator has set the reranker up by hand, so its callers may already send its prompt.


def _tuning(config: Config, name: str, backend: Backend, weights: Weights, gpu: Gpu | None) -> Tuning:
    family = family_of(weights.traits, config.source_of(name), name) if backend is Backend.GPU else None
    return family.gpus.get(gpu.name, Tuning()) if family and gpu else Tuning()


def _find(setting: str) -> list[str] | None:
    command, *args = [setting] if os.path.isfile(setting) else shlex.split(setting)
    # The vllm extra installs vLLM into the pool's own virtual environment, which is often not on PATH.
    path = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    found = shutil.which(os.path.expanduser(command), path=path)
    return [found, *args] if found else None


def _python_of(program: Path) -> list[str] | None:
    """Returns a program's Python: the program itself, the interpreter in its #! line, or a Python in its folder."""
    first_line = ""
    with contextlib.suppress(OSError), program.open(errors="replace") as file:
        first_line = file.readline(4096)
    named = first_line.removeprefix("#!").split() if first_line.startswith("#!") else []
    beside = [str(folder / name) for folder in (program.parent, program.resolve().parent) for name in _PYTHONS]
    pythons = (each for each in (str(program), *named, *beside) if Path(each).name.startswith("python"))
    return next(([found] for each in pythons if (found := shutil.which(each))), None)
