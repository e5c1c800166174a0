"""The router's own requests.

They calibrate a new replica, show when a slow one that gets no traffic is fast again, and give a replica that has only
unstreamed requests a witness.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from router.admission.estimate.cost import Costs
from router.admission.feasibility import Guard
from router.admission.replica.batch import WITNESSES
from router.admission.replica.state import Replica
from router.admission.ticket import Ticket


class Probe(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    copies: int = 1  # sent together


WARM_UP = Probe(16, 2)  # not timed: an engine's first request is slow for reasons of its own
CALIBRATION = (WARM_UP, Probe(256, 16), Probe(1024, 4), Probe(4096, 2), Probe(32, 12, copies=8))
ALWAYS_SENT_TOKENS = 256  # a longer one is left out if it would take more than half the TTFT target
RECHECK = Probe(64, 16)
RECHECK_S = 3.0
LIMIT_CHECK = Probe(2048, 2)  # prompts that are refused as too long teach nothing, so the limit might never recover
LIMIT_CHECK_S = 10.0
WITNESS = Probe(4, 2048)
WITNESS_FOR = 4  # requests. Fewer are reckoned well enough
WITNESS_RETRY_S = 1.0


class Prober:
    def __init__(self, costs: Costs, guard: Guard) -> None:
        self.calibrations: dict[Replica, list[Probe]] = {}  # what is left of each
        self.doubts_limit = False
        self._checked_at = -math.inf
        self._costs = costs
        self._guard = guard
        self._witnesses: dict[Replica, Ticket] = {}

    def due(self, replicas: Iterable[Replica], now: float) -> Iterator[tuple[Replica, Probe]]:
        for replica in replicas:
            if replica in self.calibrations:
                if not replica.in_flight and (probe := self._calibrate(replica)):
                    yield replica, probe
            elif not self._guard.sla.enforce:
                continue
            elif not replica.in_flight:
                if not self._guard.is_healthy(replica) and now > replica.progress.ended_at + RECHECK_S:
                    yield replica, RECHECK
                elif self.doubts_limit and replica is self._guard.fastest and now > self._checked_at + LIMIT_CHECK_S:
                    self.doubts_limit, self._checked_at = False, now
                    yield replica, LIMIT_CHECK
            elif self._needs_witness(replica, now):
                yield replica, WITNESS

    def adopt(self, ticket: Ticket, replica: Replica, probe: Probe) -> None:
        ticket.probe, ticket.flex, ticket.own_delay = probe, True, probe is WARM_UP
        if probe is WITNESS:
            ticket.length = 1  # it is dismissed long before its context matters
            self._witnesses[replica] = ticket

    def dismiss_witness(self, replica: Replica) -> None:
        """Once it is all that the replica runs, or a real stream shows the same."""
        ticket = self._witnesses.get(replica)
        if (
            ticket
            and (dismiss := ticket.on_decision)
            and (replica.in_flight == 1 or replica.batch.witnesses > WITNESSES)
        ):
            ticket.on_decision = None
            dismiss()

    def forget(self, replica: Replica) -> None:
        self.calibrations.pop(replica, None)
        self._witnesses.pop(replica, None)

    def _needs_witness(self, replica: Replica, now: float) -> bool:
        last = self._witnesses.get(replica)
        has_slot = WITNESS_FOR <= replica.streams < replica.slots.count
        is_due = not last or now >= last.sent_at + WITNESS_RETRY_S
        return replica.is_vllm and has_slot and is_due and replica.progress.is_blind

    def _calibrate(self, replica: Replica) -> Probe | None:
        left = self.calibrations[replica]
        while left:
            probe = left.pop(0)
            took_s = self._costs.prompt_s(probe.prompt_tokens)
            if probe.prompt_tokens <= ALWAYS_SENT_TOKENS or took_s <= self._guard.sla.ttft_s / 2:
                return probe
        del self.calibrations[replica]
        return None
