"""The admin API's routes that read the ledger and the audit log."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Query, Response

from pool.admin import shapes
from pool.admin.explanation import explained
from pool.admin.shapes import answers, json_response
from pool.control.main import RunningPool
from pool.errors import PoolError
from pool.store import audit, ledger
from pool.store.usage_query import DEFAULT_GROUPS, UsageQuery


def ledger_routes(pool: RunningPool) -> APIRouter:
    routes = APIRouter(tags=["ledger"])

    async def read(query: Callable[[ledger.Ledger], object]) -> object:
        def run() -> object:
            with ledger.connected(pool.folder.ledger) as reader:
                return query(reader)

        # An invoice must not come out short without a word.
        if not await pool.refresh():
            raise PoolError("The pool's router did not answer, so the ledger may lack its last requests. Try again.")
        if pool.ledger_writer.is_behind:
            raise PoolError(pool.ledger_writer.problem)
        return await asyncio.to_thread(run)

    @routes.get("/usage", **answers(shapes.Usage))
    async def usage(
        by: str = DEFAULT_GROUPS,
        month: str | None = None,
        since: str | None = None,
        until: str | None = None,
        key: str | None = None,
        model: str | None = None,
    ) -> Response:
        """Gives totals, as `pool usage --json` does. `by` takes any of key, model, day, tier and sla, with commas."""
        query, owners = UsageQuery.of(by, month, since, until, key, model, mark=""), pool.state.config.owners
        return json_response({"rows": await read(lambda it: query.rows(it, lambda name: owners.get(name, name)))})

    @routes.get("/requests/{request_id:path}", **answers(shapes.RequestRow))
    async def show_request(request_id: str) -> Response:
        """Gives one request's row, as `pool why --json` does. The id is the pool's, or the caller's own."""
        return json_response(await read(lambda it: explained(it, request_id)))

    @routes.get("/audit", **answers(shapes.Audit))
    async def list_changes(
        limit: Annotated[int, Query(ge=1, le=audit.MAX_READ)] = 100, subject: str | None = None
    ) -> Response:
        """Lists the last changes, oldest first. `subject` is a key's name or an operation's id."""
        return json_response({"entries": await asyncio.to_thread(audit.read, pool.folder.audit, limit, subject)})

    return routes
