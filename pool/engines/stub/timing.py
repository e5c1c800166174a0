"""Estimates how long one engine step takes, from the model's shape and the GPU's speed.

    step = overhead + hypot(weight read, matmul) + cache read + prefill attention + all-reduces + a cost per sequence

The shares below are assumptions, and SEQUENCE_S is fitted to one published figure. docs/stub.md has the method.
"""

import math
from dataclasses import dataclass

from pool.sizing.gpu_types import DEFAULT
from pool.sizing.shape import Shape

STEP_S = 1.5e-3
SEQUENCE_S = 22e-6
BANDWIDTH_SHARE = 0.70
COMPUTE_SHARE = 0.45
# A ring all-reduce over PCIe 5.0 x16: its launch, each of its hops, and about 70% of the link's 64 GB/s.
ALL_REDUCE_S, HOP_S, LINK_BYTES_PER_S = 10e-6, 4e-6, 45e9
ASSUMED_LORA_RANK = 16  # the stub reads no adapter's files, so it assumes PEFT's most common rank


@dataclass(frozen=True)
class GpuSpec:
    memory_bytes: int
    bytes_per_s: float
    fp8_flops: float  # 16-bit weights run at half this rate, and 4-bit weights at this rate


MI350P = GpuSpec(DEFAULT.memory_bytes, DEFAULT.bytes_per_s or 0, DEFAULT.fp8_flops or 0)


@dataclass
class Work:
    """The work done in one engine step."""

    sequences: int = 0
    tokens: int = 0
    kv_bytes_read: int = 0
    attended_pairs: int = 0  # pairs of a prompt token and an earlier token
    # The remaining fields are the quantities that the router's learned cost model uses.
    streams: int = 0  # the number of decoding sequences
    context_tokens: int = 0  # the total context of the decoding sequences
    prompts: int = 0  # the prompts whose prefill ends in this step
    adapters: int = 0  # the different LoRA adapters, which the router's cost model does not count


@dataclass(frozen=True)
class Timing:
    shape: Shape  # the part of the model that one GPU holds
    gpu: GpuSpec = MI350P
    gpus: int = 1

    def step_s(self, work: Work) -> float:
        shape = self.shape
        bandwidth = BANDWIDTH_SHARE * self.gpu.bytes_per_s
        flops = COMPUTE_SHARE * self.gpu.fp8_flops / (2 if shape.is_16_bit else 1)
        touched = 1 - (1 - shape.active_share) ** work.tokens  # each token activates its own experts
        weight_read_s = touched * shape.weight_bytes / bandwidth
        matmul_s = 2 * shape.parameters * shape.active_share * work.tokens / flops
        attention_s = 4 * (shape.layers - shape.window_layers) * shape.width * work.attended_pairs / flops
        read_s = (
            work.kv_bytes_read + (work.adapters and work.adapters * shape.adapter_bytes(ASSUMED_LORA_RANK))
        ) / bandwidth
        step_s = STEP_S + math.hypot(weight_read_s, matmul_s) + read_s + attention_s + SEQUENCE_S * work.sequences
        return step_s + self.all_reduces_s(work.tokens) if self.gpus > 1 else step_s

    def all_reduces_s(self, tokens: int) -> float:
        """Returns the time in which a group sums its activations of 16 bits, after each attention and each MLP."""
        hops, size = 2 * (self.gpus - 1), 2 * tokens * self.shape.hidden
        return 2 * self.shape.layers * (ALL_REDUCE_S + hops * (HOP_S + size / self.gpus / LINK_BYTES_PER_S))
