"""Keeps each KV disk tier within its size, and removes the files of engines that have gone. vLLM does neither.

A tier's folder lives as long as its deployment. A later deployment never reuses it, as the weights or vLLM may differ.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from pool.domain.deployment import Health
from pool.domain.replica import Replica
from pool.node import kv_files
from pool.node.host_budget import usable_bytes
from pool.node.kv_files import KvFiles

KEPT_SHARE = 0.9  # A tier is trimmed to this share of its size, which leaves room for writes until the next pass.

log = logging.getLogger(__name__)


class KvCleaner:
    def __init__(self, files: KvFiles, replicas: Callable[[], Iterable[Replica]]) -> None:
        self._files = files
        self._replicas = replicas
        self._reported: set[Path] = set()

    async def free_memory(self) -> None:
        """Unlinks the shared memory of engines that have loaded, so that the memory is freed when the engine exits."""
        found = await asyncio.to_thread(self._files.in_memory)  # Listed first, so a newer launch is not taken for gone.
        loading = {name for name, replica in self._by_name().items() if replica.health is not Health.READY}
        for name in found.keys() - loading:
            await self._attempt(partial(Path.unlink, missing_ok=True), found[name])

    async def trim_disks(self) -> None:
        found = await asyncio.to_thread(self._files.folders)
        live = {name: replica.desired.spec.tiers for name, replica in self._by_name().items()}
        sizes = {tiers.disk_path / name: tiers.disk_bytes for name, tiers in live.items() if tiers and tiers.disk_path}
        for name in found.keys() - live.keys():
            await self._attempt(self._files.remove, found[name])
        untrimmed = Counter(folder.parent for folder in sizes)
        for folder, size in sizes.items():
            await self._attempt(partial(self._trim, size, 1 / untrimmed[folder.parent]), folder)
            untrimmed[folder.parent] -= 1

    def _by_name(self) -> dict[str, Replica]:
        return {it.deployment.kv_name: it for it in self._replicas() if it.deployment and not it.deployment.is_gone}

    def _trim(self, size: int, share: float, folder: Path) -> None:
        """If something else is filling the disk, each tier also gives up its share of the missing space."""
        self._files.make(folder)
        kv_files.trim(folder, KEPT_SHARE * size, shed_bytes=-share * usable_bytes(folder))

    async def _attempt(self, job: Callable[[Path], None], path: Path) -> None:
        """One failing disk must not keep the tiers on other disks from being trimmed."""
        try:
            await asyncio.to_thread(job, path)
        except OSError as error:
            if path not in self._reported:
                log.warning("The KV tier at %s cannot be looked after: %s.", path, error.strerror or error)
            self._reported.add(path)
