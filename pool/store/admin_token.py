"""admin-token.json: the token that opens the admin API on the ops port."""

import secrets

from pool.store import audit, versioned
from pool.store.audit import Actor
from pool.store.folder import StateFolder, exclusively
from router.tenants.auth import digest_of

VERSION = 1


class TokenFile(versioned.Versioned):
    token: str


def load(folder: StateFolder) -> str | None:
    found = versioned.load(folder.admin_token, TokenFile, VERSION, "Replace it with `pool admin-token --rotate`")
    return found.token if found else None


def obtain(folder: StateFolder, actor: Actor, rotate: bool) -> tuple[str, bool]:
    """Returns the token, and whether it is new."""
    with exclusively(folder.keys_lock):
        if not rotate and (token := load(folder)):
            return token, False
        token = f"pool-admin-{secrets.token_hex(32)}"
        audit.record(folder.audit, actor, "token.rotate" if rotate else "token.create", label_of(token))
        versioned.save(folder.admin_token, TokenFile(VERSION, token))
        return token, True


def label_of(token: str) -> str:
    """Returns a name for the token that gives none of it away."""
    return f"token {digest_of(token.encode())[:8]}"
