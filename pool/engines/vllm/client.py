"""Asks an engine about its health and its model, for the control plane. Callers' requests never come this way."""

import contextlib
import re
from typing import Any

import aiohttp
import msgspec

from pool.domain import vllm_versions
from pool.domain.answers import Answers
from pool.domain.deployment import Served
from pool.engines.vllm import known_prompts
from router.answers.engine_errors import NO_SUCH_ROUTE, is_queue_full
from router.protocol import Software, Task

TIMEOUT_S = 5.0
ADAPTER_TIMEOUT_S = 120.0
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
_CACHE_SIZE = re.compile(rb'\b(kv_cache_size_tokens|num_gpu_blocks|block_size)="([1-9][0-9]{0,11})"')
_VERSION = re.compile(rb'"version": ?"([\w.+-]{1,80})"')
_NEEDS_KEY = "it answers {}; set api_key_env to the variable that holds its key"
_KNOWN = (Software.VLLM, Software.SGLANG, Software.LLAMA_CPP, Software.OLLAMA, Software.GPU_POOL)
_READY_PATHS = {Software.SGLANG: "/ready"}  # SGLang's /health generates a token


class _Listed(msgspec.Struct):
    id: str
    owned_by: Any = None
    aliases: Any = None
    # vLLM and SGLang, gpu-pool and llama.cpp each have their own name for the context length.
    max_model_len: int | None = None
    context_length: Any = None
    meta: Any = None

    @property
    def names(self) -> list[str]:
        return [self.id, self.id.removesuffix(":latest"), *(self.aliases if isinstance(self.aliases, list) else ())]

    @property
    def context_tokens(self) -> int | None:
        stated = self.max_model_len or self.context_length or (isinstance(self.meta, dict) and self.meta.get("n_ctx"))
        return stated if type(stated) is int and 0 < stated <= MAX_CONTEXT_TOKENS else None


class _Listing(msgspec.Struct):
    data: list[_Listed] | None  # Ollama gives null if it has no model


class _Message(msgspec.Struct):
    message: str


class _Failure(msgspec.Struct):
    error: _Message


class NotAnsweringError(Exception):
    pass


class UnwellError(NotAnsweringError):
    """The engine takes connections, but reports trouble."""


class SlowError(UnwellError):
    """The engine takes connections, but did not answer in time."""


class EngineClient:
    def __init__(self, address: str, api_key: str | None = None) -> None:
        on_socket = address.startswith("/")
        self._base = "http://localhost" if on_socket else address
        self._health_path = "/health"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(address) if on_socket else None,
            headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        )

    async def check_health(self) -> None:
        status, _ = await self.ask(self._health_path)
        if status in NO_SUCH_ROUTE and self._health_path != "/v1/models":  # Ollama has no health route
            status, _ = await self.ask("/v1/models")
            if status == 200:
                self._health_path = "/v1/models"
        if status in (401, 403):
            raise NotAnsweringError(_NEEDS_KEY.format(status))
        if status != 200:
            raise UnwellError(f"{self._health_path} answers {status}")

    async def served(self, names: tuple[str, ...]) -> Served:
        """Returns the first of `names` that the engine lists, or else its only model, or else names[0]."""
        status, body = await self.ask("/v1/models")
        if status in (401, 403):
            raise NotAnsweringError(_NEEDS_KEY.format(status))
        try:
            listed = msgspec.json.decode(body, type=_Listing).data
        except msgspec.DecodeError:
            listed = []
        if listed is None:
            raise NotAnsweringError("it lists no model; load one into the engine")
        if not listed:
            return Served(names[0])
        named = [each for name in names for each in listed if name in each.names]
        if not named and len(listed) > 1:
            raise NotAnsweringError(
                f"it lists {', '.join(it.id for it in listed[:10]):.500}; set source to one of those"
            )
        model = (named or listed)[0]
        software = next((each for each in _KNOWN if each == model.owned_by), Software.UNKNOWN)
        self._health_path = _READY_PATHS.get(software, self._health_path)
        version = await self._version() if software is Software.VLLM else ""
        kv_tokens = _kv_tokens(await self._page("/metrics"), version)
        continues_chats = software is not Software.LLAMA_CPP or await self._leaves_a_final_message_open(model.id)
        return Served(model.id, model.context_tokens, kv_tokens, software, continues_chats, version)

    async def answers(self, model: str, task: Task) -> Answers:
        """Returns its answers to the known prompts. There is no time limit, as a first request may compile kernels."""
        return await known_prompts.ask(lambda path, body: self.ask(path, {"model": model, **body}, None), task)

    async def find_fault(self, model: str, task: Task) -> str:
        """Sends a request that every engine can serve. Returns what is wrong with the answer, or "" if in doubt."""
        fault = ""
        for path, request in _PROBES[task].items():
            try:
                status, body = await self.ask(path, {"model": model, **request})
            except NotAnsweringError:
                return ""  # Silence and refused connections show in the other checks.
            if status == 200 and body.lstrip().startswith((b"{", b"[", b"data:")):
                return ""
            if status in (401, 403) or (status >= 500 and not is_queue_full(status, body.decode(errors="replace"))):
                fault = f"it answers {status} to a test request"
            elif status == 200:
                fault = "its answer to a test request is unreadable"
        return fault

    async def probe(self, model: str, task: Task) -> bool:
        """Sends a real request, and returns whether any answer came. Even an error shows that nothing hangs."""
        try:
            for path, body in _PROBES[task].items():
                status, _ = await self.ask(path, {"model": model, **body}, timeout_s=None)
                if status == 200:
                    break
        except NotAnsweringError:
            return False
        return True

    async def progress(self) -> list[bytes] | None:
        """Returns the lines of /metrics that change while the engine works, or None if it has none."""
        return _PROGRESS.findall(await self._page("/metrics")) or None

    async def load_adapter(self, name: str, path: str) -> str:
        """Returns why the engine could not load the adapter, or "" if it has it now."""
        try:
            status, body = await self.ask(
                "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, ADAPTER_TIMEOUT_S
            )
            # An earlier try may have succeeded unseen, and vLLM refuses a name that is in use.
            if status == 200 or (status == 400 and (await self.served((name,))).name == name):
                return ""
        except NotAnsweringError as error:
            return str(error)
        try:
            return f"{msgspec.json.decode(body, type=_Failure).error.message:.500}"
        except msgspec.DecodeError:
            return f"it answers {status}"

    async def unload_adapter(self, name: str) -> None:
        with contextlib.suppress(NotAnsweringError):  # An adapter that stays loaded takes only host memory.
            await self.ask("/v1/unload_lora_adapter", {"lora_name": name})

    async def ask(self, path: str, body: object = None, timeout_s: float | None = TIMEOUT_S) -> tuple[int, bytes]:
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
        except TimeoutError:
            raise SlowError(f"no answer within {timeout_s:g} s") from None
        except (aiohttp.ClientError, OSError) as error:
            raise NotAnsweringError(str(error)) from error

    async def close(self) -> None:
        await self._session.close()

    async def _leaves_a_final_message_open(self, model: str) -> bool:
        """llama.cpp continues a final assistant message, unless it was started with --no-prefill-assistant."""
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
        _, body = await self.ask("/apply-template", {"model": model, "messages": messages})
        return b'Well"' in body

    async def _version(self) -> str:
        found = _VERSION.search(await self._page("/version"))
        return found[1].decode() if found else ""

    async def _page(self, path: str) -> bytes:
        """Returns a page that an engine need not have, or nothing."""
        try:
            return (await self.ask(path))[1]
        except NotAnsweringError:
            return b""


def _kv_tokens(metrics: bytes, version: str) -> int | None:
    """Returns the size of the KV cache. An older vLLM states only its blocks."""
    sizes = {name: int(value) for name, value in _CACHE_SIZE.findall(metrics)}
    in_blocks = sizes.get(b"num_gpu_blocks", 0) * sizes.get(b"block_size", 0)
    is_supported = (vllm_versions.release_of(version) or ()) >= vllm_versions.OLDEST
    return sizes.get(b"kv_cache_size_tokens") or (in_blocks if is_supported else 0) or None
