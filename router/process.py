"""What the router's processes share: their log format, their event loop, and sockets named on the command line."""

import json
import logging
import socket
import sys
from collections.abc import Awaitable, Callable, Coroutine

import uvloop


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"at": record.created, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(fields | {"request_id": getattr(record, "request_id", None), "pid": record.process})


def inherited(fd: str) -> socket.socket:
    return socket.socket(fileno=int(fd))


def dialer(path: str) -> Callable[[], Awaitable[socket.socket]]:
    async def dial() -> socket.socket:
        (sock := socket.socket(socket.AF_UNIX)).connect(path)  # the listener's queue takes it at once
        return sock

    return dial


def run(serve: Callable[..., Coroutine[None, None, None]]) -> None:
    (handler := logging.StreamHandler()).setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler])
    uvloop.run(serve(*sys.argv[1:]))
