"""The router's HTTP routes. Only these can be reached: no other path is forwarded to an engine."""

from collections.abc import Awaitable
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from router import errors
from router.api import account, batches, files, model_list, responses
from router.dialects.chat import CHAT
from router.dialects.messages import MESSAGES
from router.dialects.requests import ROUTES
from router.errors import ApiError
from router.http import cors
from router.protocol import ANYONE, KeySpec
from router.request.handler import Endpoint
from router.state import WorkerState

_WRITE_PATHS = (*(route.path for route in ROUTES), "/v1/files", "/v1/batches", "/v1/billing")
_READ_PATHS = ("/v1/models", "/v1/responses/{id}", "/v1/key", "/openrouter/models", "/health", "/ready")
_ROUTE_LIST = ", ".join([*(f"POST {path}" for path in _WRITE_PATHS), *(f"GET {path}" for path in _READ_PATHS)])


def build_app(state: WorkerState) -> ASGIApp:
    """Returns the ASGI app. Inference requests bypass FastAPI, which would add a tenth to a short request's cost."""
    endpoints = {route.path: Endpoint(state, route) for route in ROUTES}
    fastapi_app = _fastapi(state, endpoints)
    _add_catalog_routes(fastapi_app, state)
    for part in (account, responses, files, batches):
        fastapi_app.include_router(part.routes(state))

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if origins := state.auth.access.cors_origins:
            scope["response"].headers += cors.headers_for(scope, origins)
        if scope["method"] == "POST" and (endpoint := endpoints.get(scope["path"])):
            return endpoint(scope, receive, send)
        scope["response"].delegate_to_fastapi()
        is_preflight = origins and scope["method"] == "OPTIONS"
        return (Response(status_code=204) if is_preflight else fastapi_app)(scope, receive, send)

    return app


def _fastapi(state: WorkerState, endpoints: dict[str, Endpoint]) -> FastAPI:
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers=dict.fromkeys((ApiError, HTTPException, Exception), _error_response),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for path, endpoint in endpoints.items():  # registered only so that other methods get a 405
        app.router.add_route(path, endpoint, methods=["POST"])  # type: ignore[arg-type]

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> dict[str, str]:
        if state.closing:
            raise errors.shutting_down()
        if not state.pool.is_ready:
            raise errors.api_error(503, "model_unavailable", "No model has a ready replica.", retry_after_s=5)
        return {"status": "ready"}

    return app


def _add_catalog_routes(app: FastAPI, state: WorkerState) -> None:
    catalog, auth = state.catalog, state.auth

    def authenticate(request: Request) -> KeySpec:
        try:
            return auth.identify(request.scope["headers"], state.date())
        except ApiError:
            if auth.access.public_catalog:
                return ANYONE
            raise

    @app.get("/v1/models")
    async def list_models(request: Request) -> dict[str, Any]:
        key = authenticate(request)
        models = (model for model in catalog.open_to(key) if catalog.is_listed(model, key))
        entries = list(map(model_list.for_clients, models))
        if auth.access.list_aliases or request.query_params.get("aliases") == "true":
            entries += model_list.of_aliases(entries)
        return {"object": "list", "data": entries}

    @app.get("/v1/models/{name:path}")
    async def show_model(request: Request, name: str) -> dict[str, Any]:
        model = catalog.find(name, key := authenticate(request))
        if not catalog.is_listed(model, key):
            raise errors.model_unavailable(model.spec.name, model.spec.unavailable_reason)
        return model_list.for_clients(model) | ({} if name in (model.spec.name, *model.spec.aliases) else {"id": name})

    @app.get("/openrouter/models")
    async def feed(request: Request) -> dict[str, Any]:
        key = authenticate(request)
        models = (model for model in catalog.open_to(key) if model.spec.placed or catalog.is_listed(model, key))
        return {"data": list(map(model_list.for_openrouter, models))}


async def _error_response(request: Request, cause: Exception) -> Response:
    error = _as_api_error(request, cause)
    headers = {name.decode(): value.decode() for name, value in error.headers}
    is_anthropic = request.scope["path"].startswith("/v1/messages") or "anthropic-version" in request.headers
    return Response((MESSAGES if is_anthropic else CHAT).error_body(error), error.status, headers, "application/json")


def _as_api_error(request: Request, cause: Exception) -> ApiError:
    if isinstance(cause, ApiError):
        return cause
    if not isinstance(cause, HTTPException):
        return errors.internal()
    path = errors.quoted(request.scope["path"])
    if allowed := (cause.headers or {}).get("Allow"):
        error = errors.api_error(405, "method_not_allowed", f"{path} takes {allowed}, not {request.method}.")
        error.headers.append((b"allow", allowed.encode()))
        return error
    hint = " An Anthropic client's base URL has no /v1." if path.startswith("'/v1/v1/") else ""
    return errors.api_error(404, "route_not_found", f"There is no route {path}.{hint} The routes are {_ROUTE_LIST}.")
