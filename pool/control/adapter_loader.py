"""Keeps one instance of an engine supplied with its LoRA adapters. A new instance has none, and gets a new loader."""

import asyncio
import math
from collections.abc import Mapping

from pool.domain.adapter import AdapterReport
from pool.engines.vllm.client import EngineClient

RETRY_S = 30.0


class AdapterLoader(AdapterReport):
    def __init__(self, client: EngineClient) -> None:
        super().__init__()
        self._client = client
        self._wanted_at: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}
        self._pending_since = math.inf
        self._task: asyncio.Task[None] | None = None

    def follow(self, paths: Mapping[str, str], linger_s: float, now: float) -> None:
        """Starts to load what is missing, or else to unload what has not been wanted for `linger_s`. It never waits.

        `paths` has the files of each wanted adapter. The others linger for the requests that still wait for them.
        """
        if self._task and self._task.done():
            finished, self._task = self._task, None
            finished.result()
        self._wanted_at = {name: now if name in paths else self._wanted_at.get(name, now) for name in self.loaded}
        self.failures = {name: cause for name, cause in self.failures.items() if name in paths}
        missing = {name: path for name, path in paths.items() if name not in self.loaded}
        self.pending = len(missing.keys() - self.failures.keys())
        self._pending_since = min(self._pending_since, now) if self.pending else math.inf
        self.pending_s = max(now - self._pending_since, 0)
        if self._task:
            return
        if due := {it: path for it, path in missing.items() if it not in self.failures or now >= self._retry_at[it]}:
            self._retry_at = {name: at for name, at in self._retry_at.items() if name in missing}
            self._retry_at |= dict.fromkeys(due, now + RETRY_S)
            self._task = asyncio.create_task(self._load(due))
        elif stale := [name for name, wanted_at in self._wanted_at.items() if now > wanted_at + linger_s]:
            self.loaded -= set(stale)
            self._task = asyncio.create_task(self._unload(stale))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _load(self, paths: Mapping[str, str]) -> None:
        for name, path in paths.items():
            if cause := await self._client.load_adapter(name, path):
                self.failures[name] = cause
            else:
                self.loaded |= {name}
                self.failures.pop(name, None)

    async def _unload(self, names: list[str]) -> None:
        for name in names:
            await self._client.unload_adapter(name)
