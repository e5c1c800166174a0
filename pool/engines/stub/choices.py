"""Formats completions and chat completions as vLLM does."""

from collections.abc import AsyncIterator
from itertools import accumulate, pairwise

from pool.engines.stub.answers import Answer
from pool.engines.stub.engine import Job
from pool.engines.stub.requests import Generation, StreamOptions
from pool.engines.stub.text import token_id
from pool.engines.stub.wire import FINGERPRINT, Json, ResponseMeta, event, usage

DONE = b"data: [DONE]\n\n"


class CompletionFormatter:
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, meta: ResponseMeta, request: Generation) -> None:
        self._meta = meta
        self._options = request.stream_options or StreamOptions()
        self._n = request.n or 1
        self._returns_ids = request.return_token_ids
        self._lag = max(map(len, request.stops), default=1) - 1

    def whole(self, outputs: list[Answer], job: Job) -> Json:
        choices = [_choice(index, self._content(answer), answer) for index, answer in enumerate(outputs)]
        return self._meta.envelope(self.id_prefix, self.whole_object) | {"choices": choices} | self._totals(job)

    async def stream(self, outputs: list[Answer], job: Job) -> AsyncIterator[bytes]:
        envelope, options = self._meta.envelope(self.id_prefix, self.chunk_object), self._options
        sent = [0] * len(outputs)

        def chunk(index: int, content: Json, ended: Answer | None = None) -> bytes:
            fields: Json = {"choices": [_choice(index, content, ended)]}
            if self._returns_ids:
                self._add_ids(fields, outputs[index], sent[index])
            if options.include_usage and options.continuous_usage_stats:
                fields["usage"] = usage(job, sent[index], self._n)
            if ended and not options.include_usage:
                fields["system_fingerprint"] = FINGERPRINT
            return event(envelope | fields)

        opening, pieces = self._opening(), [self._pieces(answer) for answer in outputs]
        async for index in job.tokens():
            roles = b"".join(chunk(each, opening) for each in range(len(outputs))) if opening else b""
            opening, answer = None, outputs[index]
            sent[index] += 1
            ended = answer if sent[index] == len(answer.tokens) else None
            yield roles + chunk(index, self._piece(answer, sent[index] - 1, pieces[index][sent[index] - 1]), ended)
        yield (event(envelope | {"choices": []} | self._totals(job)) if options.include_usage else b"") + DONE

    def _totals(self, job: Job) -> Json:
        cached = {"cached_tokens": sum(each.cached_tokens or 0 for each in job.sequences[:: self._n])}
        generated = sum(each.generated for each in job.sequences)
        return {
            "usage": usage(job, generated, self._n) | {"prompt_tokens_details": cached},
            "system_fingerprint": FINGERPRINT,
            "metrics": {
                "time_to_first_token_ms": 1000 * (job.first_token_at - job.scheduled_at),
                "generation_time_ms": 1000 * (job.last_token_at - job.first_token_at),
                "queue_time_ms": 1000 * max(job.scheduled_at - job.arrived_at, 0),
            },
        }

    def _pieces(self, answer: Answer) -> list[str]:
        """Returns the text of each token's event. vLLM holds back as much text as could begin a stop string."""
        if self._lag <= 0 or answer.function:
            return answer.tokens
        thought, tokens = answer.tokens[: answer.reasoning_tokens], answer.tokens[answer.reasoning_tokens :]
        whole, ends = "".join(tokens), [max(end - self._lag, 0) for end in accumulate(map(len, tokens[:-1]))]
        return thought + [whole[start:end] for start, end in pairwise([0, *ends, len(whole)])]

    def _add_ids(self, chunk: Json, answer: Answer, sent: int) -> None:
        choice = chunk["choices"][0]
        if sent == (0 if self._opening() else 1):
            (chunk if self._opening() else choice)["prompt_token_ids"] = answer.prompt_ids
        if sent:
            choice["token_ids"] = [token_id(answer.tokens[sent - 1])]

    def _opening(self) -> Json | None:
        return None

    def _piece(self, answer: Answer, position: int, token: str) -> Json:
        return {"text": token}

    def _content(self, answer: Answer) -> Json:
        return {"text": "".join(answer.tokens)}


class ChatFormatter(CompletionFormatter):
    id_prefix = "chatcmpl"
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}}

    def _piece(self, answer: Answer, position: int, token: str) -> Json:
        if answer.function:
            call = _call(answer, token) if position == 0 else {"function": {"arguments": token}}
            return {"delta": {"tool_calls": [{"index": 0, **call}]}}
        return {"delta": {"reasoning" if position < answer.reasoning_tokens else "content": token}}

    def _content(self, answer: Answer) -> Json:
        parts = {part.kind: part.text for part in answer.parts}
        message = {
            "role": "assistant",
            "content": parts.get("text"),
            "refusal": None,
            "reasoning": parts.get("reasoning"),
        }
        return {"message": message | ({"tool_calls": [_call(answer, parts["call"])]} if answer.function else {})}


def _choice(index: int, content: Json, ended: Answer | None) -> Json:
    ending = {"finish_reason": ended.finish_reason, "stop_reason": ended.stop} if ended else {"finish_reason": None}
    return {"index": index, **content, "logprobs": None, **ending}


def _call(answer: Answer, arguments: str) -> Json:
    return {"id": answer.call_id, "type": "function", "function": {"name": answer.function, "arguments": arguments}}
