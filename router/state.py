"""The state that all requests share."""

import time
from collections.abc import Callable

from router.body.reader import BodyBudget
from router.models import Catalog
from router.protocol import Record
from router.tenants.auth import Authenticator
from router.upstream.exchange import Exchange


class RouterState:
    def __init__(self, catalog: Catalog, clock: Callable[[], float], on_record: Callable[[Record], None]) -> None:
        self.catalog = catalog
        self.clock = clock
        # Wall-clock time, for key expiry and the ledger; durations use `clock`.
        self.date: Callable[[], float] = time.time
        self.on_record = on_record
        self.auth = Authenticator()
        self.body_budget = BodyBudget()
        self.exchanges: set[Exchange] = set()
        self.sampled_share: float | None = None
        self.closing = False
