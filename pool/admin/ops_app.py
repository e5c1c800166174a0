"""The ops port. The dashboard, the status and the metrics are read-only and open, and /admin needs the token."""

from pathlib import Path

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from pool.admin.status import StatusReporter
from pool.telemetry.families import for_prometheus
from pool.telemetry.metrics import Metrics

DASHBOARD = Path(__file__).with_name("dashboard")
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def build_ops_app(reporter: StatusReporter, metrics: Metrics, admin: ASGIApp) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    files = {
        path.name: (path.read_bytes(), _TYPES[path.suffix]) for path in DASHBOARD.iterdir() if path.suffix in _TYPES
    }

    @app.api_route("/{name:path}", methods=["GET", "HEAD"])
    async def show(name: str, request: Request) -> Response:
        if name == "status" or (not name and request.headers.get("accept", "").startswith("application/json")):
            body, kind = msgspec.json.encode(await reporter.fresh_status()), "application/json"
        elif name == "view":
            view = await reporter.view(request.query_params.get("model"), "wait" in request.query_params)
            body, kind = msgspec.json.encode(view), "application/json"
        elif name == "metrics":
            body, kind = for_prometheus(metrics.families(await reporter.fresh_status())), "text/plain; version=0.0.4"
        elif found := files.get(name or "index.html"):
            body, kind = found
        else:
            return Response(
                "The ops port serves /, /metrics, /status and /admin/v1. The API has a port of its own.",
                404,
                media_type="text/plain",
            )
        return Response(body, headers=_HEADERS | {"content-type": f"{kind}; charset=utf-8"})

    return lambda scope, *streams: (admin if scope["path"].startswith("/admin/") else app)(scope, *streams)
