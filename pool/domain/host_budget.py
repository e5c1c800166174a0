"""Decides whether the host has room for the KV tiers of all replicas."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pool.domain.kv_tiers import KvTiers
from pool.sizing.fit import gigabytes

MEMORY_SHARE = 0.8  # The rest is for the engines themselves, and for loading weights.

Claim = tuple[str, KvTiers | None]  # One replica's model and KV tiers.
Sizes = list[tuple[str, int]]


class Disk(NamedTuple):
    device: int
    room_bytes: float  # This includes what the pool's tiers already hold on the disk.
    is_writable: bool


@dataclass(frozen=True)
class HostBudget:
    """The host memory and disk space that KV tiers may use. The default budget has no limit."""

    memory_bytes: float = math.inf
    shared_bytes: float = math.inf
    disks: Mapping[Path, Disk] = field(default_factory=dict)

    def problems(self, wanted: Collection[Claim], running: Collection[Claim] = ()) -> list[str]:
        """Returns why the wanted tiers do not fit. Only growth is refused, so an overfull host can be relieved."""
        return [*self._memory_problems(wanted, running), *self._disk_problems(wanted, running)]

    def _memory_problems(self, wanted: Collection[Claim], running: Collection[Claim]) -> Iterator[str]:
        sizes = [(model, tiers.memory_bytes) for model, tiers in wanted if tiers]
        if (needed := _total(sizes)) <= sum(tiers.memory_bytes for _, tiers in running if tiers):
            return
        need, fix = f"The memory tiers need {_sum(sizes)}", "Lower kv_tiers.memory_gb or max_gpus"
        if needed > MEMORY_SHARE * self.memory_bytes:
            yield f"{need}, and may take {MEMORY_SHARE:.0%} of the host's {gigabytes(self.memory_bytes)}. {fix}."
        elif needed > self.shared_bytes:
            yield (
                f"{need}, and /dev/shm, where vLLM keeps them, holds {gigabytes(self.shared_bytes)}. {fix}, or run "
                f"`sudo mount -o remount,size={needed // 2**30 + 2}G /dev/shm` (in Docker, raise shm_size)."
            )

    def _disk_problems(self, wanted: Collection[Claim], running: Collection[Claim]) -> Iterator[str]:
        new_paths = disk_paths(wanted) - disk_paths(running)
        for path in (path for path, disk in self.disks.items() if path in new_paths and not disk.is_writable):
            yield f"The pool cannot write to {path}. Make it a folder that you own, or change kv_tiers.disk_path."
        before = self._by_device(running)
        for device, sizes in self._by_device(wanted).items():
            path = min(it for it in disk_paths(wanted) & self.disks.keys() if self.disks[it].device == device)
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


def disk_paths(claims: Iterable[Claim]) -> set[Path]:
    return {tiers.disk_path for _, tiers in claims if tiers and tiers.disk_path}


def _total(sizes: Sizes) -> int:
    return sum(size for _, size in sizes)


def _sum(sizes: Sizes) -> str:
    terms = ", ".join(f"{count} x {gigabytes(size)} for {model}" for (model, size), count in Counter(sizes).items())
    return f"{gigabytes(_total(sizes))} ({terms})"
