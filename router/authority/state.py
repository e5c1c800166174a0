"""The state that all of the authority's requests share."""

import time
from collections.abc import Callable

from router.authority.models import Models
from router.authority.poison import PoisonList
from router.tenants.quota import Quotas


class AuthorityState:
    def __init__(self, now: float) -> None:
        self.now = now  # read once for each batch of messages
        # Wall-clock time, for budgets and the ledger; durations use `now`.
        self.date: Callable[[], float] = time.time
        self.models = Models()
        self.quotas = Quotas()
        self.poison = PoisonList()
