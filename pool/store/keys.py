"""The file of API keys. Requests are checked against these keys in router/tenants/auth.py.

Only a key's hash is stored. A revoked key stays in the file, so that revoking the last key does not open the pool.
"""

import fcntl
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from pool.errors import PoolError, UsageError, did_you_mean
from pool.store import versioned
from router.protocol import KeySpec
from router.tenants.auth import digest_of

VERSION = 1
MAX_KEYS = 10_000
MAX_NAME_LENGTH = 100
OWN_NAME = " selftest"  # The key of `pool selftest`. No customer's key can have a name that starts with a space.
_PREFIX = "sk-pool-"


class Key(msgspec.Struct):
    spec: KeySpec
    ends_with: str  # so that an operator can tell which key a customer has
    created_at: float
    revoked_at: float | None = None


class Keys(versioned.Versioned):
    keys: list[Key]

    @property
    def live(self) -> list[Key]:
        return [key for key in self.keys if key.revoked_at is None]

    def find(self, name: str) -> Key:
        by_name = {key.spec.name: key for key in self.live}
        if name not in by_name:
            # A secret that was given in place of a name must not be printed.
            what = "by that name; give its name, not the key" if name.startswith(_PREFIX) else repr(name[:200])
            raise UsageError(f"There is no live key {what}.{did_you_mean(name[:200], by_name)} See `pool keys list`.")
        return by_name[name]

    def create(self, name: str, now: float) -> tuple[Key, str]:
        """Add a key, and return the key with its secret. The secret is not stored."""
        if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
            raise UsageError(f"A key's name takes 1 to {MAX_NAME_LENGTH} printable characters, with no outer spaces.")
        if any(key.spec.name == name for key in self.live):
            raise UsageError(
                f"There is a key {name!r} already. Choose another name, or use `pool keys set` or `revoke`."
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


@contextmanager
def editing(path: Path) -> Iterator[Keys]:
    """Lock the key file, yield its keys, and save them unless the block raises."""
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        lock = path.with_suffix(".lock").open("a")
    except OSError as error:
        raise PoolError(f"Cannot write in {path.parent}: {error.strerror}. Run this as the pool's user.") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield (keys := load(path))
        versioned.save(path, keys)
