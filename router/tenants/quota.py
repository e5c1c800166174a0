"""Enforces each key's limits: its budget, its concurrency, and its requests and tokens a minute."""

from router import errors
from router.admission.ticket import Caller
from router.protocol import ANYONE, Access, KeySpec, Outcome
from router.tenants.bucket import Bucket
from router.tenants.headers import Levels

_REFUNDED_OUTCOMES = (Outcome.LIMITED, Outcome.REFUSED, Outcome.UNAVAILABLE, Outcome.FAILED)


class Quota:
    """A key's limits, and how much of each the key has used."""

    def __init__(self, spec: KeySpec, now: float) -> None:
        self.in_flight = self.spent_nano = 0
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

    def take_request(self, month_left_s: float, now: float) -> None:
        """Counts a new request against the requests a minute, or raises the 429 of the first limit that it is over."""
        spec = self.spec
        if spec.budget_nano is not None and self.spent_nano >= spec.budget_nano:
            raise errors.over_budget(spec.budget_nano / 1e9, month_left_s)
        if self.is_full:
            raise errors.over_quota(f"{spec.concurrency:,} requests at once", 1)
        if self.requests and (wait_s := self.requests.take(1, now)):
            raise errors.over_quota(f"{spec.rpm:,} requests a minute", wait_s)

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
        self.spent_nano = max(self.spent_nano, spent_nano)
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
            # The control plane's sum lags behind this authority's count, but includes what earlier ones billed.
            # Only a later month resets the count. An earlier month means that the clock was set back.
            own = 0 if access.month_ends_at > before.month_ends_at else quota.spent_nano
            quota.spent_nano = max(own, access.spent_nano.get(quota.spec.name, 0))

    def find(self, digest: str) -> Quota | None:
        """Returns None for a key that was revoked after its worker had accepted it."""
        return self.by_digest.get(digest, self.anyone if self.access.keys is None else None)


class Permit:
    """One request's share of its key's limits. Its holder calls `settle` once."""

    def __init__(self, quota: Quota) -> None:
        quota.in_flight += 1
        self.key, self.caller = quota.spec.name, quota.caller
        self.needs_tokens = quota.tokens is not None
        self.quota = quota
        self._has_slot = True
        self._reserved_tokens = 0.0

    def take_tokens(self, expected: float, now: float) -> None:
        """Reserves the request's estimated tokens, or raises a 429."""
        if bucket := self.quota.tokens:
            if wait_s := bucket.take(expected, now):
                raise errors.over_quota(f"{bucket.per_minute:,} tokens a minute", wait_s)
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
        if quota.requests and outcome in _REFUNDED_OUTCOMES:
            quota.requests.adjust(-1, now)
        if quota.tokens and used_tokens is not None:
            quota.tokens.adjust(used_tokens - self._reserved_tokens, now)


def _bucket(old: Bucket | None, per_minute: int | None, now: float) -> Bucket | None:
    """Returns the bucket for a limit. An unchanged limit keeps its old bucket."""
    if per_minute is None:
        return None
    return old if old and old.per_minute == per_minute else Bucket(per_minute, now)
