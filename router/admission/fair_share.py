"""Fair sharing between callers: the caller with the least recent replica time, relative to its weight, goes first.

A caller's rank is its recent work divided by its weight. The level is the mean rank, weighted by work. A caller is
under its share if its rank, counting refused work too, is below the level.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from router.admission import tuning
from router.admission.ticket import Caller, Ticket

MAX_EXPONENT = 30.0
ROUNDING = 1e-6  # a lone caller is exactly at its share, and must not seem to be under it


@dataclass(eq=False, slots=True)
class Share:
    weight: float
    work: float = 0.0
    refused_work: float = 0.0

    @property
    def rank(self) -> float:
        return self.work / self.weight


class FairShares:
    """Each caller's recent work. Old work fades: new work is scaled up over time, so no share needs updating."""

    def __init__(self) -> None:
        self._shares: dict[Caller | None, Share] = {}
        self._place_kept_until: dict[Caller | None, float] = {}
        self._epoch = self._reserved_at = -math.inf
        self._work = self._ranked_work = 0.0  # the level is `_ranked_work / _work`
        self._reserve_s = 0.0

    def rank(self, caller: Caller | None) -> float:
        return share.rank if (share := self._shares.get(caller)) else 0

    @property
    def has_several_callers(self) -> bool:
        return len(self._shares) > 1

    def must_yield(self, caller: Caller | None) -> bool:
        return self.has_several_callers and not self.is_under_share(caller)

    def is_under_share(self, caller: Caller | None) -> bool:
        """Returns whether the caller asks for less than the other callers get."""
        share = self._shares.get(caller)
        asked = (share.work + share.refused_work) / share.weight if share else 0
        return asked * self._work < (1 - ROUNDING) * self._ranked_work

    def keeping_place(self, now: float) -> list[Caller | None]:
        """Returns the callers that were just refused, and so count as still waiting."""
        self._place_kept_until = {caller: until for caller, until in self._place_kept_until.items() if now < until}
        return list(self._place_kept_until)

    def entitlement(self, caller: Caller | None, replicas: int, now: float) -> float:
        """Returns how many replicas the caller may hold. Each other caller keeps what it asks for, up to its share."""
        others = [share for other, share in self._shares.items() if other != caller]
        if not others:
            return replicas
        weight = sum(share.weight for share in others) + (caller.weight if caller else 1)
        per_s = tuning.GROWTH_MARGIN * math.exp((self._epoch - now) / tuning.SHARE_MEMORY_S) / tuning.SHARE_MEMORY_S
        return replicas - sum(
            min(per_s * (share.work + share.refused_work), replicas * share.weight / weight) for share in others
        )

    def reserve_s(self, now: float) -> float:
        """Returns the room to keep for callers under their share, based on the longest prompt that they sent lately."""
        return self._reserve_s * math.exp((self._reserved_at - now) / tuning.RESERVE_MEMORY_S)

    def note_prompt(self, caller: Caller | None, prefill_s: float, now: float) -> None:
        if tuning.RESERVE_MARGIN * prefill_s > self.reserve_s(now) and self.is_under_share(caller):
            self._reserve_s, self._reserved_at = tuning.RESERVE_MARGIN * prefill_s, now

    def charge(self, caller: Caller | None, work_s: float, now: float) -> None:
        work, share = self._scaled(work_s, now), self._share(caller)
        before, share.work = share.work, max(share.work + work, 0)
        self._work += share.work - before
        self._ranked_work += (share.work**2 - before**2) / share.weight

    def note_refusal(self, caller: Caller | None, work_s: float, now: float, keeps_place: bool) -> None:
        work = self._scaled(work_s, now)
        self._share(caller).refused_work += work
        if keeps_place:
            self._place_kept_until[caller] = now + tuning.KEEPS_PLACE_S

    def _share(self, caller: Caller | None) -> Share:
        return self._shares.get(caller) or self._shares.setdefault(caller, Share(caller.weight if caller else 1))

    def _scaled(self, work_s: float, now: float) -> float:
        if now - self._epoch > MAX_EXPONENT * tuning.SHARE_MEMORY_S:
            fading, self._epoch = math.exp((self._epoch - now) / tuning.SHARE_MEMORY_S), now
            faded = {
                caller: Share(share.weight, share.work * fading, share.refused_work * fading)
                for caller, share in self._shares.items()
            }
            self._shares = {caller: share for caller, share in faded.items() if share.work + share.refused_work > 1e-6}
            self._work = sum(share.work for share in self._shares.values())
            self._ranked_work = sum(share.work * share.rank for share in self._shares.values())
        return work_s * math.exp((now - self._epoch) / tuning.SHARE_MEMORY_S)


class FairQueue:
    """Waiting tickets, grouped by caller. Iteration gives the oldest first."""

    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._all: dict[Ticket, None] = {}
        self._by_caller: dict[Caller | None, dict[Ticket, None]] = {}

    def __len__(self) -> int:
        return len(self._all)

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._all

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self._all)

    def add(self, ticket: Ticket) -> None:
        self._all[ticket] = self._by_caller.setdefault(ticket.demand.caller, {})[ticket] = None

    def remove(self, ticket: Ticket) -> None:
        own = self._by_caller[ticket.demand.caller]
        del self._all[ticket], own[ticket]
        if not own:
            del self._by_caller[ticket.demand.caller]

    def callers(self) -> list[Caller | None]:
        """Returns the waiting callers in the order in which they are served."""
        return sorted(self._by_caller, key=self._shares.rank)

    def of(self, caller: Caller | None) -> Iterator[Ticket]:
        return iter(self._by_caller.get(caller, ()))

    def is_ahead_of(self, caller: Caller | None, others: Iterable[Caller | None] = ()) -> bool:
        """Returns whether a waiting caller, or one of `others`, goes before `caller`.

        A caller under its share never has to yield.
        """
        shares = self._shares
        rank = shares.rank(caller)
        return not shares.is_under_share(caller) and any(
            shares.rank(other) < rank for other in chain(self._by_caller, others)
        )
