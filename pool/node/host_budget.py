"""Whether the host has room for the tiers of all replicas."""

import math
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from pool.config.schema import Config
from pool.domain.kv_tiers import KvTiers
from pool.node import kv_files
from pool.node.kv_files import KvFiles
from pool.sizing.fit import gigabytes

MEMORY_SHARE = 0.8  # the rest is for the engines themselves, and for loading weights
SPARE_DISK_SHARE, MOST_SPARE_BYTES = 0.05, 100e9
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")  # a container's

Claim = tuple[str, KvTiers | None]  # one replica's model and tiers
Sizes = list[tuple[str, int]]


class Disk(NamedTuple):
    device: int
    room_bytes: float  # with what the pool's tiers hold on it already
    is_writable: bool


@dataclass(frozen=True)
class HostBudget:
    """What the host had when it was measured. Until then, there is room for anything."""

    memory_bytes: float = math.inf
    shared_bytes: float = math.inf
    disks: Mapping[Path, Disk] = field(default_factory=dict)

    def problems(self, wanted: Collection[Claim], running: Collection[Claim] = ()) -> list[str]:
        """Only growth is refused, so that a host which has become too small can still be relieved."""
        return [*self._memory_problems(wanted, running), *self._disk_problems(wanted, running)]

    def _memory_problems(self, wanted: Collection[Claim], running: Collection[Claim]) -> Iterator[str]:
        sizes = [(model, tiers.memory_bytes) for model, tiers in wanted if tiers]
        if (needed := _total(sizes)) <= sum(tiers.memory_bytes for _, tiers in running if tiers):
            return
        need, cure = f"The memory tiers need {_sum(sizes)}", "Lower kv_tiers.memory_gb or max_gpus"
        if needed > MEMORY_SHARE * self.memory_bytes:
            yield f"{need}, and may take {MEMORY_SHARE:.0%} of the host's {gigabytes(self.memory_bytes)}. {cure}."
        elif needed > self.shared_bytes:
            shm = kv_files.SHARED_MEMORY
            yield (
                f"{need}, and {shm}, where vLLM keeps them, holds {gigabytes(self.shared_bytes)}. {cure}, or run "
                f"`sudo mount -o remount,size={needed // 2**30 + 2}G {shm}` (in Docker, raise shm_size)."
            )

    def _disk_problems(self, wanted: Collection[Claim], running: Collection[Claim]) -> Iterator[str]:
        new_paths = _paths(wanted) - _paths(running)
        for path in (path for path, disk in self.disks.items() if path in new_paths and not disk.is_writable):
            yield f"The pool cannot write to {path}. Make it a folder that you own, or change kv_tiers.disk_path."
        before = self._by_device(running)
        for device, sizes in self._by_device(wanted).items():
            path = min(it for it in _paths(wanted) & self.disks.keys() if self.disks[it].device == device)
            if _total(sizes) > max(room_bytes := max(self.disks[path].room_bytes, 0), _total(before[device])):
                yield (
                    f"The disk tiers need {_sum(sizes)}, and the disk of {path} has room for {gigabytes(room_bytes)}. "
                    "Lower kv_tiers.disk_gb or max_gpus, make space, or name another disk in disk_path."
                )

    def _by_device(self, claims: Collection[Claim]) -> defaultdict[int, Sizes]:
        sizes: defaultdict[int, Sizes] = defaultdict(list)
        for model, tiers in claims:
            if tiers and tiers.disk_path and (disk := self.disks.get(tiers.disk_path)):
                sizes[disk.device].append((model, tiers.disk_bytes))
        return sizes


def measure(configs: Iterable[Config], own: KvFiles) -> HostBudget:
    """For the tiers that these name. It blocks."""
    claims = [
        (name, tiers) for config in configs for name in config.models if (tiers := KvTiers.of(config.models[name]))
    ]
    if not claims:
        return HostBudget()
    held: Counter[int] = Counter()
    for folder in own.folders().values():
        with suppress(OSError):  # the keeper reports a broken disk
            held[_existing(folder).stat().st_dev] += sum(chunk.size for chunk in kv_files.chunks(folder))
    disks = {path: _disk(_existing(path), held) for path in _paths(claims)}
    shared_bytes = shutil.disk_usage(kv_files.SHARED_MEMORY).total if kv_files.SHARED_MEMORY.exists() else 0
    return HostBudget(host_memory_bytes(), shared_bytes, disks)


def usable_bytes(path: Path) -> float:
    """What is free on its disk, beyond the part that is kept spare. Negative once that part is eaten into."""
    usage = shutil.disk_usage(path)
    return usage.free - min(SPARE_DISK_SHARE * usage.total, MOST_SPARE_BYTES)


def host_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # it is absent, or says "max"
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


def _paths(claims: Iterable[Claim]) -> set[Path]:
    return {tiers.disk_path for _, tiers in claims if tiers and tiers.disk_path}


def _total(sizes: Sizes) -> int:
    return sum(size for _, size in sizes)


def _sum(sizes: Sizes) -> str:
    terms = ", ".join(f"{count} x {gigabytes(size)} for {model}" for (model, size), count in Counter(sizes).items())
    return f"{gigabytes(_total(sizes))} ({terms})"
