"""The admin API, which the commands call. It listens on a Unix socket that only the pool's user can open."""

from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse

from pool.admin.selftest_setup import setup_of
from pool.admin.status import StatusReporter
from pool.control.main import RunningPool
from pool.control.operations.messages import Request
from pool.control.operations.operation import Operation
from pool.control.plane import ControlPlane
from pool.control.waiting import until
from pool.errors import PoolError

PREFIX = "/admin/v1"


def build_admin_app(pool: RunningPool, reporter: StatusReporter) -> FastAPI:
    app = FastAPI(title="gpu-pool admin", openapi_url=f"{PREFIX}/openapi.json", docs_url=None, redoc_url=None)
    app.add_exception_handler(PoolError, lambda _, error: JSONResponse({"detail": str(error)}, 503))
    app.add_exception_handler(RequestValidationError, refuse_invalid)
    routes = operation_routes(pool.plane)

    @routes.get("/status")
    async def status() -> Response:
        return _json(await reporter.fresh_status())

    @routes.get("/view")
    async def view() -> Response:
        return _json(reporter.view())

    @routes.get("/advice")
    async def advice() -> Response:
        await pool.plane.sync_router()
        return _json(pool.plane.rebalancer.adviser.advise(pool.clock()))

    @routes.get("/selftest-setup")
    async def selftest_setup() -> Response:
        return _json(setup_of(pool.state, pool.key_watcher.own_secret))

    @routes.post("/refresh")
    async def refresh() -> Response:
        """Answers with the status once the router has the keys of keys.json, and the ledger is written."""
        await pool.key_watcher.refresh()
        if not (await pool.plane.sync_router() or pool.stopping.is_set() or await pool.plane.sync_router()):
            raise PoolError("The pool's router did not answer. See `pool status`.")
        await pool.ledger_writer.write()
        return _json(reporter.status())

    @routes.post("/stop")
    async def stop() -> Response:
        pool.stop()
        return _json(reporter.status())

    app.include_router(routes, prefix=PREFIX)
    return app


def operation_routes(plane: ControlPlane) -> APIRouter:
    routes, queue, clock = APIRouter(), plane.queue, plane.environment.clock

    def find(operation_id: str) -> Operation:
        if operation_id not in queue.operations:
            raise HTTPException(404, "The pool has no such operation. GET /admin/v1/operations lists the recent ones.")
        return queue.operations[operation_id]

    async def stream(request: Request) -> AsyncIterator[bytes]:
        operation, seen = plane.submit(request), 0
        try:
            while True:
                status, seen = operation.status(clock(), after=seen), operation.last_line
                yield msgspec.json.encode(status) + b"\n"
                if status.exit_status is not None:
                    return
                await until(lambda: operation.last_line > seen or operation.ended.is_set())  # noqa: B023
        finally:
            queue.cancel(operation)

    @routes.post("/operations", status_code=202)
    async def submit(request: Request, follow: bool = False) -> Response:
        """Starts an operation. With `follow`, the answer is one JSON line for each update, and hanging up cancels."""
        if follow:
            queue.require_open()
            return StreamingResponse(stream(request), 202, media_type="application/x-ndjson")
        return _json(plane.submit(request).status(clock()), 202)

    @routes.get("/operations")
    async def list_operations() -> Response:
        return _json({"operations": [it.status(clock(), after=it.last_line) for it in queue.operations.values()]})

    @routes.get("/operations/{operation_id}")
    async def show(operation_id: str, after: int = 0) -> Response:
        return _json(find(operation_id).status(clock(), after))

    @routes.delete("/operations/{operation_id}", status_code=202)
    async def cancel(operation_id: str) -> Response:
        """Cancels an operation, which is then rolled back."""
        queue.cancel(operation := find(operation_id))
        return _json(operation.status(clock()), 202)

    return routes


def refuse_invalid(_: object, error: Exception) -> Response:
    """FastAPI's own answer repeats the input, and fails on input that JSON cannot hold, such as NaN."""
    assert isinstance(error, RequestValidationError)
    faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
    return _json({"detail": "; ".join(faults)[:2000].encode(errors="replace").decode()}, 422)


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")
