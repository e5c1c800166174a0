"""CORS headers for the allowed origins. Starlette's middleware cannot add them, as inference responses bypass it."""

import re
from collections.abc import Collection

from starlette.types import Scope

from router.errors import Headers

_EXPOSED = (b"access-control-expose-headers", b"*")
_NAMES = re.compile(rb"[\w ,.-]{0,4096}")


def headers_for(scope: Scope, origins: Collection[str]) -> Headers:
    sent = dict(scope["headers"])
    origin, headers = sent.get(b"origin", b""), [(b"vary", b"origin")]
    if "*" in origins or origin.decode("latin-1") in origins:
        headers += (b"access-control-allow-origin", b"*" if "*" in origins else origin), _EXPOSED
        if scope["method"] == "OPTIONS":
            names = sent.get(b"access-control-request-headers", b"")
            headers += [
                (b"access-control-allow-methods", b"GET, POST, DELETE"),
                (b"access-control-allow-headers", names if _NAMES.fullmatch(names) else b""),
                (b"access-control-max-age", b"600"),
            ]
    return headers
