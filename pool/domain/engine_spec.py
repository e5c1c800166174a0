"""An engine spec holds everything that decides how a model's engines start. When it changes, they are replaced."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pool.config.vllm_flags import PARSERS_WITHOUT_BUDGET, flag_value
from pool.domain.gpu import Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.weights import Weights
from pool.sizing.engine_memory import fit_of
from pool.sizing.fit import DEFAULT_STEP_TOKENS
from router.protocol import KvTier, Task


@dataclass(frozen=True)
class EngineSpec:
    """The spec of an engine at a URL has only the first four fields, because someone else starts that engine."""

    model: str
    task: Task
    source: str
    weights: Weights = field(compare=False)  # Downloading the weights does not make this a different spec.
    vllm: str = ""  # The `vllm` setting. The stub ignores it, but its engines are still replaced when it changes.
    program: Sequence[str] = ()
    arguments: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    tiers: KvTiers | None = None

    def flag(self, name: str) -> str | None:
        return flag_value(self.arguments, name)

    def kind_on(self, gpu: Gpu | None) -> str:
        """Returns a name for this spec on this type of GPU. Replicas of one kind have the same costs."""
        engine = self.source, self.vllm, list(self.arguments), sorted(self.env.items())
        return hashlib.sha256(repr((engine, gpu and (gpu.name, gpu.memory_bytes))).encode()).hexdigest()[:16]

    def step_tokens(self) -> int | None:
        """Returns the most prompt tokens in one step, or None if the engine would lose a prefill that is cut off."""
        if not self.program or any(
            self.flag(f"--no-enable-{it}") == "" for it in ("prefix-caching", "chunked-prefill")
        ):
            return None
        tokens = self.flag("--max-num-batched-tokens") or ""
        return int(tokens) if tokens.isdecimal() else DEFAULT_STEP_TOKENS

    def takes_thinking_budget(self) -> bool:
        return self.flag("--reasoning-parser") not in PARSERS_WITHOUT_BUDGET or bool(self.flag("--reasoning-config"))

    def tiers_in_tokens(self) -> tuple[KvTier, ...]:
        return self.tiers.in_tokens(fit_of(self.weights.shape, 0, self.arguments).shape) if self.tiers else ()

    def fit_error(self, gpu: Gpu) -> str | None:
        """Returns why the engine does not fit the GPU, or None if it fits or the GPU's memory is unknown."""
        return fit_of(self.weights.shape, gpu.memory_bytes, self.arguments).problem if gpu.memory_bytes else None
