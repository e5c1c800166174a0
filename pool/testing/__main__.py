"""The process behind the `pool_stub` fixture. It answers each JSON line on stdin, and exits when stdin closes."""

import asyncio
import json
import signal
import sys
from pathlib import Path
from typing import Any

import uvloop

from pool.errors import UsageError
from pool.testing.replies import Replies
from pool.testing.server import serving


def handle(replies: Replies, verb: str, value: Any) -> str | None:
    """Runs one command. Returns an error message, or None on success."""
    try:
        match verb:
            case "add":
                replies.add(value)
            case "load":
                replies.load(Path(value), "pool_stub.load()")
            case "reset":
                replies.reset()
    except UsageError as error:
        return str(error)
    return None


async def serve() -> None:
    replies = Replies()
    async with serving(0, replies) as urls:
        print(json.dumps(urls), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            print(json.dumps(handle(replies, *json.loads(line))), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for pytest, whose teardown still needs the stub
    uvloop.run(serve())
