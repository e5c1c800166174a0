"""Sends a load to an OpenAI-compatible server, and times each request as a client sees it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass

import aiohttp
import msgspec

from pool.bench.agents import AgentRun, RunState
from pool.bench.gate import Gate, QueueTimeoutError
from pool.bench.prompts import Message, Prompts
from pool.bench.results import Sample, SampleStatus
from pool.bench.workload import REFUSED_PAUSE_S, Load, RequestSpec
from pool.engines.stub.wire import FINGERPRINT
from pool.errors import PoolError
from router.answers.answer import Presentation
from router.answers.stream import StreamedAnswer
from router.errors import ApiError

MAX_OPEN = 8192
DRAIN_S = 300.0  # the wait after the last request is sent; requests still open then count as failed
LISTING_TIMEOUT_S = 10.0
LONGEST_RETRY_AFTER_S = 60  # the SDKs ignore a longer Retry-After

CHAT, COMPLETIONS, EMBEDDINGS, RERANK = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"

OnProgress = Callable[[list[Sample], float], object]


class _Model(msgspec.Struct):
    id: str
    task: str = "generate"
    aliases: list[str] = []
    context_length: int | None = None
    max_model_len: int | None = None  # vLLM's name for the context


class _Listing(msgspec.Struct):
    data: list[_Model]


@dataclass
class Target:
    url: str  # the base URL, without /v1
    model: str | None = None
    api_key: str | None = None
    ignore_eos: bool = True
    gate: Gate | None = None  # if set, it picks the address of each request
    path: str = CHAT  # the route that gets the load
    is_stub: bool = False  # known once the server has answered
    context_tokens: int | None = None  # known after `prepare`, if the server lists it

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
            self._choose_model(_listed(body))
            client, sample = Client(self, session), Sample(RequestSpec(8, 1), 0)
            await client.send(sample, client.prompts.single(sample.request))
            if sample.status is SampleStatus.FAILED:
                raise PoolError(f"A first request for {self.model!r} at {self.url} failed: {sample.error}")

    def _choose_model(self, listed: list[_Model]) -> None:
        self.model = self.model or next((each.id for each in listed if each.task == "generate"), None)
        if self.model is None:
            raise PoolError(f"{self.url}/v1/models lists no model that generates text. Name one with --model.")
        own = (each for each in listed if self.model in (each.id, *each.aliases))
        self.context_tokens = next((each.context_length or each.max_model_len for each in own), None)


def _listed(listing: bytes) -> list[_Model]:
    try:
        return msgspec.json.decode(listing, type=_Listing).data
    except msgspec.DecodeError:
        return []


async def run(target: Target, load: Load, on_progress: OnProgress) -> list[Sample]:
    async with _sending(target, load.seconds, DRAIN_S, on_progress) as (client, tasks):

        async def send(request: RequestSpec) -> Sample:
            await client.send(sample := Sample(request, client.now()), client.prompts.single(request))
            return sample

        async def user(number: int) -> None:
            await asyncio.sleep(load.start_of(number))
            while client.now() < load.seconds:
                if (await send(next(load.requests))).status is not SampleStatus.SERVED:
                    await asyncio.sleep(REFUSED_PAUSE_S)

        for number in range(load.users or 0):
            tasks.create_task(user(number))
        while not load.users and (request := next(load.requests)).at < load.seconds:
            await asyncio.sleep(request.at - client.now())
            tasks.create_task(send(request))
    return client.samples


async def run_agents(
    target: Target, runs: Sequence[AgentRun], seconds: float, drain_s: float, on_progress: OnProgress
) -> None:
    """Plays runs that begin within `seconds`. A run that is not over `drain_s` after that is left running."""
    async with _sending(target, seconds, drain_s, on_progress) as (client, tasks):
        for each in runs:
            tasks.create_task(play(each, client))


async def play(run: AgentRun, client: "Client") -> None:
    await asyncio.sleep(run.at)
    messages: list[Message] = []
    while run.state is RunState.RUNNING:
        number = len(run.tries) - 1
        if not run.tries[number]:  # a retry resends the same messages
            if number and run.turns[number].extends:
                messages = messages + client.prompts.following(run.turns[number - 1], run.turns[number])
            else:
                messages = client.prompts.opening(run.turns[number], run.shared_tokens)
        sample = Sample(run.request(), client.now())
        try:
            await client.send(sample, messages)
        except asyncio.CancelledError:
            run.tries[number].append(sample)  # the turn counts as never served, but the run has not died
            raise
        await asyncio.sleep(run.after(sample) or 0)


@contextlib.asynccontextmanager
async def _sending(
    target: Target, seconds: float, drain_s: float, on_progress: OnProgress
) -> AsyncIterator[tuple["Client", asyncio.TaskGroup]]:
    """Yields a client and a group for the tasks that use it. The tasks are cancelled `drain_s` after `seconds`."""

    async def show_progress() -> None:
        while True:
            on_progress(client.samples, min(client.now() / seconds, 1))
            await asyncio.sleep(0.25)

    async with target.session() as session:
        client = Client(target, session)
        showing = asyncio.create_task(show_progress())
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds + drain_s), asyncio.TaskGroup() as tasks:
                    yield client, tasks
        finally:
            showing.cancel()


class Client:
    def __init__(self, target: Target, session: aiohttp.ClientSession) -> None:
        self.samples: list[Sample] = []
        self.prompts = Prompts()
        self._target = target
        self._session = session
        self._salt = secrets.token_hex(4)  # so that no run continues a conversation of an earlier benchmark
        self._began_at = time.monotonic()
        self._open = 0

    def now(self) -> float:
        return time.monotonic() - self._began_at

    async def send(self, sample: Sample, messages: list[Message]) -> None:
        """Sends a request, and records in its sample how it ended."""
        self.samples.append(sample)
        if self._open == MAX_OPEN:
            sample.error = f"the client has {MAX_OPEN} requests open; lower the rate"
            return
        gate = self._target.gate
        sample.sent_at, sample.error = self.now(), "no whole answer before the benchmark stopped"
        self._open += 1
        try:
            async with gate.place() if gate else contextlib.nullcontext(self._target.url) as url:
                await self._post(url, sample, messages)
        except QueueTimeoutError:
            sample.status = SampleStatus.REFUSED
        except ApiError as error:
            sample.error = _cause(error.status, error.body.decode(errors="replace"))
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            sample.error = f"{type(error).__name__}: {error}"[:200]
        finally:
            self._open -= 1
            sample.ended_at = self.now()

    async def _post(self, url: str, sample: Sample, messages: list[Message]) -> None:
        request = sample.request
        body = {
            "model": self._target.model,
            **prompt_fields(self._target.path, messages),
            **({"max_tokens": request.output_tokens} if self._target.path in (CHAT, COMPLETIONS) else {}),
            **({"ignore_eos": True} if self._target.ignore_eos else {}),
            **({"stream": True, "stream_options": {"include_usage": True}} if request.stream else {}),
            **({"service_tier": "flex"} if request.flex else {}),
        }
        headers = {"x-session-id": f"{request.conversation_id}-{self._salt}"} if request.conversation_id else None
        url += self._target.path
        async with self._session.post(url, json=body, headers=headers, allow_redirects=False) as response:
            sample.flex = response.headers.get("x-pool-tier") == "flex"
            if response.status != 200:
                text = await response.text(errors="replace")
                refused = response.status == 429 or '"prompt_too_long"' in text
                sample.status = SampleStatus.REFUSED if refused else SampleStatus.FAILED
                sample.error, sample.retry_after_s = _cause(response.status, text), _retry_after_s(response.headers)
            else:
                await (self._read_stream if request.stream else self._read_whole)(response, sample)

    async def _read_stream(self, response: aiohttp.ClientResponse, sample: Sample) -> None:
        answer = StreamedAnswer(Presentation())
        async for data in response.content.iter_any():
            self._target.is_stub = self._target.is_stub or FINGERPRINT.encode() in data
            if answer.feed(data, last=False) and sample.ttft_s is None:
                sample.ttft_s = self.now() - sample.sent_at
        if not answer.whole:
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
        if self._target.path in (EMBEDDINGS, RERANK):  # The whole answer counts as its first token.
            sample.ttft_s = self.now() - sample.sent_at
            return sample.serve(usage["total_tokens"], cached, 1)
        sample.serve(usage["prompt_tokens"], cached, usage["completion_tokens"])


def prompt_fields(path: str, messages: list[Message]) -> dict[str, object]:
    """Returns the fields in which a route takes a prompt."""
    text = messages[-1]["content"]
    fields: dict[str, dict[str, object]] = {
        CHAT: {"messages": messages},
        COMPLETIONS: {"prompt": text},
        EMBEDDINGS: {"input": text},
        RERANK: {"query": text.partition(" ")[0], "documents": [text]},
    }
    return fields[path]


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    try:
        wait_s = float(headers.get("retry-after-ms", 0)) / 1000 or float(headers.get("retry-after", 0))
    except ValueError:
        return None
    return wait_s if 0 < wait_s <= LONGEST_RETRY_AFTER_S else None


def _cause(status: int, text: str) -> str:
    try:
        text = msgspec.json.decode(text)["error"]["message"]
    except (msgspec.DecodeError, LookupError, TypeError):
        text = " ".join(text.split())
    return f"{status}: {text}"[:300]
