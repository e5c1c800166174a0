"""Builds the stub's answer to a request. All of its tokens are chosen before generation starts."""

import json
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat
from typing import Literal

from pool.engines.stub import patterns, schemas, text
from pool.engines.stub.requests import Chat, EngineError, Function, Generation, Message, StructuredOutputs, Tool
from pool.engines.stub.script import Scripted

MEDIA_TOKENS = 256
OUTPUT_TOOL = "final_result"  # Pydantic AI ends a run by calling a tool whose name starts so

Tokens = list[str | int]


@dataclass(frozen=True)
class ServedModel:
    """The served model, as the command line describes it."""

    name: str  # if empty, the stub answers to any model name
    source: str
    context_length: int
    width: int
    calls_tools: bool
    reasons: bool
    pooling: bool
    takes_thinking_budget: bool = True

    def check_length(self, prompt_tokens: int, output_tokens: int | None = None) -> None:
        limit = self.context_length
        if output_tokens and output_tokens > limit:
            message = f"max_tokens={output_tokens} cannot be greater than max_model_len={limit}."
            raise EngineError(f"{message} Please request fewer output tokens.", "max_tokens")
        if prompt_tokens + bool(output_tokens) > limit:  # vLLM shortens an answer that would not fit
            raise EngineError(
                f"This model's maximum context length is {limit} tokens. However, your prompt contains at least "
                f"{prompt_tokens} input tokens. Please reduce the length of the input prompt.",
                "input_tokens",
            )

    def includes_reasoning(self, effort: str | None) -> bool:
        """Whether the answer includes reasoning. An unnamed stub reasons only when asked, as most models do."""
        return effort != "none" and (self.reasons if self.name else effort is not None)

    def tokens(self, prompt: str | list[int]) -> Tokens:
        return list(text.tokenize(prompt, self.context_length + 1) if isinstance(prompt, str) else prompt)


@dataclass(frozen=True)
class Part:
    kind: Literal["reasoning", "text", "call"]
    start: int  # the number of answer tokens before this part
    tokens: list[str]

    @property
    def text(self) -> str:
        return "".join(self.tokens)


@dataclass(frozen=True)
class Answer:
    tokens: list[str]  # an empty last token stands for the end-of-sequence token
    finish_reason: str
    reasoning_tokens: int = 0  # how many of the first tokens are reasoning
    function: str | None = None  # the name of the tool called; the tokens are then its arguments
    call_id: str | None = None
    stop: str | None = None  # the caller's stop string that ended the answer
    prompt_ids: list[int] = field(default_factory=list)

    @property
    def parts(self) -> list[Part]:
        split = self.reasoning_tokens
        content = Part("call" if self.function else "text", split, self.tokens[split:])
        return [Part("reasoning", 0, self.tokens[:split]), content] if split else [content]


def chat_prompt(request: Chat, served: ServedModel) -> Tokens:
    """Returns a chat's prompt tokens. Earlier answers keep their tokens, so later turns hit the prefix cache."""
    functions = [
        [tool.function.name, tool.function.description, tool.function.parameters] for tool in request.tools or ()
    ]
    if request.continue_final_message and request.add_generation_prompt:
        raise EngineError("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
    if request.kv_transfer_params and request.kv_transfer_params.prompt_token_ids:
        return list(request.kv_transfer_params.prompt_token_ids)
    tokens = served.tokens(json.dumps(functions)) if functions else []
    for message in request.messages:
        tokens += [f"<{message.role}>", *_message_tokens(message, served), ""]
        served.check_length(len(tokens))
    return tokens[:-1] if request.continue_final_message else [*tokens, "<assistant>"]


def chat_answer(
    request: Chat, served: ServedModel, scripted: Scripted | None, rng: random.Random, limit: int, begun: int
) -> Answer:
    """Returns the answer without the first `begun` tokens of its text, which the prompt already ends in."""
    if request.thinking_token_budget is not None and not served.takes_thinking_budget:
        raise EngineError("thinking_token_budget is set but reasoning_config is not configured.")
    function = _function_to_call(request, served)
    if scripted and scripted.function:
        offered = (each.function for each in request.tools or () if each.function.name == scripted.function)
        return _call(request, next(offered, Function(scripted.function)), scripted.text, rng, limit)
    if function and not scripted:
        return _call(request, function, None, rng, limit)
    words, padding = _words(request, scripted, rng, begun)
    thought = text.tokenize(text.THOUGHT) if served.includes_reasoning(request.reasoning_effort) else []
    # Under a small token limit the stub skips reasoning, although a real model might use up the limit on it.
    if begun or request.ignore_eos or len(thought) + max(len(words), request.min_tokens) >= limit:
        thought = []
    answer = _cut(request, words, padding, limit - len(thought))
    return replace(answer, tokens=thought + answer.tokens, reasoning_tokens=len(thought))


def completion_answer(
    request: Generation, scripted: Scripted | None, rng: random.Random, limit: int, begun: int
) -> Answer:
    return _cut(request, *_words(request, scripted, rng, begun), limit)


def check_grammar(request: Chat) -> None:
    try:
        re.compile((request.structured_outputs or StructuredOutputs()).regex or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise EngineError(f"Grammar error: invalid regex: {error}") from None


def _call(request: Chat, function: Function, arguments: str | None, rng: random.Random, limit: int) -> Answer:
    tokens = [*text.tokenize(arguments or schemas.json_for({"type": "object"} | (function.parameters or {}))), ""]
    # As in OpenAI's API, a call that the caller forced ends with "stop".
    reason = "stop" if isinstance(request.tool_choice, Tool) else "tool_calls"
    call_id = f"chatcmpl-tool-{rng.getrandbits(64):016x}"
    return Answer(tokens[:limit], reason if len(tokens) <= limit else "length", 0, function.name, call_id)


def _words(
    request: Generation, scripted: Scripted | None, rng: random.Random, begun: int
) -> tuple[list[str], Iterator[str]]:
    """Returns the answer's tokens, and padding for when more are required. Spaces as padding keep JSON valid."""
    fixed = scripted.text if scripted else _structured(request)
    if fixed is not None:
        return text.tokenize(fixed), repeat(" ")
    words = text.sentence(rng)
    return words[begun:], islice(text.filler(rng), max(begun - len(words), 0), None)


def _structured(request: Generation) -> str | None:
    if (form := request.response_format) and form.type.startswith("json"):
        return schemas.json_for((form.json_schema or {}).get("schema"))
    wanted = request.structured_outputs or StructuredOutputs()
    if wanted.json is not None or wanted.json_object:
        return schemas.json_for(wanted.json)
    if wanted.regex:
        return patterns.matching(wanted.regex)
    return wanted.choice[0] if wanted.choice else None


def _cut(request: Generation, words: list[str], padding: Iterator[str], limit: int) -> Answer:
    length = limit if request.ignore_eos else max(len(words), request.min_tokens)
    tokens = list(islice(chain(words, padding), min(length, limit)))
    whole = "".join(tokens)
    if stop := min((each for each in request.stops if each and each in whole), key=whole.index, default=None):
        return Answer([*text.tokenize(whole[: whole.index(stop)], limit - 1), ""], "stop", stop=stop)
    return Answer([*tokens, ""], "stop") if len(tokens) < limit else Answer(tokens, "length")


def _function_to_call(request: Chat, served: ServedModel) -> Function | None:
    functions = {tool.function.name: tool.function for tool in request.tools or ()}
    choice = request.tool_choice or ("auto" if functions else "none")
    if choice == "none":
        return None
    if not functions:
        raise EngineError("When using `tool_choice`, `tools` must be set.", "tool_choice")
    if not served.calls_tools:
        raise EngineError('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
    if isinstance(choice, Tool):
        if choice.function.name not in functions:
            raise EngineError("The tool specified in `tool_choice` does not match any of the `tools`.", "tool_choice")
        return functions[choice.function.name]
    if choice == "auto" and request.follows_tool:
        return None  # answer in text after a tool result, or an agent's loop would never end
    asked, called = request.last_user_text, request.called_tools

    def preference(function: Function) -> tuple[bool, bool, float]:
        is_in_turn = function.name.startswith(OUTPUT_TOOL) == request.follows_tool
        about = f"{function.name.replace('_', ' ')} {function.description}"
        return is_in_turn, function.name not in called, text.relevance(asked, about)

    return max(functions.values(), key=preference)


def _message_tokens(message: Message, served: ServedModel) -> Tokens:
    tokens: Tokens = []
    for part in message.parts:
        if isinstance(part.get("text"), str):
            tokens += served.tokens(part["text"])
        else:
            tokens += [text.seeded(part).getrandbits(32)] * MEDIA_TOKENS
        served.check_length(len(tokens))
    return tokens + (served.tokens(json.dumps(message.tool_calls)) if message.tool_calls else [])
