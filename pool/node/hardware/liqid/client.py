"""The transport to a LIQID director. It can post only the calls that attach a GPU, so it cannot erase or restart."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import StrEnum
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from pool.config.schema import FabricTable
from pool.errors import PoolError
from pool.node.hardware.service import Service, read_body

BASE = "/liqid/api/v2/"
REQUEST_TIMEOUT_S = 60.0
POLL_S, PENDING_S = 1.0, 300.0
MAX_RESPONSE_BYTES = 8 << 20

Json = dict[str, Any]

_HARMLESS_LINK = re.compile(r"(?!(?:system|power|group/clear)\b)[\w-]+(?:/[\w-]+)*(?:\?[\w=&-]*)?", re.IGNORECASE)


class Call(StrEnum):
    EDIT_GROUP = "pool/edit"
    ADD_TO_GROUP = "predevice/gpu"
    COMMIT_GROUP = "pool/done"
    CANCEL_GROUP = "pool/cancel"
    EDIT_MACHINE = "fabric/edit"
    ADD_TO_MACHINE = "relate/gpu"
    COMMIT_MACHINE = "fabric/reprogram"
    CANCEL_MACHINE = "fabric/edit/cancel"


class FabricError(PoolError):
    """A call to the director failed, and may or may not have taken effect."""


class RefusedError(FabricError):
    """The director answered that it did not carry out the call."""


class _Response(msgspec.Struct):
    code: int = 0
    data: list[Any] | None = None
    errors: list[Any] | None = None


class _Envelope(msgspec.Struct):
    response: _Response


class Client:
    def __init__(self, session: aiohttp.ClientSession, service: Service) -> None:
        self._session, self._service = session, service

    async def get(self, path: str) -> list[Json]:
        return [each for each in (await self._send("GET", path))[1] if isinstance(each, dict)]

    async def post(self, call: Call, body: Json) -> None:
        status, data = await self._send("POST", call, body)
        if status == 202:
            await self._until_done(call, self._link_in(call, data))

    async def _until_done(self, call: Call, link: str) -> None:
        deadline = time.monotonic() + PENDING_S
        while time.monotonic() < deadline:
            states = set()
            with suppress(FabricError):  # The command goes on, even if one reading of its state fails.
                status, data = await self._send("GET", link, may_be_gone=True)
                if status == 404:  # The director forgets a command that has ended.
                    return
                states = {str(it.get("command_execution_state")).upper() for it in data if isinstance(it, dict)}
            if "SUCCESS" in states:
                return
            if "FAILURE" in states:
                raise FabricError(f"The fabric accepted {call}, and then failed at it. Its own log has the cause.")
            await asyncio.sleep(POLL_S)
        raise FabricError(f"The fabric had not finished {call} after {PENDING_S:g} s. Look at it in LIQID's interface.")

    def _link_in(self, call: Call, data: list[Any]) -> str:
        """Returns the path at which a pending call's state is read. Whatever host the link names is ignored."""
        match data:
            case [{"links": [{"href": str(href)}, *_]}, *_]:
                url = urlsplit(href)
                link = url.path.removeprefix(BASE).lstrip("/") + f"?{url.query}" * bool(url.query)
                if _HARMLESS_LINK.fullmatch(link):
                    return link
        raise FabricError(f"The fabric accepted {call}, but gave no usable link to its state. See LIQID's interface.")

    async def _send(
        self, method: str, path: str, body: Json | None = None, may_be_gone: bool = False
    ) -> tuple[int, list[Any]]:
        url = self._service.address + BASE + path
        with self._service.explained():
            async with self._session.request(method, url, json=body, allow_redirects=False) as reply:
                status, text = reply.status, await read_body(reply, MAX_RESPONSE_BYTES)
        if status in (401, 403):
            raise RefusedError(
                "The fabric refused the login. Set fabric.credentials_env to a variable that holds USER:PASSWORD, "
                "or an API key."
            )
        if status == 404 and may_be_gone:
            return status, []
        try:
            answer = msgspec.json.decode(text or b"", type=_Envelope, strict=False).response
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise FabricError(
                f"The fabric answered {path} with status {status}, and not with LIQID's JSON of up to "
                f"{MAX_RESPONSE_BYTES >> 20} MiB. Check fabric.address, and its port."
            ) from None
        if answer.code > 0 or answer.errors or status >= 300:
            causes = (str(it.get("message") if isinstance(it, dict) else it) for it in answer.errors or ())
            cause = " ".join("; ".join(causes).split()).rstrip(".") or f"code {answer.code}, status {status}"
            raise (FabricError if status >= 500 and not answer.errors else RefusedError)(
                f"The fabric refused {path}: {cause:.300}."
            )
        return status, answer.data or []


@asynccontextmanager
async def connect(settings: FabricTable) -> AsyncIterator[Client]:
    director = Service("The fabric", settings.address, "fabric.address", FabricError)
    async with await director.session(settings, _login(settings), REQUEST_TIMEOUT_S) as session:
        yield Client(session, director)


def _login(settings: FabricTable) -> dict[str, str]:
    if not settings.credentials_env:
        return {}
    # The error does not name the variable, in case the user wrote the key itself in credentials_env.
    credentials = os.environ.get(settings.credentials_env, "").strip("\r\n")
    if not (credentials and credentials.isprintable()):
        raise FabricError(
            "The variable that fabric.credentials_env names is not set. Set it to USER:PASSWORD or to an API key, "
            "in the environment of `pool up` and of `pool gpus`."
        )
    user, colon, password = credentials.partition(":")
    return {"Authorization": aiohttp.encode_basic_auth(user, password)} if colon else {"X-API-Key": credentials.strip()}
