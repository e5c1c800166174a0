"""Sends a load to an OpenAI-compatible server, and times each request as a client sees it."""

import asyncio
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from pool.bench.results import Sample, SampleStatus
from pool.bench.workload import PART_TOKENS, REFUSED_PAUSE_S, Load, RequestSpec
from pool.engines.stub.wire import FINGERPRINT
from pool.errors import PoolError
from router.dialects.stream_parser import StreamedAnswer
from router.errors import ApiError
from router.request.probes import WORDS

MAX_OPEN = 8192
DRAIN_S = 300.0  # the wait after the last request is sent; requests still open then count as failed
LISTING_TIMEOUT_S = 10.0


class _Model(msgspec.Struct):
    id: str
    task: str = "generate"
    aliases: list[str] = []


class _Listing(msgspec.Struct):
    data: list[_Model]


@dataclass
class Target:
    url: str  # the base URL, without /v1
    model: str | None = None
    api_key: str | None = None
    ignore_eos: bool = True
    is_stub: bool = False  # known once the server has answered

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )

    async def prepare(self) -> None:
        """Picks the model and sends one small request, so that a mistake shows before a whole run is wasted."""
        async with self.session() as session:
            try:
                async with asyncio.timeout(LISTING_TIMEOUT_S), session.get(f"{self.url}/v1/models") as response:
                    body = await response.read()
            except (aiohttp.ClientError, OSError) as error:
                raise PoolError(f"Cannot reach {self.url}: {str(error) or 'it does not answer'}.") from None
            if response.status in (401, 403):
                raise PoolError(f"{self.url} answers {response.status}. Name the key's variable with --api-key-env.")
            self.model = self.model or _first_model(self.url, body)
            sample = Sample(RequestSpec(8, 1), 0)
            await _Client(self, session).send(sample)
            if sample.status is SampleStatus.FAILED:
                raise PoolError(f"A first request for {self.model!r} at {self.url} failed: {sample.error}")


def _first_model(url: str, listing: bytes) -> str:
    try:
        return next(each.id for each in msgspec.json.decode(listing, type=_Listing).data if each.task == "generate")
    except (msgspec.DecodeError, StopIteration):
        raise PoolError(f"{url}/v1/models lists no model that generates text. Name one with --model.") from None


async def run(target: Target, load: Load, on_progress: Callable[[list[Sample], float], object]) -> list[Sample]:
    samples: list[Sample] = []
    async with target.session() as session:
        client = _Client(target, session)

        async def send(request: RequestSpec) -> Sample:
            samples.append(sample := Sample(request, client.now(), error=f"not over {DRAIN_S:g} s after the run"))
            await client.send(sample)
            return sample

        async def user(number: int) -> None:
            await asyncio.sleep(load.start_of(number))
            while client.now() < load.seconds:
                if (await send(next(load.requests))).status is not SampleStatus.SERVED:
                    await asyncio.sleep(REFUSED_PAUSE_S)

        async def show_progress() -> None:
            while True:
                on_progress(samples, min(client.now() / load.seconds, 1))
                await asyncio.sleep(0.25)

        showing = asyncio.create_task(show_progress())
        try:
            async with asyncio.timeout(load.seconds + DRAIN_S), asyncio.TaskGroup() as tasks:
                for number in range(load.users or 0):
                    tasks.create_task(user(number))
                while not load.users and (request := next(load.requests)).at < load.seconds:
                    await asyncio.sleep(request.at - client.now())
                    tasks.create_task(send(request))
        except TimeoutError:
            pass
        finally:
            showing.cancel()
    return samples


class _Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self._target = target
        self._session = session
        self._rng = random.Random()  # unseeded, so no run hits an earlier run's cache
        self._salt = self._rng.random()
        self._began_at = time.monotonic()
        self._open = 0

    def now(self) -> float:
        return time.monotonic() - self._began_at

    async def send(self, sample: Sample) -> None:
        if self._open == MAX_OPEN:
            sample.error = f"the client has {MAX_OPEN} requests open; lower the rate"
            return
        url, body = f"{self._target.url}/v1/chat/completions", self._body(sample.request)
        sample.sent_at = self.now()
        self._open += 1
        try:
            async with self._session.post(url, json=body, allow_redirects=False) as response:
                sample.flex = response.headers.get("x-pool-tier") == "flex"
                if response.status != 200:
                    text = await response.text(errors="replace")
                    refused = response.status == 429 or '"prompt_too_long"' in text
                    sample.status = SampleStatus.REFUSED if refused else SampleStatus.FAILED
                    sample.error = _cause(response.status, text)
                else:
                    await (self._read_stream if sample.request.stream else self._read_whole)(response, sample)
        except ApiError as error:
            sample.error = _cause(error.status, error.body.decode(errors="replace"))
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            sample.error = f"{type(error).__name__}: {error}"[:200]
        finally:
            self._open -= 1
            sample.ended_at = self.now()

    def _body(self, request: RequestSpec) -> dict[str, Any]:
        shared = [random.Random(f"{self._salt} {part}").choices(WORDS, k=PART_TOKENS) for part in request.parts]
        words = [word for part in shared for word in part][: request.prompt_tokens]
        words += self._rng.choices(WORDS, k=request.prompt_tokens - len(words))
        return {
            "model": self._target.model,
            "messages": [{"role": "user", "content": " ".join(words)}],
            "max_tokens": request.output_tokens,
            **({"ignore_eos": True} if self._target.ignore_eos else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if request.stream else {}),
            **({"service_tier": "flex"} if request.flex else {}),
        }

    async def _read_stream(self, response: aiohttp.ClientResponse, sample: Sample) -> None:
        answer = StreamedAnswer(wants_usage=True)
        async for data in response.content.iter_any():
            self._target.is_stub = self._target.is_stub or FINGERPRINT.encode() in data
            if answer.feed(data, last=False) and sample.ttft_s is None:
                sample.ttft_s = self.now() - sample.sent_at
        if not answer.completed:
            raise ValueError("the stream broke off")
        usage = answer.usage(sample.request.prompt_tokens)
        sample.serve(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)

    async def _read_whole(self, response: aiohttp.ClientResponse, sample: Sample) -> None:
        """Reads an unstreamed answer. TTFT is the total time minus the engine's generation time, if it reports one."""
        body = await response.json(content_type=None)
        usage = body["usage"]
        if (generation_ms := (body.get("metrics") or {}).get("generation_time_ms")) is not None:
            sample.ttft_s = self.now() - sample.sent_at - generation_ms / 1000
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        sample.serve(usage["prompt_tokens"], cached, usage["completion_tokens"])


def _cause(status: int, text: str) -> str:
    try:
        text = msgspec.json.decode(text)["error"]["message"]
    except (msgspec.DecodeError, LookupError, TypeError):
        text = " ".join(text.split())
    return f"{status}: {text}"[:300]
