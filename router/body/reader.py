"""Reads request bodies, within a size limit for each body and a limit on all bodies held at once."""

import asyncio
import gzip
import io
import zlib
from collections.abc import Callable
from typing import Any, Self

import zstandard
from starlette.types import Receive, Scope

from router import errors
from router.memory import Claim

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 1 << 30
# A body this small is accepted even over MAX_HELD_BYTES, so that stalled uploads cannot lock everyone out.
ALWAYS_TAKEN_BYTES = 64 << 10
INFLATED_AT_ONCE = 1 << 20

_DECOMPRESSORS: dict[bytes, Callable[[io.BytesIO], Any]] = {
    b"gzip": gzip.open,
    b"zstd": lambda file: zstandard.ZstdDecompressor(max_window_size=MAX_BODY_BYTES).stream_reader(
        file, read_across_frames=True
    ),
}


class Body(Claim):
    """One body's share of the budget. It counts bytes received, not Content-Length, which costs a sender nothing."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @staticmethod
    def is_plain(scope: Scope) -> bool:
        return b"content-encoding" not in dict(scope["headers"])

    async def read(self, scope: Scope, receive: Receive) -> bytearray:
        encoding = b""
        for name, value in scope["headers"]:
            if name == b"content-length" and int(value) > MAX_BODY_BYTES:
                raise _too_large()
            if name == b"content-encoding" and (encoding := value.lower()) not in (b"", b"identity", *_DECOMPRESSORS):
                message = "The body's Content-Encoding is not supported. Send it as plain JSON, or with gzip or zstd."
                raise errors.api_error(415, "unsupported_encoding", message)
        data = bytearray()
        while (event := await receive())["type"] == "http.request":
            self.hold(len(event["body"]))
            data += event["body"]
            if not event["more_body"]:
                return await self._decompress(data, encoding) if encoding in _DECOMPRESSORS else data
        raise asyncio.CancelledError  # the client left; every stage of a request reports that as a cancellation

    async def _decompress(self, packed: bytearray, encoding: bytes) -> bytearray:
        self.release()
        data = bytearray()
        try:
            reader = _DECOMPRESSORS[encoding](io.BytesIO(packed))
            while part := await asyncio.to_thread(reader.read, INFLATED_AT_ONCE):
                self.hold(len(part))
                data += part
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise errors.invalid_json(f"it cannot be decompressed with {encoding.decode()} ({error})") from None
        return data

    def hold(self, count: int) -> None:
        held_bytes = self.add(count)
        if self.size > MAX_BODY_BYTES:
            raise _too_large()
        if self.size > ALWAYS_TAKEN_BYTES and held_bytes > MAX_HELD_BYTES:
            raise errors.overloaded(f"it already holds {MAX_HELD_BYTES >> 30} GiB of request bodies")


def _too_large() -> errors.ApiError:
    message = f"The request body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less text or smaller media."
    return errors.api_error(413, "request_too_large", message)
