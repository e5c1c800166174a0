"""The GPU types that a model can be sized for."""

import re
from dataclasses import dataclass

from pool.errors import UsageError, did_you_mean

MAX_GIB = 4096


@dataclass(frozen=True)
class GpuType:
    name: str
    memory_bytes: int
    bytes_per_s: float | None = None
    fp8_flops: float | None = None  # without sparsity
    watts: float | None = None  # the power limit


GPU_TYPES = {
    gpu_type.name.lower(): gpu_type
    for gpu_type in (
        GpuType("MI350P", 144 << 30, 4e12, 2.3e15, 600),
        GpuType("MI300X", 192 << 30, 5.3e12, 2.6e15, 750),
        GpuType("MI308X", 192 << 30),
        GpuType("MI325X", 256 << 30, 6e12, 2.6e15, 1000),
        GpuType("MI350X", 288 << 30, 8e12, 4.6e15, 1000),
        GpuType("MI355X", 288 << 30, 8e12, 5e15, 1400),
        GpuType("H100", 79 << 30, 3.35e12, 1.98e15, 700),  # H100 and H200 have a little less memory than advertised
        GpuType("H200", 139 << 30, 4.8e12, 1.98e15, 700),
    )
}
DEFAULT = GPU_TYPES["mi350p"]


def known_as(name: str) -> GpuType | None:
    """Returns the GPU type whose name is a word in `name`, as in "AMD Instinct MI350P"."""
    return next((GPU_TYPES[word] for word in re.findall(r"[a-z\d]+", name.lower()) if word in GPU_TYPES), None)


def parse(text: str) -> GpuType:
    """Parses a GPU type's name or a memory size. GB and GiB both mean 2**30 bytes, as they do to GPU vendors."""
    if gpu_type := known_as(text):
        return gpu_type
    size = re.fullmatch(r"(\d{1,4}(?:\.\d{1,3})?) ?(?:g|gb|gib)?", text.strip().lower())
    if size and 1 <= float(size[1]) <= MAX_GIB:
        return GpuType(f"{float(size[1]):g} GiB card", int(float(size[1]) * 2**30))
    raise UsageError(
        f"{text!r:.100} is not a GPU type.{did_you_mean(text[:100], GPU_TYPES)} Use one of {', '.join(GPU_TYPES)}; "
        f"a size from 1GB to {MAX_GIB}GB; or host, for this host's own."
    )
