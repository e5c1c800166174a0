"""The admin API's routes for operations."""

from collections.abc import AsyncIterator

import msgspec
from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import StreamingResponse

from pool.admin.gate import Caller
from pool.admin.shapes import OperationList, answers, json_response
from pool.control.operations.messages import OperationStatus, Request, given_fields
from pool.control.operations.operation import Operation
from pool.control.plane import ControlPlane
from pool.control.waiting import until
from pool.store.audit import AuditWriter


def operation_routes(plane: ControlPlane, audit: AuditWriter) -> APIRouter:
    routes, queue, clock = APIRouter(prefix="/operations", tags=["operations"]), plane.queue, plane.environment.clock

    def find(operation_id: str) -> Operation:
        if operation_id not in queue.operations:
            raise HTTPException(404, "The pool has no such operation. GET /admin/v1/operations lists the recent ones.")
        return queue.operations[operation_id]

    def start(caller: Caller, request: Request) -> Operation:
        operation = plane.submit(request, caller)
        audit.record(caller, "operation.start", operation.id, **given_fields(request))
        return operation

    async def updates(operation: Operation) -> AsyncIterator[bytes]:
        seen = 0
        while True:
            status, seen = operation.status(clock(), after=seen), operation.last_line
            yield msgspec.json.encode(status) + b"\n"
            if status.exit_status is not None:
                return
            await until(lambda: operation.last_line > seen or operation.ended.is_set())  # noqa: B023

    async def run_attached(caller: Caller, request: Request) -> AsyncIterator[bytes]:
        operation = start(caller, request)
        try:
            async for update in updates(operation):
                yield update
        finally:
            queue.cancel(operation)

    @routes.post("", **answers(OperationStatus, 202))
    async def start_operation(
        caller: Caller, request: Request, follow: bool = False, attached: bool = False
    ) -> Response:
        """Starts an operation, which outlives this request. With `follow`, the answer is a JSON line for each update.

        `attached` follows it too, and cancels it if the caller hangs up.
        """
        if not (follow or attached):
            return json_response(start(caller, request).status(clock()), 202)
        queue.require_open()
        lines = run_attached(caller, request) if attached else updates(start(caller, request))
        return StreamingResponse(lines, 202, media_type="application/x-ndjson")

    @routes.get("", **answers(OperationList))
    async def list_operations() -> Response:
        return json_response({"operations": [it.status(clock(), it.last_line) for it in queue.operations.values()]})

    @routes.get("/{operation_id}", **answers(OperationStatus))
    async def show_operation(operation_id: str, after: int = 0) -> Response:
        return json_response(find(operation_id).status(clock(), after))

    @routes.delete("/{operation_id}", **answers(OperationStatus, 202))
    async def cancel_operation(caller: Caller, operation_id: str) -> Response:
        """Cancels an operation, which is then rolled back."""
        queue.cancel(operation := find(operation_id))
        if operation.is_cancelled and not operation.ended.is_set():
            audit.record(caller, "operation.cancel", operation.id)
        return json_response(operation.status(clock()), 202)

    return routes
