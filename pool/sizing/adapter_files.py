"""Reads a LoRA adapter's configuration, as PEFT saves it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pool.errors import PoolError
from pool.sizing.shape import Shape

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_UNSUPPORTED = ("use_dora", "lora_bias", "alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")
_SAVED_MODULES = ("classifier", "score")  # vLLM takes no other whole module from an adapter.
# These matrices of a language model's layer take a vector of the model's hidden size.
_READS_HIDDEN = re.compile(r"(?!.*(?:vision|visual|audio)).*\.layers\.(\d+)\.\w+\.(?:q|k|v|gate|up)_proj\.lora_A\.")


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


def require_match(tensors: Mapping[str, Sequence[int]], base: Shape) -> None:
    """Raises if the adapter's tensors show that it is for another model. vLLM would pad a smaller one, and serve it."""
    for name, size in tensors.items():
        if (found := _READS_HIDDEN.match(name)) and size and (size[-1] != base.hidden or int(found[1]) >= base.layers):
            raise PoolError(
                f"it was trained on another model: its layer {found[1]} has a width of {size[-1]:,}, and its base has "
                f"{base.layers} layers of {base.hidden:,}; correct base or source"
            )
