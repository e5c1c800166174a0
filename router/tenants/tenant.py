"""Enforces one key's limits: its models, budget, concurrency, and requests and tokens a minute."""

from router import errors
from router.admission.ticket import Caller
from router.dialects.requests import Request
from router.protocol import KeySpec, ModelSpec, Outcome, Record
from router.tenants.bucket import Bucket

_REFUNDED_OUTCOMES = (Outcome.LIMITED, Outcome.REFUSED, Outcome.UNAVAILABLE, Outcome.FAILED)


class Tenant:
    """A key's limits, and how much of each the key has used."""

    def __init__(self, spec: KeySpec, now: float) -> None:
        self.in_flight = self.spent_nano = 0
        self.requests: Bucket | None = None
        self.tokens: Bucket | None = None
        self.configure(spec, now)

    def configure(self, spec: KeySpec, now: float) -> None:
        self.spec = spec
        self.caller = Caller(spec.name, spec.weight) if spec.digest else None
        self.requests = _bucket(self.requests, b"requests", spec.rpm, now)
        self.tokens = _bucket(self.tokens, b"tokens", spec.tpm, now)

    def may_use(self, model: ModelSpec) -> bool:
        allowed = self.spec.models
        return not allowed or model.name in allowed or any(alias in allowed for alias in model.aliases)

    def adopt(self, request: Request) -> None:
        """Applies the key's fair share, tier and usage setting to a request."""
        request.demand.caller = self.caller
        request.demand.flex |= self.spec.flex
        request.wants_usage |= self.spec.always_usage

    def header_lines(self) -> bytes:
        """Returns the x-ratelimit headers of a response."""
        return (self.requests.header_lines() if self.requests else b"") + (
            self.tokens.header_lines() if self.tokens else b""
        )


class Permit:
    """One request's share of its key's limits. Creating a permit may raise a 429; its holder calls `settle` once."""

    def __init__(self, tenant: Tenant, month_left_s: float, now: float) -> None:
        spec = tenant.spec
        if spec.budget_nano is not None and tenant.spent_nano >= spec.budget_nano:
            raise errors.over_budget(spec.budget_nano / 1e9, month_left_s)
        if spec.concurrency and tenant.in_flight >= spec.concurrency:
            raise errors.over_quota(f"{spec.concurrency:,} requests at once", 1)
        if tenant.requests and (wait_s := tenant.requests.take(1, now)):
            raise errors.over_quota(f"{spec.rpm:,} requests a minute", wait_s)
        tenant.in_flight += 1
        self._tenant = tenant
        self._reserved_tokens = 0.0

    def take_tokens(self, expected: float, now: float) -> None:
        """Reserves the request's estimated tokens, or raises a 429."""
        if bucket := self._tenant.tokens:
            if wait_s := bucket.take(expected, now):
                raise errors.over_quota(f"{bucket.per_minute:,} tokens a minute", wait_s)
            self._reserved_tokens = expected

    def settle(self, record: Record, now: float) -> None:
        """Frees the request's slot, charges its cost, and replaces the token estimate with the real count."""
        tenant, usage = self._tenant, record.usage
        tenant.in_flight -= 1
        tenant.spent_nano += record.cost_nano
        if tenant.requests and record.outcome in _REFUNDED_OUTCOMES:
            tenant.requests.adjust(-1, now)
        # If the client left before any usage was known, the engine still did work, so the estimate stays charged.
        keeps_estimate = (record.replica or record.slices) and record.outcome is Outcome.ABANDONED and not usage
        if tenant.tokens and not keeps_estimate:
            used_tokens = usage.prompt_tokens + usage.completion_tokens if usage else 0
            tenant.tokens.adjust(used_tokens - self._reserved_tokens, now)


def _bucket(old: Bucket | None, unit: bytes, per_minute: int | None, now: float) -> Bucket | None:
    """Returns the bucket for a limit. An unchanged limit keeps its old bucket."""
    if per_minute is None:
        return None
    return old if old and old.per_minute == per_minute else Bucket(unit, per_minute, now)
