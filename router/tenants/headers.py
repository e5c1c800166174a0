"""The x-ratelimit headers of a response."""

from router.protocol import KeySpec

Levels = tuple[float | None, float | None]  # the requests and the tokens that are left in a key's buckets

_HEADERS = b"x-ratelimit-limit-UNIT: %d\r\nx-ratelimit-remaining-UNIT: %d\r\nx-ratelimit-reset-UNIT: %.3fs\r\n"
_OF_REQUESTS, _OF_TOKENS = _HEADERS.replace(b"UNIT", b"requests"), _HEADERS.replace(b"UNIT", b"tokens")


def limit_headers(key: KeySpec, levels: Levels) -> bytes:
    return _lines(_OF_REQUESTS, key.rpm, levels[0]) + _lines(_OF_TOKENS, key.tpm, levels[1])


def _lines(template: bytes, per_minute: int | None, level: float | None) -> bytes:
    if not per_minute or level is None:
        return b""
    level = min(level, per_minute)
    return template % (per_minute, max(level, 0), 60 * (1 - level / per_minute))
