"""The inference routes, and the few request fields that the router reads or sets. All others pass through as sent."""

import functools
import hashlib
import re
from dataclasses import dataclass, replace

import msgspec
from msgspec import Raw

from router import errors
from router.admission.estimate.text import Text
from router.admission.ticket import Demand
from router.body import fields as json_fields
from router.body.fields import Fields, Piece, json_type, read
from router.body.scan import SLICE_BYTES
from router.dialects import messages, rerank
from router.dialects.chat import CHAT, Chat
from router.dialects.history import read_history
from router.dialects.media import Media, Span, may_hold_media
from router.dialects.prompts import PromptReader
from router.dialects.responses import RESPONSES, as_items
from router.protocol import ReplicaSpec, Task

MAX_NUMBER_BYTES = 100
MAX_COUNT = 10**9

# A caller's values for these are never forwarded: they could jump the queue or steer the engine's internals.
_ROUTER_OWNED = frozenset({"priority", "cache_salt", "service_tier", "stream_options", "stream_interval", "vllm_xargs"})
_USAGE_AT_END = Raw(b'{"include_usage":true}')
_USAGE_THROUGHOUT = Raw(b'{"include_usage":true,"continuous_usage_stats":true}')
_NOT_IN_A_SLICE = ("n", "min_tokens", "background")
_SCHEMAS = ("response_format", "structured_outputs", "text", "output_config")
_UNFORCED = re.compile(rb'null|"auto"|"none"|\{\s*"type": ?"(auto|none)"')
_FILLED_LIST = re.compile(rb"\[\s{0,4096}[^\s\]]")
_TRUE = re.compile(rb'true|1(\.0)?|"(1|on|t|true|y|yes)"', re.IGNORECASE)  # what vLLM's validation reads as true
_TEXT_OR_LIST = ("a string", "an array")
_QUERY_AND_DOCUMENTS: dict[str, tuple[str, ...]] = {
    "query": ("a string", "an object"),
    "documents": ("an array", "a string", "an object"),
}
_BUDGETED_THINKING = re.compile(rb'"type"\s{0,16}:\s{0,16}"enabled"')
_MESSAGES: dict[str, tuple[str, ...]] = {"messages": ("an array",)}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


@dataclass(slots=True)
class Request:
    route: "Route"
    model: str
    wants_usage: bool
    demand: Demand
    fields: Fields
    is_streamed: bool = False
    media: Media | None = None
    traceparent: str | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.fields.values()))

    def fingerprint(self) -> tuple[int, bytes]:
        digest = hashlib.sha256()
        for value in self.fields.values():
            digest.update(value)
        return self.size, digest.digest()

    def as_slice(self) -> "Request":
        """Returns a request with the same prompt that asks for one token.

        It is streamed, because vLLM fails on an unstreamed tool call that is cut short.
        """
        route = self.route
        fields = {name: value for name, value in self.fields.items() if name not in (*route.limits, *_NOT_IN_A_SLICE)}
        fields |= {route.limits[0]: Raw(b"1"), "stream": Raw(b"true")}
        if route.dialect is CHAT:
            fields["stream_options"] = _USAGE_AT_END
        return replace(self, fields=fields, is_streamed=True)

    def body_for(self, replica: ReplicaSpec, wants_token_ids: bool = False) -> list[Piece]:
        name = self.demand.adapter or replica.served_name or self.model
        fields = self.fields | {"model": Raw(msgspec.json.encode(name))}
        if wants_token_ids:
            fields["return_token_ids"] = Raw(b"true")
        if self.route.dialect is messages.MESSAGES:
            _fit_message_limits(fields, replica)
        for name in replica.omitted_fields:
            fields.pop(name, None)
        return json_fields.join(fields)


@dataclass(frozen=True)
class Route:
    path: str
    result: str  # a field that every good answer has
    task: Task | None  # None for a route that only counts tokens, which takes no GPU time
    prompt: dict[str, tuple[str, ...]]  # the fields that hold the prompt, with the JSON types that each may have
    alternative: str | None = None  # a field that vLLM accepts in place of those
    list_field: str | None = None  # the field in which a list means several prompts
    preface: tuple[str, ...] = ()  # the fields that a chat template puts before the prompt
    history: str | None = None  # the field that holds a conversation's messages
    dialect: Chat = CHAT
    limits: tuple[str, ...] = ("max_tokens",)  # the fields that limit the answer's length
    alias_of: str | None = None  # the path under which engines serve it

    @property
    def engine_path(self) -> str:
        return self.alias_of or self.path

    async def parse(self, body: bytearray, secret: str = "") -> Request:
        """Parses a request body. Requests share the prefix cache only if they have the same `secret`."""
        return await self.read(await json_fields.split(body), secret, may_hold_media(body))

    async def read(self, sent: Fields, secret: str, may_have_media: bool) -> Request:
        model = self.model_in(sent)
        self.check_prompt(sent)
        if self.task == "rerank":
            rerank.unwrap_documents(sent)
        if self.task == "embed" and (read(sent, "encoding_format", str, "a string") or "").startswith("bytes"):
            raise errors.invalid(""""encoding_format" must be "float" or "base64".""", "encoding_format")
        stream = self.task == "generate" and bool(read(sent, "stream", bool, "true or false"))
        options = read(sent, "stream_options", StreamOptions, 'like {"include_usage": true}') or StreamOptions()

        fields = {
            name: value
            for name, value in sent.items()
            if name not in _ROUTER_OWNED and not name.endswith("_transfer_params")
        }
        if stream and self.dialect is CHAT:
            throughout = options.include_usage and options.continuous_usage_stats
            fields["stream_options"] = _USAGE_THROUGHOUT if throughout else _USAGE_AT_END
        # The caller keeps the private cache that it asked for, but never chooses the engine's salt.
        salt = secret + (read(sent, "cache_salt", str, "a string") or "")
        if salt and self.task:
            fields["cache_salt"] = _engine_salt(salt)
        media = await _media_in(sent) if may_have_media else None
        demand = await self._demand(sent, stream, salt, media.spans if media else {})
        return Request(self, model, bool(options.include_usage), demand, fields, stream, media)

    async def _demand(self, sent: Fields, stream: bool, salt: str, media: dict[str, list[Span]]) -> Demand:
        generates = self.task == "generate"
        reader = PromptReader(
            salt, caches=generates, noise=messages.NOISE if self.dialect is messages.MESSAGES else None
        )
        for name in (*self.preface, self.alternative, *self.prompt):
            if name in sent:
                value = as_items(sent[name]) if self.dialect is RESPONSES and name == "input" else sent[name]
                await reader.read(value, may_be_list=name == self.list_field, media=media.get(name, ()))
        text = reader.text
        if "query" in self.prompt:  # the engine reads the query again with each document
            query = PromptReader("", caches=False)
            await query.read(sent["query"], may_be_list=False, media=media.get("query", ()))
            copies = reader.items - 1
            text = Text(text.inputs, *[each + copies * own for each, own in zip(text[1:], query.text[1:], strict=True)])
        max_tokens = max([count_in(sent, name) or 0 for name in self.limits if name in sent], default=0) or None
        return Demand(
            text,
            reader.blocks if reader.items == 1 and not _wants_prompt_logprobs(sent) else (),
            streams=reader.items * (count_in(sent, "n") or 1) if generates else 0,
            max_tokens=max_tokens,
            shows_first_token=stream or self.task in ("embed", "rerank"),  # an embedding or a score is all prefill
            schema=_schema(sent),
            truncates="truncate_prompt_tokens" in sent
            or ("truncation" in sent and sent["truncation"] == Raw(b'"auto"')),
            flex=(read(sent, "service_tier", str, "a string") or "").lower() == "flex",
            history=await read_history(sent[self.history], media.get(self.history, ()), salt) if self.history else (),
            has_tools="tools" in sent and bool(_FILLED_LIST.match(sent["tools"])),
            min_tokens=_min_tokens(sent, max_tokens) if generates else 0,
        )

    @staticmethod
    def model_in(sent: Fields) -> str:
        if not (model := read(sent, "model", str, "a string")):
            raise errors.invalid("'model' is required. GET /v1/models lists the models.", "model")
        return model

    def check_prompt(self, sent: Fields) -> None:
        for name, allowed in self.prompt.items() if self.alternative not in sent else ():
            found = json_type(sent[name]) if name in sent else "nothing"
            if found not in allowed:
                raise errors.invalid(f"{self.path} needs '{name}' as {' or '.join(allowed)}; got {found}.", name)


ROUTES = (
    Route(
        "/v1/chat/completions",
        "choices",
        "generate",
        _MESSAGES,
        preface=("tools",),
        history="messages",
        limits=("max_tokens", "max_completion_tokens"),
    ),
    Route(
        "/v1/completions",
        "choices",
        "generate",
        {"prompt": _TEXT_OR_LIST},
        alternative="prompt_embeds",
        list_field="prompt",
    ),
    Route(
        "/v1/responses",
        "output",
        "generate",
        {"input": _TEXT_OR_LIST},
        preface=("tools", "instructions"),
        history="input",
        dialect=RESPONSES,
        limits=("max_output_tokens",),
    ),
    Route(
        "/v1/messages",
        "content",
        "generate",
        _MESSAGES,
        preface=("tools", "system"),
        history="messages",
        dialect=messages.MESSAGES,
    ),
    Route("/v1/embeddings", "data", "embed", {"input": _TEXT_OR_LIST}, alternative="messages", list_field="input"),
    *(
        Route(path, "results", "rerank", _QUERY_AND_DOCUMENTS, list_field="documents", alias_of="/v1/rerank")
        for path in ("/v1/rerank", "/v2/rerank", "/rerank")
    ),
    Route("/v1/messages/count_tokens", "input_tokens", None, _MESSAGES, dialect=messages.MESSAGES),
    Route("/tokenize", "tokens", None, {"prompt": ("a string",)}, alternative="messages"),
)
BY_PATH = {route.path: route for route in ROUTES}
PROBE_ROUTES = {  # these need no chat template
    "generate": BY_PATH["/v1/completions"],
    "embed": BY_PATH["/v1/embeddings"],
    "rerank": BY_PATH["/v1/rerank"],
}


async def _media_in(sent: Fields) -> Media:
    """Returns the media in every field that any route uses as a prompt, since an engine may read more than we do."""
    media = Media()
    for name in sent.keys() & {"messages", "input", "system", "query", "documents", "previous_input_messages"}:
        await media.read(name, sent[name])
    return media


@functools.lru_cache(1024)
def _engine_salt(salt: str) -> Raw:
    return Raw(b'"%b"' % hashlib.sha256(salt.encode()).hexdigest().encode())


def _fit_message_limits(fields: Fields, replica: ReplicaSpec) -> None:
    """Anthropic's clients ask for limits that suit Anthropic's models, and vLLM refuses those that it cannot apply."""
    context = replica.context_length
    if is_cut := bool(context and (count_in(fields, "max_tokens") or 0) > context):
        fields["max_tokens"] = Raw(msgspec.json.encode(context))
    if (is_cut or not replica.takes_thinking_budget) and _BUDGETED_THINKING.search(fields.get("thinking", b"")):
        fields["thinking"] = Raw(b'{"type":"adaptive"}')


def count_in(sent: Fields, name: str) -> int | None:
    """Reads an integer field as leniently as vLLM, which accepts 8.0 and "8". The engine rejects other values."""
    if name not in sent:
        return None
    if len(sent[name]) < 10 and (digits := bytes(sent[name])).isdigit():
        return int(digits)
    if len(sent[name]) > MAX_NUMBER_BYTES:
        raise errors.invalid(f"'{name}' must be a number of at most {MAX_NUMBER_BYTES} characters.", name)
    try:
        return min(max(int(float(msgspec.json.decode(sent[name]))), 0), MAX_COUNT)
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError):
        return None


def _min_tokens(sent: Fields, max_tokens: int | None) -> int:
    """Returns the length to which the request forces each answer."""
    least = count_in(sent, "min_tokens") or 0
    return (max_tokens or MAX_COUNT) if is_true(sent, "ignore_eos") else least


def _wants_prompt_logprobs(sent: Fields) -> bool:
    """Returns whether the request may need the prompt's logprobs, for which vLLM bypasses its prefix cache."""
    return "prompt_logprobs" in sent or is_true(sent, "echo")


def is_true(sent: Fields, name: str) -> bool:
    return name in sent and bool(_TRUE.fullmatch(sent[name]))


def forces_a_tool(sent: Fields) -> bool:
    return "tool_choice" in sent and not _UNFORCED.match(sent["tool_choice"])


def _schema(sent: Fields) -> int | None:
    """Returns a hash of the schemas that the engine must compile first. Tools count only if forced or strict."""
    parts = [bytes(memoryview(sent[name])[:SLICE_BYTES]) for name in _SCHEMAS if name in sent]
    if "tools" in sent:
        tools = bytes(memoryview(sent["tools"])[:SLICE_BYTES])
        if forces_a_tool(sent) or b'"strict"' in tools:
            parts += (tools, bytes(memoryview(sent.get("tool_choice", b"null"))[:SLICE_BYTES]))
    return hash(tuple(parts)) if parts else None
