"""Keeps compile caches in persistent folders, so that a model compiles only on its first start.

vLLM's cache is persistent. Inductor's and Triton's default to /tmp, so both are moved into vLLM's cache folder. AITER's
default is persistent, and setting AITER_JIT_DIR would hide its prebuilt kernels, so it is left unset.
"""

import os
from collections.abc import Mapping


def with_lasting_caches(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` with the cache folders added. Variables that `env` already sets are kept."""
    caches = env.get("XDG_CACHE_HOME") or os.path.join(env.get("HOME") or "~", ".cache")
    root = os.path.expanduser(env.get("VLLM_CACHE_ROOT") or os.path.join(caches, "vllm"))
    triton = os.path.join(env["TRITON_HOME"], ".triton", "cache") if env.get("TRITON_HOME") else f"{root}/triton"
    return {"TORCHINDUCTOR_CACHE_DIR": f"{root}/inductor", "TRITON_CACHE_DIR": triton, **env}
