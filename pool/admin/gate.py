"""Decides who may call the admin API, and names that caller for the audit log."""

import asyncio
import hmac
from contextlib import suppress
from typing import Annotated
from urllib.parse import unquote, urlsplit

from fastapi import Depends, HTTPException, Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pool.admin.shapes import json_response
from pool.errors import PoolError
from pool.store import admin_token
from pool.store.audit import Actor, user_name
from pool.store.folder import StateFolder

MAX_BODY_BYTES = 1 << 20
MAX_ACTOR_LENGTH = 100

_NO_TOKEN = (
    "The admin API needs 'Authorization: Bearer TOKEN'. `pool admin-token` prints the token, on the pool's host."
)


def _actor(request: Request) -> Actor:
    actor: Actor = request.scope["actor"]
    return actor


Caller = Annotated[Actor, Depends(_actor)]


def gated(app: ASGIApp, token_folder: StateFolder | None) -> ASGIApp:
    """Checks each request before any route sees it. With no folder there is no token, as on the pool's own socket."""

    async def gate(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            actor = await _token_holder(request, token_folder) if token_folder else Actor(user_name(), "admin socket")
            unread: list[Message] = [{"type": "http.request", "body": await _body_of(request)}]
        except HTTPException as refusal:
            response = json_response({"detail": refusal.detail}, refusal.status_code)
            response.headers.update(refusal.headers or {})
            return await response(scope, receive, send)

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        name = "".join(filter(str.isprintable, unquote(request.headers.get("x-pool-actor", ""))))[:MAX_ACTOR_LENGTH]
        # Every body is JSON, whatever curl calls it.
        headers = [(b"content-type", b"application/json"), *(it for it in scope["headers"] if it[0] != b"content-type")]
        await app({**scope, "headers": headers, "actor": Actor(name or actor.name, actor.via)}, receive_again, send)

    return gate


async def _token_holder(request: Request, folder: StateFolder) -> Actor:
    """The token is read for each request, so a rotation is in force at once."""
    try:
        token = await asyncio.to_thread(admin_token.load, folder)
    except PoolError:  # `pool admin-token` names the damage.
        token = None
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    if not (token and scheme.lower() == "bearer" and hmac.compare_digest(sent.strip().encode(), token.encode())):
        raise HTTPException(401, _NO_TOKEN, {"www-authenticate": "Bearer"})
    if (origin := request.headers.get("origin")) is not None and _host_of(origin) != request.headers.get("host"):
        raise HTTPException(403, "A page from another origin may not call the admin API. Call it from a server.")
    return Actor("admin", f"{admin_token.label_of(token)} from {request.client.host if request.client else 'unknown'}")


def _host_of(origin: str) -> str:
    with suppress(ValueError):
        return urlsplit(origin).netloc
    return ""


async def _body_of(request: Request) -> bytes:
    body = b""
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY_BYTES:
                raise HTTPException(413, f"The request's body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut short.") from None
    return body
