"""Where engines keep compiled code, so that only a model's first start compiles.

vLLM's own cache lasts. Inductor's default is under /tmp, and it takes Triton's there too, so both go beside vLLM's.
AITER is left alone: its default lasts, and AITER_JIT_DIR would hide the kernels that come built with it.
"""

import os
from collections.abc import Mapping


def with_lasting_caches(env: Mapping[str, str]) -> dict[str, str]:
    """What `env` sets already wins."""
    caches = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME") or "~", ".cache")
    root = os.path.expanduser(env.get("VLLM_CACHE_ROOT") or os.path.join(caches, "vllm"))
    triton = os.path.join(env["TRITON_HOME"], ".triton", "cache") if env.get("TRITON_HOME") else f"{root}/triton"
    return {"TORCHINDUCTOR_CACHE_DIR": f"{root}/inductor", "TRITON_CACHE_DIR": triton, **env}
