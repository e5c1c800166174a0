"""The options of `pool keys create` and `pool keys set`."""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument, Option

from pool.cli.common import Json
from pool.errors import UsageError
from router.protocol import KeySpec

MAX_MODELS = 1000
MAX_RATE = 10**12

_FIELDS = {  # option name -> KeySpec field
    **{name: name for name in ("rpm", "tpm", "concurrency", "weight")},
    "model": "models",
    "budget": "budget_nano",
    "expires": "expires_at",
    "tier": "flex",
    "always-usage": "always_usage",
}
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}

Name = Annotated[str, Argument(help="The name of the key's owner, as the ledger shows it.")]


@dataclass(frozen=True)
class Terms:
    name: Name
    models: Annotated[
        list[str] | None,
        Option("--model", "--models", metavar="NAME", help="A model that it may use; repeat it, or use commas."),
    ] = None
    rpm: Annotated[int | None, Option(metavar="N", min=1, max=MAX_RATE, help="Requests a minute.")] = None
    tpm: Annotated[int | None, Option(metavar="N", min=1, max=MAX_RATE, help="Tokens a minute, in and out.")] = None
    concurrency: Annotated[int | None, Option(metavar="N", min=1, max=MAX_RATE, help="Requests at once.")] = None
    budget: Annotated[float | None, Option(metavar="USD", min=0, max=10**9, help="For each month, in UTC.")] = None
    expires: Annotated[str | None, Option(metavar="WHEN", help="Such as 30d, 12h or 2027-03-01T12:00, in UTC.")] = None
    weight: Annotated[float | None, Option(metavar="W", min=0.01, max=1000, help="Its share under overload.")] = None
    tier: Annotated[str | None, Option(metavar="standard|flex", help="flex waits for room, instead of a 429.")] = None
    always_usage: Annotated[bool, Option("--always-usage", help="End every stream with usage, for OpenRouter.")] = False
    as_json: Json = False

    def for_spec(self) -> dict[str, Any]:
        """Returns the KeySpec fields for the options that were given."""
        if self.tier is not None and self.tier.lower() not in ("standard", "flex"):
            raise UsageError(f"--tier {self.tier!r} is not a tier. Use standard or flex.")
        names = tuple(dict.fromkeys(each.strip() for given in self.models or () for each in given.split(",")))
        if len(names) > MAX_MODELS or not all(each and each.isprintable() for each in names):
            raise UsageError(f"--model takes up to {MAX_MODELS:,} names of models, none of them empty.")
        terms = {
            **{name: getattr(self, name) for name in ("rpm", "tpm", "concurrency", "weight")},
            "models": names or None,
            "budget_nano": None if self.budget is None else round(self.budget * 1e9),
            "expires_at": None if self.expires is None else _moment(self.expires.strip()),
            "flex": None if self.tier is None else self.tier.lower() == "flex",
            "always_usage": self.always_usage or None,
        }
        return {name: value for name, value in terms.items() if value is not None}


@dataclass(frozen=True)
class NewTerms(Terms):
    clear: Annotated[list[str] | None, Option(metavar="OPTION", help="An option to drop, such as rpm.")] = None

    def for_spec(self) -> dict[str, Any]:
        if unknown := set(self.clear or ()) - _FIELDS.keys():
            raise UsageError(f"--clear {unknown.pop()!r} is not an option. Use one of {', '.join(_FIELDS)}.")
        defaults = KeySpec("", "")
        return {_FIELDS[each]: getattr(defaults, _FIELDS[each]) for each in self.clear or ()} | super().for_spec()


def utc(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _moment(text: str) -> float:
    try:
        if span := re.fullmatch(r"([0-9]{1,6}) ?([smhd])", text.lower()):
            moment = time.time() + int(span[1]) * _UNITS_S[span[2]]
        else:
            given = datetime.fromisoformat(text.upper())
            moment = given.replace(tzinfo=given.tzinfo or UTC).timestamp()
        shown = utc(moment)
    except (ValueError, OverflowError):
        raise UsageError(f"--expires {text!r} is not a time. Use 30d, 12h, 2027-03-01 or 2027-03-01T12:00.") from None
    if moment <= time.time():
        raise UsageError(f"--expires is {shown}, which has passed. Give a later time, or use `pool keys revoke`.")
    return moment
