"""The pool's two listening sockets. They belong to `pool up`, so connections wait while the router restarts."""

import errno
import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pool.config.schema import PoolTable
from pool.errors import PoolError, UsageError

BACKLOG = 4096


@dataclass(frozen=True)
class Ports:
    api: socket.socket
    ops: socket.socket

    @property
    def api_url(self) -> str:
        return _url(self.api)

    @property
    def ops_url(self) -> str:
        return _url(self.ops)


@contextmanager
def listening(settings: PoolTable, has_keys: bool) -> Iterator[Ports]:
    if settings.port and settings.port == settings.ops_port:
        raise UsageError(f"--port and --ops-port are both {settings.port}. Change one of them.")
    family, host = _resolve(settings.host, "--host")
    if not (ipaddress.ip_address(host).is_loopback or has_keys or settings.allow_anonymous):
        raise UsageError(
            f"On {settings.host}, anyone who can reach this host could use the models: the pool has no key. "
            "Make one with `pool keys create NAME`. To serve without keys, add --allow-anonymous."
        )
    with (
        _listen(family, host, settings.port, "--port") as api,
        _listen(*_resolve(settings.ops_host, "ops_host"), settings.ops_port, "--ops-port") as ops,
    ):
        yield Ports(api, ops)


def _resolve(name: str, setting: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, _, _, _, (host, *_) = min(socket.getaddrinfo(name, None), key=lambda found: found[0])
    except (OSError, UnicodeError):
        raise UsageError(f"{setting} {name!r} is not an address. Use one such as 127.0.0.1.") from None
    return family, str(host)


def _listen(family: socket.AddressFamily, host: str, port: int, flag: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PoolError(f"Port {port} is in use. Stop what listens there, or choose another with {flag}.") from None
        raise PoolError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or {flag}.") from None


def _url(sock: socket.socket) -> str:
    host, port, *_ = sock.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
