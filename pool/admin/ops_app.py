"""The ops port. It is read-only, and asks for no key."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from aiohttp import web

from pool.admin.view import View
from pool.domain.status import Status
from pool.telemetry.families import Family, for_prometheus

DASHBOARD = Path(__file__).with_name("dashboard")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


@asynccontextmanager
async def serving(
    sock: socket.socket,
    status: Callable[[], Awaitable[Status]],
    view: Callable[[], View],
    families: Callable[[Status], list[Family]],
) -> AsyncIterator[None]:
    files = {path.name: path for path in DASHBOARD.iterdir() if path.suffix in _TYPES}

    async def show_status(_: web.Request) -> web.Response:
        return _response(msgspec.json.encode(await status()), "application/json")

    async def show_view(_: web.Request) -> web.Response:
        return _response(msgspec.json.encode(view()), "application/json")

    async def show_metrics(_: web.Request) -> web.Response:
        return _response(for_prometheus(families(await status())), "text/plain; version=0.0.4")

    async def show_file(request: web.Request) -> web.Response:
        if request.path == "/" and request.headers.get("accept", "").startswith("application/json"):
            return await show_status(request)
        if (path := files.get(request.match_info["name"] or "index.html")) is None:
            raise web.HTTPNotFound(text="The ops port serves /, /metrics and /status. The API has a port of its own.")
        return _response(path.read_bytes(), _TYPES[path.suffix])

    app = web.Application()
    routes = {"/status": show_status, "/view": show_view, "/metrics": show_metrics, "/{name:.*}": show_file}
    app.add_routes(web.get(path, handler) for path, handler in routes.items())
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, sock.dup()).start()
        yield
    finally:
        await runner.cleanup()


def _response(body: bytes, content_type: str) -> web.Response:
    return web.Response(body=body, headers=_HEADERS | {"content-type": f"{content_type}; charset=utf-8"})
