"""The stub's HTTP routes."""

import base64
import math
import secrets
import struct
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from random import Random
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from pool.engines.stub import answers, choices, messages, requests, responses, resuming, text, wire
from pool.engines.stub.adapters import Adapters
from pool.engines.stub.answers import Answer, ServedModel, Tokens
from pool.engines.stub.cache import block_hashes
from pool.engines.stub.engine import Engine, Job
from pool.engines.stub.faults import EngineFault
from pool.engines.stub.requests import Chat, Completion, Embeddings, EngineError, Generation, Rerank, Tokenize
from pool.engines.stub.scheduler import Sequence
from pool.engines.stub.script import Question, Script
from pool.engines.stub.wire import Formatter, Json, ResponseMeta

MAX_BODY_BYTES = 64 << 20
MAX_REQUEST_TOKENS = 4_000_000  # a limit is needed because a request's answers are all held in memory

Compose = Callable[[Random, int, int], Answer]  # takes the limit on tokens, and how many of them the prompt ends in
RequestT = TypeVar("RequestT", bound=requests.Request)


class Api:
    def __init__(
        self,
        engine: Engine,
        served: ServedModel,
        max_queued: int | None = None,
        script: Script = lambda _: None,
        adapters: Adapters | None = None,
    ) -> None:
        self._engine = engine
        self._faults = engine.faults
        self._served = served
        self._max_queued = max_queued
        self._script = script
        self._adapters = adapters
        self._adapter_paths = adapters.paths if adapters else {}
        # Callers count tokens to find out whether a prompt is too long, so counting ignores the context length.
        self._counter = replace(served, context_length=MAX_REQUEST_TOKENS)

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_errors])
        app.add_routes(
            [web.get("/health", self.health), web.get("/metrics", self.metrics), web.get("/v1/models", self.models)]
        )
        pooling: dict[str, Handler] = {"/v1/embeddings": self.embeddings, "/v1/rerank": self.rerank}
        generating: dict[str, Handler] = {
            "/v1/chat/completions": self.chat,
            "/v1/completions": self.completions,
            "/v1/responses": self.responses,
            "/v1/messages": self.messages,
            "/v1/messages/count_tokens": self.count_tokens,
        }
        routes = (pooling if self._served.pooling else generating) | {"/tokenize": self.tokenize}
        app.add_routes(web.post(path, handler) for path, handler in routes.items())
        app.add_routes(self._adapters.routes() if self._adapters else [])
        return app

    async def health(self, _: web.Request) -> web.Response:
        return web.Response()

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._engine.metrics.render(), content_type="text/plain", charset="utf-8")

    async def models(self, _: web.Request) -> web.Response:
        served = self._served
        model = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": wire.FINGERPRINT}
        model |= {"root": served.source, "parent": None, "max_model_len": served.context_length}
        adapters = [model | {"id": it, "root": path, "parent": served.name} for it, path in self._adapter_paths.items()]
        return _json({"object": "list", "data": [model, *adapters]})

    async def chat(self, http: web.Request) -> web.StreamResponse:
        request, meta = await self._read(http, Chat)
        request.max_tokens = request.max_completion_tokens or request.max_tokens
        try:
            answers.check_grammar(request)
        except EngineError as error:
            if not request.stream:
                raise
            # vLLM compiles a grammar after it has sent status 200, so the error arrives inside the stream.
            return web.Response(body=wire.event(error.body) + choices.DONE, content_type="text/event-stream")
        return await self._answer_chat(http, request, meta, choices.ChatFormatter(meta, request))

    async def responses(self, http: web.Request) -> web.StreamResponse:
        request, meta = await self._read(http, responses.Request)
        return await self._answer_chat(http, request.chat(), meta, responses.ResponsesFormatter(meta, request))

    async def messages(self, http: web.Request) -> web.StreamResponse:
        request, meta = await self._read(http, messages.Request)
        return await self._answer_chat(http, request.chat(**request.settings()), meta, messages.MessagesFormatter(meta))

    async def completions(self, http: web.Request) -> web.StreamResponse:
        request, meta = await self._read(http, Completion)
        texts = requests.each_text(request.prompt)
        prompts = [self._served.tokens(each) for each in texts]
        scripted = self._script(Question(meta.model, "\n".join(map(str, texts)), takes_text=True))
        compose = partial(answers.completion_answer, request, scripted)
        return await self._generate(http, request, choices.CompletionFormatter(meta, request), prompts, compose)

    async def count_tokens(self, http: web.Request) -> web.Response:
        request, _ = await self._read(http, messages.Conversation)
        count = len(answers.chat_prompt(request.chat(), self._counter))
        return _json({"input_tokens": count, "context_management": {"original_input_tokens": count}})

    async def tokenize(self, http: web.Request) -> web.Response:
        request, _ = await self._read(http, Tokenize)
        if request.messages:
            tokens = answers.chat_prompt(Chat(messages=request.messages, tools=request.tools), self._counter)
        elif request.prompt is not None:
            tokens = self._counter.tokens(request.prompt)
            self._counter.check_length(len(tokens))
        else:
            raise EngineError("Give `prompt` or `messages`.", "prompt")
        return _json(
            {
                "count": len(tokens),
                "max_model_len": self._served.context_length,
                "tokens": [text.token_id(each) for each in tokens],
                "token_strs": [str(each) for each in tokens] if request.return_token_strs else None,
            }
        )

    async def embeddings(self, http: web.Request) -> web.Response:
        request, meta = await self._read(http, Embeddings)
        inputs = requests.each_text(request.input)
        self._script(Question(meta.model, "\n".join(map(str, inputs))))
        usage = await self._prefill(request, [self._served.tokens(each) for each in inputs])
        data = []
        for index, each in enumerate(inputs):
            vector = text.embedding(str(each), request.dimensions or self._served.width)
            vector = self._unless_garbled(vector, usage)
            packed = request.encoding_format == "base64" and base64.b64encode(struct.pack(f"<{len(vector)}f", *vector))
            data.append({"index": index, "object": "embedding", "embedding": packed.decode() if packed else vector})
        return _json(meta.envelope("embd", "list") | {"data": data, "usage": usage})

    async def rerank(self, http: web.Request) -> web.Response:
        request, meta = await self._read(http, Rerank)
        self._script(Question(meta.model, request.query))
        documents = [request.documents] if isinstance(request.documents, str) else request.documents
        usage = await self._prefill(request, [self._served.tokens(f"{request.query} {each}") for each in documents])
        del usage["completion_tokens"]
        scores = self._unless_garbled([text.relevance(request.query, each) for each in documents], usage)
        results = [
            {"index": index, "document": {"text": documents[index]}, "relevance_score": scores[index]}
            for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
        ]
        return _json({"id": f"score-{meta.request_id}", "model": meta.model, "usage": usage, "results": results})

    async def _read(self, http: web.Request, kind: type[RequestT]) -> tuple[RequestT, ResponseMeta]:
        request, name = requests.parse(await http.read(), kind), self._served.name
        if name and request.model not in (None, name) and not self._adapter(request):
            raise EngineError(f"The model `{request.model}` does not exist. Valid aliases: {name}.", "model", 404)
        return request, ResponseMeta(http.headers.get("x-request-id") or secrets.token_hex(8), request.model or name)

    def _adapter(self, request: requests.Request) -> str:
        """Returns the name of the adapter that a request asks for, or "" for the base model."""
        return request.model if request.model in self._adapter_paths else ""

    def _unless_garbled(self, values: list[float], usage: Json) -> list[float]:
        return [math.nan] * len(values) if self._faults.garbles(usage["prompt_tokens"]) else values

    def _with_faults(self, answer: Answer) -> Answer:
        if self._faults.garbles(len(answer.prompt_ids)):
            return replace(answer, tokens=["!"] * len(answer.tokens), function=None)
        if answer.function and EngineFault.BROKEN_TOOLS in self._faults:
            return replace(answer, finish_reason="stop", function=None)
        return answer

    def _submit(self, sequences: list[Sequence]) -> AbstractContextManager[Job]:
        scheduler = self._engine.scheduler
        if self._max_queued is not None and len(scheduler.running) + len(scheduler.waiting) >= self._max_queued:
            raise EngineError("The engine is currently busy and cannot accept new requests.", status=503)
        return self._engine.submit(sequences)

    async def _prefill(self, request: requests.Request, prompts: list[Tokens]) -> Json:
        for prompt in prompts:
            self._served.check_length(len(prompt))
        with self._submit([Sequence(max(len(prompt), 1), 1, [], self._adapter(request)) for prompt in prompts]) as job:
            await job.finish()
        return wire.usage(job, completion_tokens=0)

    async def _answer_chat(
        self, http: web.Request, request: Chat, meta: ResponseMeta, formatter: Formatter
    ) -> web.StreamResponse:
        prompt = answers.chat_prompt(request, self._served)
        takes_call = not request.follows_tool and request.tool_choice != "none"
        scripted = self._script(Question(meta.model, request.last_user_text, True, takes_call))
        compose = partial(answers.chat_answer, request, self._served, scripted)
        return await self._generate(http, request, formatter, [prompt], compose)

    async def _generate(
        self,
        http: web.Request,
        request: Generation,
        formatter: Formatter,
        prompts: list[Tokens],
        compose: Compose,
    ) -> web.StreamResponse:
        if request.stream_options and not request.stream:
            raise EngineError("Stream options can only be defined when `stream=True`.", "stream_options")
        outputs, sequences = self._plan(request, prompts, compose)
        with self._submit(sequences) as job:
            if request.stream:
                response = await _stream(http, formatter.stream(outputs, job))
            else:
                await job.finish()
                response = _json(formatter.whole(outputs, job))
        for answer in outputs:
            self._engine.metrics.count_success(answer.finish_reason)
        return response

    def _plan(
        self, request: Generation, prompts: list[Tokens], compose: Compose
    ) -> tuple[list[Answer], list[Sequence]]:
        outputs: list[Answer] = []
        sequences, tokens, adapter = [], 0, self._adapter(request)
        # An adapter has its own words, which change with its files, and its own prefix cache.
        seed = (request.seed, self._adapter_paths[adapter]) if adapter else request.seed
        salt = f"{request.cache_salt} {adapter}" if adapter else request.cache_salt
        if EngineFault.NO_PREFIX_CACHE in self._faults:
            salt = secrets.token_hex(8)
        for prompt in prompts:
            if not prompt:
                raise EngineError("The decoder prompt cannot be empty.", "prompt")
            self._served.check_length(len(prompt), request.max_tokens or 1)
            room = self._served.context_length - len(prompt)
            limit = min(request.max_tokens or room, room)
            ids = [each if isinstance(each, int) else text.token_id(each) for each in prompt]
            source, begun = self._source(request, prompt, ids, seed)
            for index in range(request.n or 1):
                answer = replace(compose(text.seeded(source, seed, index), limit, begun), prompt_ids=ids)
                answer = self._with_faults(answer)
                tokens += len(prompt) + len(answer.tokens)
                if tokens > MAX_REQUEST_TOKENS or len(outputs) == requests.MAX_SEQUENCES:
                    limits = f"{requests.MAX_SEQUENCES} sequences and {MAX_REQUEST_TOKENS} tokens"
                    raise EngineError(f"The stub takes at most {limits} in one request.", "n")
                hashes = block_hashes([*ids, *map(text.token_id, answer.tokens)], salt)
                outputs.append(answer)
                sequences.append(Sequence(len(prompt), len(answer.tokens), hashes, adapter))
        return outputs, sequences

    def _source(self, request: Generation, prompt: Tokens, ids: list[int], seed: object) -> tuple[object, int]:
        """Returns what decides the answer's words, and how many of them the prompt already ends in."""
        if not self._served.name:  # `pool stub` is never asked to continue, and applications' tests hold its words
            return prompt, 0
        is_new_turn = isinstance(request, Chat) and request.add_generation_prompt and not request.kv_transfer_params
        return (ids, 0) if is_new_turn else resuming.split_prompt(ids, seed)


async def _stream(http: web.Request, events: AsyncIterator[bytes]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"content-type": "text/event-stream; charset=utf-8"})
    await response.prepare(http)  # sends the headers at once, even if the request must queue
    async for event in events:
        await response.write(event)
    await response.write_eof()
    return response


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except EngineError as error:
        body = messages.error_body(error) if request.path.startswith("/v1/messages") else error.body
        return _json(body, error.status, error.headers)
    except web.HTTPClientError as error:
        return _json({"detail": error.reason}, error.status)
    except ConnectionError:  # the client left between two tokens
        return web.Response()


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")
