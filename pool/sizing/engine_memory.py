"""Applies an engine's flags to a model's memory estimate. `pool up`, `add-gpu`, `fit` and `plan` all use it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pool.config.vllm_flags import flag_value
from pool.sizing.fit import DEFAULT_UTILIZATION, Fit
from pool.sizing.shape import Shape, precision_in


def fit_of(shape: Shape, memory_bytes: int, arguments: Sequence[str]) -> Fit:
    flag = partial(flag_value, arguments)
    if flag("--dtype") in ("float32", "float"):
        shape = replace(shape.with_weights(4) if shape.is_16_bit else shape, kv_value_bytes=4)
    if shape.is_16_bit and flag("--quantization") and (each := precision_in(flag("--quantization") or "")):
        shape = shape.with_weights(each)
    return Fit(
        shape.with_kv_dtype(flag("--kv-cache-dtype")),
        memory_bytes,
        _amount(flag("--max-model-len")),
        float(flag("--gpu-memory-utilization") or DEFAULT_UTILIZATION),
        None if flag("--runner") == "pooling" else _amount(flag("--kv-cache-memory-bytes")),  # encoders have no cache
    )


def _amount(text: str | None) -> int | None:
    """Parses a size as vLLM does: 4096, 4k (4,000) or 4K (4,096). Returns None for "auto" and for invalid values."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([kmgKMG]?)", text or "")):
        return None
    power = " kmg".index(found[2].lower() or " ")
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power) or None
