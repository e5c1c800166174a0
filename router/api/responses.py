"""The routes that read and delete stored responses."""

from typing import Any

import msgspec
from fastapi import APIRouter, HTTPException, Request, Response
from msgspec import Raw

from router import errors
from router.api.common import Page, json_response, key_of
from router.body.fields import Fields
from router.questions import AboutResponses, DeleteResponse, FindResponse, Item, Keep, ListInput
from router.request.stored import STORE, not_stored
from router.state import WorkerState


def routes(state: WorkerState) -> APIRouter:
    router = APIRouter(prefix="/v1/responses/{response_id}")

    async def ask(question: AboutResponses, response_id: str, answer_type: Any) -> Any:
        if (answer := await state.control.ask(question.owner, question, answer_type, STORE)) in (None, False):
            raise errors.api_error(404, "response_not_found", not_stored("Response", response_id), param="response_id")
        return answer

    @router.post("")
    async def other_route() -> Response:
        """OpenAI has routes such as /v1/responses/compact, and a 405 would take their names for ids."""
        raise HTTPException(404)

    @router.get("")
    async def retrieve(request: Request, response_id: str) -> Response:
        found = await ask(FindResponse(key_of(state, request).digest, response_id, False), response_id, Keep | None)
        if request.query_params.get("stream") == "true":
            raise errors.invalid("A stored response cannot be streamed again. Leave out 'stream'.", "stream")
        fields, settings = (msgspec.json.decode(it, type=Fields) for it in (found.fields, found.settings.json))
        return json_response({**fields, **settings, "output": [Raw(item.json) for item in found.output]})

    @router.delete("")
    async def delete(request: Request, response_id: str) -> Response:
        await ask(DeleteResponse(key_of(state, request).digest, response_id), response_id, bool)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @router.get("/input_items")
    async def input_items(request: Request, response_id: str) -> Response:
        owner, page = key_of(state, request).digest, Page.of(request, 20, 100)
        question = ListInput(owner, response_id, page.after, page.limit + 1, page.is_newest_first)
        return page.response(list(map(_listed, await ask(question, response_id, list[Item] | None))))

    return router


def _listed(item: Item) -> dict[str, Any]:
    """Returns an item in its full form, although a request may give a message as only a role and a text."""
    try:
        fields = {"type": "message", **msgspec.json.decode(item.json, type=dict[str, Any]), "id": item.id}
    except msgspec.DecodeError:  # an engine has accepted something that is no item
        return {"id": item.id}
    if fields["type"] == "message":
        fields.setdefault("status", "completed")
        if isinstance(text := fields.get("content"), str):
            kind = {"type": "output_text", "annotations": []} if fields.get("role") == "assistant" else {}
            fields["content"] = [{"type": "input_text", "text": text} | kind]
    return fields
