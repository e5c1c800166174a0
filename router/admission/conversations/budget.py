"""Decides whether the pool can carry one more conversation to its end, and which replica should be its home.

This is where overload is refused for agents: at a run's first turn, before any work is lost.
"""

import math

from router.admission import tuning
from router.admission.fair_share import FairShares
from router.admission.replica.holds import Outlook
from router.admission.replica.state import ReplicaState
from router.admission.routing import Candidate
from router.admission.ticket import Caller, Demand


class Budget:
    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._fitted = self._unfitted = 0.0  # fading counts of the new conversations that found ample room, and not
        self._at = -math.inf

    def homes(self, outlook: Outlook, replicas: list[ReplicaState], now: float, is_arrival: bool) -> list[ReplicaState]:
        """Returns the replicas that have room for a new conversation. Only its arrival counts towards the shortage."""
        within_share = self._within_share(outlook, replicas, now)
        roomy = [replica for replica in within_share if replica.holds.has_room_for(outlook, 1)]
        if is_arrival:
            self._note_arrival(bool(roomy), now)
        shortage = self._shortage(len(replicas), now)
        return roomy or [replica for replica in within_share if replica.holds.has_room_for(outlook, shortage)]

    def is_overdrawn(self, caller: Caller | None, candidates: list[Candidate], now: float) -> bool:
        """Returns whether the caller's holds have grown far beyond its fair share."""
        if not self._shares.must_yield(caller):
            return False
        held = sum(each.replica.holds.load_of(caller) for each in candidates)
        return held > tuning.OVERDRAFT * self._shares.entitlement(caller, len(candidates), now)

    def _within_share(self, outlook: Outlook, replicas: list[ReplicaState], now: float) -> list[ReplicaState]:
        """Returns the replicas on which the caller may hold more.

        Its share is packed onto as few replicas as possible, because its turns would disturb other callers' streams.
        """
        entitled = self._shares.entitlement(outlook.caller, len(replicas), now)
        if entitled > len(replicas) - tuning.NEGLIGIBLE_SHARE:
            return replicas
        own = {replica: replica.holds.load_of(outlook.caller) for replica in replicas}
        ranked = sorted(replicas, key=lambda replica: (-own[replica], replica.holds.load))
        whole = int(entitled + tuning.NEGLIGIBLE_SHARE)
        if whole or not any(own.values()):
            return ranked[:whole] or replicas
        return ranked[:1] if ranked[0].holds.load_with(outlook) <= entitled else []

    def _note_arrival(self, fits: bool, now: float) -> None:
        fading, self._at = self._fading(now), now
        self._fitted, self._unfitted = fading * self._fitted + fits, fading * self._unfitted + (not fits)

    def _shortage(self, replicas: int, now: float) -> float:
        """Returns how short of room for new conversations the model has been lately, from 0 to 1."""
        fading = self._fading(now)
        return min(fading * self._unfitted / max(fading * self._fitted, replicas, 1) / tuning.LASTING_SHORTAGE, 1)

    def _fading(self, now: float) -> float:
        return math.exp((self._at - now) / tuning.SHORTAGE_MEMORY_S)


def best_home(outlook: Outlook, demand: Demand, replicas: list[ReplicaState]) -> tuple[ReplicaState, float]:
    """Returns the replica that a new conversation would load least, and its prompt's cached tokens there."""
    tokens = outlook.tokens
    cached = {each: each.profile.cached(demand, tokens, each.prefixes.match(demand.blocks)) for each in replicas}

    def cost(replica: ReplicaState) -> float:
        prefill_s = replica.profile.prefill_s(demand, tokens, cached[replica])
        return replica.holds.load_with(outlook) + prefill_s / tuning.EMPTY_HOME_S

    return (home := min(replicas, key=cost)), cached[home]
