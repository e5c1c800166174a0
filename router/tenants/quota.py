"""Enforces each key's limits: its budget, its credit, its concurrency, and its requests and tokens a minute."""

import math

from router import errors
from router.admission.ticket import Caller
from router.protocol import ANYONE, Access, KeySpec, Outcome
from router.tenants.bucket import Bucket
from router.tenants.headers import Levels

SETTLED_S = 10.0  # by then, the control plane has every charge that it will ever get

_REFUNDED_OUTCOMES = (Outcome.LIMITED, Outcome.REFUSED, Outcome.UNAVAILABLE, Outcome.FAILED)


class Quota:
    """A key's limits, and how much of each the key has used."""

    def __init__(self, spec: KeySpec, now: float) -> None:
        self.in_flight = 0
        self.spent_nano = self.spent_ever_nano = 0  # in this month, and in all
        self.credit_limit_nano: int | None = None  # the limit on the second of those sums
        self.reserved_nano = 0  # the expected cost of its open requests
        self.charged_at = -math.inf
        self.requests: Bucket | None = None
        self.tokens: Bucket | None = None
        self.configure(spec, now)

    def configure(self, spec: KeySpec, now: float) -> None:
        self.spec = spec
        self.caller = Caller(spec.name, spec.weight) if spec.digest else None
        self.requests = _bucket(self.requests, spec.rpm, now)
        self.tokens = _bucket(self.tokens, spec.tpm, now)

    @property
    def is_full(self) -> bool:
        """Whether the key has as many requests open as it may."""
        return 0 < (self.spec.concurrency or 0) <= self.in_flight

    @property
    def credit_left_nano(self) -> float:
        return math.inf if self.credit_limit_nano is None else self.credit_limit_nano - self.spent_ever_nano

    def take_request(self, month_ends_at: float, date: float, now: float) -> None:
        """Counts a new request against the requests a minute, or raises the 429 of the first limit that it is over."""
        spec = self.spec
        if self.credit_left_nano <= 0:
            raise errors.out_of_credit()
        if spec.budget_nano is not None and self.spent_nano >= spec.budget_nano:
            raise errors.over_budget(spec.budget_nano, month_ends_at, date)
        if self.is_full:
            raise errors.over_quota(b"concurrency", f"{spec.concurrency:,} requests at once", 1)
        if self.requests and (wait_s := self.requests.take(1, now)):
            raise errors.over_quota(b"rpm", f"{spec.rpm:,} requests a minute", wait_s)

    def levels(self, refunded_requests: int = 0, refunded_tokens: float = 0) -> Levels:
        requests, tokens = self.requests, self.tokens
        return (
            requests.level + refunded_requests if requests else None,
            tokens.level + refunded_tokens if tokens else None,
        )

    def save(self, now: float) -> tuple[Levels, int]:
        for bucket in filter(None, (self.requests, self.tokens)):
            bucket.adjust(0, now)
        return self.levels(), self.spent_nano

    def restore(self, levels: Levels, spent_nano: int, saved_at: float) -> None:
        self.spent_nano, self.charged_at = max(self.spent_nano, spent_nano), saved_at
        for bucket, level in zip((self.requests, self.tokens), levels, strict=True):
            if bucket and level is not None:
                bucket.level, bucket.refilled_at = min(level, bucket.per_minute), saved_at


class Quotas:
    """Holds a quota for each live key."""

    def __init__(self) -> None:
        self.access = Access()
        self.anyone = Quota(ANYONE, 0)
        self.by_digest: dict[str, Quota] = {}

    def apply(self, access: Access, now: float) -> None:
        """Takes the keys and spending that the control plane sent. A key that remains keeps its counters."""
        before, self.access = self.access, access
        if access.known_keys != before.known_keys:
            known, self.by_digest = self.by_digest, {}
            for spec in access.known_keys:
                self.by_digest[spec.digest] = known.get(spec.digest) or Quota(spec, now)
                self.by_digest[spec.digest].configure(spec, now)
        for quota in self.by_digest.values():
            credit = access.credit.get(quota.spec.name)
            quota.credit_limit_nano = credit.limit_nano if credit else None
            if now >= quota.charged_at + SETTLED_S:  # a charge that was lost with a worker must not count for ever
                quota.spent_nano = quota.spent_ever_nano = 0
            elif access.month_ends_at > before.month_ends_at:  # an earlier month means that the clock was set back
                quota.spent_nano = 0
            # The control plane's sums lag behind this authority's counts, but include batches and earlier authorities.
            quota.spent_nano = max(quota.spent_nano, access.spent_nano.get(quota.spec.name, 0))
            quota.spent_ever_nano = max(quota.spent_ever_nano, credit.spent_nano if credit else 0)

    def find(self, digest: str, is_line: bool, now: float) -> Quota | None:
        """Returns None for a key that was revoked after its worker had accepted it.

        A line of a batch gets a quota with no limits. The batch runner keeps it within the key's money.
        """
        quota = self.by_digest.get(digest, self.anyone if self.access.keys is None else None)
        return (
            Quota(KeySpec(quota.spec.name, quota.spec.digest, weight=quota.spec.weight), now)
            if quota and is_line
            else quota
        )


class Permit:
    """One request's share of its key's limits. Its holder calls `settle` once."""

    def __init__(self, quota: Quota) -> None:
        quota.in_flight += 1
        self.key, self.caller = quota.spec.name, quota.caller
        self.needs_tokens = quota.tokens is not None
        self.needs_credit = quota.credit_limit_nano is not None
        self.quota = quota
        self._has_slot = True
        self._reserved_tokens, self._reserved_nano = 0.0, 0

    def reserve_credit(self, cost_nano: int) -> None:
        """Sets the expected cost aside, or raises a 429. Thousands of open requests could overdraw a key by far."""
        quota = self.quota
        others_nano = quota.reserved_nano - self._reserved_nano
        if others_nano and others_nano + cost_nano > quota.credit_left_nano:
            raise errors.credit_reserved()
        quota.reserved_nano, self._reserved_nano = others_nano + cost_nano, cost_nano

    def take_tokens(self, expected: float, now: float) -> None:
        """Reserves the request's estimated tokens, or raises a 429."""
        if bucket := self.quota.tokens:
            if wait_s := bucket.take(expected, now):
                raise errors.over_quota(b"tpm", f"{bucket.per_minute:,} tokens a minute", wait_s)
            self._reserved_tokens, self.needs_tokens = expected, False

    def levels_after_refund(self) -> Levels:
        return self.quota.levels(1, self._reserved_tokens)

    def free_slot(self) -> None:
        self.quota.in_flight -= self._has_slot
        self._has_slot = False

    def settle(self, outcome: Outcome, cost_nano: int, used_tokens: int | None, now: float) -> None:
        """Frees the request's slot, charges its cost, and replaces the token estimate with the real count."""
        quota = self.quota
        self.free_slot()
        quota.spent_nano += cost_nano
        quota.spent_ever_nano += cost_nano
        quota.reserved_nano -= self._reserved_nano
        quota.charged_at = now if cost_nano else quota.charged_at
        if quota.requests and outcome in _REFUNDED_OUTCOMES:
            quota.requests.adjust(-1, now)
        if quota.tokens and used_tokens is not None:
            quota.tokens.adjust(used_tokens - self._reserved_tokens, now)


def _bucket(old: Bucket | None, per_minute: int | None, now: float) -> Bucket | None:
    """Returns the bucket for a limit. An unchanged limit keeps its old bucket."""
    if per_minute is None:
        return None
    return old if old and old.per_minute == per_minute else Bucket(per_minute, now)
