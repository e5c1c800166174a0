"""Applies an engine's flags to a model's memory estimate. `pool up`, `add-gpu`, `fit` and `plan` all use it."""

import re
from collections.abc import Sequence
from functools import partial

from pool.config.vllm_flags import flag_value
from pool.sizing.fit import DEFAULT_STEP_TOKENS, DEFAULT_UTILIZATION, Fit
from pool.sizing.shape import Shape, precision_in

DEFAULT_LORA_RANK = 16  # vLLM's default


def fit_of(shape: Shape, memory_bytes: int, arguments: Sequence[str], share: float = 1.0) -> Fit:
    """Returns a replica's fit. On a shared GPU, `share` decides the utilization, whatever the arguments say."""
    flag = partial(flag_value, arguments)
    if flag("--dtype") in ("float32", "float"):
        shape = (shape.with_weights(4) if shape.is_16_bit else shape).with_kv_bytes(4)
    if shape.is_16_bit and flag("--quantization") and (each := precision_in(flag("--quantization") or "")):
        shape = shape.with_weights(each)
    slots = (_amount(flag("--max-loras")) or 1) if flag("--enable-lora") is not None else 0
    utilization = flag("--gpu-memory-utilization") if share == 1 else None
    return Fit(
        shape.with_kv_dtype(flag("--kv-cache-dtype")),
        memory_bytes,
        context_length=_amount(flag("--max-model-len")),
        whole_utilization=float(utilization or DEFAULT_UTILIZATION),
        fixed_cache_bytes=_amount(flag("--kv-cache-memory-bytes")) if shape.has_cache else None,
        gpus=_amount(flag("--tensor-parallel-size")) or 1,
        share=share,
        adapter_bytes=slots * shape.adapter_bytes(_amount(flag("--max-lora-rank")) or DEFAULT_LORA_RANK),
        step_tokens=_amount(flag("--max-num-batched-tokens")) or DEFAULT_STEP_TOKENS,
    )


def _amount(text: str | None) -> int | None:
    """Parses a size as vLLM does: 4096, 4k (4,000) or 4K (4,096). Returns None for "auto" and for invalid values."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)", text or "")):
        return None
    power = " kmg".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power) or None
