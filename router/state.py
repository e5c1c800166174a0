"""The state that all requests share."""

import time
from collections.abc import Callable
from typing import Protocol

from router.memory import Budget
from router.models import Catalog
from router.poison import PoisonList
from router.protocol import Record
from router.tenants.auth import Authenticator
from router.upstream.exchange import Exchange


class Watched(Protocol):
    def watch(self, now: float) -> None: ...


class RouterState:
    def __init__(self, catalog: Catalog, clock: Callable[[], float], on_record: Callable[[Record], None]) -> None:
        self.catalog = catalog
        self.clock = clock
        # Wall-clock time, for key expiry and the ledger; durations use `clock`.
        self.date: Callable[[], float] = time.time
        self.on_record = on_record
        self.auth = Authenticator()
        self.body_budget = Budget()
        self.answer_budget = Budget()
        self.transcript_budget = Budget()
        self.poison = PoisonList()
        self.deliveries: set[Watched] = set()
        self.exchanges: set[Exchange] = set()
        self.sampled_share: float | None = None
        self.closing = False
