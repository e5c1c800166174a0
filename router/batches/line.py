"""Sends one line down the same path as a client's request, and keeps the answer."""

import asyncio
import hashlib
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Raw
from starlette.types import Message

from router.batches.objects import Batch, Line, OutputDetails, Result, result_json
from router.dialects.requests import BY_PATH
from router.errors import LINE_MUST_WAIT, Headers
from router.protocol import KeySpec, Outcome
from router.request.handler import RequestHandler
from router.state import WorkerState


class _Usage(msgspec.Struct):
    completion_tokens_details: OutputDetails | None = None
    output_tokens_details: OutputDetails | None = None


class _Answer(msgspec.Struct):
    usage: _Usage


def request_id_of(batch: Batch, line: Line) -> str:
    """A line has the same id each time that it runs, so the ledger can never take two charges for it."""
    created_ms = batch.id.removeprefix("batch_")[:12]  # the ledger is pruned in the order of its ids
    return created_ms + hashlib.sha256(f"{batch.id}/{line.number}".encode()).hexdigest()[:20]


class LineReply:
    """Takes the place of a client's response."""

    congested, has_whole_request = False, True

    def __init__(self, request_id: str) -> None:
        self.id = request_id
        self.status, self.headers, self.body = 0, dict[bytes, bytes](), bytearray()
        self.filler = self.lines = b""
        self.has_output = False
        self.on_congestion: Callable[[], None] | None = None

    @property
    def started(self) -> bool:
        return bool(self.status)

    def start(self, status: int, headers: Headers, length: int | None) -> None:
        self.status, self.headers = status, dict(headers)

    def write(self, data: bytes, last: bool = False) -> None:
        self.body += data

    def write_error(self, status: int, headers: Headers, body: bytes) -> None:
        self.start(status, headers, len(body))
        self.write(body)

    async def drained(self) -> None:
        await asyncio.sleep(0)

    def keep_alive_from(self, at: float, is_streamed: bool) -> None:
        pass

    def abort(self) -> None:
        self.status, self.body = 502, bytearray(b"null")


class LineRequest(RequestHandler):
    """One try of a line."""

    def __init__(self, state: WorkerState, key: KeySpec, batch: Batch, line: Line) -> None:
        self.reply = LineReply(request_id_of(batch, line))
        super().__init__(state, BY_PATH[batch.endpoint], self.reply)
        self._key, self._line, self._record.batch = key, line, batch.id

    @property
    def outcome(self) -> Outcome:
        return self._record.outcome

    @property
    def is_placed(self) -> bool:
        return self._record.replica is not None and not self.reply.started

    @property
    def has_only_waited(self) -> bool:
        """Whether the try found no replica, no room or no authority that knew its key, or had to give way."""
        record = self._record
        is_early = record.replica is None and record.outcome not in (Outcome.INVALID, Outcome.FAILED)
        return is_early or record.code == LINE_MUST_WAIT

    async def send(self, read_body: Callable[[], bytes]) -> None:
        async def receive() -> Message:
            return {"type": "http.request", "body": read_body(), "more_body": False}

        await self.run({"headers": []}, receive)

    def result(self) -> Result:
        reply = self.reply
        response = {"status_code": reply.status, "request_id": reply.id, "body": Raw(reply.body)}
        json, is_success = result_json(reply.id, self._line, response), self.outcome is Outcome.COMPLETED
        return Result(self._line, json, is_success, self._record, _reasoning_tokens(reply.body))

    def _identify(self, headers: Headers) -> KeySpec:
        return self._key


def _reasoning_tokens(body: bytearray) -> int:
    if b'"reasoning_tokens"' in body:
        with suppress(msgspec.DecodeError):
            usage = msgspec.json.decode(body, type=_Answer).usage
            return (usage.completion_tokens_details or usage.output_tokens_details or OutputDetails()).reasoning_tokens
    return 0
