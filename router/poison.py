"""Refuses a request that has crashed engines, so that a client's retries cannot crash the remaining ones."""

import hashlib
from collections import deque
from typing import NamedTuple

from router import errors
from router.dialects.requests import Request
from router.upstream.connection import Engine

REFUSED_FOR_S = 300.0
MAX_REMEMBERED = 256


class _Incident(NamedTuple):
    at: float
    size: int
    digest: bytes
    engines: list[Engine]
    since: float  # when the request arrived


class PoisonList:
    def __init__(self) -> None:
        self._incidents: deque[_Incident] = deque(maxlen=MAX_REMEMBERED)

    def __bool__(self) -> bool:
        return bool(self._incidents)

    def note(self, request: Request, engines: list[Engine], since: float, now: float) -> None:
        self._incidents.append(_Incident(now, request.size, _digest(request), engines, since))

    def check(self, request: Request, now: float) -> None:
        """Raises a 400 for a remembered request if its engines really went down, and did not only answer 500."""
        while self._incidents and now >= self._incidents[0].at + REFUSED_FOR_S:
            self._incidents.popleft()
        size = request.size
        alike = [it for it in self._incidents if it.size == size]
        proven = {it.digest: it.at for it in alike if all(engine.down_at >= it.since for engine in it.engines)}
        if proven and (at := proven.get(_digest(request))) is not None:
            raise errors.crashes_engines(at + REFUSED_FOR_S - now)


def _digest(request: Request) -> bytes:
    digest = hashlib.sha256()
    for value in request.fields.values():
        digest.update(value)
    return digest.digest()
