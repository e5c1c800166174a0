"""Downloads, one at a time, so that the first model serves while the others are on their way."""

import asyncio
from collections.abc import Callable
from pathlib import Path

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
        self._fetching: Download | None = None
        self._turn = asyncio.Lock()

    def path(self, weights: Weights) -> str | None:
        """What `vllm serve` is given; None until it is here."""
        location = self._folders.get(weights.location) if isinstance(weights.location, Download) else weights.location
        return None if location is None else str(location)

    def failure(self, weights: Weights) -> str | None:
        return self._failures.get(weights.location) if isinstance(weights.location, Download) else None

    def progress(self, weights: Weights) -> str:
        if self._fetching and weights.location == self._fetching:
            total = self._fetching.total_bytes
            return f"downloading {gigabytes(total)}: {fetched_bytes(self._fetching) / max(total, 1):.0%}"
        failure = self.failure(weights)
        return f"the download failed and will resume: {failure}" if failure else "waiting to download"

    async def fetch(self, weights: Weights) -> bool:
        download = weights.location
        if not isinstance(download, Download) or download in self._folders:
            return True
        async with self._turn:
            if download in self._folders:  # for another model of the same source, while we waited
                return True
            logs.append(self._log, f"starting the download of {download.repository}")
            self._fetching, arguments = download, [download.repository, download.revision, *download.names]
            try:
                status = await Child([*python_module("pool.node.weights.download"), *arguments], self._log).wait()
            finally:
                self._fetching = None
            if folder := None if status else cached_folder(download.repository, download.revision):
                self._folders[download] = folder
                self._failures.pop(download, None)
            else:
                self._failures[download] = " ".join(logs.error_lines(self._log)) or f"it {describe_exit(status)}"
        return folder is not None

    async def fetch_with_progress(self, weights: Weights, say: Callable[[str], None]) -> bool:
        fetching = asyncio.create_task(self.fetch(weights))
        try:
            while not (await asyncio.wait([fetching], timeout=PROGRESS_S))[0]:
                say(self.progress(weights))
        finally:
            fetching.cancel()
        return fetching.result()
