"""Measures the host memory and disk space that KV tiers may use. These functions block."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from pool.config.schema import Config
from pool.domain.host_budget import Disk, HostBudget, disk_paths
from pool.domain.kv_tiers import KvTiers
from pool.node import kv_files
from pool.node.kv_files import KvFiles

SPARE_DISK_SHARE, MOST_SPARE_BYTES = 0.05, 100e9
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")  # A container's memory limit.


def measure(configs: Iterable[Config], own: KvFiles) -> HostBudget:
    """Returns the budget for the KV tiers that these configurations name."""
    claims = [
        (name, tiers) for config in configs for name in config.models if (tiers := KvTiers.of(config.models[name]))
    ]
    if not claims:
        return HostBudget()
    held: Counter[int] = Counter()
    for folder in own.folders().values():
        with suppress(OSError):  # KvCleaner reports a broken disk.
            held[_existing(folder).stat().st_dev] += sum(chunk.size for chunk in kv_files.chunks(folder))
    disks = {path: _disk(_existing(path), held) for path in disk_paths(claims)}
    shared_bytes = shutil.disk_usage(kv_files.SHARED_MEMORY).total if kv_files.SHARED_MEMORY.exists() else 0
    return HostBudget(host_memory_bytes(), shared_bytes, disks)


def usable_bytes(path: Path) -> float:
    """Returns the free space on the path's disk less the part kept spare, which can be negative."""
    usage = shutil.disk_usage(path)
    return usage.free - min(SPARE_DISK_SHARE * usage.total, MOST_SPARE_BYTES)


def host_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # The file may be absent, or say "max".
        return min(total, int(CGROUP_LIMIT.read_text()))
    return total


def _disk(place: Path, held: Counter[int]) -> Disk:
    try:
        device = place.stat().st_dev
        return Disk(device, usable_bytes(place) + held[device], place.is_dir() and os.access(place, os.W_OK | os.X_OK))
    except OSError:
        return Disk(-1, math.inf, is_writable=False)


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))
