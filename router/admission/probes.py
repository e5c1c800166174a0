"""Decides when the router sends a probe, which is a request of its own. A worker sends them.

Probes calibrate a new replica, show when a slow replica with no traffic is fast again, and recheck the limit on prompt
length. They find out whether an engine is stuck or has only lost one request. They also provide a sentinel stream on a
replica that runs only unstreamed requests.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from router.admission import tuning
from router.admission.fleet import Fleet
from router.admission.replica.flight import Flight
from router.admission.replica.state import ReplicaState


class Probe(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    copies: int = 1  # how many are sent together


WARM_UP = Probe(16, 2)  # not timed, because an engine's first request is unusually slow
CALIBRATION = (WARM_UP, Probe(256, 16), Probe(1024, 4), Probe(4096, 2), Probe(32, 12, copies=8))
RECHECK = Probe(64, 16)
# Prompts refused as too long are never timed, so without this probe a limit that is too low would stay.
LIMIT_CHECK = Probe(2048, 2)
OVERTAKER = Probe(4, 1)  # if it is answered before an overdue request, that request is not a backlog
SENTINEL = Probe(4, 2048)

_COMMON = (  # each word is one token in most vocabularies
    "the of and to in that for with was this from have they one had word but not what all were when your can said "
    "there use each which she how their will other about out many then them these some her would make like him into "
    "time has look two more write see number way could people than first water been call who now find long down day"
)
WORDS = _COMMON.split()


class _Running(NamedTuple):
    probe: Probe
    flight: Flight
    dismiss: Callable[[], object]


class ProbeScheduler:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._calibrations = WeakKeyDictionary[ReplicaState, Iterator[Probe]]()  # the probes yet to run
        self._sent_at = WeakKeyDictionary[ReplicaState, float]()
        self._running: dict[ReplicaState, _Running] = {}  # each replica's latest probe, until it ends
        self._is_limit_check_wanted = False
        self._limit_checked_at = -math.inf

    def want_limit_check(self) -> None:
        self._is_limit_check_wanted = True

    def due(self, now: float, is_anyone_waiting: bool) -> Iterator[tuple[ReplicaState, Probe]]:
        for replica in self._fleet.replicas:
            self._dismiss_spare_sentinel(replica)
            if self._fleet.is_enabled(replica) and (probe := self._due_on(replica, is_anyone_waiting, now)):
                self._sent_at[replica] = now
                yield replica, probe

    def adopt(self, flight: Flight, replica: ReplicaState, probe: Probe, dismiss: Callable[[], object]) -> Flight:
        """Returns the probe's flight. A sentinel is stopped long before its context matters."""
        flight = replace(
            flight, is_delayed=flight.is_delayed or probe is WARM_UP, length=1 if probe is SENTINEL else flight.length
        )
        self._running[replica] = _Running(probe, flight, dismiss)
        return flight

    def note_end(self, replica: ReplicaState, flight: Flight, completed: bool) -> None:
        if (running := self._running.get(replica)) and running.flight is flight:
            del self._running[replica]
            if running.probe is RECHECK and not completed:  # only real requests can test this replica
                replica.meter.forget()
            elif running.probe is OVERTAKER and not completed:
                replica.progress.write_off_first()

    def _due_on(self, replica: ReplicaState, is_anyone_waiting: bool, now: float) -> Probe | None:
        if replica in self._fleet.calibrating:
            return None if replica.in_flight else self._calibrate(replica)
        if not replica.profile.sla.enforce or replica.progress.is_disturbed(now):
            return None
        if replica.in_flight:
            may_have_long_line = replica.lines.peak_context > tuning.LONG_LINE_TOKENS
            least = 1 if may_have_long_line else tuning.SENTINEL_MIN_STREAMS
            has_slot = least <= replica.streams + replica.lines.streams < replica.slots.count
            is_due = now >= self._sent_at.get(replica, -math.inf) + tuning.SENTINEL_RETRY_S
            if is_due and is_anyone_waiting and replica not in self._running and replica.progress.is_stuck(now):
                return OVERTAKER
            return SENTINEL if replica.is_vllm and has_slot and is_due and replica.progress.is_unobserved else None
        if not replica.is_healthy:
            return RECHECK if now > replica.progress.ended_at + tuning.RECHECK_S else None
        if self._is_limit_check_wanted and now > self._limit_checked_at + tuning.LIMIT_CHECK_S:
            self._is_limit_check_wanted, self._limit_checked_at = False, now
            return LIMIT_CHECK
        return None

    def _dismiss_spare_sentinel(self, replica: ReplicaState) -> None:
        """Stops the sentinel probe once it is the replica's only request, or real streams can take its place."""
        running = self._running.get(replica)
        is_spare = replica.in_flight == 1 or replica.decoding.sentinels > tuning.SENTINELS
        if running and running.probe is SENTINEL and is_spare:
            del self._running[replica]
            running.dismiss()

    def _calibrate(self, replica: ReplicaState) -> Probe | None:
        """Returns the next calibration probe. A long probe is skipped if it would take over half the TTFT target."""
        profile = replica.profile
        for probe in self._calibrations.setdefault(replica, iter(CALIBRATION)):
            if probe.prompt_tokens <= 256 or profile.costs.prompt_s(probe.prompt_tokens) <= profile.sla.ttft_s / 2:
                return probe
        self._fleet.calibrated(replica)
        return None
