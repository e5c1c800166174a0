"""The JSON of a key's terms and spending, as both its holder and the operator see it."""

from typing import Any

from router.protocol import KeySpec
from router.questions import Spent
from router.units import usd, utc


def describe_terms(key: KeySpec) -> dict[str, Any]:
    return {
        "models": key.models or None,
        **{name: getattr(key, name) for name in ("rpm", "tpm", "concurrency", "always_usage")},
        "tier": "flex" if key.flex else "standard",
        "budget_usd": usd(key.budget_nano),
        "expires_at": key.expires_at and utc(key.expires_at),
    }


def describe_spending(spent: Spent) -> dict[str, Any]:
    return {"spent_usd": usd(spent.month_nano), "credit_usd": usd(spent.credit_left_nano)}
