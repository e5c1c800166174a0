"""Anthropic's Messages API as vLLM serves it: a request becomes a chat, and the answer becomes content blocks."""

import json
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from pool.engines.stub import requests
from pool.engines.stub.answers import Answer, Part
from pool.engines.stub.engine import Job
from pool.engines.stub.requests import Chat, EngineError, Function, Message, Tool
from pool.engines.stub.wire import FINGERPRINT, Json, ResponseMeta, named_event, stream_tokens

BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code puts a nonce in it, which would defeat the prefix cache

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(Struct):
    type: str
    text: str | None = None
    source: dict[str, Any] | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    content: "str | list[Block] | None" = None


class Turn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class InputTool(Struct):
    name: str
    input_schema: dict[str, Any]
    description: str | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""

    def for_chat(self) -> requests.ToolChoice:
        if self.type == "tool":
            return Tool(Function(self.name))
        return "required" if self.type == "any" else self.type


class Thinking(Struct):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: int | None = None


class OutputConfig(Struct):
    format: dict[str, Any] | None = None


class Conversation(requests.Request, kw_only=True):
    """The fields that a Messages request shares with a count_tokens request."""

    messages: Annotated[list[Turn], Meta(min_length=1)]
    system: str | list[Block] | None = None
    tools: list[InputTool] | None = None

    def chat(self, **settings: Any) -> Chat:
        turns = [Turn("system", self.system or []), *self.messages]
        messages = [message for turn in turns for message in _messages(turn)]
        if not messages:
            raise EngineError("The messages hold no content.", "messages")
        tools = [Tool(Function(each.name, each.description, each.input_schema)) for each in self.tools or ()]
        return Chat(model=self.model, cache_salt=self.cache_salt, messages=messages, tools=tools, **settings)


class Request(Conversation, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)]
    stream: bool | None = None
    stop_sequences: list[str] | None = None
    temperature: requests.Temperature | None = None
    top_p: requests.TopP | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def settings(self) -> Json:
        form = self.output_config.format if self.output_config else None
        return {
            "max_tokens": self.max_tokens,
            "stream": self.stream,
            "stop": self.stop_sequences,
            "tool_choice": self.tool_choice and self.tool_choice.for_chat(),
            "reasoning_effort": self.thinking and ("none" if self.thinking.type == "disabled" else "medium"),
            "thinking_token_budget": self.thinking and self.thinking.budget_tokens,
            "response_format": requests.ResponseFormat("json_schema", form) if form else None,
        }


class MessagesFormatter:
    def __init__(self, meta: ResponseMeta) -> None:
        self._head = {"id": f"chatcmpl-{meta.request_id}", "type": "message", "role": "assistant"}
        self._head["model"] = meta.model

    def whole(self, outputs: list[Answer], job: Job) -> Json:
        (answer,) = outputs
        content = [_block(answer, part, part.text) for part in answer.parts]
        ending = {name: value for name, value in _ending(answer).items() if value}
        return self._head | {"content": content, **ending, "usage": _usage(job)}

    async def stream(self, outputs: list[Answer], job: Job) -> AsyncIterator[bytes]:
        (answer,) = outputs
        await job.wait_for_tokens(1)
        usage = {"input_tokens": job.sequences[0].prompt_tokens, "output_tokens": 0}  # includes cached tokens here
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield named_event("message_start", message=self._head | empty)
        for index, part in enumerate(answer.parts):
            await job.wait_for_tokens(part.start + 1)
            yield named_event("content_block_start", content_block=_block(answer, part, ""), index=index)
            kind, field = _DELTAS[part.kind]
            async for token in stream_tokens(part, job):
                yield named_event("content_block_delta", delta={"type": kind, field: token}, index=index)
            if part.kind == "reasoning":
                signature = {"type": "signature_delta", "signature": FINGERPRINT}
                yield named_event("content_block_delta", delta=signature, index=index)
            yield named_event("content_block_stop", index=index)
        yield named_event("message_delta", delta=_ending(answer), usage=_usage(job)) + named_event("message_stop")


def error_body(error: EngineError) -> Json:
    return {"type": "error", "error": {name: error.body["error"][name] for name in ("type", "message")}}


def _messages(turn: Turn) -> Iterator[Message]:
    blocks = _blocks(turn.content)
    if turn.role == "system":
        blocks = [each for each in blocks if not (each.text or "").startswith(BILLING_HEADER)]
    yield from (Message("tool", _parts(_blocks(each.content))) for each in blocks if each.type == "tool_result")
    calls = [{"name": each.name, "arguments": each.input} for each in blocks if each.type == "tool_use"]
    if (parts := _parts(blocks)) or calls:
        yield Message(turn.role, parts, calls)


def _blocks(content: str | list[Block] | None) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


def _parts(blocks: list[Block]) -> list[Json]:
    seen = [each for each in blocks if each.type in ("text", "image")]
    return [{"text": each.text or ""} if each.type == "text" else {"image": each.source} for each in seen]


def _block(answer: Answer, part: Part, text: str) -> Json:
    match part.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": text} | ({"signature": FINGERPRINT} if text else {})
        case "text":
            return {"type": "text", "text": text}
        case "call":
            arguments = json.loads(text) if text and answer.finish_reason != "length" else {}
            return {"type": "tool_use", "id": answer.call_id, "name": answer.function, "input": arguments}


def _ending(answer: Answer) -> Json:
    reason = "tool_use" if answer.function else "stop_sequence" if answer.stop else "end_turn"
    return {"stop_reason": "max_tokens" if answer.finish_reason == "length" else reason, "stop_sequence": answer.stop}


def _usage(job: Job) -> Json:
    (sequence,) = job.sequences
    cached = sequence.cached_tokens or 0
    return {
        "input_tokens": sequence.prompt_tokens - cached,
        "output_tokens": sequence.generated,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
    }
