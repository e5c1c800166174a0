"""Typed messages over a stream socket. Each message is a 4-byte length followed by MessagePack."""

import asyncio
import socket
from collections.abc import AsyncIterator
from typing import Any, Generic, Self, TypeVar

import msgspec

Sent = TypeVar("Sent")
Received = TypeVar("Received")


class Channel(Generic[Sent, Received]):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, receives: Any) -> None:
        self._reader = reader
        self._writer = writer
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(receives)

    @classmethod
    async def over(cls, sock: socket.socket, receives: Any) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=sock), receives)

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def send(self, message: Sent) -> None:
        """Sends a message without waiting. If the peer has gone, the message is dropped and `receive` returns None."""
        if not self._writer.is_closing():
            payload = msgspec.msgpack.encode(message)
            self._writer.write(len(payload).to_bytes(4) + payload)

    async def receive(self) -> Received | None:
        """Returns the next message, or None once the peer has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return self._decoder.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    async def __aiter__(self) -> AsyncIterator[Received]:
        while (message := await self.receive()) is not None:
            yield message

    def close(self) -> None:
        self._writer.close()
