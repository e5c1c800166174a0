"""Opens sockets to an engine. No step blocks a thread for long, so a stalled engine cannot delay any other."""

import asyncio
import functools
import socket
import ssl
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

_Addresses = list[tuple[Any, ...]]
_tls = functools.cache(ssl.create_default_context)


class Dialer:
    def __init__(self, address: str) -> None:
        self._address = address
        self._url = urlsplit(address)
        self._lookup: asyncio.Future[_Addresses] | None = None

    async def dial(self) -> socket.socket:
        if self._address.startswith("/"):
            return await _connect(socket.AF_UNIX, self._address)
        secure, host = self._url.scheme == "https", self._url.hostname or ""
        port = self._url.port or (443 if secure else 80)
        is_numeric = host.replace(".", "").isdigit()
        sock = await (_connect(socket.AF_INET, (host, port)) if is_numeric else self._connect_by_name(host, port))
        return await _shake_hands(sock, host) if secure else sock

    async def _connect_by_name(self, host: str, port: int) -> socket.socket:
        # Requests share one lookup, because each lookup takes one of a few threads.
        if not self._lookup or self._lookup.done():
            lookup = asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM)
            self._lookup = asyncio.ensure_future(lookup)
        *others, (family, _, _, _, address) = await asyncio.shield(self._lookup)
        for other_family, _, _, _, other in others:
            try:
                return await _connect(other_family, other)
            except OSError:
                continue
        return await _connect(family, address)


async def _connect(family: int, address: Any) -> socket.socket:
    sock = socket.socket(family)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


async def _shake_hands(plain: socket.socket, host: str) -> ssl.SSLSocket:
    loop = asyncio.get_running_loop()
    sock = _tls().wrap_socket(plain, server_hostname=host, do_handshake_on_connect=False)
    try:
        while True:
            try:
                sock.do_handshake()
                return sock
            except ssl.SSLWantReadError:
                await _ready(sock, loop.add_reader, loop.remove_reader)
            except ssl.SSLWantWriteError:
                await _ready(sock, loop.add_writer, loop.remove_writer)
    except BaseException:
        sock.close()
        raise


async def _ready(sock: socket.socket, watch: Callable[..., object], unwatch: Callable[[int], object]) -> None:
    ready = asyncio.Event()
    watch(sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(sock.fileno())
