"""Typed messages over a stream socket. Each message is a 4-byte length followed by MessagePack."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, Self, TypeVar, cast

import msgspec

Sent = TypeVar("Sent")
Received = TypeVar("Received")

_encode = msgspec.msgpack.Encoder().encode


class Channel(asyncio.Protocol, Generic[Sent, Received]):
    """Messages wait for `receive`, unless they go to a listener. Both get None once the peer has gone."""

    def __init__(self, receives: Any, listener: Callable[[Received | None], None] | None = None) -> None:
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(receives)
        self._inbox: asyncio.Queue[Received | None] = asyncio.Queue()
        self._listener = listener or self._inbox.put_nowait
        self._unread = bytearray()

    @classmethod
    async def over(
        cls, sock: socket.socket, receives: Any, listener: Callable[[Received | None], None] | None = None
    ) -> Self:
        return await cls(receives, listener).connect(sock)

    async def connect(self, sock: socket.socket) -> Self:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=sock)
        return self

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    @property
    def unread(self) -> bytes:
        """The start of a message whose end has not arrived."""
        return bytes(self._unread)

    def send(self, message: Sent) -> None:
        """Sends a message without waiting. If the peer has gone, the message is dropped."""
        if not self.transport.is_closing():
            payload = _encode(message)
            self.transport.write(len(payload).to_bytes(4) + payload)

    async def receive(self) -> Received | None:
        if (message := await self._inbox.get()) is None:
            self._inbox.put_nowait(None)
        return message

    async def __aiter__(self) -> AsyncIterator[Received]:
        while (message := await self.receive()) is not None:
            yield message

    async def drained(self) -> None:
        while self.unsent_bytes and not self.transport.is_closing():  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    def close(self) -> None:
        self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= (end := 4 + int.from_bytes(unread[:4])):
            payload = unread[4:end]
            del unread[:end]
            self._listener(self._decoder.decode(payload))

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener(None)


async def channel_pair(first_receives: Any, second_receives: Any) -> tuple[Channel[Any, Any], Channel[Any, Any]]:
    """Returns both ends of a channel within one process."""
    first, second = socket.socketpair()
    return await Channel.over(first, first_receives), await Channel.over(second, second_receives)


class Outbox(Generic[Sent]):
    """Gathers the messages of one turn of the event loop, so that they cost one system call."""

    def __init__(self, send: Callable[[list[Sent]], None]) -> None:
        self._send = send
        self._messages: list[Sent] = []
        self._loop = asyncio.get_running_loop()

    def add(self, message: Sent) -> None:
        if not self._messages:
            self._loop.call_soon(self.flush)
        self._messages.append(message)

    def flush(self) -> None:
        if messages := self._messages:
            self._messages = []
            self._send(messages)
