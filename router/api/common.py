"""What the routes share: the caller's key, small JSON bodies, and OpenAI's pages of a list."""

import codecs
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from fastapi import Request, Response

from router import errors
from router.body.reader import Body
from router.protocol import KeySpec
from router.state import WorkerState

MAX_JSON_BYTES = 2 << 20

T = TypeVar("T")


class Page(NamedTuple):
    after: str | None
    limit: int
    is_newest_first: bool

    @classmethod
    def of(cls, request: Request, default: int, most: int) -> "Page":
        query = request.query_params
        limit, order = query.get("limit", str(default)), query.get("order", "desc").lower()
        if not (limit.isascii() and limit.isdigit() and len(limit) < 10 and 1 <= int(limit) <= most):
            raise errors.invalid(f"'limit' must be a whole number from 1 to {most:,}.", "limit")
        if order not in ("asc", "desc"):
            raise errors.invalid("'order' must be asc or desc.", "order")
        return cls(query.get("after") or None, int(limit), order == "desc")

    def response(self, entries: Sequence[dict[str, Any]]) -> Response:
        """`entries` begin after the cursor. Any beyond the limit only show that there are more."""
        data = entries[: self.limit]
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return json_response({"object": "list", "data": data, **ends, "has_more": len(entries) > self.limit})


def key_of(state: WorkerState, request: Request) -> KeySpec:
    return state.auth.identify(request.scope["headers"], state.date())


def json_response(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")


async def small_json(state: WorkerState, request: Request, kind: type[T], form: str, param: str | None = None) -> T:
    """Returns the request's body. `form` tells the caller what a valid body is."""
    with Body(state.body_budget) as body:
        if len(data := await body.read(request.scope, request.receive)) > MAX_JSON_BYTES:
            raise errors.invalid(f"{form}, in at most {MAX_JSON_BYTES >> 20} MiB.", param)
        try:
            return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise errors.invalid(f"{form}: {str(error)[:300]}.", param) from None
