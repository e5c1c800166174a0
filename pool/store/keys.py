"""The file of API keys. Requests are checked against these keys in router/tenants/auth.py.

Only a key's hash is stored. A revoked key stays in the file, so that revoking the last key does not open the pool.
Format 2 adds credit and rotated secrets. A file with neither is saved as format 1, which an older pool still obeys.
"""

import secrets
from pathlib import Path

import msgspec
from msgspec.structs import replace

from pool.errors import PoolError, UsageError, did_you_mean
from pool.store import versioned
from router.protocol import KeySpec, Secret
from router.tenants.auth import digest_of

VERSION = 2
MAX_KEYS = 10_000
MAX_NAME_LENGTH = 100
MAX_SECRETS = 5  # of one key, while rotations overlap
MAX_TOP_UP_IDS = 1000  # that are remembered for one key
OWN_NAME = " selftest"  # The key of `pool selftest`. No customer's key can have a name that starts with a space.
_PREFIX = "sk-pool-"


class UnknownKeyError(UsageError):
    pass


class NameTakenError(UsageError):
    pass


class Key(msgspec.Struct):
    spec: KeySpec
    ends_with: str  # so that an operator can tell which key a customer has
    created_at: float
    revoked_at: float | None = None

    def rotate(self, overlap_s: float, now: float) -> str:
        """Returns a new secret. No earlier secret is accepted for longer than the overlap."""
        ends_at, secret = now + overlap_s, new_secret()
        earlier = (Secret(it.digest, min(it.expires_at or ends_at, ends_at)) for it in self.spec.secrets)
        # With no overlap the hashes go at once, so a clock that is set back cannot revive a leaked secret.
        overlapping = [it for it in earlier if it.expires_at and it.expires_at > now]
        if len(overlapping) >= MAX_SECRETS:
            raise UsageError(f"A key has at most {MAX_SECRETS} secrets at once. Wait, or rotate it with no overlap.")
        self.spec = replace(self.spec, rotated=(*overlapping, Secret(digest_of(secret.encode()))))
        self.ends_with = secret[-4:]
        return secret


class Account(msgspec.Struct):
    """The credit of a key's name. Like the name's usage, it outlasts a revocation."""

    limit_nano: int | None = None  # on all that the name has ever spent; None unless it is prepaid
    top_up_ids: list[str] = []


class Keys(versioned.Versioned):
    keys: list[Key]
    accounts: dict[str, Account] = msgspec.field(default_factory=dict)

    @property
    def live(self) -> list[Key]:
        return [key for key in self.keys if key.revoked_at is None]

    @property
    def credit_limits(self) -> dict[str, int]:
        return {name: it.limit_nano for name, it in self.accounts.items() if it.limit_nano is not None}

    def find(self, name: str, or_revoked: bool = False) -> Key:
        by_name = {key.spec.name: key for key in (self.keys if or_revoked else self.live)}
        if name not in by_name:
            # A secret that was given in place of a name must not be printed.
            what = "by that name; give its name, not the key" if name.startswith(_PREFIX) else repr(name[:200])
            raise UnknownKeyError(
                f"There is no live key {what}.{did_you_mean(name[:200], by_name)} See `pool keys list`."
            )
        return by_name[name]

    def create(self, name: str, now: float) -> tuple[Key, str]:
        """Adds a key, and returns the key with its secret. The secret is not stored."""
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
            raise UsageError(f"A key's name takes 1 to {MAX_NAME_LENGTH} printable characters, with no outer spaces.")
        if any(key.spec.name == name for key in self.live):
            raise NameTakenError(
                f"There is a key {name!r} already. Choose another name, or use `pool keys set`, `rotate` or `revoke`."
            )
        if len(self.live) >= MAX_KEYS:
            raise PoolError(f"A pool holds at most {MAX_KEYS:,} live keys. Revoke some.")
        secret = new_secret()
        self.keys.append(key := Key(KeySpec(name, digest_of(secret.encode())), secret[-4:], now))
        return key, secret


def new_secret() -> str:
    return _PREFIX + secrets.token_hex(32)


def load(path: Path) -> Keys:
    fix = "Restore it from a backup. Deleting it loses every key, and opens the pool on loopback"
    return versioned.load(path, Keys, VERSION, fix) or Keys(VERSION, [])


def save(path: Path, keys: Keys) -> None:
    is_plain = not (keys.accounts or any(key.spec.rotated for key in keys.keys))
    versioned.save(path, replace(keys, version=1 if is_plain else VERSION))
