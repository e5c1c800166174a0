"""An engine spec holds everything that decides how a model's engines start. When it changes, they are replaced."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pool.config.vllm_flags import PARSERS_WITHOUT_BUDGET, flag_number, flag_value
from pool.domain.gpu import Gpu
from pool.domain.kv_tiers import KvTiers
from pool.domain.weights import Weights
from pool.sizing.engine_memory import fit_of
from pool.sizing.fit import DEFAULT_STEP_TOKENS, Fit
from router.protocol import KvTier, Task


@dataclass(frozen=True)
class EngineSpec:
    """The spec of an engine at a URL has no program, because someone else starts that engine."""

    model: str
    task: Task
    source: str
    weights: Weights = field(compare=False)  # Downloading the weights does not make this a different spec.
    vllm: str = ""  # The `vllm` setting. The stub ignores it, but its engines are still replaced when it changes.
    program: Sequence[str] = ()
    arguments: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    tiers: KvTiers | None = None
    share: float = 1.0  # The fraction of a GPU's memory that an engine takes.
    vllm_version: str = ""  # As the program gave it, so that `pool apply` replaces the engines when it changes.
    left_out: Sequence[str] = field(default=(), compare=False)  # Says what the model wanted, but this vLLM lacks.
    checks_answers: bool = True

    @property
    def gpu_count(self) -> int:
        return int(self.flag("--tensor-parallel-size") or 1)

    @cached_property
    def adapter_slots(self) -> int:
        return 0 if self.flag("--enable-lora") is None else flag_number(self.arguments, "--max-loras") or 1

    @cached_property
    def weights_name(self) -> str:
        return f"{self.source}@{self.flag('--revision') or 'main'}"

    def flag(self, name: str) -> str | None:
        return flag_value(self.arguments, name)

    def arguments_on(self, gpu: Gpu) -> list[str]:
        """Returns the arguments with the sizes that depend on the GPU's memory. vLLM takes a flag's last value."""
        if not gpu.memory_bytes:
            return list(self.arguments)
        fit, sized = self._fit(gpu.memory_bytes), []
        if self.share < 1:  # With a cache of a fixed size, vLLM does not measure a GPU that its neighbours also use.
            sized += ["--gpu-memory-utilization", str(fit.utilization), "--kv-cache-memory-bytes", str(fit.cache_bytes)]
        if fit.max_streams and fit.max_streams < (flag_number(self.arguments, "--max-num-seqs") or 0):
            sized += ["--max-num-seqs", str(fit.max_streams)]
        return [*self.arguments, *sized]

    def streams_on(self, gpu: Gpu | None) -> int | None:
        return flag_number(self.arguments_on(gpu) if gpu else self.arguments, "--max-num-seqs")

    def log_name(self, gpu_id: str) -> str:
        """Returns the name of an engine's log. The engines on a shared GPU each have their own."""
        return gpu_id if self.share == 1 else f"{gpu_id}-{re.sub(r'[^A-Za-z0-9._-]', '_', self.model)}"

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
        return flag_number(self.arguments, "--max-num-batched-tokens") or DEFAULT_STEP_TOKENS

    def takes_thinking_budget(self) -> bool:
        return self.flag("--reasoning-parser") not in PARSERS_WITHOUT_BUDGET or bool(self.flag("--reasoning-config"))

    def tiers_in_tokens(self) -> tuple[KvTier, ...]:
        return self.tiers.in_tokens(self._fit(0).shape) if self.tiers else ()

    def fit_error(self, gpu: Gpu) -> str | None:
        """Returns why the engine does not fit the GPU, or None if it fits or the GPU's memory is unknown."""
        return self._fit(gpu.memory_bytes).problem if gpu.memory_bytes else None

    def _fit(self, memory_bytes: int) -> Fit:
        if memory_bytes not in self._fits:
            self._fits[memory_bytes] = fit_of(self.weights.shape, memory_bytes, self.arguments, self.share)
        return self._fits[memory_bytes]

    @cached_property
    def _fits(self) -> dict[int, Fit]:
        """The fits by GPU memory. Every snapshot and every placement asks for them."""
        return {}
