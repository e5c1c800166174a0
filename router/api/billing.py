"""POST /v1/billing: the cost of past requests, in Hugging Face's format, fetched from the control plane's ledger."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Annotated, Any

import msgspec

from router import errors
from router.protocol import BilledCosts, CostsWanted

MAX_IDS = 10_000
MAX_BODY_BYTES = 2 << 20
ANSWER_TIMEOUT_S = 20.0


class _BillingQuery(msgspec.Struct, rename="camel"):
    request_ids: Annotated[list[str], msgspec.Meta(max_length=MAX_IDS)]


class Billing:
    def __init__(self, ask: Callable[[CostsWanted], None]) -> None:
        self._ask = ask
        self._serials = itertools.count()
        self._pending: dict[int, asyncio.Future[BilledCosts]] = {}

    async def answer(self, key: str, body: bytearray) -> dict[str, Any]:
        ids, serial, future = _ids_in(body), next(self._serials), asyncio.Future[BilledCosts]()
        self._pending[serial] = future
        try:
            self._ask(CostsWanted(serial, key, ids))
            answer = await asyncio.wait_for(future, ANSWER_TIMEOUT_S)
        except TimeoutError:
            answer = BilledCosts(serial, None)
        finally:
            del self._pending[serial]
        if answer.is_busy:
            raise errors.overloaded("earlier billing requests are still being answered")
        if (costs := answer.nano) is None:
            raise errors.api_error(503, "ledger_unavailable", "The ledger cannot be read now.", retry_after_s=30)
        return {
            "requests": [
                {"requestId": request_id, "costNanoUsd": costs[request_id]} for request_id in ids if request_id in costs
            ]
        }

    def on_costs(self, costs: BilledCosts) -> None:
        if (future := self._pending.get(costs.serial)) and not future.done():
            future.set_result(costs)


def _ids_in(body: bytearray) -> list[str]:
    form = f'Send {{"requestIds": [...]}} with at most {MAX_IDS:,} ids'
    if len(body) > MAX_BODY_BYTES:
        raise errors.invalid(f"{form}, in at most {MAX_BODY_BYTES >> 20} MiB.", "requestIds")
    try:
        return list(dict.fromkeys(msgspec.json.decode(body, type=_BillingQuery).request_ids))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise errors.invalid(f"{form}: {error}.", "requestIds") from None
