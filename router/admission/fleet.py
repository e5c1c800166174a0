"""The replicas of one model: which of them may take requests, and how fast each is compared with its kind."""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from operator import attrgetter

from router.admission import learning, tuning
from router.admission.profile import Profile
from router.admission.replica.breaker import CircuitBreaker
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate
from router.protocol import ReplicaSpec, Sla

_is_closed = attrgetter("is_closed")


class Fleet:
    def __init__(self, learned: Mapping[str, bytes]) -> None:
        self.candidates: dict[str, Candidate] = {}  # by replica id
        self.routable: list[Candidate] = []
        self.calibrating: set[ReplicaState] = set()
        self.profiles = {kind: Profile(saved) for kind, saved in learned.items()}
        # The kind that prefills fastest. A request's tier and size are judged by it.
        self.profile = next(iter(self.profiles.values()), Profile())
        self.changed: dict[Candidate, None] = {}  # their scores are renewed at the next decision
        self._specs: dict[str, ReplicaSpec] = {}
        self._breakers: list[CircuitBreaker] = []  # those of the routable replicas
        self._fit_at = -math.inf

    @property
    def replicas(self) -> list[ReplicaState]:
        return [candidate.replica for candidate in self.candidates.values()]

    def is_enabled(self, replica: ReplicaState) -> bool:
        """Returns whether the control plane lets the replica take requests."""
        return self._specs[replica.name].routable

    def is_routable(self, replica: ReplicaState) -> bool:
        return any(candidate.replica is replica for candidate in self.routable)

    def configure(self, sla: Sla, specs: Sequence[ReplicaSpec], context_length: int | None) -> None:
        """Applies a new SLA and replica list. A model with no replica keeps its profiles, as it may come back."""
        for spec in specs:
            if spec.routable and spec.id in self._specs and not self._specs[spec.id].routable:
                self.candidates[spec.id].breaker.note_recovery()
        self._specs = {spec.id: spec for spec in specs}
        self.profiles = {spec.kind: self.profiles.get(spec.kind) or Profile() for spec in specs} or self.profiles
        for profile in (self.profile, *self.profiles.values()):
            profile.sla, profile.context_length = sla, context_length or math.inf
        self.candidates = {spec.id: self.candidates.get(spec.id) or self._add(spec) for spec in specs}
        for spec in specs:
            self.candidates[spec.id].replica.adapters.loaded = spec.adapters
        self.calibrating &= set(self.replicas)
        self._list_routable()

    def calibrated(self, replica: ReplicaState) -> None:
        self.calibrating.remove(replica)
        self._list_routable()

    def serving(self, adapter: str) -> list[Candidate]:
        return [it for it in self.routable if adapter in it.replica.adapters.loaded] if adapter else self.routable

    def others(self, avoided: Container[str], adapter: str) -> list[Candidate]:
        return [candidate for candidate in self.serving(adapter) if candidate.replica.name not in avoided]

    def usable(self, now: float, avoided: Collection[str] = (), adapter: str = "") -> list[Candidate]:
        """Returns the replicas whose circuits let a request through. If there is none, a failing one is tried."""
        while self.changed:
            self.changed.popitem()[0].note_change(now)
        candidates = (avoided and self.others(avoided, adapter)) or self.serving(adapter)
        if all(map(_is_closed, self._breakers)):
            return candidates
        return [it for it in candidates if it.breaker.allows(now)] or candidates

    def observe(self, now: float) -> None:
        """Updates each replica's progress and refits the costs, at once while little is known yet."""
        eager, replicas = bool(self.calibrating) or not self.profile.costs.trusted, self.replicas
        for replica in replicas:
            replica.tick(now, eager)
        if eager or now >= self._fit_at:
            self._fit_at = now + tuning.FIT_S
            for profile in self.profiles.values():
                self._fit(profile, [replica for replica in replicas if replica.profile is profile], now)
            self._choose_profile()

    def _fit(self, profile: Profile, replicas: list[ReplicaState], now: float) -> None:
        profile.fit()
        for replica in replicas:
            replica.meter.update()
            if replica.solo and replica.in_flight:
                learning.from_running(profile, replica.solo, now)
        routable = [candidate.replica for candidate in self.routable if candidate.replica.profile is profile]
        if slowdowns := sorted(replica.meter.slowdown for replica in routable or replicas):
            profile.best_slowdown = slowdowns[0]
            # The typical replica anchors the costs, so it must be one that is being timed.
            timed = sorted(replica.meter.slowdown for replica in routable if replica.is_timed) or slowdowns
            for replica in replicas:
                replica.meter.compare(typical_slowdown=timed[(len(timed) - 1) // 2])

    def _add(self, spec: ReplicaSpec) -> Candidate:
        replica = ReplicaState(spec, self.profiles[spec.kind])
        if spec.calibrate:
            self.calibrating.add(replica)
        return Candidate(replica, replica.prefixes.blocks, replica.breaker)

    def _list_routable(self) -> None:
        self.routable = [
            candidate
            for candidate in self.candidates.values()
            if self.is_enabled(candidate.replica) and candidate.replica not in self.calibrating
        ]
        self._breakers = [candidate.breaker for candidate in self.routable]
        self._choose_profile()

    def _choose_profile(self) -> None:
        profiles = {candidate.replica.profile: None for candidate in self.routable or self.candidates.values()}
        self.profile = min(profiles, key=lambda profile: profile.costs.prompt_s(2048), default=self.profile)
