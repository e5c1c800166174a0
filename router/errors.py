"""The API's error type, in the shape of OpenAI's errors, and the errors that several modules share."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from enum import Enum, auto
from typing import Any, Self

import msgspec

from router.protocol import Outcome
from router.units import dollars, utc

Headers = list[tuple[bytes, bytes]]

LINE_MUST_WAIT = "line_must_wait"

_LOGGABLE_CODES = {
    "overloaded",
    "rate_limit_exceeded",
    "insufficient_quota",
    "prompt_too_long",
    "model_unavailable",
    "engine_failed",
    "request_crashes_engine",
    "shutting_down",
    "router_unavailable",
}
_OUTCOMES: dict[str | int, Outcome] = {
    "invalid_api_key": Outcome.UNAUTHORIZED,
    "rate_limit_exceeded": Outcome.LIMITED,
    "insufficient_quota": Outcome.LIMITED,
    "prompt_too_long": Outcome.REFUSED,
    429: Outcome.REFUSED,
    503: Outcome.UNAVAILABLE,
}


class ApiError(Exception):
    def __init__(self, status: int, body: bytes, headers: Headers | None = None, code: str = "engine_error") -> None:
        self.status = status
        self.body = body
        self.headers = headers or []
        self.code = code
        self.anthropic_message = ""  # replaces the message on Anthropic's routes, where clients match on the wording
        self.reason: str | None = None  # text that is safe to log; the message is not, as it may quote the request

    def because(self, cause: str) -> Self:
        """Attaches a cause that the operator sees in the request's record. The caller never sees it."""
        self.reason = cause or self.reason
        return self

    @property
    def fields(self) -> dict[str, Any]:
        return msgspec.json.decode(self.body)["error"]  # type: ignore[no-any-return]

    @property
    def outcome(self) -> Outcome:
        otherwise = Outcome.INVALID if self.status < 500 else Outcome.FAILED
        return _OUTCOMES.get(self.code) or _OUTCOMES.get(self.status, otherwise)


class Fault(Enum):
    """Why an attempt ended without an answer, when the caller is not to blame."""

    UNREACHABLE = auto()  # the engine never got the request
    CRASH = auto()  # the engine broke off or answered 500; the request may have caused that
    SILENT = auto()  # it sent nothing for too long, which the request may have caused too
    BAD_ANSWER = auto()  # it answered with another error of its own, or with something unreadable
    BUSY = auto()  # its queue is full
    MOVED = auto()  # the router took the request away from a replica that is draining or slow
    DECLINED = auto()  # the engine lacks the route, or did not continue an answer in the way that it was asked to

    @property
    def earns_retry(self) -> bool:
        """Whether the pool now owes the request another attempt. An engine that was only busy never took it."""
        return self is not Fault.BUSY


class EngineError(Exception):
    """An attempt failed, and another replica may do better. The cause is safe to log: it never quotes the request."""

    def __init__(self, fault: Fault, cause: str, for_caller: ApiError | None = None) -> None:
        super().__init__(cause)
        self.fault = fault
        self.for_caller = (for_caller or engine_failed(cause)).because(cause if for_caller else "")


def api_error(
    status: int, code: str, message: str, *, param: str | None = None, retry_after_s: float | None = None
) -> ApiError:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    body = msgspec.json.encode({"error": {"message": message, "type": kind, "param": param, "code": code}})
    error = ApiError(status, body, None if retry_after_s is None else retry_headers(retry_after_s), code)
    error.reason = message if code in _LOGGABLE_CODES else None
    return error


def retry_headers(wait_s: float) -> Headers:
    return [(b"retry-after", b"%d" % math.ceil(wait_s)), (b"retry-after-ms", b"%d" % math.ceil(wait_s * 1000))]


def quoted(text: str) -> str:
    """Returns a caller's text in quotes, shortened to fit in an error message."""
    return repr(text if len(text) <= 200 else text[:200] + "...")


def invalid(message: str, param: str | None = None) -> ApiError:
    return api_error(400, "invalid_request", message, param=param)


def invalid_json(cause: str) -> ApiError:
    return api_error(400, "invalid_json", f"The request body is not a valid JSON object: {cause}.")


def overloaded(cause: str, retry_after_s: float = 1.0, suggestion: str = "") -> ApiError:
    """Returns the 429 for a lack of capacity. admission/controller.py decides most of these."""
    message = f"gpu-pool is overloaded: {cause}. Retry in {math.ceil(retry_after_s)} s{suggestion}."
    return api_error(429, "overloaded", message, retry_after_s=retry_after_s)


def line_must_wait(retry_after_s: float) -> ApiError:
    """Only the batch runner sees this error."""
    return api_error(429, LINE_MUST_WAIT, "Live traffic needs the room.", retry_after_s=retry_after_s)


def router_overloaded(retry_after_s: float) -> ApiError:
    """Returns the 429 of a router that is itself the bottleneck. gate.py decides when it is."""
    error = overloaded("its router cannot carry another request in time", retry_after_s)
    return error.because("The router itself could not take it in time. Its load is in the status and the metrics.")


def unknown_key() -> ApiError:
    return unauthorized("This API key is unknown, or was revoked. Ask the pool's operator for a new one.")


def unauthorized(message: str) -> ApiError:
    error = api_error(401, "invalid_api_key", message)
    error.headers.append((b"www-authenticate", b"Bearer"))
    return error


def over_quota(term: bytes, limit: str, retry_after_s: float) -> ApiError:
    """Returns the 429 for a key that is over its own limit. tenants/quota.py decides these."""
    message = f"This API key is limited to {limit}. Retry in {math.ceil(retry_after_s)} s."
    error = api_error(429, "rate_limit_exceeded", message, retry_after_s=retry_after_s)
    error.headers.append((b"x-pool-limit", term))
    return error


def over_budget(budget_nano: int, month_ends_at: float, date: float) -> ApiError:
    """Returns the 429 for a spent monthly budget. Its code stays that of a rate limit, as programs rely on that."""
    message = (
        f"This API key has spent its budget of ${dollars(budget_nano)} for this month. This is not a rate limit: "
        f"requests are refused until {utc(month_ends_at)}, or until the operator raises the budget."
    )
    error = api_error(429, "rate_limit_exceeded", message, retry_after_s=max(month_ends_at - date, 1))
    error.headers += (b"x-should-retry", b"false"), (b"x-pool-limit", b"budget")
    return error


def out_of_credit() -> ApiError:
    message = (
        "This API key has spent its prepaid credit. This is not a rate limit: requests are refused until credit is "
        "added. GET /v1/key shows the balance."
    )
    error = api_error(429, "insufficient_quota", message)
    error.headers += (b"x-should-retry", b"false"), (b"x-pool-limit", b"credit")
    return error


def credit_reserved() -> ApiError:
    message = "This API key's open requests are expected to spend its remaining credit. Retry in 1 s, or add credit."
    error = api_error(429, "rate_limit_exceeded", message, retry_after_s=1)
    error.headers.append((b"x-pool-limit", b"reserved"))
    return error


def model_not_allowed(name: str) -> ApiError:
    message = f"This API key may not use the model {quoted(name)}. GET /v1/models lists those that it may."
    return api_error(403, "model_not_allowed", message, param="model")


def prompt_too_long(model: str, tokens: int, limit: int, ttft_s: float) -> ApiError:
    message = (
        f"This prompt has about {tokens:,} tokens, and {model!r} can start at most about {limit:,} uncached tokens "
        f'within its target of {ttft_s:g} s. Shorten it, or send "service_tier": "flex".'
    )
    return api_error(400, "prompt_too_long", message)


def context_exceeded(message: str, param: str, tokens: int, limit: int) -> ApiError:
    """Returns the error by which agents know that they must shorten their history."""
    error = api_error(400, "context_length_exceeded", message, param=param)
    error.anthropic_message = f"prompt is too long: {tokens} tokens > {limit} maximum. {message}"
    return error


def crashes_engines(wait_s: float) -> ApiError:
    message = (
        "Two engines crashed while they worked on this same request, so it is refused for the next "
        f"{math.ceil(wait_s)} s. Change the request, and tell the pool's operator."
    )
    return api_error(400, "request_crashes_engine", message)


def model_unavailable(model: str, cause: str) -> ApiError:
    message = f"The model {model!r} has no ready replica: {cause}."
    return api_error(503, "model_unavailable", message, param="model", retry_after_s=5)


def model_not_found(name: str, known: Iterable[str]) -> ApiError:
    by_lowercase = {each.lower(): each for each in known}
    wanted = name[:200].lower()
    close = get_close_matches(wanted, by_lowercase, n=3) or [each for each in by_lowercase if wanted in each][:3]
    hint = f" Did you mean {' or '.join(repr(by_lowercase[each]) for each in close)}?" if close else ""
    message = f"The model {quoted(name)} does not exist.{hint} GET /v1/models lists the models."
    return api_error(404, "model_not_found", message, param="model")


def engine_failed(cause: str) -> ApiError:
    return api_error(502, "engine_failed", f"The engine failed before the answer was complete: {cause}. Try again.")


def shutting_down() -> ApiError:
    return api_error(503, "shutting_down", "gpu-pool is shutting down.", retry_after_s=5)


def no_authority() -> ApiError:
    return api_error(503, "router_unavailable", "gpu-pool's router is restarting.", retry_after_s=5)


def unreadable_store(subject: str) -> ApiError:
    code = f"{subject.replace(' ', '_')}_unavailable"
    return api_error(503, code, f"The {subject} cannot be used now. `pool status` says why.", retry_after_s=30)


def internal() -> ApiError:
    return api_error(500, "internal_error", "The router failed on this request. `pool logs router` has the cause.")
