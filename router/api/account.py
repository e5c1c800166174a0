"""What a key's holder may know of its own account: GET /v1/key, and POST /v1/billing in Hugging Face's format."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from router.api.common import json_response, key_of, small_json
from router.funds import Funds
from router.questions import CostsOf
from router.state import WorkerState
from router.tenants.terms import describe_spending, describe_terms
from router.units import usd, utc

MAX_IDS = 10_000


class _BillingQuery(msgspec.Struct, rename="camel"):
    request_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)]


def routes(state: WorkerState) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/key")
    async def show_key(request: Request) -> Response:
        funds, month_ends_at = await Funds.of(state, key := key_of(state, request)), state.auth.access.month_ends_at
        month = {
            "budget_left_usd": usd(funds.budget_left_nano),
            "month_ends_at": utc(month_ends_at) if month_ends_at else None,
        }
        return json_response({"name": key.name or None} | describe_terms(key) | describe_spending(funds.spent) | month)

    @router.post("/v1/billing")
    async def bill(request: Request) -> Response:
        key, form = key_of(state, request), f'Send {{"requestIds": [...]}} with at most {MAX_IDS:,} ids'
        ids = list(dict.fromkeys((await small_json(state, request, _BillingQuery, form, "requestIds")).request_ids))
        costs = await state.control.ask(key.digest, CostsOf(key.name, ids), dict[str, int], "ledger")
        return json_response({"requests": [{"requestId": it, "costNanoUsd": costs[it]} for it in ids if it in costs]})

    return router
