"""Checks a request's API key. `Authenticator.identify` is the one place where a key is accepted or refused."""

import hashlib
from collections.abc import Iterable

from router import errors
from router.protocol import Access, KeySpec
from router.tenants.tenant import Tenant


def digest_of(key: bytes) -> str:
    """Returns the hash under which a key is stored. A key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key).hexdigest()


class Authenticator:
    """Holds a tenant for each live key."""

    def __init__(self) -> None:
        self.access = Access()
        self.anyone = Tenant(KeySpec("", ""), 0)  # the tenant of requests that need no key
        self._tenants: dict[str, Tenant] = {}  # by the key's digest

    def apply(self, access: Access, now: float) -> None:
        """Takes the keys and spending that the control plane sent. A key that remains keeps its counters."""
        before, self.access = self.access, access
        if access.keys != before.keys:
            known, self._tenants = self._tenants, {}
            for spec in access.keys or ():
                self._tenants[spec.digest] = known.get(spec.digest) or Tenant(spec, now)
                self._tenants[spec.digest].configure(spec, now)
        for tenant in self._tenants.values():
            # The control plane's sum lags behind this router's count, but includes what earlier routers billed.
            # Only a later month resets the count. An earlier month means that the clock was set back.
            own = 0 if access.month_ends_at > before.month_ends_at else tenant.spent_nano
            tenant.spent_nano = max(own, access.spent_nano.get(tenant.spec.name, 0))

    def identify(self, headers: Iterable[tuple[bytes, bytes]], date: float) -> Tenant:
        """Returns the tenant whose key is in the headers. Raises a 401 for a missing, unknown or expired key."""
        if self.access.keys is None:
            return self.anyone
        # Anthropic's clients can send both headers, and one may hold another service's key.
        sent = [_without_bearer(value) for name, value in headers if name in (b"authorization", b"x-api-key")][:2]
        for key in sent:
            if tenant := self._tenants.get(digest_of(key)):
                if tenant.spec.expires_at is not None and date >= tenant.spec.expires_at:
                    raise errors.unauthorized("This API key has expired. Ask the pool's operator for a new one.")
                return tenant
        if any(sent):
            raise errors.unauthorized("This API key is unknown, or was revoked. Ask the pool's operator for a new one.")
        raise errors.unauthorized(
            "This pool needs an API key. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )


def _without_bearer(value: bytes) -> bytes:
    return (value[6:] if value[:6].lower() == b"bearer" else value).strip()
