"""The destination to which an `Exchange` writes an engine's answer."""

import secrets
from collections.abc import Callable
from typing import Protocol

from router.errors import Headers


class Sink(Protocol):
    """Receives an answer. A client's `Response` is a sink, and so is `NullSink`."""

    id: str
    filler: bytes
    on_congestion: Callable[[], None] | None

    @property
    def started(self) -> bool: ...
    @property
    def congested(self) -> bool: ...
    def start(self, status: int, headers: Headers, length: int | None) -> None: ...
    def write(self, data: bytes, last: bool = False) -> None: ...
    async def drained(self) -> None: ...


class NullSink:
    """Discards the answer to a probe or a slice, which has no client."""

    started = congested = False
    filler = b""

    def __init__(self) -> None:
        self.id = f"probe-{secrets.token_hex(8)}"
        self.on_congestion: Callable[[], None] | None = None

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        pass

    def write(self, data: bytes, last: bool = False) -> None:
        pass

    async def drained(self) -> None:
        pass


class Recipient(Sink, Protocol):
    """Whoever made a request: a client's `Response`, or a line of a batch."""

    lines: bytes
    has_output: bool

    @property
    def has_whole_request(self) -> bool: ...
    def keep_alive_from(self, at: float, is_streamed: bool) -> None: ...
    def write_error(self, status: int, headers: Headers, body: bytes) -> None: ...
    def abort(self) -> None: ...
