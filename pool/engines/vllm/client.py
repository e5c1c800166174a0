"""Asks an engine about its health and its model, for the control plane. Callers' requests never come this way."""

import re
from typing import Any

import aiohttp
import msgspec

from pool.domain.deployment import Served
from router.protocol import Task

TIMEOUT_S = 5.0
MAX_ANSWER_BYTES = 8 << 20
MAX_CONTEXT_TOKENS = 10**12  # An engine that states a longer context is treated as stating none.

_PROBES: dict[Task, dict[str, dict[str, Any]]] = {
    "generate": {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 1},  # For a model that has no chat template.
    },
    "embed": {"/v1/embeddings": {"input": "Hi"}},
    "rerank": {"/v1/rerank": {"query": "Hi", "documents": ["Hi"]}},
}
# At least one of these moves with every step of the engine, also in the middle of a long prefill.
_PROGRESS = re.compile(rb"^vllm:(?:prompt_tokens_total|generation_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE)
_KV_TOKENS = re.compile(rb'kv_cache_size_tokens="([1-9][0-9]{0,11})"')


class _Listed(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Listing(msgspec.Struct):
    data: list[_Listed]


class NotAnsweringError(Exception):
    pass


class EngineClient:
    def __init__(self, address: str, api_key: str | None = None) -> None:
        on_socket = address.startswith("/")
        self._base = "http://localhost" if on_socket else address
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(address) if on_socket else None,
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def check_health(self) -> None:
        status, _ = await self._ask("/health")
        if status != 200:
            raise NotAnsweringError(f"/health answers {status}")

    async def served(self, names: tuple[str, ...]) -> Served:
        """Returns the first of `names` that the engine lists, or else its only model, or else names[0]."""
        status, body = await self._ask("/v1/models")
        if status in (401, 403):
            raise NotAnsweringError(f"it answers {status}; set api_key_env to the variable that holds its key")
        try:
            listed = {each.id: each for each in msgspec.json.decode(body, type=_Listing).data}
        except msgspec.DecodeError:
            listed = {}
        candidates = [name for name in names if name in listed] or (list(listed) if len(listed) == 1 else [])
        if listed and not candidates:
            raise NotAnsweringError(f"it lists {', '.join(list(listed)[:10]):.500}; set source to one of those")
        if not candidates:
            return Served(names[0])
        cache = _KV_TOKENS.search(await self._metrics())
        stated = listed[candidates[0]].max_model_len or 0
        return Served(
            candidates[0], stated if 0 < stated <= MAX_CONTEXT_TOKENS else None, int(cache[1]) if cache else None
        )

    async def probe(self, model: str, task: Task) -> bool:
        """Sends a real request, and returns whether any answer came. Even an error shows that nothing hangs."""
        try:
            for path, body in _PROBES[task].items():
                status, _ = await self._ask(path, {"model": model, **body}, timeout_s=None)
                if status == 200:
                    break
        except NotAnsweringError:
            return False
        return True

    async def progress(self) -> list[bytes] | None:
        """Returns the lines of /metrics that change while the engine works, or None if it has none."""
        return _PROGRESS.findall(await self._metrics()) or None

    async def close(self) -> None:
        await self._session.close()

    async def _metrics(self) -> bytes:
        try:
            return (await self._ask("/metrics"))[1]
        except NotAnsweringError:
            return b""

    async def _ask(self, path: str, body: object = None, timeout_s: float | None = TIMEOUT_S) -> tuple[int, bytes]:
        method, timeout = "POST" if body else "GET", aiohttp.ClientTimeout(total=timeout_s)
        try:
            async with self._session.request(
                method, self._base + path, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                answer = bytearray()
                async for chunk in response.content.iter_any():
                    answer += chunk
                    if len(answer) > MAX_ANSWER_BYTES:
                        raise NotAnsweringError(f"its answer to {path} is over {MAX_ANSWER_BYTES >> 20} MiB")
                return response.status, bytes(answer)
        except (aiohttp.ClientError, OSError) as error:
            raise NotAnsweringError(str(error) or f"no answer within {TIMEOUT_S:g} s") from error
