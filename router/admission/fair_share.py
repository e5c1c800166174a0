"""Fair sharing between callers: the caller with the least recent replica time, relative to its weight, goes first.

A caller's rank is its recent work divided by its weight. The level is the mean rank, weighted by work. A caller is
under its share if its rank, counting refused work too, is clearly below the level.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from router.admission.ticket import Caller, Ticket

MEMORY_S = 30.0
MAX_EXPONENT = 30.0
CONTENDED_S = 15.0  # the model counts as contended for this long after a refusal
RECENTLY_REJECTED_S = 2.0  # a refused caller keeps its turn for this long, as if it were still waiting
UNDER_SHARE_BELOW = 0.8  # a fraction of the level
RESERVE_MEMORY_S = 120.0
RESERVE_MARGIN = 1.5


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
        self._rejected_at: dict[Caller | None, float] = {}  # when each caller was last refused
        self._epoch = self._refused_at = self._reserved_at = -math.inf
        self._work = self._ranked_work = 0.0  # the level is `_ranked_work / _work`
        self._reserve_s = 0.0

    def rank(self, caller: Caller | None) -> float:
        return share.rank if (share := self._shares.get(caller)) else 0

    @property
    def is_shared(self) -> bool:
        return len(self._shares) > 1

    def must_yield(self, caller: Caller | None, now: float) -> bool:
        return now < self._refused_at + CONTENDED_S and self.is_shared and not self.is_under_share(caller)

    def is_under_share(self, caller: Caller | None) -> bool:
        """Returns whether the caller asks for clearly less than the other callers get."""
        share = self._shares.get(caller)
        asked = (share.work + share.refused_work) / share.weight if share else 0
        return asked * self._work < UNDER_SHARE_BELOW * self._ranked_work

    def recently_rejected(self, now: float) -> list[Caller | None]:
        self._rejected_at = {caller: at for caller, at in self._rejected_at.items() if now < at + RECENTLY_REJECTED_S}
        return list(self._rejected_at)

    def reserve_s(self, now: float) -> float:
        """Returns the room to keep for callers under their share, based on the longest prompt that they sent lately."""
        return self._reserve_s * math.exp((self._reserved_at - now) / RESERVE_MEMORY_S)

    def note_prompt(self, caller: Caller | None, prefill_s: float, now: float) -> None:
        if RESERVE_MARGIN * prefill_s > self.reserve_s(now) and self.is_under_share(caller):
            self._reserve_s, self._reserved_at = RESERVE_MARGIN * prefill_s, now

    def charge(self, caller: Caller | None, work_s: float, now: float) -> None:
        work, share = self._scaled(work_s, now), self._share(caller)
        before, share.work = share.work, max(share.work + work, 0)
        self._work += share.work - before
        self._ranked_work += (share.work**2 - before**2) / share.weight

    def note_refusal(self, caller: Caller | None, work_s: float, now: float) -> None:
        work = self._scaled(work_s, now)
        self._share(caller).refused_work += work
        self._refused_at = self._rejected_at[caller] = now

    def _share(self, caller: Caller | None) -> Share:
        return self._shares.get(caller) or self._shares.setdefault(caller, Share(caller.weight if caller else 1))

    def _scaled(self, work_s: float, now: float) -> float:
        if now - self._epoch > MAX_EXPONENT * MEMORY_S:
            fading, self._epoch = math.exp((self._epoch - now) / MEMORY_S), now
            faded = {
                caller: Share(share.weight, share.work * fading, share.refused_work * fading)
                for caller, share in self._shares.items()
            }
            self._shares = {caller: share for caller, share in faded.items() if share.work + share.refused_work > 1e-6}
            self._work = sum(share.work for share in self._shares.values())
            self._ranked_work = sum(share.work * share.rank for share in self._shares.values())
        return work_s * math.exp((now - self._epoch) / MEMORY_S)


class FairQueue:
    """Waiting tickets, grouped by caller. Iteration gives the oldest first."""

    def __init__(self, shares: FairShares) -> None:
        self._shares = shares
        self._all: dict[Ticket, None] = {}
        self._by_caller: dict[Caller | None, dict[Ticket, None]] = {}

    def __len__(self) -> int:
        return len(self._all)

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
