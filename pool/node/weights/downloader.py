"""Downloads weights one model at a time, so that the first model can serve while the others are on their way."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from pool.domain.adapter import Adapter
from pool.domain.weights import Download, Weights
from pool.interpreter import python_module
from pool.node import logs
from pool.node.child import Child, describe_exit
from pool.node.weights.hub import cached_folder, fetched_bytes
from pool.sizing.fit import gigabytes

PROGRESS_S = 0.2


class Downloader:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._folders: dict[Download, Path] = {}
        self._failures: dict[Download, str] = {}
        self._fetched_bytes: dict[Download, int] = {}  # Holds only the download that is running.
        self._lock = asyncio.Lock()

    def path(self, weights: Weights | Adapter) -> str | None:
        """Returns the model argument for `vllm serve`, or None until the weights are downloaded."""
        location = self._folders.get(weights.location) if isinstance(weights.location, Download) else weights.location
        return None if location is None else str(location)

    def failure(self, weights: Weights | Adapter) -> str | None:
        return self._failures.get(weights.location) if isinstance(weights.location, Download) else None

    def progress(self, weights: Weights | Adapter) -> str:
        if isinstance(download := weights.location, Download) and download in self._fetched_bytes:
            share = self._fetched_bytes[download] / max(download.total_bytes, 1)
            return f"downloading {gigabytes(download.total_bytes)}: {share:.0%}"
        failure = self.failure(weights)
        return f"the download failed and will resume: {failure}" if failure else "waiting to download"

    async def fetch(self, weights: Weights | Adapter) -> bool:
        """Returns whether the weights are on disk afterwards."""
        if isinstance(download := weights.location, Download) and download not in self._folders:
            async with self._lock:
                if download not in self._folders:  # Another model may have the same source.
                    await self._download(download)
        return self.path(weights) is not None

    async def fetch_with_progress(self, weights: Weights | Adapter, on_progress: Callable[[str], None]) -> bool:
        fetching = asyncio.create_task(self.fetch(weights))
        try:
            while not (await asyncio.wait([fetching], timeout=PROGRESS_S))[0]:
                on_progress(self.progress(weights))
        finally:
            fetching.cancel()
        return fetching.result()

    async def _download(self, download: Download) -> None:
        arguments = download.repository, download.revision, *download.names
        command = [*python_module("pool.node.weights.download"), *arguments]
        child = Child.start(command, self._log, heading=f"starting the download of {download.repository}")
        exited = asyncio.create_task(child.wait())
        try:
            while not (await asyncio.wait([exited], timeout=PROGRESS_S))[0]:
                self._fetched_bytes[download] = await asyncio.to_thread(fetched_bytes, download)
        finally:
            exited.cancel()
            self._fetched_bytes.clear()
        status = exited.result()
        wanted = download.repository, download.revision, download.names
        if not status and (folder := await asyncio.to_thread(cached_folder, *wanted)):
            self._folders[download] = folder
            self._failures.pop(download, None)
        else:
            cause = " ".join(await asyncio.to_thread(logs.error_lines, self._log))
            self._failures[download] = cause or f"it {describe_exit(status)}"
