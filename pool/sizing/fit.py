"""Decides whether a model fits a GPU, with the same calculation that vLLM does after loading the weights."""

import math
from bisect import bisect
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pool.sizing.shape import PRECISIONS, Shape

DEFAULT_UTILIZATION = 0.92  # vLLM's default
ACTIVATION_BYTES = 1 << 30
SHORTEST_CONTEXT = 2048


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


@dataclass(frozen=True)
class Fit:
    shape: Shape
    memory_bytes: int
    context_length: int | None = None  # None means the longest context that fits
    utilization: float = DEFAULT_UTILIZATION
    fixed_cache_bytes: int | None = None  # if set, vLLM allocates this much KV cache and ignores utilization

    @property
    def usable_bytes(self) -> float:
        return self.memory_bytes * self._share - ACTIVATION_BYTES

    @property
    def cache_bytes(self) -> float:
        return min(self.usable_bytes - self.shape.weight_bytes, self.fixed_cache_bytes or math.inf)

    @property
    def longest_context(self) -> int:
        return bisect(range(1, self.shape.max_context + 1), self.cache_bytes, key=self.shape.kv_bytes)

    @property
    def context(self) -> int:
        """The context length of one session, in tokens."""
        return self.context_length or max(self.longest_context, min(SHORTEST_CONTEXT, self.shape.max_context))

    @property
    def fits(self) -> bool:
        return self.shape.kv_bytes(self.context) <= self.cache_bytes

    @property
    def sessions(self) -> int:
        """How many sessions with a full context fit in the KV cache at once."""
        return int(self._sessions)

    @property
    def kv_tokens(self) -> int:
        """The KV cache's capacity in tokens, as vLLM reports it."""
        return int(self._sessions * self.context)

    @property
    def shortfall(self) -> str:
        weights, needed = self.shape.weight_bytes, self.shape.kv_bytes(self.context)
        cache = f"{gigabytes(needed)} of KV cache for {self.context:,} tokens"
        if self.fixed_cache_bytes and needed > self.fixed_cache_bytes:
            return f"{cache} exceed the {gigabytes(self.fixed_cache_bytes)} of --kv-cache-memory-bytes"
        return (
            f"{gigabytes(weights)} of weights and {cache} exceed the {gigabytes(max(self.usable_bytes, 0))} "
            f"that vLLM can use of the GPU's {self.memory_bytes / 2**30:.0f} GiB"
        )

    @property
    def problem(self) -> str | None:
        return None if self.fits else f"it does not fit: {self.shortfall}; {'; or '.join(self.ways_out())}"

    def ways_out(self) -> Iterator[str]:
        """Yields changes that would make the model fit. Any one of them is enough."""
        shape = self.shape
        if self.context_length and replace(self, context_length=None).fits:
            yield f"lower context_length to {self.longest_context:,} or less"
        if (other := replace(self, shape=shape.with_kv_dtype("fp8"))).fits:
            yield f"use an FP8 KV cache (--kv-cache-dtype fp8), for {other._room}"
        for precision in ("fp8", "fp4"):
            if (other := replace(self, shape=shape.with_weights(PRECISIONS[precision]))).fits:
                weights = f"{precision.upper()} weights of {gigabytes(other.shape.weight_bytes)}"
                yield f"use a lower precision: {weights} leave {other._room}"
                break
        needed = shape.kv_bytes(self.context)
        if self.fixed_cache_bytes and needed > self.fixed_cache_bytes:
            yield f"raise --kv-cache-memory-bytes to {needed}"
        else:
            least_gib = math.ceil((shape.weight_bytes + needed + ACTIVATION_BYTES) / self._share / 2**30)
            yield f"use a smaller model, or a GPU of at least {least_gib:,} GiB"

    @property
    def _share(self) -> float:
        return 1 if self.fixed_cache_bytes else self.utilization

    @property
    def _sessions(self) -> float:
        return max(self.cache_bytes, 0) / max(self.shape.kv_bytes(self.context), 1) if self.fits else 0

    @property
    def _room(self) -> str:
        return f"{self.sessions:,} session{'s' * (self.sessions != 1)} of {self.context:,} tokens"
