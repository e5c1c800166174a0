"""Applies an engine's flags to a model's memory estimate. `pool up`, `add-gpu`, `fit` and `plan` all use it."""

from collections.abc import Sequence
from functools import partial

from pool.config.vllm_flags import flag_number, flag_value
from pool.sizing.fit import DEFAULT_STEP_TOKENS, DEFAULT_UTILIZATION, Fit
from pool.sizing.shape import Shape, precision_in

VLLM_MAX_LORA_RANK = 16  # vLLM's default


def fit_of(shape: Shape, memory_bytes: int, arguments: Sequence[str], share: float = 1.0) -> Fit:
    """Returns a replica's fit. On a shared GPU, `share` decides the utilization, whatever the arguments say."""
    flag, number = partial(flag_value, arguments), partial(flag_number, arguments)
    if flag("--dtype") in ("float32", "float"):
        shape = (shape.with_weights(4) if shape.is_16_bit else shape).with_kv_bytes(4)
    if shape.is_16_bit and flag("--quantization") and (each := precision_in(flag("--quantization") or "")):
        shape = shape.with_weights(each)
    slots = (number("--max-loras") or 1) if flag("--enable-lora") is not None else 0
    utilization = flag("--gpu-memory-utilization") if share == 1 else None
    return Fit(
        shape.with_kv_dtype(flag("--kv-cache-dtype")),
        memory_bytes,
        context_length=number("--max-model-len"),
        whole_utilization=float(utilization or DEFAULT_UTILIZATION),
        fixed_cache_bytes=number("--kv-cache-memory-bytes") if shape.has_cache else None,
        gpus=number("--tensor-parallel-size") or 1,
        share=share,
        adapter_bytes=slots * shape.adapter_bytes(number("--max-lora-rank") or VLLM_MAX_LORA_RANK),
        step_tokens=number("--max-num-batched-tokens") or DEFAULT_STEP_TOKENS,
    )
