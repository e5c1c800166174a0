"""The request types that the stub accepts, and vLLM's errors for invalid requests."""

import re
from itertools import takewhile
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

MAX_SEQUENCES = 4096  # per request: the number of prompts times n, or the number of inputs

T = TypeVar("T")
Texts = str | list[str | int | list[int]]  # a text, or token ids, or a list of either
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Salt = Annotated[str, Meta(min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")]


class EngineError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        status: int = 400,
        *,
        kind: str | None = None,
        code: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        kind = kind or {400: "BadRequestError", 404: "NotFoundError"}.get(status, "Service Unavailable")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code or status}}
        self.headers = {} if retry_after_s is None else {"retry-after": str(retry_after_s)}


class Request(Struct, kw_only=True):
    model: str | None = None
    cache_salt: Salt | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: dict[str, Any] | None = None


class StructuredOutputs(Struct):
    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    choice: list[str] | None = None
    regex: str | None = None


class Generation(Request, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    ignore_eos: bool = False
    n: Annotated[int, Meta(ge=1, le=MAX_SEQUENCES)] | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Struct):
    function: Function


ToolChoice = Literal["none", "auto", "required"] | Tool


class Message(Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None
    tool_calls: list[dict[str, Any]] | None = None

    @property
    def parts(self) -> list[dict[str, Any]]:
        return [{"text": self.content}] if isinstance(self.content, str) else self.content or []

    @property
    def text(self) -> str:
        return "\n".join(part["text"] for part in self.parts if isinstance(part.get("text"), str))


class Transfer(Struct):
    prompt_token_ids: Annotated[list[int], Meta(min_length=1)] | None = None


class Chat(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    kv_transfer_params: Transfer | None = None

    @property
    def called_tools(self) -> set[str]:
        """The names of the tools that have been called since the last user message."""
        turn = takewhile(lambda message: message.role != "user", reversed(self.messages))
        calls = (call.get("function", call) for message in turn for call in message.tool_calls or ())
        return {str(call.get("name")) for call in calls if isinstance(call, dict)}

    @property
    def last_user_text(self) -> str:
        return next((each.text for each in reversed(self.messages) if each.role == "user"), "")

    @property
    def follows_tool(self) -> bool:
        """Whether the last message is a tool result. System messages are skipped, as Claude Code may append one."""
        return next((each.role for each in reversed(self.messages) if each.role != "system"), None) == "tool"


class Completion(Generation, kw_only=True):
    prompt: Texts
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16


class Embeddings(Request, kw_only=True):
    input: Texts
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[int, Meta(ge=1, le=16384)] | None = None


class Rerank(Request, kw_only=True):
    query: str
    documents: str | Annotated[list[str], Meta(min_length=1, max_length=MAX_SEQUENCES)]
    top_n: Annotated[int, Meta(ge=0)] | None = None


class Tokenize(Request, kw_only=True):
    prompt: str | None = None
    messages: list[Message] | None = None
    tools: list[Tool] | None = None
    return_token_strs: bool | None = None


def parse(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        field = re.search(r"`\$\.(\w+)", str(error))
        raise EngineError(f"1 validation error: {error}", field[1] if field else None) from None


def convert(value: Any, kind: type[T], param: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise EngineError(f"1 validation error in `{param}`: {error}", param) from None


def each_text(texts: Texts) -> list[str | list[int]]:
    if isinstance(texts, str):
        return [texts]
    ids = [item for item in texts if isinstance(item, int)]
    items: list[str | list[int]] = [ids] if ids else [item for item in texts if not isinstance(item, int)]
    if not 0 < len(items) <= MAX_SEQUENCES or not all(items):
        raise EngineError(f"Please provide 1 to {MAX_SEQUENCES} prompts, none of them empty.", "prompt")
    return items
