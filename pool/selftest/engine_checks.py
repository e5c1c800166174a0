"""The checks that each replica of a model must pass. The pool's own engines are asked directly, so none is missed."""

import asyncio
import json
import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

from msgspec.structs import replace

from pool.admin.selftest_setup import Engine
from pool.bench import live
from pool.config.schema import Config
from pool.domain.answers import KNOWN_PROMPTS, Answers
from pool.domain.backend import Backend
from pool.domain.status import Status
from pool.engines.vllm.client import EngineClient, NotAnsweringError
from pool.engines.vllm.known_prompts import generated, one_line
from pool.node.preflight.report import Level
from pool.selftest.projection import fit_for, lone_step_s
from pool.selftest.results import Check, severity
from pool.selftest.tested_model import TestedModel

TIMEOUT_S = 300.0  # A first request of its kind may compile a kernel.
CHARACTERS_PER_TOKEN = 3.3  # It is low, so that the long prompt fits the context with any tokenizer.
FEW_ON_TOPIC = 2
SHORT_TOKENS = 256  # Some checks need a longer prompt than this.
TIMED_TOKENS = 64
TOO_SLOW, TIMING_SLACK_S = 4, 0.5
LEAST_CACHE_SHARE, CACHE_TOLERANCE = 0.5, 0.15

Json = dict[str, Any]

_CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "Gives the weather in a city.", "parameters": _CITY, "strict": True}
_WEATHER = {
    "messages": [{"role": "user", "content": "What is the weather in Paris now? Use the tool."}],
    "tools": [{"type": "function", "function": _TOOL | {"parameters": _CITY | {"additionalProperties": False}}}],
}
_WRONG_OUTPUT = "restart the replica; if it stays so, try another vLLM, or VLLM_ROCM_USE_AITER = 0 in the model's env"


class StatusError(Exception):
    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"it answers {status}: {one_line(body):.300}")
        self.status = status


@dataclass
class Respondent:
    """One of the pool's engines, or the router in place of engines that cannot be reached one by one."""

    client: EngineClient
    model: str
    engine: Engine | None = None
    answers: Answers = field(default_factory=Answers)
    long_request: Json | None = None  # It is set once the engine has answered it.
    stream_s: float = math.inf

    @property
    def label(self) -> str:
        return self.engine.label if self.engine else "router"

    async def post(self, path: str, body: Json) -> Json:
        own = {"model": self.model} if self.engine else {"model": self.model, "service_tier": "flex"}
        status, answer = await self.client.ask(path, own | body, timeout_s=None)
        if status != 200:
            raise StatusError(status, answer)
        return dict(json.loads(answer))


Step = Callable[[Respondent], Awaitable[Check | None]]


class EngineChecks:
    """A check has one or two steps. A step that only gathers facts returns None, and any other a Check with no name."""

    def __init__(self, model: TestedModel, replicas: list[Respondent], config: Config, status: Status) -> None:
        self._model, self._replicas, self._config, self._status = model, replicas, config, status

    async def run(self) -> AsyncIterator[Check]:
        model, generates = self._model, self._model.task == "generate"
        yield (answers := await self._check("answers", self._ask_known_prompts, self._judge_answers))
        if answers.result is Level.FAILED or model.status.base:
            return
        if generates:
            yield await self._check("tool calls", self._call_a_tool)
        yield await self._check("long prompt", self._send_long_prompt)
        if generates:
            yield await self._check("prefix cache", self._repeat_long_prompt)
        if generates and model.engines and model.long_tokens >= TIMED_TOKENS:
            yield await self._check("cache size", self._compare_cache)
            yield await self._check("speed", self._time_a_stream, self._judge_speed)

    async def _check(self, name: str, *steps: Step) -> Check:
        """Returns the worst result among the replicas, and names those that have it unless all do."""
        for step in steps:
            results = await asyncio.gather(*(self._take(step, replica) for replica in self._replicas))
            if found := {it.label: check for it, check in zip(self._replicas, results, strict=True) if check}:
                break
        shown = max(found.values(), key=lambda check: severity(check.result))
        alike = [label for label, check in found.items() if check.result is shown.result]
        where = f"on {', '.join(alike)}, " * (len(alike) < len(self._replicas))
        return replace(shown, name=f"{self._model.name}: {name}", detail=where + shown.detail)

    async def _take(self, step: Step, replica: Respondent) -> Check | None:
        cure = f"see `pool logs {replica.label}`"
        try:
            async with asyncio.timeout(limit_s := min(TIMEOUT_S, self._config.pool.hang_timeout_s)):
                return await step(replica)
        except TimeoutError:
            return _failed(f"it gave no answer within {limit_s:g} s", cure)
        except (StatusError, NotAnsweringError) as error:
            return _failed(str(error), cure)
        except (ValueError, LookupError, TypeError, AttributeError):
            return _failed("its answer is unreadable", cure)

    async def _ask_known_prompts(self, replica: Respondent) -> None:
        replica.answers = await replica.client.answers(replica.model, self._model.task)
        if self._model.path == live.CHAT:
            greeting = {"model": replica.model, "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
            if (await replica.client.ask(live.CHAT, greeting, timeout_s=None))[0] == 400:
                self._model.path = live.COMPLETIONS

    async def _judge_answers(self, replica: Respondent) -> Check:
        if self._config.models[self._config.base_of(self._model.name)].check_answers is False:
            return Check("", Level.NOT_RUN, "check_answers is false")
        answers, sane = replica.answers, [it.answers for it in self._replicas if not it.answers.fault]
        if fault := answers.fault_beside(max(sane, key=lambda it: it.on_topic, default=Answers())):
            return _failed(fault, _WRONG_OUTPUT)
        if not answers.features:
            return Check("", Level.NOT_RUN, "its context is too short for the known prompts")
        detail = f"none is garbage, and {answers.on_topic} of {len(KNOWN_PROMPTS)} are on their topic"
        if answers.on_topic < FEW_ON_TOPIC and self._status.backend != Backend.STUB:  # A stub knows nothing.
            return Check("", Level.WARNING, detail, "ask it something yourself", {"on_topic": answers.on_topic})
        return _passed(detail, on_topic=answers.on_topic)

    async def _call_a_tool(self, replica: Respondent) -> Check:
        if self._model.status.tools is False or self._model.path != live.CHAT:
            return Check("", Level.NOT_RUN, "tools are off", "add --tool-call-parser to vllm_args")
        if self._model.long_tokens < SHORT_TOKENS:
            return Check("", Level.NOT_RUN, "its context is too short for a tool")
        request = _WEATHER | {"temperature": 0, "max_tokens": min(2048, self._model.long_tokens // 12)}
        cure = "check its --tool-call-parser and its chat template"
        try:
            if _calls_the_tool(await replica.post(live.CHAT, request)):
                return _passed("it calls a tool of its own accord, with valid arguments")
        except StatusError as error:
            if replica.engine or error.status != 400:
                raise
            return Check("", Level.NOT_RUN, "its engines take no tools")
        forced = {"tool_choice": {"type": "function", "function": {"name": _TOOL["name"]}}}
        if _calls_the_tool(answer := await replica.post(live.CHAT, request | forced)):
            return Check("", Level.WARNING, "it calls a tool only when it is made to", f"unless it is small, {cure}")
        if answer["choices"][0]["finish_reason"] == "length":
            return Check("", Level.WARNING, f"it had called no tool after {request['max_tokens']} tokens", cure)
        return _failed("it gives no valid tool call, even when it is made to", cure)

    async def _send_long_prompt(self, replica: Respondent) -> Check:
        path, started_at = self._model.path, time.monotonic()
        generates = self._model.task == "generate"
        request = live.prompt_fields(path, [{"role": "user", "content": _long_text(self._model.long_tokens)}])
        request |= {"temperature": 0, "max_tokens": 32} if generates else {}
        answer, took_s = await replica.post(path, request), time.monotonic() - started_at
        replica.long_request, tokens = request, answer["usage"].get("prompt_tokens") or answer["usage"]["total_tokens"]
        if generates and (output := generated(answer)).is_garbage:
            return _failed(f"its answer to {tokens:,} tokens is garbage: {output.text[:40]!r}", _WRONG_OUTPUT)
        if not generates and not all(isinstance(it, int | float) and math.isfinite(it) for it in _numbers_in(answer)):
            return _failed(f"its answer to {tokens:,} tokens holds NaN", _WRONG_OUTPUT)
        return _passed(
            f"a prompt of {tokens:,} tokens got a sane answer in {took_s:.1f} s", prompt_tokens=tokens, seconds=took_s
        )

    async def _repeat_long_prompt(self, replica: Respondent) -> Check:
        if not replica.long_request:
            return Check("", Level.NOT_RUN, "the long prompt got no answer")
        usage = (await replica.post(self._model.path, replica.long_request | {"max_tokens": 1}))["usage"]
        details, tokens = usage.get("prompt_tokens_details"), usage["prompt_tokens"]
        if (cached := (details or {}).get("cached_tokens") or 0) >= tokens / 2:
            return _passed(
                f"{cached:,} of its {tokens:,} tokens were cached the second time", cached_share=cached / tokens
            )
        if tokens < SHORT_TOKENS:
            return Check("", Level.NOT_RUN, "its context is too short for a cache that is kept in blocks")
        if not (replica.engine or details):
            return Check("", Level.NOT_RUN, "its engines do not count cached tokens")
        if replica.engine and b'enable_prefix_caching="False"' in (await replica.client.ask("/metrics"))[1]:
            return Check("", Level.WARNING, "it is off", "try --enable-prefix-caching in vllm_args, for agents' sake")
        return _failed(
            f"only {cached:,} of {tokens:,} tokens were cached the second time", "try another vLLM, or fewer flags"
        )

    async def _compare_cache(self, replica: Respondent) -> Check:
        assert replica.engine
        real, fit = replica.engine.served.kv_tokens, fit_for(replica.engine, self._config)
        if not real:
            return Check("", Level.NOT_RUN, "the engine does not state the size of its KV cache")
        if fit.shape.unknown_layout or fit.kv_tokens <= 0:
            return _passed(f"it holds {real:,} tokens, and `pool fit` has no figure", kv_tokens=real)
        detail = (
            f"it holds {real:,} tokens, {(share := real / fit.kv_tokens):.0%} of the {fit.kv_tokens:,} of `pool fit`"
        )
        # vLLM's versions count the tokens of a cache with sliding windows or states in different ways.
        is_plain = not (fit.shape.window_layers or fit.shape.state_bytes)
        level = Level.FAILED if share < LEAST_CACHE_SHARE and is_plain else Level.WARNING
        if abs(share - 1) <= CACHE_TOLERANCE:
            return _passed(detail, kv_tokens=real, projected_kv_tokens=fit.kv_tokens)
        cure = "the engine's log says how it divided the GPU's memory; look for another process there"
        return Check("", level, detail, cure, {"kv_tokens": real, "projected_kv_tokens": fit.kv_tokens})

    async def _time_a_stream(self, replica: Respondent) -> None:
        for _ in range(2):  # The first may be slowed by a compilation.
            started_at = time.monotonic()
            await replica.post(live.COMPLETIONS, {"prompt": "Hi", "max_tokens": TIMED_TOKENS, "ignore_eos": True})
            replica.stream_s = min(replica.stream_s, time.monotonic() - started_at)

    async def _judge_speed(self, replica: Respondent) -> Check:
        assert replica.engine
        step_s, measured = lone_step_s(replica.engine, self._config), TIMED_TOKENS / replica.stream_s
        fastest_s = min(it.stream_s for it in self._replicas)
        detail = f"one stream alone gets {measured:,.0f} tokens/s"
        detail += f", against {1 / step_s:,.0f} projected" if step_s else ""
        figures = {"tokens_per_s": measured, "projected_tokens_per_s": step_s and 1 / step_s}
        if replica.stream_s <= TOO_SLOW * min(fastest_s, TIMED_TOKENS * (step_s or math.inf)) + TIMING_SLACK_S:
            return Check("", Level.PASSED, detail, figures=figures)
        detail += f" and {TIMED_TOKENS / fastest_s:,.0f} on another replica" * (fastest_s < replica.stream_s)
        if self._status.recent_requests:
            return Check("", Level.WARNING, detail, "test it again when it has no traffic", figures)
        return Check("", Level.FAILED, detail, "check the GPU's power and heat, and look for --enforce-eager", figures)


def _passed(detail: str, **figures: float | None) -> Check:
    return Check("", Level.PASSED, detail, figures=figures)


def _failed(detail: str, cure: str) -> Check:
    return Check("", Level.FAILED, detail, cure)


def _calls_the_tool(answer: Json) -> bool:
    for call in answer["choices"][0]["message"].get("tool_calls") or ():
        try:
            return call["function"]["name"] == _TOOL["name"] and "city" in json.loads(call["function"]["arguments"])
        except ValueError:
            return False
    return False


def _long_text(tokens: int) -> str:
    """Returns plain sentences, as random words would draw nonsense from a sound model. No cache holds its beginning."""
    text, sentences = f"Notes {secrets.token_hex(4)}.", cycle(it.answer for it in KNOWN_PROMPTS)
    while len(text) < CHARACTERS_PER_TOKEN * tokens:
        text += f" {next(sentences)}"
    return f"{text}\n\n{KNOWN_PROMPTS[0].question} {KNOWN_PROMPTS[0].opening}"


def _numbers_in(answer: Json) -> list[object]:
    return list(answer["data"][0]["embedding"] if "data" in answer else [answer["results"][0]["relevance_score"]])
