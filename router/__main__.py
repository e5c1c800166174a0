"""The router process: python -m router LISTENING_FD CHANNEL_FD.

The control plane owns both sockets, so they survive a crash of the router.
"""

import asyncio
import json
import logging
import socket
import sys

import uvloop

from router.channel import Channel
from router.gc_tuning import collect_garbage
from router.http.listener import raise_file_limit
from router.protocol import Command, RouterReport
from router.server import Router


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"at": record.created, "level": record.levelname.lower(), "message": super().format(record)}
        return json.dumps(fields | {"request_id": getattr(record, "request_id", None)})


async def serve(listening: socket.socket, control: socket.socket) -> None:
    channel: Channel[RouterReport, Command] = await Channel.over(control, Command)
    # Wait for the first snapshot, or early clients would be told that no model exists.
    catalog = await channel.receive()
    if catalog is not None:
        router = Router(listening, channel)
        router.handle(catalog)
        collecting = asyncio.create_task(collect_garbage(lambda: len(router.listener.connections)))
        await router.run()
        collecting.cancel()


if __name__ == "__main__":
    (handler := logging.StreamHandler()).setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler])
    raise_file_limit()
    uvloop.run(serve(*(socket.socket(fileno=int(fd)) for fd in sys.argv[1:])))
