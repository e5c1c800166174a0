"""Decides when the router sends a probe, which is a request of its own. router/request/probes.py sends them.

Probes calibrate a new replica, show when a slow replica with no traffic is fast again, recheck the limit on prompt
length, and provide a sentinel stream on a replica that runs only unstreamed requests.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from router.admission.estimate.cost import CostModel
from router.admission.feasibility import Feasibility
from router.admission.replica.batch import SENTINELS
from router.admission.replica.state import ReplicaState
from router.admission.ticket import Ticket


class Probe(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    copies: int = 1  # how many are sent together


WARM_UP = Probe(16, 2)  # not timed, because an engine's first request is unusually slow
CALIBRATION = (WARM_UP, Probe(256, 16), Probe(1024, 4), Probe(4096, 2), Probe(32, 12, copies=8))
ALWAYS_SENT_TOKENS = 256  # a longer probe is skipped if it would take over half the TTFT target
RECHECK = Probe(64, 16)
RECHECK_S = 3.0
# Prompts refused as too long are never timed, so without this probe a limit that is too low would stay.
LIMIT_CHECK = Probe(2048, 2)
LIMIT_CHECK_S = 10.0
SENTINEL = Probe(4, 2048)
SENTINEL_MIN_STREAMS = 4  # with fewer streams, estimating the progress is accurate enough
SENTINEL_RETRY_S = 1.0


class ProbeScheduler:
    def __init__(self, costs: CostModel, feasibility: Feasibility) -> None:
        self.calibrations: dict[ReplicaState, list[Probe]] = {}  # the probes that each new replica has yet to run
        self.limit_check_wanted = False
        self._checked_at = -math.inf
        self._costs = costs
        self._feasibility = feasibility
        self._sentinels: dict[ReplicaState, Ticket] = {}

    def due(self, replicas: Iterable[ReplicaState], now: float) -> Iterator[tuple[ReplicaState, Probe]]:
        for replica in replicas:
            if replica in self.calibrations:
                if not replica.in_flight and (probe := self._calibrate(replica)):
                    yield replica, probe
            elif not self._feasibility.sla.enforce:
                continue
            elif not replica.in_flight:
                if not self._feasibility.is_healthy(replica) and now > replica.progress.ended_at + RECHECK_S:
                    yield replica, RECHECK
                elif (
                    self.limit_check_wanted
                    and replica is self._feasibility.fastest
                    and now > self._checked_at + LIMIT_CHECK_S
                ):
                    self.limit_check_wanted, self._checked_at = False, now
                    yield replica, LIMIT_CHECK
            elif self._needs_sentinel(replica, now):
                yield replica, SENTINEL

    def adopt(self, ticket: Ticket, replica: ReplicaState, probe: Probe) -> None:
        ticket.probe, ticket.flex, ticket.exclude_from_timing = probe, True, probe is WARM_UP
        if probe is SENTINEL:
            ticket.length = 1  # a sentinel is stopped long before its context matters
            self._sentinels[replica] = ticket

    def stop_spare_sentinel(self, replica: ReplicaState) -> None:
        """Stops the sentinel probe once it is the replica's only request, or real streams can take its place."""
        ticket = self._sentinels.get(replica)
        if (
            ticket
            and (dismiss := ticket.on_decision)
            and (replica.in_flight == 1 or replica.batch.sentinels > SENTINELS)
        ):
            ticket.on_decision = None
            dismiss()

    def forget(self, replica: ReplicaState) -> None:
        self.calibrations.pop(replica, None)
        self._sentinels.pop(replica, None)

    def _needs_sentinel(self, replica: ReplicaState, now: float) -> bool:
        last = self._sentinels.get(replica)
        has_slot = SENTINEL_MIN_STREAMS <= replica.streams < replica.slots.count
        is_due = not last or now >= last.sent_at + SENTINEL_RETRY_S
        return replica.is_vllm and has_slot and is_due and replica.progress.is_unobserved

    def _calibrate(self, replica: ReplicaState) -> Probe | None:
        left = self.calibrations[replica]
        while left:
            probe = left.pop(0)
            took_s = self._costs.prompt_s(probe.prompt_tokens)
            if probe.prompt_tokens <= ALWAYS_SENT_TOKENS or took_s <= self._feasibility.sla.ttft_s / 2:
                return probe
        del self.calibrations[replica]
        return None
