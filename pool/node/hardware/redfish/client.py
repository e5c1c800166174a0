"""A Redfish client. It sends only GETs, one at a time, within size and time limits, and only to the BMC."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec

from pool.config.schema import BmcTable
from pool.node.hardware.redfish.document import MAX_ITEMS, Document
from pool.node.hardware.service import Service, read_body

REQUEST_TIMEOUT_S = 15
POLL_TIMEOUT_S = 90
MAX_RESPONSE_BYTES = 2 << 20
MAX_REQUESTS = 600
MAX_PAGES = 16


class BmcError(Exception):
    """A failure to read the BMC. The message names the cause and the fix."""


class LoginError(BmcError):
    pass


class DocumentError(BmcError):
    """One Redfish document cannot be read, although others may be readable."""


class Client:
    def __init__(self, session: aiohttp.ClientSession, url: str) -> None:
        self._session, self._url = session, url
        self._requests = 0
        self.problem = ""  # why the first unreadable document was skipped

    async def follow(self, reference: Document) -> Document:
        """Fetches a linked document. An unreadable one comes back empty, so that it does not hide the others."""
        try:
            return await self.get(reference.link) if reference.link else Document()
        except DocumentError as error:
            self.problem = self.problem or str(error)
            return Document()

    async def references(self, collection: Document) -> list[Document]:
        """Returns the links to a collection's members without duplicates, which AMI's later pages contain."""
        found: dict[str, Document] = {}
        seen: set[str] = set()
        while collection.link and collection.link not in seen and len(seen) < MAX_PAGES:
            seen.add(collection.link)
            page = await self.follow(collection)
            found |= {each.link: each for each in page["Members"].items if each.link}
            collection = page["Members@odata.nextLink"]
        return list(found.values())[:MAX_ITEMS]

    async def members(self, collection: Document, most: int) -> list[Document]:
        return [member for each in (await self.references(collection))[:most] if (member := await self.follow(each))]

    async def get(self, link: str) -> Document:
        path = link.removeprefix(self._url).partition("#")[0]
        if not (path.startswith("/redfish/") and path.isprintable()):  # the leading slash rules out other hosts
            raise DocumentError("The BMC links outside its own Redfish service. Check that bmc.url is the BMC itself.")
        self._requests += 1
        if self._requests > MAX_REQUESTS:
            raise BmcError(f"Reading the BMC takes over {MAX_REQUESTS} requests. Check that bmc.url is one host's BMC.")
        async with self._session.get(self._url + path, allow_redirects=False) as response:
            if response.status == 404:  # collections may list parts that have been removed
                return Document()
            _require_success(response.status, path)
            if (body := await read_body(response, MAX_RESPONSE_BYTES)) is None:
                raise DocumentError(f"The BMC's {path} is over {MAX_RESPONSE_BYTES >> 20} MiB. Check bmc.url.")
        try:
            return Document(msgspec.json.decode(body))
        except (msgspec.DecodeError, ValueError, RecursionError):
            raise DocumentError(f"The BMC's {path} is not JSON. Check bmc.url, and that Redfish is on.") from None


@asynccontextmanager
async def connect(settings: BmcTable) -> AsyncIterator[Client]:
    bmc = Service("The BMC", settings.url, "bmc.url", BmcError)
    session = await bmc.session(settings, {"Authorization": _authorization(settings)}, REQUEST_TIMEOUT_S)
    with bmc.explained():
        async with session, asyncio.timeout(POLL_TIMEOUT_S):
            yield Client(session, settings.url)


def _authorization(settings: BmcTable) -> str:
    # The error does not name the variable, in case the user wrote the password itself in password_env.
    password = os.environ.get(settings.password_env, "").strip("\r\n")
    if not (password and password.isprintable()):
        raise BmcError("The variable that bmc.password_env names holds no password. Set it, and rerun `pool up`.")
    return aiohttp.encode_basic_auth(settings.user, password)


def _require_success(status: int, path: str) -> None:
    if status == 401:
        raise LoginError("The BMC refused the login. Check bmc.user, the password, and that the account is not locked.")
    if status == 403:
        raise DocumentError(f"The BMC forbids {path}. Give bmc.user the ReadOnly role, with access to Redfish.")
    if 300 <= status < 400:
        raise DocumentError(f"The BMC redirects {path}, which is not followed. Put its final address in bmc.url.")
    if status != 200:
        raise DocumentError(f"The BMC answered {path} with status {status}. If that lasts, restart the BMC.")
