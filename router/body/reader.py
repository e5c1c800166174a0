"""Reads request bodies, within a size limit for each body and a limit on all bodies held at once."""

import asyncio
from typing import Self

from starlette.types import Receive, Scope

from router import errors

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 1 << 30
# A body this small is accepted even over MAX_HELD_BYTES, so that stalled uploads cannot lock everyone out.
ALWAYS_TAKEN_BYTES = 64 << 10


class BodyBudget:
    """The bytes of all request bodies in memory, which MAX_HELD_BYTES limits."""

    def __init__(self) -> None:
        self.held_bytes = 0


class Body:
    """One body's share of the budget. It counts bytes received, not Content-Length, which costs a sender nothing."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    async def read(self, scope: Scope, receive: Receive) -> bytearray:
        for name, value in scope["headers"]:
            if name == b"content-length" and int(value) > MAX_BODY_BYTES:
                raise _too_large()
            if name == b"content-encoding" and value.lower() not in (b"", b"identity"):
                raise errors.api_error(415, "unsupported_encoding", "The body is compressed. Send it as plain JSON.")
        data = bytearray()
        while (message := await receive())["type"] == "http.request":
            self._hold(len(message["body"]))
            data += message["body"]
            if not message["more_body"]:
                return data
        raise asyncio.CancelledError  # the client left; every stage of a request reports that as a cancellation

    def release(self) -> None:
        self._budget.held_bytes -= self._size
        self._size = 0

    def _hold(self, count: int) -> None:
        self._size += count
        self._budget.held_bytes += count
        if self._size > MAX_BODY_BYTES:
            raise _too_large()
        if self._size > ALWAYS_TAKEN_BYTES and self._budget.held_bytes > MAX_HELD_BYTES:
            raise errors.overloaded(f"it already holds {MAX_HELD_BYTES >> 30} GiB of request bodies")


def _too_large() -> errors.ApiError:
    message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less text or smaller media."
    return errors.api_error(413, "request_too_large", message)
