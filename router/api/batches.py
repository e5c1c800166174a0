"""OpenAI's Batch API. These routes only read and write the store, and the batch runner does the work."""

import msgspec
from fastapi import APIRouter, Depends, Request, Response

from router import errors
from router.api.common import Page, json_response, key_of, small_json
from router.api.files import EXPIRY_FORM, THREADS, Expiry, storage_errors
from router.batches.disk import Disk
from router.batches.objects import ENDPOINTS, WINDOW_S, Batch, Status
from router.funds import Funds
from router.http.response import new_id
from router.state import WorkerState

MAX_PAIRS, MAX_NAME_LENGTH, MAX_VALUE_LENGTH = 16, 64, 512  # of a batch's metadata

_FORM = (
    f"Send input_file_id, endpoint and completion_window, and perhaps metadata, or output_expires_after {EXPIRY_FORM}"
)


class _NewBatch(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: dict[str, str] | None = None
    output_expires_after: Expiry | None = None

    def check(self) -> None:
        if self.endpoint not in ENDPOINTS:
            message = f"Invalid endpoint {errors.quoted(self.endpoint)}. Use one of {', '.join(ENDPOINTS)}."
            raise errors.invalid(message, "endpoint")
        if self.completion_window != "24h":
            raise errors.invalid("Invalid completion_window. The only one is 24h.", "completion_window")
        pairs = (self.metadata or {}).items()
        if len(pairs) > MAX_PAIRS or any(len(a) > MAX_NAME_LENGTH or len(b) > MAX_VALUE_LENGTH for a, b in pairs):
            limits = f"{MAX_PAIRS} pairs, with keys of {MAX_NAME_LENGTH} and values of {MAX_VALUE_LENGTH} characters"
            raise errors.invalid(f"'metadata' takes at most {limits}.", "metadata")


def routes(state: WorkerState) -> APIRouter:
    router = APIRouter(prefix="/v1/batches", dependencies=[Depends(storage_errors, scope="function")])
    disk = Disk(state, THREADS)

    async def find(request: Request, batch_id: str) -> Batch:
        if batch := await disk.call(disk.store.batch, key_of(state, request).digest, batch_id):
            return batch
        message = f"The batch {errors.quoted(batch_id)} was not found for this API key. GET /v1/batches lists them."
        raise errors.api_error(404, "batch_not_found", message, param="batch_id")

    @router.post("")
    async def create(request: Request) -> Response:
        key = key_of(state, request)
        (new := await small_json(state, request, _NewBatch, _FORM)).check()
        (await Funds.of(state, key)).require_some(state)
        date, keep_output_s = int(state.date()), (new.output_expires_after or Expiry()).seconds
        batch = Batch(f"batch_{new_id()}", new.endpoint, new.input_file_id[:200], new.metadata, date, date + WINDOW_S)
        return json_response(await disk.call(disk.store.add_batch, key.digest, batch, keep_output_s, disk.key_bytes))

    @router.get("")
    async def list_batches(request: Request) -> Response:
        owner, page = key_of(state, request).digest, Page.of(request, 20, 100)
        found = await disk.call(disk.store.batches, owner, page.after, page.limit + 1, page.is_newest_first)
        return page.response(msgspec.to_builtins(found))

    @router.get("/{batch_id}")
    async def retrieve(request: Request, batch_id: str) -> Response:
        return json_response(await find(request, batch_id))

    @router.post("/{batch_id}/cancel")
    async def cancel(request: Request, batch_id: str) -> Response:
        batch = await disk.call(disk.store.cancel, (await find(request, batch_id)).id, state.date())
        if batch.status not in (Status.CANCELLING, Status.CANCELLED):
            error = errors.api_error(409, "batch_has_ended", f"Cannot cancel a batch whose status is {batch.status}.")
            error.headers.append((b"x-should-retry", b"false"))  # OpenAI's clients retry a 409
            raise error
        return json_response(batch)

    return router
