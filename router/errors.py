"""Every error that the router returns, in the shape of OpenAI's errors."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Self

import msgspec

from router.protocol import Outcome

Headers = list[tuple[bytes, bytes]]

_LOGGABLE_CODES = {
    "overloaded",
    "rate_limit_exceeded",
    "prompt_too_long",
    "model_unavailable",
    "engine_failed",
    "shutting_down",
}
_OUTCOMES: dict[str | int, Outcome] = {
    "invalid_api_key": Outcome.UNAUTHORIZED,
    "rate_limit_exceeded": Outcome.LIMITED,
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
        self.reason: str | None = None  # text that is safe to log; the message is not, as it may quote the request

    def because(self, cause: str) -> Self:
        """Attaches a cause that the operator sees in the request's record. The caller never sees it."""
        self.reason = cause or self.reason
        return self

    @property
    def outcome(self) -> Outcome:
        otherwise = Outcome.INVALID if self.status < 500 else Outcome.FAILED
        return _OUTCOMES.get(self.code) or _OUTCOMES.get(self.status, otherwise)


class EngineLostError(Exception):
    """The engine was unreachable or broke off its answer. Unlike an error response, this casts doubt on its health."""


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


def unauthorized(message: str) -> ApiError:
    error = api_error(401, "invalid_api_key", message)
    error.headers.append((b"www-authenticate", b"Bearer"))
    return error


def over_quota(limit: str, retry_after_s: float) -> ApiError:
    """Returns the 429 for a key that is over its own limit. tenants/tenant.py decides these."""
    message = f"This API key is limited to {limit}. Retry in {math.ceil(retry_after_s)} s."
    return api_error(429, "rate_limit_exceeded", message, retry_after_s=retry_after_s)


def over_budget(usd: float, month_left_s: float) -> ApiError:
    amount = f"{usd:,.9f}".rstrip("0").rstrip(".")
    message = f"This API key has spent its budget of ${amount} for this month (UTC). Ask the operator to raise it."
    error = api_error(429, "rate_limit_exceeded", message, retry_after_s=max(month_left_s, 1))
    error.headers.append((b"x-should-retry", b"false"))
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


def internal() -> ApiError:
    return api_error(500, "internal_error", "The router failed on this request. `pool logs router` has the cause.")
