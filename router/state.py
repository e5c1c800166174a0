"""The state that all of a worker's requests share."""

import time
from collections.abc import Callable

from router.catalog import Catalog
from router.control_link import ControlLink
from router.gate import Gate
from router.lag import LagMeter
from router.link import AuthorityLink
from router.memory import Budget
from router.messages import Pool
from router.protocol import Record, Storage
from router.tenants.auth import Authenticator
from router.upstream.exchange import Exchange


class WorkerState:
    def __init__(
        self,
        link: AuthorityLink,
        control: ControlLink,
        lag: LagMeter,
        clock: Callable[[], float],
        on_record: Callable[[Record], None],
    ) -> None:
        self.link = link
        self.control = control
        self.lag = lag
        self.clock = clock
        # Wall-clock time, for key expiry and the ledger; durations use `clock`.
        self.date: Callable[[], float] = time.time
        self.on_record = on_record
        self.catalog = Catalog(clock)
        self.gate = Gate(clock, lambda: self.catalog.pump.delay_s, lambda: link.is_up)
        self.pool = Pool()
        self.auth = Authenticator()
        self.body_budget = Budget()
        self.answer_budget = Budget()
        self.transcript_budget = Budget()
        self.exchanges: set[Exchange] = set()
        self.sampled_share: float | None = None
        self.storage: Storage | None = None
        self.closing = False
