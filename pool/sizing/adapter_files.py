"""Reads a LoRA adapter's configuration, as PEFT saves it."""

from collections.abc import Mapping
from typing import Any

from pool.errors import PoolError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_UNSUPPORTED = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")
_SAVED_MODULES = ("classifier", "score")  # vLLM takes no other whole module from an adapter.


def rank_of(config: Mapping[str, Any]) -> int:
    """Returns an adapter's highest rank. Raises if vLLM cannot serve the adapter."""
    if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise PoolError(f"its peft_type is {kind:.40}, and vLLM serves only LORA; merge it into a model of its own")
    pattern, saved = config.get("rank_pattern"), config.get("modules_to_save")
    ranks: list[Any] = [config.get("r"), *(pattern.values() if isinstance(pattern, dict) else ())]
    if not all(type(rank) is int and rank > 0 for rank in ranks):
        raise PoolError(f"its {CONFIG} gives no rank in r; use the file that PEFT saved")
    settings = [key for key in _UNSUPPORTED if config.get(key)] + ["bias"] * (config.get("bias", "none") != "none")
    if isinstance(saved, list) and any(module not in _SAVED_MODULES for module in saved):
        settings.append("modules_to_save")
    if settings:
        raise PoolError(
            f"its {CONFIG} sets {', '.join(settings)}, which vLLM refuses; merge it into a model of its own"
        )
    return int(max(ranks))
