"""The routes that read and delete stored responses."""

from collections.abc import Iterator
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Raw

from router import errors
from router.api.common import Page, json_response, key_of
from router.body.fields import Fields
from router.questions import DeleteResponse, FindResponse, Item, Keep
from router.request.stored import STORE, not_stored
from router.state import WorkerState


def routes(state: WorkerState) -> APIRouter:
    router = APIRouter(prefix="/v1/responses/{response_id}")

    async def find(request: Request, response_id: str, with_input: bool) -> Keep:
        owner = key_of(state, request).digest
        found: Keep | None = await state.control.ask(
            owner, FindResponse(owner, response_id, with_input), Keep | None, STORE
        )
        if found is None:
            raise _not_found(response_id)
        return found

    @router.get("")
    async def retrieve(request: Request, response_id: str) -> Response:
        found = await find(request, response_id, with_input=False)
        if request.query_params.get("stream") == "true":
            raise errors.invalid("A stored response cannot be streamed again. Leave out 'stream'.", "stream")
        fields, settings = (msgspec.json.decode(it, type=Fields) for it in (found.fields, found.settings.json))
        return json_response({**fields, **settings, "output": [Raw(item.json) for item in found.output]})

    @router.delete("")
    async def delete(request: Request, response_id: str) -> Response:
        owner = key_of(state, request).digest
        if not await state.control.ask(owner, DeleteResponse(owner, response_id), bool, STORE):
            raise _not_found(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @router.get("/input_items")
    async def input_items(request: Request, response_id: str) -> Response:
        found, page = await find(request, response_id, with_input=True), Page.of(request, 20, 100)
        items = dict(_with_unique_ids(found.input))
        ids = list(reversed(items) if page.is_newest_first else items)
        if page.after and page.after not in items:
            raise errors.invalid(f"This response has no input item {errors.quoted(page.after)}.", "after")
        start = ids.index(page.after) + 1 if page.after else 0
        return page.response([_listed(each, items[each]) for each in ids[start : start + page.limit + 1]])

    return router


def _with_unique_ids(items: list[Item]) -> Iterator[tuple[str, Item]]:
    """A message that was sent twice has the same id twice, and a cursor must tell the two apart."""
    seen = set()
    for index, item in enumerate(items):
        yield f"{item.id}_{index}" if item.id in seen else item.id, item
        seen.add(item.id)


def _listed(item_id: str, item: Item) -> dict[str, Any]:
    """Returns an item in its full form, although a request may give a message as only a role and a text."""
    try:
        fields = {"type": "message", **msgspec.json.decode(item.json, type=dict[str, Any]), "id": item_id}
    except msgspec.DecodeError:  # an engine has accepted something that is no item
        return {"id": item_id}
    if fields["type"] == "message":
        fields.setdefault("status", "completed")
        if isinstance(text := fields.get("content"), str):
            kind = {"type": "output_text", "annotations": []} if fields.get("role") == "assistant" else {}
            fields["content"] = [{"type": "input_text", "text": text} | kind]
    return fields


def _not_found(response_id: str) -> errors.ApiError:
    return errors.api_error(404, "response_not_found", not_stored("Response", response_id), param="response_id")
