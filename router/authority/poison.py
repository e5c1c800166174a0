"""Refuses a request that has crashed engines, so that a client's retries cannot crash the remaining ones."""

from collections import deque
from typing import NamedTuple

from router import errors
from router.authority.models import Engine
from router.messages import Fingerprint

REFUSED_FOR_S = 300.0
MAX_REMEMBERED = 256


class _Incident(NamedTuple):
    at: float
    fingerprint: Fingerprint
    engines: list[Engine]
    since: float  # when the request arrived


class PoisonList:
    def __init__(self) -> None:
        self.sizes: frozenset[int] = frozenset()  # workers hash only the requests of these sizes
        self._incidents: deque[_Incident] = deque(maxlen=MAX_REMEMBERED)

    def note(self, fingerprint: Fingerprint, engines: list[Engine], since: float, now: float) -> None:
        self._incidents.append(_Incident(now, fingerprint, engines, since))
        self.sizes = frozenset(it.fingerprint[0] for it in self._incidents)

    def check(self, fingerprint: Fingerprint, now: float) -> None:
        """Raises a 400 for a remembered request if its engines really went down, and did not only answer 500."""
        while self._incidents and now >= self._incidents[0].at + REFUSED_FOR_S:
            self._incidents.popleft()
        self.sizes = frozenset(it.fingerprint[0] for it in self._incidents)
        for it in reversed(self._incidents):
            if it.fingerprint == fingerprint and all(engine.down_at >= it.since for engine in it.engines):
                raise errors.crashes_engines(it.at + REFUSED_FOR_S - now)
