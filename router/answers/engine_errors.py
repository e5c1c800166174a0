"""Decides whether an engine's error is the caller's fault or the engine's, and puts it in the API's shape."""

import re

import msgspec

from router import errors
from router.dialects import sse
from router.dialects.chat import MALFORMED, Json
from router.errors import ApiError, EngineError, Fault

MAX_ERROR_BYTES = 1 << 20
MAX_RETRY_AFTER_S = 3600
NO_SUCH_ROUTE = (404, 405, 501)

_NOT_THE_CALLERS = (404, 405, 408, 410, 421, 426)
_CREDENTIALS = (401, 402, 403, 407)
_QUEUE_FULL = re.compile("busy|queue|overload|too many|capacity", re.IGNORECASE)
# The wordings of vLLM and SGLang, of older SGLang, of llama.cpp, and of another gpu-pool on Messages.
_CONTEXT_LIMIT = re.compile(
    r"(?:maximum context length is |context length \(|context size \(|prompt is too long: \d+ tokens > )(\d{1,12})\b"
)
_PROMPT_TOKENS = re.compile(r"(\d{1,12}) (?:input )?tokens")
# On Messages, vLLM reports an error inside a stream as its own failure to parse that error.
_WRAPPED_STATUS = re.compile(r"validation errors? for ChatCompletionStreamResponse.*?'code': (\d{3})\}", re.DOTALL)


def from_response(status: int, body: bytes, headers: dict[bytes, bytes]) -> ApiError | EngineError:
    """Returns an ApiError if the request was at fault, and an EngineError if another replica may do better."""
    error = as_sent(status, body, headers)
    message = str(error.fields.get("message"))
    if status in _CREDENTIALS:
        cause = f"it refused the pool's own credentials with {status}; the operator should check api_key_env"
        return EngineError(Fault.BAD_ANSWER, cause)
    if is_queue_full(status, message):
        busy = errors.overloaded("the engine's queue is full", _wait_s(headers))
        return EngineError(Fault.BUSY, f"it answered {status}, as its queue is full", busy)
    if 400 <= status < 500 and status not in _NOT_THE_CALLERS:
        return _context_error(message, error.fields) or error
    if status == 500 and (too_long := _context_error(message, error.fields)):  # on Messages, from vLLM before 0.28
        return too_long
    # vLLM answers 500 when its engine core has died, and another gpu-pool forbids a retry when its own engines have.
    has_crashed = status == 500 or headers.get(b"x-should-retry") == b"false"
    return EngineError(Fault.CRASH if has_crashed else Fault.BAD_ANSWER, f"it answered {status}", error)


def from_event(document: Json) -> ApiError | EngineError:
    """Does the same for an error inside a response whose status is 200."""
    fields = _error_in(document) or {"message": "The engine aborted the answer.", "code": 500}
    code = fields.get("code")
    if wrapped := _WRAPPED_STATUS.search(str(fields.get("message"))):
        code = int(wrapped[1])
    by_type = {"overloaded_error": 529, "rate_limit_error": 429, "invalid_request_error": 400}
    status = code if isinstance(code, int) and 400 <= code < 600 else by_type.get(str(fields.get("type")), 500)
    return from_response(status, msgspec.json.encode({"error": fields}), {})


def is_queue_full(status: int, message: str) -> bool:
    return status in (429, 529) or (status == 503 and bool(_QUEUE_FULL.search(message)))


def unreadable(what: str) -> EngineError:
    cause = f"it sent {what}"
    return EngineError(Fault.BAD_ANSWER, cause, errors.api_error(502, "engine_error", f"The engine sent {what}."))


def as_sent(status: int, body: bytes, sent_headers: dict[bytes, bytes]) -> ApiError:
    """Returns the engine's error with its own status and message."""
    headers = errors.retry_headers(_wait_s(sent_headers)) if status in (429, 503) else []
    try:
        document = sse.decode(body)
        fields = _error_in(document)
    except MALFORMED:
        fields = None
    if fields and 400 <= status < 600:
        return ApiError(
            status, body if document.get("error") is fields else msgspec.json.encode({"error": fields}), headers
        )
    text = body[:1000].decode(errors="replace").strip()
    is_text = "\ufffd" not in text[:-1] and "".join(text.split()).isprintable()
    message = f"The engine answered {status}: {text if text and is_text else 'nothing readable'}"
    error = errors.api_error(status if 400 <= status < 600 else 502, "engine_error", message)
    error.headers = headers
    return error


def _error_in(document: Json) -> Json | None:
    found = document.get("error") or (document.get("response") or {}).get("error")
    if isinstance(found, str):
        return {"message": found, "type": "engine_error", "param": None, "code": None}
    if isinstance(found, dict):
        return found
    if "message" in document:  # SGLang's errors are flat
        return {name: document.get(name) for name in ("message", "type", "param", "code")}
    return None


def _context_error(message: str, fields: Json) -> ApiError | None:
    if not (found := _CONTEXT_LIMIT.search(message[:2000])):
        return None
    limit = int(found[1])
    tokens = max([limit + 1, *map(int, _PROMPT_TOKENS.findall(message[:2000]))])
    return errors.context_exceeded(message, fields.get("param") or "messages", tokens, limit)


def _wait_s(headers: dict[bytes, bytes]) -> int:
    stated = headers.get(b"retry-after", b"")
    return min(int(stated), MAX_RETRY_AFTER_S) if stated.isdigit() and len(stated) < 9 else 1
