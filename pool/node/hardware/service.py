"""HTTP to a service that manages hardware: the host's BMC, or the fabric's director. No error quotes a password."""

import asyncio
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import aiohttp

from pool.config.schema import ServiceTable


@dataclass(frozen=True)
class Service:
    name: str  # How a sentence that begins with it names the service.
    address: str
    address_key: str  # The place of the address in models.toml, such as "bmc.url".
    error: type[Exception]

    async def session(self, settings: ServiceTable, headers: dict[str, str], timeout_s: float) -> aiohttp.ClientSession:
        try:
            tls = await asyncio.to_thread(_tls, settings.ca_file) if settings.verify_tls else None
        except OSError:
            fix = f"Name a PEM file in {self._table}.ca_file."
            raise self.error(f"No certificate can be read from {settings.ca_file}. {fix}") from None
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or False),
            headers=headers | {"Accept": "application/json", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            auto_decompress=False,
            trust_env=False,  # ignore proxy settings, so that no proxy sees the password
        )

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns a failure of the connection into the service's own error, with its cause and its fix."""
        where, key = f"{self.name} at {self.address}", self.address_key
        try:
            yield
        except TimeoutError:
            raise self.error(f"{where} did not answer in time. Check the network to it, or restart it.") from None
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "it is not valid").rstrip(".")
            fix = f"Name its certificate or its CA in {self._table}.ca_file, and use a name that it holds in {key}."
            raise self.error(f"{where} has a certificate that is not trusted: {reason}. {fix}") from None
        except aiohttp.ClientSSLError:
            raise self.error(f"{where} failed the TLS handshake. Check {key}, and that it offers TLS 1.2.") from None
        except aiohttp.ClientConnectorError:
            raise self.error(f"{where} cannot be reached. Check {key} and the network to it.") from None
        except (aiohttp.ClientError, OSError):  # their messages may quote the request, including the password
            raise self.error(f"{where} broke off, or does not speak HTTP. Check {key}, or restart it.") from None

    @property
    def _table(self) -> str:
        return self.address_key.partition(".")[0]


async def read_body(response: aiohttp.ClientResponse, max_bytes: int) -> bytes | None:
    """Returns None for a body that is longer than `max_bytes`."""
    try:
        await response.content.readexactly(max_bytes + 1)
    except asyncio.IncompleteReadError as short:
        return short.partial
    return None


def _tls(ca_file: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca_file and os.path.expanduser(ca_file))
    # Use Python 3.13's default flags, but without strict checks of extensions, which such certificates often lack.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
