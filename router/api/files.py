"""OpenAI's Files API, for the inputs and results of batches."""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from typing import Annotated, Literal

import msgspec
from fastapi import APIRouter, Depends, Request, Response
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse

from router import errors
from router.api.common import Page, json_response, key_of
from router.batches import store, upload
from router.batches.disk import Disk
from router.batches.objects import KEEP_S, File
from router.http.response import new_id
from router.state import WorkerState

MAX_UPLOADS = 16  # of one key at once, on each worker
THREADS = 4
EXPIRY_FORM = f"with the anchor created_at, and 3,600 to {KEEP_S:,} seconds"

log = logging.getLogger(__name__)


class Expiry(msgspec.Struct):
    seconds: Annotated[int, msgspec.Meta(ge=3600, le=KEEP_S)] = KEEP_S
    anchor: Literal["created_at"] = "created_at"


async def storage_errors() -> AsyncIterator[None]:
    try:
        yield
    except store.FAILURES as error:
        log.error("files and batches cannot be used: %s", error)
        raise errors.unreadable_store("file store") from None


def routes(state: WorkerState) -> APIRouter:
    router = APIRouter(prefix="/v1/files", dependencies=[Depends(storage_errors, scope="function")])
    disk, uploads = Disk(state, THREADS), Counter[str]()

    async def find(request: Request, file_id: str) -> File:
        if file := await disk.call(disk.store.file, key_of(state, request).digest, file_id, state.date()):
            return file
        raise _not_found(file_id)

    @router.post("")
    async def create(request: Request) -> Response:
        owner, length = key_of(state, request).digest, int(request.headers.get("content-length", 0))
        if length > upload.MAX_FORM_BYTES:
            raise upload.too_large()
        if uploads[owner] >= MAX_UPLOADS:
            raise errors.over_quota(b"uploads", f"{MAX_UPLOADS} uploads at once", 5)
        uploads[owner] += 1
        path = disk.store.path_of(f"file-{new_id()}")
        try:
            await disk.call(disk.store.require_quota, owner, max(length - upload.FORM_BYTES, 0), disk.key_bytes)
            await (form := upload.Upload(disk, path)).read(request.headers.get("content-type", ""), request.stream())
            await disk.call(disk.store.add_file, owner, file := _file_of(path.name, form, state.date()), disk.key_bytes)
        except Exception as error:
            await disk.call(path.unlink, missing_ok=True)
            raise (
                errors.invalid("The upload was cut short.") if isinstance(error, ClientDisconnect) else error
            ) from None
        finally:
            uploads[owner] -= 1
        return json_response(file)

    @router.get("")
    async def list_files(request: Request, purpose: str | None = None) -> Response:
        owner, page = key_of(state, request).digest, Page.of(request, store.MAX_FILES, store.MAX_FILES)
        span = page.after, page.limit + 1, page.is_newest_first
        return page.response(
            msgspec.to_builtins(await disk.call(disk.store.files, owner, purpose, *span, state.date()))
        )

    @router.get("/{file_id}")
    async def retrieve(request: Request, file_id: str) -> Response:
        return json_response(await find(request, file_id))

    @router.get("/{file_id}/content")
    async def content(request: Request, file_id: str) -> Response:
        path, headers = disk.store.path_of((await find(request, file_id)).id), {"x-content-type-options": "nosniff"}
        try:
            facts = await disk.call(path.stat)
        except FileNotFoundError:
            raise errors.api_error(404, "file_not_found", "This file's content is gone from the pool's disk.") from None
        return FileResponse(path, 200, headers, "application/octet-stream", None, f"{path.name}.jsonl", facts)

    @router.delete("/{file_id}")
    async def delete(request: Request, file_id: str) -> Response:
        if not await disk.call(disk.store.delete_file, key_of(state, request).digest, file_id, state.date()):
            raise _not_found(file_id)
        return json_response({"id": file_id, "object": "file", "deleted": True})

    return router


def _file_of(file_id: str, form: upload.Upload, date: float) -> File:
    fields = {name: value.decode(errors="replace").strip() for name, value in form.fields.items()}
    if fields.get("purpose", "").lower() != "batch":
        raise errors.invalid("'purpose' must be batch, because the pool has no other use for a file.", "purpose")
    given = {name: value for name in ("anchor", "seconds") if (value := fields.get(f"expires_after[{name}]"))}
    try:
        expiry = msgspec.json.decode(fields["expires_after"]) if "expires_after" in fields else given
        seconds = msgspec.convert(expiry, Expiry, strict=False).seconds
    except (msgspec.DecodeError, RecursionError):
        raise errors.invalid(f"Give 'expires_after' {EXPIRY_FORM}.", "expires_after") from None
    return File(file_id, form.filename or "", "batch", form.size, int(date), int(date) + seconds)


def _not_found(file_id: str) -> errors.ApiError:
    message = f"The file {errors.quoted(file_id)} was not found for this API key. GET /v1/files lists its files."
    return errors.api_error(404, "file_not_found", message, param="file_id")
