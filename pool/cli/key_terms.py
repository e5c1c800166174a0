"""The options of `pool keys create` and `pool keys set`."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import ValidationError
from typer import Argument, Option

from pool.cli.common import Json
from pool.errors import UsageError
from pool.store.key_terms import MAX_RATE, MAX_USD, Form, Terms

_TERMS = {  # by the name of the option
    **{name: name for name in ("rpm", "tpm", "concurrency", "weight", "tier")},
    "model": "models",
    "budget": "budget_usd",
    "credit": "credit_usd",
    "expires": "expires_at",
    "always-usage": "always_usage",
}

F = TypeVar("F", bound=Form)
Name = Annotated[str, Argument(help="The key's name, such as acme, by which the ledger knows it.")]


@dataclass(frozen=True)
class CreateOptions:
    name: Name
    models: Annotated[
        list[str] | None,
        Option("--model", "--models", metavar="NAME", help="A model that it may use; repeat it, or use commas."),
    ] = None
    rpm: Annotated[int | None, Option(metavar="N", min=1, max=MAX_RATE, help="Requests a minute.")] = None
    tpm: Annotated[int | None, Option(metavar="N", min=1, max=MAX_RATE, help="Tokens a minute, in and out.")] = None
    concurrency: Annotated[int | None, Option(metavar="N", min=1, max=MAX_RATE, help="Requests at once.")] = None
    budget: Annotated[
        float | None,
        Option(metavar="USD", min=0, max=MAX_USD, help="The most that it may spend in a calendar month (UTC)."),
    ] = None
    credit: Annotated[
        float | None,
        Option(
            metavar="USD",
            min=0,
            max=MAX_USD,
            help="Make it prepaid, and set its balance. `pool keys credit` adds to a balance.",
        ),
    ] = None
    expires: Annotated[
        str | None, Option(metavar="WHEN", help="When it stops working, such as 30d, 12h or 2027-03-01T12:00 (UTC).")
    ] = None
    weight: Annotated[
        float | None,
        Option(metavar="W", min=0.01, max=1000, help="Its share under overload, against other keys. A new key has 1."),
    ] = None
    tier: Annotated[str | None, Option(metavar="standard|flex", help="flex waits for room, instead of a 429.")] = None
    always_usage: Annotated[bool, Option("--always-usage", help="End every stream with usage, for OpenRouter.")] = False
    as_json: Json = False

    def terms(self) -> Terms:
        return checked(Terms, self._given())

    def _given(self) -> dict[str, Any]:
        models = [each for given in self.models or () for each in given.split(",")]
        options = vars(self) | {"model": models or None, "always-usage": self.always_usage or None}
        return {term: options[option] for option, term in _TERMS.items() if options[option] is not None}


@dataclass(frozen=True)
class SetOptions(CreateOptions):
    clear: Annotated[
        list[str] | None,
        Option(metavar="OPTION", help="A setting to remove, such as rpm or budget. It may be repeated."),
    ] = None

    def _given(self) -> dict[str, Any]:
        if unknown := set(self.clear or ()) - _TERMS.keys():
            raise UsageError(f"--clear {unknown.pop()!r} is not an option. Use one of {', '.join(_TERMS)}.")
        return {_TERMS[each]: None for each in self.clear or ()} | super()._given()


def checked(form: type[F], fields: dict[str, Any]) -> F:
    """Returns the filled form. A mistake is reported under the name that it has on the command line."""
    try:
        return form.model_validate(fields)
    except ValidationError as error:
        mistake = error.errors()[0]
        name = next((option for option, term in _TERMS.items() if term == mistake["loc"][0]), mistake["loc"][0])
        subject = "USD" if name == "usd" else f"--{name}"
        raise UsageError(f"{subject}: {mistake['msg'].removeprefix('Value error, ')}.") from None
