"""Converts money and dates to and from the forms in which people write them."""

from datetime import UTC, datetime


def nano_of(usd: float) -> int:
    return round(usd * 1e9)


def dollars(nano: int) -> str:
    return f"{nano / 1e9:,.9f}".rstrip("0").rstrip(".")


def usd(nano: int | None) -> float | None:
    return None if nano is None else nano / 1e9


def utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
