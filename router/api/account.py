"""What a key's holder may know of its own account: GET /v1/key, and POST /v1/billing in Hugging Face's format."""

from typing import Annotated

import msgspec
from fastapi import APIRouter, Request, Response

from router import errors
from router.api.common import json_response, key_of, small_json
from router.protocol import KeySpec
from router.questions import CostsOf, SpendingOf, Spent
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
        spent, month_ends_at = await spending_of(state, key := key_of(state, request)), state.auth.access.month_ends_at
        left_nano = None if key.budget_nano is None else key.budget_nano - spent.month_nano
        month = {"budget_left_usd": usd(left_nano), "month_ends_at": utc(month_ends_at) if month_ends_at else None}
        return json_response({"name": key.name or None} | describe_terms(key) | describe_spending(spent) | month)

    @router.post("/v1/billing")
    async def bill(request: Request) -> Response:
        key, form = key_of(state, request), f'Send {{"requestIds": [...]}} with at most {MAX_IDS:,} ids'
        ids = list(dict.fromkeys((await small_json(state, request, _BillingQuery, form, "requestIds")).request_ids))
        costs = await state.control.ask(key.digest, CostsOf(key.name, ids), dict[str, int], "ledger")
        return json_response({"requests": [{"requestId": it, "costNanoUsd": costs[it]} for it in ids if it in costs]})

    return router


async def spending_of(state: WorkerState, key: KeySpec) -> Spent:
    spent: Spent = await state.control.ask(key.digest, SpendingOf(key.name), Spent, "ledger")
    return spent


async def require_money(state: WorkerState, key: KeySpec) -> None:
    spent = await spending_of(state, key)
    if spent.credit_left_nano is not None and spent.credit_left_nano <= 0:
        raise errors.out_of_credit()
    if key.budget_nano is not None and spent.month_nano >= key.budget_nano:
        raise errors.over_budget(key.budget_nano, state.auth.access.month_ends_at, state.date())
