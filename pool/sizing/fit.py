"""Decides whether a model fits its GPUs, with the same calculation that vLLM does after loading the weights."""

import math
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pool.config.vllm_flags import MAX_GPUS_PER_REPLICA
from pool.sizing.shape import PRECISIONS, Shape

DEFAULT_UTILIZATION = 0.92  # vLLM's default
DEFAULT_STEP_TOKENS = 8192  # vLLM's --max-num-batched-tokens on a large GPU
ACTIVATION_BYTES = 1 << 30
SHORTEST_CONTEXT = 2048
ADAPTER_MEMORY_SHARE = 0.08  # of a replica's memory; by default the pool makes as many LoRA slots as fit in it

# On a shared GPU vLLM is told its cache's size and measures nothing, so these estimates must not be too low.
_PROCESS_BYTES = 1 << 30  # the GPU runtime, its kernels and the captured graphs
_STEP_BYTES_PER_VALUE = 32  # at its peak, an MLP holds about 16 hidden vectors of 16 bits for each token


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.0f} MB"


def one_of(numbers: Sequence[int]) -> str:
    *most, last = map(str, numbers)
    return f"{', '.join(most)} or {last}" if most else last


@dataclass(frozen=True)
class Fit:
    """One replica on its GPUs. Sizes in bytes are those on each GPU; tokens and sessions are the whole replica's."""

    shape: Shape  # the whole model
    memory_bytes: int
    context_length: int | None = None  # None means the longest context that fits
    whole_utilization: float = DEFAULT_UTILIZATION  # the utilization that the replica would have with a share of 1
    fixed_cache_bytes: int | None = None  # if set, vLLM allocates this much KV cache and ignores utilization
    gpus: int = 1
    share: float = 1.0
    adapter_bytes: int = 0
    step_tokens: int = DEFAULT_STEP_TOKENS

    @cached_property
    def part(self) -> Shape:
        """One GPU's part of the model."""
        return self.shape.on_each_of(self.gpus)

    @property
    def utilization(self) -> float:
        """The value for --gpu-memory-utilization."""
        return round(self.whole_utilization * self.share, 6)

    @property
    def usable_bytes(self) -> float:
        return self.memory_bytes * self._claimed - self._working_bytes

    @property
    def cache_bytes(self) -> int:
        left = math.floor(self.usable_bytes - self.part.weight_bytes - self.adapter_bytes)
        return min(left, self.fixed_cache_bytes or left)

    @property
    def longest_context(self) -> int:
        return bisect(range(1, self.shape.max_context + 1), self.cache_bytes, key=self._least_cache_bytes)

    @property
    def context(self) -> int:
        """The context length of one session, in tokens."""
        return self.context_length or max(self.longest_context, min(SHORTEST_CONTEXT, self.shape.max_context))

    @property
    def fits(self) -> bool:
        return not self.shape.split_problem(self.gpus) and self._least_cache_bytes(self.context) <= self.cache_bytes

    @property
    def sessions(self) -> int:
        """How many sessions with a full context fit in the KV cache at once. It is 0 for a model with no cache."""
        return int(self._sessions)

    @property
    def kv_tokens(self) -> int:
        """The KV cache's capacity in tokens, as vLLM reports it."""
        return int(self._sessions * self.context)

    @property
    def max_streams(self) -> int | None:
        """The highest --max-num-seqs for a model that keeps a state for each sequence, or None for any other model.

        vLLM refuses to start unless each sequence can have a block of the cache. A sequence's state and a short context
        take several blocks, so this limit leaves a margin, and few more sequences than this could run at once anyway.
        """
        if not self.shape.state_bytes:
            return None
        return max(self.cache_bytes // (self.part.state_bytes + self.part.kv_bytes(SHORTEST_CONTEXT)), 1)

    @property
    def gpus_allowed(self) -> list[int]:
        return [gpus for gpus in range(1, MAX_GPUS_PER_REPLICA + 1) if not self.shape.split_problem(gpus)]

    @property
    def gpus_needed(self) -> int | None:
        """The fewest whole GPUs that the model fits, or None if no allowed number is enough."""
        return next((gpus for gpus in self.gpus_allowed if self._given(gpus, 1).fits), None)

    @property
    def share_needed(self) -> float | None:
        """The least gpu_share that the model fits, or None if it needs a whole GPU or more."""
        shares = (percent / 100 for percent in range(1, 100))
        return next((share for share in shares if self._given(1, share).fits), None)

    @property
    def shortfall(self) -> str:
        if uneven := self.shape.split_problem(self.gpus):
            return f"{uneven}; the model allows {one_of(self.gpus_allowed)}"
        needed = self._least_cache_bytes(self.context)
        cache = f"{gigabytes(needed)} of KV cache for {self.context:,} tokens"
        if self._fixed_cache_is_short:
            return f"{cache} exceed the {gigabytes(self.fixed_cache_bytes or 0)} of --kv-cache-memory-bytes"
        loads = [f"{gigabytes(self.part.weight_bytes)} of weights"]
        loads += [f"{gigabytes(self.adapter_bytes)} of LoRA slots"] if self.adapter_bytes else []
        loads += [cache] if needed else []
        where = f"on each of {self.gpus} GPUs, " if self.gpus > 1 else ""
        share = f" with gpu_share = {self.share:g}" if self.share < 1 else ""
        return (
            f"{where}{' and '.join(loads)} exceed the {gigabytes(max(self.usable_bytes, 0))} "
            f"that vLLM can use of the GPU's {self.memory_bytes / 2**30:.0f} GiB{share}"
        )

    @property
    def problem(self) -> str | None:
        return None if self.fits else f"it does not fit: {self.shortfall}; {'; or '.join(self.ways_out())}"

    def ways_out(self) -> Iterator[str]:
        """Yields changes that would make the model fit. Any one of them is enough."""
        shape = self.shape
        if self.share < 1 and (share := self.share_needed):
            yield f"raise gpu_share to {share:g}{self._given(1, share)._room}"
        elif gpus := self.gpus_needed:
            changes = ["remove gpu_share"] if self.share < 1 else []
            changes += [f"set gpus_per_replica = {gpus}"] if gpus != self.gpus else []
            yield " and ".join(changes) + self._given(gpus, 1)._room
        if self.context_length and replace(self, context_length=None).fits:
            yield f"lower context_length to {self.longest_context:,} or less"
        if (other := replace(self, shape=shape.with_kv_dtype("fp8"))).fits:
            yield f"use an FP8 KV cache (--kv-cache-dtype fp8){other._room}"
        if replace(self, adapter_bytes=0).fits:
            yield "lower --max-loras or --max-lora-rank, or serve no adapters"
        for precision in ("fp8", "fp4"):
            if (other := replace(self, shape=shape.with_weights(PRECISIONS[precision]))).fits:
                weights = f"{precision.upper()} weights of {gigabytes(other.shape.weight_bytes)}"
                yield f"use a lower precision: {weights}{other._room}"
                break
        needed = self._least_cache_bytes(self.context)
        if shape.split_problem(self.gpus):
            yield from () if self.gpus_needed else ["use a smaller model, or larger GPUs"]
        elif self._fixed_cache_is_short:
            yield f"raise --kv-cache-memory-bytes to {needed}"
        else:
            least = (self.part.weight_bytes + self.adapter_bytes + needed + self._working_bytes) / self._claimed
            larger = "GPUs" if self.gpus > 1 else "a GPU"
            yield f"use a smaller model, or {larger} of at least {math.ceil(least / 2**30):,} GiB"

    def _given(self, gpus: int, share: float) -> "Fit":
        """Returns the fit on other GPUs or another share. A larger share may also get more LoRA slots."""
        slots = ADAPTER_MEMORY_SHARE * share * self.memory_bytes if self.adapter_bytes and share > self.share else 0
        return replace(self, gpus=gpus, share=share, adapter_bytes=max(self.adapter_bytes, int(slots)))

    def _least_cache_bytes(self, context: int) -> int:
        """Returns the cache without which the model is refused. A layout that is only guessed refuses nothing."""
        return 0 if self.shape.unknown_layout else self.part.session_bytes(context)

    @property
    def _fixed_cache_is_short(self) -> bool:
        return self._least_cache_bytes(self.context) > (self.fixed_cache_bytes or math.inf)

    @property
    def _claimed(self) -> float:
        """The fraction of the GPU's memory that the replica may fill."""
        return 1 if self.fixed_cache_bytes and self.share == 1 else self.whole_utilization * self.share

    @property
    def _working_bytes(self) -> int:
        if self.share == 1:
            return ACTIVATION_BYTES
        logits = ACTIVATION_BYTES if self.shape.has_cache else 0  # an encoder samples no tokens
        return _PROCESS_BYTES + logits + self.step_tokens * self.shape.hidden * _STEP_BYTES_PER_VALUE

    @property
    def _sessions(self) -> float:
        each = self.part.session_bytes(self.context)
        return max(self.cache_bytes / each, 1) if each and self.fits else 0

    @property
    def _room(self) -> str:
        if self.shape.unknown_layout or not self.sessions:
            return ""
        return f", for {self.sessions:,} session{'s' * (self.sessions != 1)} of {self.context:,} tokens"
