"""Raw HTTP helpers, for tests that must control or inspect every byte."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

CAPTURES = Path(__file__).with_name("captures")
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
DONE = b"data: [DONE]\n\n"
ANSWER = (
    b'{"choices":[],"output":[],"content":[],"data":[],"results":[],"tokens":[],"input_tokens":1}'  # good on any route
)
END = b"0\r\n\r\n"


def capture(name, side="response"):
    return (CAPTURES / f"{name}.{side}.http").read_bytes()


async def as_relayed(response):
    """Returns the body of a captured response as a caller of the model "m" should get it."""
    return (await Message.parse(response)).body.replace(b'"model":"smol"', b'"model":"m"')


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def delta(**fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": None}])


def usage(prompt_tokens, completion_tokens):
    return event(choices=[], usage={"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens})


def whole(body, status=200):
    return b"HTTP/1.1 %d X\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        status,
        len(body),
        body,
    )


def post(body, path="/v1/chat/completions", headers="", version="1.1"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return f"POST {path} HTTP/{version}\r\nhost: x\r\n{headers}content-length: {len(body)}\r\n\r\n".encode() + body


def events_of(body):
    return [
        line[6:] if line == b"data: [DONE]" else json.loads(line[6:]) for line in body.splitlines() if line[:1] == b"d"
    ]


@dataclass
class Message:
    """A request or a response whose head has been read."""

    start: str
    headers: dict
    reader: asyncio.StreamReader
    body: bytes = b""

    @classmethod
    async def read_head(cls, reader):
        start, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        return cls(start, {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}, reader)

    @classmethod
    async def parse(cls, data):
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        return await (await cls.read_head(reader)).read_body()

    @property
    def status(self):
        return int(self.start.split()[1])

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        return self.json["error"]

    async def read_chunk(self):
        return (await self.reader.readexactly(int(await self.reader.readline(), 16) + 2))[:-2]

    async def read_body(self):
        if "content-length" in self.headers:
            self.body = await self.reader.readexactly(int(self.headers["content-length"]))
        elif "transfer-encoding" in self.headers:
            parts = []
            while part := await self.read_chunk():
                parts.append(part)
            self.body = b"".join(parts)
        else:
            self.body = await self.reader.read()
        return self


async def until(condition, timeout_s=20):
    """Runs the event loop until the condition holds."""
    async with asyncio.timeout(timeout_s):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0)
