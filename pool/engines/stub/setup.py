"""Parses the vLLM flags that the stub understands, and sizes the engine from them. Other flags are ignored."""

import argparse

from pool.config.vllm_flags import LORA_RANKS
from pool.domain.kv_tiers import FLAG, KvTiers
from pool.engines.stub.cache import BLOCK_TOKENS
from pool.engines.stub.scheduler import Limits
from pool.engines.stub.timing import MI350P, Timing
from pool.errors import PoolError
from pool.sizing.engine_memory import VLLM_MAX_LORA_RANK, fit_of
from pool.sizing.fit import DEFAULT_UTILIZATION
from pool.sizing.model_files import shape_or_guess
from router.protocol import KvTier

PLAYED_VERSION = "0.32.0+stub"


def tokens(text: str) -> int:
    """Parses a length as vLLM does: 4096, 4k or 4K. Returns 0 for "auto"."""
    scale = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}.get(text[-1:])
    return 0 if text in ("auto", "-1") else int(float(text[:-1]) * scale) if scale else int(text)


def parse_flags(args: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="stub", description=__doc__)
    parser.add_argument("--version", action="version", version=PLAYED_VERSION)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--fd", type=int, help="a listening socket, instead of a port")
    parser.add_argument("--max-model-len", type=tokens, default=0)
    parser.add_argument("--max-num-batched-tokens", type=tokens, default=Limits.batched_tokens)
    parser.add_argument("--max-num-seqs", type=int, default=Limits.sequences)
    parser.add_argument("--max-num-queued-reqs", type=int)
    parser.add_argument("--gpu-memory-utilization", type=float, default=DEFAULT_UTILIZATION)
    parser.add_argument(FLAG, type=KvTiers.parse, default=KvTiers(0), dest="tiers")
    parser.add_argument("--enable-auto-tool-choice", action="store_true")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--max-loras", type=int, default=1)
    parser.add_argument("--max-cpu-loras", type=int)
    parser.add_argument("--max-lora-rank", type=int, default=VLLM_MAX_LORA_RANK, choices=LORA_RANKS)
    for flag in (
        "--uds",
        "--served-model-name",
        "--runner",
        "--reasoning-parser",
        "--reasoning-config",
    ):
        parser.add_argument(flag)
    flags = parser.parse_known_args([arg.replace("_", "-") if arg.startswith("--") else arg for arg in args])[0]
    if min(flags.max_num_seqs, flags.max_num_batched_tokens) < 1:
        parser.error("--max-num-seqs and --max-num-batched-tokens must be at least 1")
    if flags.max_loras > (flags.max_cpu_loras or flags.max_loras):
        parser.error("--max-cpu-loras must be at least --max-loras")
    flags.arguments = args
    return flags


def hardware(flags: argparse.Namespace) -> tuple[Timing, Limits]:
    fit = fit_of(shape_or_guess(flags.model), MI350P.memory_bytes, flags.arguments)
    if fit.problem:
        raise PoolError(f"{flags.model}: {fit.problem}")
    kv_tokens = max(int(fit.cache_bytes / max(fit.part.kv_bytes_per_token, 1)), flags.max_model_len + BLOCK_TOKENS)
    return Timing(fit.part, gpus=fit.gpus), limits_of(flags, kv_tokens, flags.tiers.in_tokens(fit.shape))


def limits_of(flags: argparse.Namespace, kv_tokens: int, tiers: tuple[KvTier, ...] = ()) -> Limits:
    slots = flags.max_loras if flags.enable_lora else 0
    return Limits(kv_tokens, flags.max_num_batched_tokens, flags.max_num_seqs, tiers, slots)
