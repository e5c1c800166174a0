"""The admin API. The commands call it on the pool's Unix socket, and other programs on the ops port, with the token."""

from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.types import ASGIApp

from pool.admin import shapes
from pool.admin.explanation import UnknownRequestError
from pool.admin.gate import Caller, gated
from pool.admin.key_routes import key_routes
from pool.admin.ledger_routes import ledger_routes
from pool.admin.operation_routes import operation_routes
from pool.admin.selftest_setup import setup_of
from pool.admin.shapes import answers, json_response
from pool.admin.status import StatusReporter
from pool.control.main import RunningPool
from pool.domain.advice import Advice
from pool.domain.status import Status
from pool.errors import PoolError, UsageError
from pool.store.keys import NameTakenError, UnknownKeyError

PREFIX = "/admin/v1"

_STATUSES = {PoolError: 503, UsageError: 400, UnknownKeyError: 404, UnknownRequestError: 404, NameTakenError: 409}


class _AdminApp(FastAPI):
    def __init__(self, *routers: APIRouter) -> None:
        super().__init__(
            title="gpu-pool admin",
            version=version("gpu-pool"),
            openapi_url=f"{PREFIX}/openapi.json",
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            dependencies=[Depends(_refuse_other_parameters)],
            generate_unique_id_function=lambda route: route.name,
            exception_handlers=dict.fromkeys((PoolError, RequestValidationError), _refuse),
        )
        for routes in routers:
            self.include_router(routes, prefix=PREFIX)

    def openapi(self) -> dict[str, Any]:
        """FastAPI describes the requests, and msgspec the answers."""
        description = super().openapi()
        _, schemas = msgspec.json.schema_components(shapes.described, ref_template=shapes.REFERENCE)
        description["components"]["schemas"] |= schemas
        description["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return description | {"security": [{"token": []}]}


def build_admin_apps(pool: RunningPool, reporter: StatusReporter) -> tuple[ASGIApp, ASGIApp]:
    """Returns the app for the Unix socket, and the app for the ops port."""
    shared = (
        key_routes(pool),
        ledger_routes(pool),
        operation_routes(pool.plane, pool.audit),
        _status_routes(pool, reporter),
    )
    return gated(_AdminApp(*shared, _command_routes(pool, reporter)), None), gated(_AdminApp(*shared), pool.folder)


def _status_routes(pool: RunningPool, reporter: StatusReporter) -> APIRouter:
    routes = APIRouter(tags=["status"])

    @routes.get("/status", **answers(Status))
    async def status() -> Response:
        return json_response(await reporter.fresh_status())

    @routes.get("/advice", **answers(Advice))
    async def advice() -> Response:
        await pool.plane.sync_router()
        return json_response(pool.plane.rebalancer.adviser.advise(pool.clock()))

    return routes


def _command_routes(pool: RunningPool, reporter: StatusReporter) -> APIRouter:
    """These routes never reach the ops port. One gives out secrets, and no caller there could undo a stop."""
    routes = APIRouter()

    @routes.get("/view")
    async def view(wait: bool = False) -> Response:
        return json_response(await reporter.view(wait=wait))

    @routes.get("/selftest-setup")
    async def selftest_setup() -> Response:
        return json_response(setup_of(pool.state, pool.key_watcher.own_secret))

    @routes.post("/refresh")
    async def refresh() -> Response:
        """Answers with the status once the router has the keys of keys.json, and the ledger is written."""
        if not await pool.refresh():
            raise PoolError("The pool's router did not answer. See `pool status`.")
        return json_response(reporter.status())

    @routes.post("/stop")
    async def stop(caller: Caller) -> Response:
        pool.audit.record(caller, "pool.stop")
        pool.stop()
        return json_response(reporter.status())

    return routes


async def _refuse_other_parameters(request: Request) -> None:
    """An ignored `?dry_run=true` would change the pool, and a misspelt filter would put other keys on an invoice."""
    known = {parameter.alias for parameter in request.scope["route"].dependant.query_params}
    for name in request.query_params:
        if name not in known or len(request.query_params.getlist(name)) > 1:
            takes = f"takes {', '.join(sorted(known))}, once each" if known else "takes no parameter"
            raise HTTPException(
                422, f"{name[:100]!r} cannot be used here. This URL {takes}; other fields go in the body."
            )


async def _refuse(_: object, error: Exception) -> Response:
    if not isinstance(error, RequestValidationError):
        return _problem(str(error), next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES))
    # FastAPI's own answer repeats the input, and fails on input that JSON cannot hold, such as NaN.
    faults = (f"{'.'.join(map(str, it['loc']))}: {it['msg'].removeprefix('Value error, ')}" for it in error.errors())
    return _problem(f"{'; '.join(faults)[:2000]}. {PREFIX}/openapi.json describes each request.", 422)


def _problem(detail: str, status: int) -> Response:
    return json_response({"detail": detail.encode(errors="replace").decode()}, status)
