"""OpenAI's Responses API as vLLM serves it: a request becomes a chat, and the answer becomes output items."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from pool.engines.stub import requests
from pool.engines.stub.answers import Answer, Part
from pool.engines.stub.engine import Job
from pool.engines.stub.requests import Chat, EngineError, Function, Message, Tool
from pool.engines.stub.wire import Json, ResponseMeta, named_event, stream_tokens

# Maps each kind of part to the prefix of its item id and the name of its stream events.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}
_ECHOED = (
    "instructions",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "top_p",
    "max_output_tokens",
    "reasoning",
    "text",
    "user",
)
_FIXED = {
    "object": "response",
    "background": False,
    "previous_response_id": None,
    "service_tier": "auto",
    "truncation": "disabled",
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class Item(Struct):
    type: str = "message"
    role: str | None = None
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    arguments: Any = None
    output: Any = None
    status: str | None = None


class Request(requests.Request, kw_only=True):
    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream: bool | None = None
    seed: int | None = None
    temperature: requests.Temperature | None = 1.0
    top_p: requests.TopP | None = 1.0
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = True
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    previous_response_id: str | None = None
    metadata: dict[str, Any] | None = None
    user: str | None = None

    def chat(self) -> Chat:
        if self.previous_response_id:  # vLLM stores no response by default
            message = f"Response with id '{self.previous_response_id}' not found."
            raise EngineError(message, "response_id", 404, kind="invalid_request_error")
        items = [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += [message for item in items for message in _messages(item)]
        if not messages:
            raise EngineError("The input holds no message.", "input")
        tools = [_tool(each) for each in self.tools or () if each.get("type") == "function"]
        choice, form = self.tool_choice, (self.text or {}).get("format")
        if isinstance(choice, dict):
            forced: requests.ToolChoice | None = _tool(choice) if choice.get("type") == "function" else None
        else:
            forced = None if choice == "auto" else choice  # "auto" is valid here even without tools
        is_unfinished = (
            bool(items) and items[-1].type == "message" and items[-1].status in ("in_progress", "incomplete")
        )
        return Chat(
            continue_final_message=is_unfinished,
            add_generation_prompt=not is_unfinished,
            model=self.model,
            cache_salt=self.cache_salt,
            messages=messages,
            max_tokens=self.max_output_tokens,
            stream=self.stream,
            seed=self.seed,
            tools=tools,
            tool_choice=forced,
            reasoning_effort=(self.reasoning or {}).get("effort"),
            response_format=_format(form) if form else None,
        )


class ResponsesFormatter:
    def __init__(self, meta: ResponseMeta, request: Request) -> None:
        self._request_id = meta.request_id
        self._numbers = count()
        self._head = {
            "id": f"resp_{meta.request_id}",
            "created_at": meta.created,
            "model": meta.model,
            "tools": request.tools or [],
            "tool_choice": (request.tool_choice or "auto") if request.tools else "none",
            **{name: getattr(request, name) for name in _ECHOED},
            **_FIXED,
        }

    def whole(self, outputs: list[Answer], job: Job) -> Json:
        (answer,) = outputs
        cut = answer.finish_reason == "length"
        return self._head | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(answer, part, done=True) for part in answer.parts],
            "usage": _usage(answer, job),
        }

    async def stream(self, outputs: list[Answer], job: Job) -> AsyncIterator[bytes]:
        (answer,) = outputs
        pending = self._head | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        yield self._event("created", response=pending) + self._event("in_progress", response=pending)
        for index, part in enumerate(answer.parts):
            await job.wait_for_tokens(part.start + 1)
            item, name = self._item(answer, part, done=False), _NAMES[part.kind][1]
            place: Json = {"item_id": item["id"], "output_index": index}
            logprobs: Json = {"logprobs": []} if part.kind == "text" else {}
            yield self._event("output_item.added", item=item, output_index=index)
            if part.kind != "call":
                place["content_index"] = 0
                yield self._event("content_part.added", part=_content(part, "") | logprobs, **place)
            async for token in stream_tokens(part, job):
                yield self._event(f"{name}.delta", delta=token, **place, **logprobs)
            if part.kind == "call":
                yield self._event(f"{name}.done", arguments=part.text, name=answer.function, **place)
            else:
                yield self._event(f"{name}.done", text=part.text, **place, **logprobs)
                yield self._event("content_part.done", part=_content(part, part.text), **place)
            yield self._event("output_item.done", item=self._item(answer, part, done=True), output_index=index)
        yield self._event("completed", response=self.whole(outputs, job))  # vLLM 0.32 sends it even if cut short

    def _event(self, kind: str, /, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", **fields, sequence_number=next(self._numbers))

    def _item(self, answer: Answer, part: Part, done: bool) -> Json:
        item = {"id": f"{_NAMES[part.kind][0]}_{self._request_id}", "status": "completed" if done else "in_progress"}
        content = [_content(part, part.text)] if done else []
        match part.kind:
            case "reasoning":
                return item | {"type": "reasoning", "summary": [], "content": content or None}
            case "text":
                return item | {"type": "message", "role": "assistant", "content": content}
            case "call":
                call = {"call_id": answer.call_id, "name": answer.function, "arguments": part.text if done else ""}
                return item | {"type": "function_call", **call}


def _messages(item: Item) -> Iterator[Message]:
    if item.type == "message":
        if not item.role:
            raise EngineError("A message in the input has no role.", "input")
        yield Message(item.role, item.content)
    elif item.type == "item_reference":
        raise EngineError("Unsupported input item type: item_reference", "input")
    elif item.type.endswith("_call"):
        yield Message("assistant", tool_calls=[{"name": item.name, "arguments": item.arguments}])
    elif item.type.endswith("_call_output"):
        output = str(item.output) if isinstance(item.output, dict) else item.output
        yield requests.convert({"role": "tool", "content": output}, Message, "input")


def _tool(fields: Json) -> Tool:
    return Tool(requests.convert(fields, Function, "tools"))


def _format(form: Any) -> requests.ResponseFormat:
    return requests.ResponseFormat(requests.convert(form, requests.ResponseFormat, "text").type, form)


def _content(part: Part, text: str) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": None}


def _usage(answer: Answer, job: Job) -> Json:
    (sequence,) = job.sequences
    return {
        "input_tokens": sequence.prompt_tokens,
        "input_tokens_details": {
            "cached_tokens": sequence.cached_tokens or 0,
            "cache_write_tokens": 0,
            "input_tokens_per_turn": [],
            "cached_tokens_per_turn": [],
        },
        "output_tokens": sequence.generated,
        "output_tokens_details": {
            "reasoning_tokens": answer.reasoning_tokens,
            "tool_output_tokens": 0,
            "output_tokens_per_turn": [],
            "tool_output_tokens_per_turn": [],
        },
        "total_tokens": sequence.length,
    }
