"""Does for running tiers what vLLM does not: keeps each disk tier within its size, and leaves nothing behind.

A folder lives as long as its launch. A later one never gets it, since its weights or its vLLM may differ.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path

from pool.control.health import Health
from pool.control.state import Fleet
from pool.domain.backend import Backend
from pool.node import kv_files
from pool.node.host_budget import usable_bytes
from pool.node.kv_files import KvFiles
from pool.serve.deployment import Deployment

FOLLOW_S = 1.0
TRIM_S = 5.0
KEPT_SHARE = 0.9  # of a tier's size; the rest is for what is written until the next pass

log = logging.getLogger(__name__)


class KvCleaner:
    def __init__(self, own: KvFiles, deployments: Callable[[], Iterable[Deployment]]) -> None:
        self._own = own
        self._deployments = deployments
        self._troubled: set[Path] = set()

    @classmethod
    def of(cls, fleet: Fleet) -> "KvCleaner":
        """The stub's tiers exist only in its timing."""
        is_real = fleet.lineup.backend is not Backend.STUB
        return cls(
            KvFiles(fleet.state), lambda: [it.deployment for it in fleet.cards.values() if is_real and it.deployment]
        )

    async def run(self) -> None:
        """Two loops, so that a slow disk never holds memory back."""
        await asyncio.gather(_repeat(self.free_memory, FOLLOW_S), _repeat(self.tend_disks, TRIM_S))

    async def close(self) -> None:
        """Once the engines have gone."""
        self._deployments = tuple
        await self.free_memory()
        await self.tend_disks()

    async def free_memory(self) -> None:
        """An engine that has loaded has mapped its file. With no name left, the memory goes when the engine does."""
        found = await asyncio.to_thread(self._own.in_memory)  # first, so that a newer launch is not taken for gone
        loading = {it.tiers_name for it in self._deployments() if not _has_loaded(it)}
        for name in found.keys() - loading:
            await self._attempt(partial(Path.unlink, missing_ok=True), found[name])

    async def tend_disks(self) -> None:
        found = await asyncio.to_thread(self._own.folders)
        live = {it.tiers_name: it.recipe.tiers for it in self._deployments()}
        sizes = {it.disk_path / name: it.disk_bytes for name, it in live.items() if it and it.disk_path}
        for name in found.keys() - live.keys():
            await self._attempt(self._own.remove, found[name])
        untrimmed = Counter(folder.parent for folder in sizes)
        for folder, size in sizes.items():
            await self._attempt(partial(self._tend, size, 1 / untrimmed[folder.parent]), folder)
            untrimmed[folder.parent] -= 1

    def _tend(self, size: int, share: float, folder: Path) -> None:
        """Where something else fills the disk, the tiers give way, each by its share of what is lacking."""
        self._own.make(folder)
        kv_files.trim(folder, KEPT_SHARE * size, shed_bytes=-share * usable_bytes(folder))

    async def _attempt(self, job: Callable[[Path], None], path: Path) -> None:
        """A disk that fails must stop neither the pool nor the care of the others."""
        try:
            await asyncio.to_thread(job, path)
        except OSError as error:
            if path not in self._troubled:
                log.warning("The KV tier at %s cannot be looked after: %s.", path, error.strerror or error)
            self._troubled.add(path)


def _has_loaded(deployment: Deployment) -> bool:
    return deployment.health is Health.READY and bool(deployment.instance and deployment.instance.is_running())


async def _repeat(job: Callable[[], Awaitable[None]], pause_s: float) -> None:
    while True:
        await job()
        await asyncio.sleep(pause_s)
