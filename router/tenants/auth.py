"""Checks a request's API key. `Authenticator.identify` is the one place where a key is accepted or refused."""

import hashlib
from collections.abc import Iterable

from router import errors
from router.protocol import ANYONE, Access, KeySpec, Secret


def digest_of(key: bytes) -> str:
    """Returns the hash under which a key is stored. A key is 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(key).hexdigest()


class Authenticator:
    def __init__(self) -> None:
        self.access = Access()
        self.by_digest: dict[str, KeySpec] = {}  # every key that may call
        self._keys: dict[str, tuple[KeySpec, Secret]] = {}  # by the secret's digest

    def apply(self, access: Access) -> None:
        self.access = access
        self.by_digest = {key.digest: key for key in (access.known_keys if access.keys is not None else [ANYONE])}
        self._keys = {secret.digest: (key, secret) for key in access.known_keys for secret in key.secrets}

    def identify(self, headers: Iterable[tuple[bytes, bytes]], date: float) -> KeySpec:
        """Returns the key that is in the headers. Raises a 401 for a missing, unknown or expired key."""
        # Anthropic's clients can send both headers, and one may hold another service's key.
        sent = [_without_bearer(value) for name, value in headers if name in (b"authorization", b"x-api-key")][:2]
        for text in sent:
            if found := self._keys.get(digest_of(text)):
                key, secret = found
                if secret.expires_at is not None and date >= secret.expires_at:
                    raise errors.unauthorized("This API key was rotated. Use the one that replaced it.")
                if key.has_expired(date):
                    raise errors.unauthorized("This API key has expired. Ask the pool's operator for a new one.")
                return key
        if self.access.keys is None:
            return ANYONE
        if any(sent):
            raise errors.unknown_key()
        raise errors.unauthorized(
            "This pool needs an API key. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        )


def _without_bearer(value: bytes) -> bytes:
    return (value[6:] if value[:6].lower() == b"bearer" else value).strip()
