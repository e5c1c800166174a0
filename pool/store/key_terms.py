"""The terms that an operator can give a key. The commands and the admin API both check them here."""

import re
import time
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from pool.config.values import AnyCase
from router.protocol import KeySpec
from router.units import nano_of, utc

MAX_MODELS = 1000
MAX_RATE = 10**12
MAX_USD = 10**9
MAX_OVERLAP_DAYS = 365

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_SPEC_FIELDS = {"budget_usd": "budget_nano", "tier": "flex"}  # where a term has another name in KeySpec


def _span_s(text: str) -> int | None:
    span = re.fullmatch(r"([0-9]{1,8}) ?([smhd])", text.strip().lower())
    return int(span[1]) * _UNITS_S[span[2]] if span else None


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if (seconds := 0 if value.strip() == "0" else _span_s(value)) is None:
        raise ValueError(f"{value[:100]!r} is not a duration. Use one such as 30m, 24h or 7d")
    if seconds > MAX_OVERLAP_DAYS * _UNITS_S["d"]:
        raise ValueError(f"the most is {MAX_OVERLAP_DAYS}d")
    return seconds


def _future_moment(value: object) -> float:
    try:
        if isinstance(value, int | float):
            moment = float(value)
        elif (span_s := _span_s(str(value))) is not None:
            moment = time.time() + span_s
        else:
            given = datetime.fromisoformat(str(value).strip().upper())
            moment = given.replace(tzinfo=given.tzinfo or UTC).timestamp()
        shown = utc(moment)
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"{str(value)[:100]!r} is not a time. Use 30d, 12h, 2027-03-01 or 2027-03-01T12:00") from None
    if moment <= time.time():
        raise ValueError(f"{shown} has passed. Give a later time, or revoke the key")
    return moment


def _model_names(names: list[str]) -> list[str]:
    if not names:
        raise ValueError("a key needs at least one model. Give null to allow all, or revoke the key")
    if len(names) > MAX_MODELS or not all(0 < len(each.strip()) <= 200 and each.isprintable() for each in names):
        raise ValueError(f"give up to {MAX_MODELS:,} names of models, none of them empty or over 200 characters")
    return list(dict.fromkeys(map(str.strip, names)))


def _also(name: str, other_name: str, default: float | None, description: str) -> Any:
    return Field(default, validation_alias=AliasChoices(name, other_name), description=description)


Rate = Annotated[int, Field(ge=1, le=MAX_RATE)]
Usd = Annotated[float, Field(ge=0, le=MAX_USD)]


class Form(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Terms(Form):
    """A term that is left out stays as it is, and null removes it."""

    models: Annotated[list[str], AfterValidator(_model_names)] | None = None
    rpm: Rate | None = None
    tpm: Rate | None = None
    concurrency: Rate | None = None
    weight: Annotated[float, Field(ge=0.01, le=1000)] | None = None
    tier: Annotated[Literal["standard", "flex"], AnyCase] | None = None
    always_usage: bool | None = None
    budget_usd: Usd | None = _also("budget_usd", "budget", None, "For each calendar month, in UTC.")
    credit_usd: Usd | None = _also("credit_usd", "credit", None, "Makes the key prepaid, and sets its balance.")
    expires_at: Annotated[float, BeforeValidator(_future_moment, json_schema_input_type=str | float)] | None = _also(
        "expires_at", "expires", None, "A time in UTC, a Unix time, or a duration from now such as 30d."
    )

    def given(self) -> dict[str, Any]:
        return self.model_dump(include=Terms.model_fields.keys() & self.model_fields_set)

    def for_spec(self) -> dict[str, Any]:
        """Returns the KeySpec fields for the terms that were given."""
        converted = {
            "models": tuple(self.models or ()),
            "budget_usd": None if self.budget_usd is None else nano_of(self.budget_usd),
            "tier": self.tier == "flex",
        }
        fields = {_SPEC_FIELDS.get(name, name): converted.get(name, value) for name, value in self.given().items()}
        fields.pop("credit_usd", None)
        return {name: getattr(KeySpec("", ""), name) if value is None else value for name, value in fields.items()}


class Rotation(Form):
    overlap: Annotated[
        float,
        Field(ge=0, le=MAX_OVERLAP_DAYS * _UNITS_S["d"]),
        BeforeValidator(_seconds, json_schema_input_type=str | float),
    ] = _also("overlap", "overlap_s", 0, "How long the old secret still works: seconds, or a duration such as 24h.")


class TopUp(Form):
    usd: Annotated[float, Field(ge=1e-9, le=MAX_USD)]
    id: Annotated[str, Field(min_length=1, max_length=200)] | None = Field(
        None, description="The payment's own id. A repeated id adds nothing."
    )
