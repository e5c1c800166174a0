"""Resolves the GPU type that a user names as `card`, which may be this host's own."""

from dataclasses import replace
from pathlib import Path

from pool.errors import UsageError
from pool.node.hardware.detection import detect
from pool.sizing import gpu_types
from pool.sizing.gpu_types import GpuType


def card_named(text: str, sysfs: Path) -> GpuType:
    """Returns the named GPU type. "host" means this host's largest GPU, which `pool up` also checks a model against."""
    if text.strip().lower() != "host":
        return gpu_types.parse(text)
    sizes = [(gpu.memory_bytes, gpu.name) for gpu in detect(sysfs).gpus() if gpu.usable and gpu.memory_bytes]
    if not sizes:
        raise UsageError("This host has no usable GPU; `pool gpus` says why. Name a GPU type, such as mi350p or 96GB.")
    memory_bytes, name = max(sizes)
    return detected_type(name, memory_bytes)


def detected_type(name: str, memory_bytes: int) -> GpuType:
    return replace(gpu_types.known_as(name) or GpuType(name, 0), memory_bytes=memory_bytes)
