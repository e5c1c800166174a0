"""The admin API's routes for keys. A change answers 200 once it is in force, and 202 if it is only stored so far."""

import asyncio
from collections.abc import Callable

from fastapi import APIRouter, Response
from pydantic import field_validator

from pool.admin import shapes
from pool.admin.gate import Caller
from pool.admin.shapes import answers, json_response
from pool.control.main import RunningPool
from pool.errors import PoolError
from pool.store.audit import Actor
from pool.store.key_editor import Json, KeyEditor
from pool.store.key_terms import Rotation, Terms, TopUp


class NewKey(Terms):
    name: str

    @field_validator("name")
    @classmethod
    def _fits_a_url(cls, name: str) -> str:
        if {".", ".."} & set(name.split("/")):
            raise ValueError("HTTP clients drop . and .. from a URL, so they could not reach this key. Choose another")
        return name


def key_routes(pool: RunningPool) -> APIRouter:
    routes = APIRouter(prefix="/keys", tags=["keys"])

    async def use(actor: Actor, step: Callable[[KeyEditor], object]) -> object:
        await pool.refresh()
        if pool.key_watcher.has_lost_its_file:  # A new file would replace the keys that the pool still has.
            raise PoolError(pool.key_watcher.problem)
        sums = pool.ledger_writer.spending.sums()
        return await asyncio.to_thread(step, KeyEditor(pool.folder, actor, lambda: sums))

    async def change(actor: Actor, step: Callable[[KeyEditor], Json]) -> Response:
        return json_response(await use(actor, step), 200 if await pool.refresh() else 202)

    @routes.get("", **answers(shapes.KeyList))
    async def list_keys(caller: Caller) -> Response:
        """Lists every key, revoked ones too, with its spending in this month and its credit."""
        return json_response({"keys": await use(caller, KeyEditor.all)})

    @routes.post("", **answers(shapes.KeyWithSecret))
    async def create_key(caller: Caller, new: NewKey) -> Response:
        """Makes a key. Its secret is in `key`, and cannot be shown again."""
        return await change(caller, lambda editor: editor.create(new.name, new))

    @routes.post("/{name:path}/rotate", **answers(shapes.KeyWithSecret))
    async def rotate_key(caller: Caller, name: str, rotation: Rotation | None = None) -> Response:
        """Gives a key a new secret. Its terms, credit, files, batches and stored responses stay."""
        return await change(caller, lambda editor: editor.rotate(name, rotation or Rotation()))

    @routes.post("/{name:path}/credit", **answers(shapes.CreditedKey))
    async def add_credit(caller: Caller, name: str, top_up: TopUp) -> Response:
        """Adds prepaid credit. From its first credit on, a key is refused whenever that is spent."""
        return await change(caller, lambda editor: editor.add_credit(name, top_up))

    @routes.get("/{name:path}", **answers(shapes.Key))
    async def show_key(caller: Caller, name: str) -> Response:
        return json_response(await use(caller, lambda editor: editor.show(name)))

    @routes.patch("/{name:path}", **answers(shapes.Key))
    async def change_key(caller: Caller, name: str, terms: Terms) -> Response:
        return await change(caller, lambda editor: editor.change(name, terms))

    @routes.delete("/{name:path}", **answers(shapes.Key))
    async def revoke_key(caller: Caller, name: str) -> Response:
        """Refuses a key from now on, and cancels its batches. Its usage stays in the ledger."""
        return await change(caller, lambda editor: editor.revoke(name))

    return routes
