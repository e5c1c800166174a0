"""`pool keys`."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Annotated, Any

import typer

from pool.cli.common import Json, known_models, refresh_pool, state_folder, with_options_of
from pool.cli.key_terms import CreateOptions, Name, SetOptions, checked
from pool.cli.output import say, say_json, say_table
from pool.domain.status import Status
from pool.domain.vllm_versions import SHARED_CACHE
from pool.errors import PoolError, UsageError, did_you_mean
from pool.store import ledger
from pool.store.audit import Actor
from pool.store.key_editor import KeyEditor
from pool.store.key_terms import Rotation, TopUp
from pool.store.spending import Spending, Sums
from router.units import dollars, nano_of

app = typer.Typer(
    help="Create, change, rotate, credit and revoke API keys. Changes take effect at once, and need no running pool.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Row = dict[str, Any]

_LIMITS = ("rpm", "tpm", "concurrency", "weight", "tier", "budget_usd", "spent_usd", "credit_usd")
_COLUMNS = ("name", "state", "ends_with", *_LIMITS, "expires_at", "overlap_ends_at", "models")
_UNCONFIRMED = "The change is stored, but the running pool has not confirmed it, so it may not be in force yet."


@app.command(help="Make a key, and show it once. From the first key on, every request needs one.")
@with_options_of(CreateOptions)
def create(name: str, as_json: bool, **given: Any) -> None:
    terms = CreateOptions(name, **given).terms()
    _give_secret((editor := _editor()).create(name, terms), as_json)
    if not as_json:
        first = " From now on, the pool refuses requests that have no key." if len(editor.all()) == 1 else ""
        say(f"This is the key of {name}. It is not stored, and cannot be shown again.{first}", aside=True)


@app.command("set", help="Change a key's settings. Those that you leave out stay.")
@with_options_of(SetOptions)
def change(name: str, as_json: bool, **given: Any) -> None:
    if not (terms := SetOptions(name, **given).terms()).given():
        raise UsageError("Give something to change, such as --rpm 600 or --clear budget.")
    if terms.credit_usd is not None:
        refresh_pool()  # A balance is set against all that has been spent by now.
    _warn(key := _editor().change(name, terms), refresh_pool(_UNCONFIRMED))
    say_json(key) if as_json else _say_keys([key])


@app.command()
def rotate(
    name: Name,
    overlap: Annotated[
        str, typer.Option(metavar="TIME", help="How long the old secret still works, such as 30m or 24h.")
    ] = "0s",
    as_json: Json = False,
) -> None:
    """Give a key a new secret, and show it once. Its settings, credit, files and stored responses stay."""
    _give_secret(key := _editor().rotate(name, checked(Rotation, {"overlap": overlap})), as_json)
    if not as_json:
        old = f"works until {key['overlap_ends_at']}" if key["overlap_ends_at"] else "is refused from now on"
        say(f"This is the new key of {name}. It cannot be shown again. The old one {old}.", aside=True)


@app.command()
def credit(
    name: Name,
    usd: Annotated[float, typer.Argument(help="The amount to add.")],
    payment: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The payment's own id. A repeated id adds nothing.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Add prepaid credit. From then on, the key is refused whenever its balance is used up."""
    top_up = checked(TopUp, {"usd": usd, "id": payment})
    refresh_pool()  # A first credit counts from all that has been spent by now.
    _warn(key := _editor().add_credit(name, top_up), refresh_pool(_UNCONFIRMED))
    if as_json:
        return say_json(key)
    balance = "" if key.get("credit_usd") is None else f" {name} has ${dollars(nano_of(key['credit_usd']))} left."
    say(
        ("The credit is added." if key["added_usd"] else "That id was already credited, so nothing is added.") + balance
    )


@app.command()
def revoke(name: Name, as_json: Json = False) -> None:
    """Refuse a key from now on, and cancel its batches. Its running requests finish, and its usage stays."""
    key = (editor := _editor()).revoke(name)
    refresh_pool(_UNCONFIRMED)
    if as_json:
        return say_json(key)
    is_last = all(each["state"] == "revoked" for each in editor.all())
    last = " No key is left, so the pool refuses everyone until `pool keys create`." if is_last else ""
    say(f"The key of {name} is revoked.{last}")


@app.command("list")
def show(as_json: Json = False) -> None:
    """Show each key's settings, spending this month, and credit."""
    status = refresh_pool()
    with ledger.reading(state_folder().ledger):  # Opening the ledger warns of any damage to it.
        sums = Spending(state_folder().ledger).sums()
    rows = _editor(lambda: sums).all()
    if as_json:
        say_json({"keys": rows})
    elif rows:
        _say_keys(rows)
    elif not (status and status.keys is not None):  # Otherwise a warning has said that the file is gone.
        say("There is no key, so the pool asks for none. `pool keys create NAME` makes one.")


def _stored_sums() -> Sums | None:
    with suppress(PoolError):
        return Spending(state_folder().ledger).sums()
    return None


def _editor(sums: Callable[[], Sums | None] = _stored_sums) -> KeyEditor:
    return KeyEditor(state_folder(), Actor.of_command(), cache(sums))  # A command reads the ledger once.


def _give_secret(key: Row, as_json: bool) -> None:
    try:
        _warn(key, refresh_pool(_UNCONFIRMED))
    finally:  # The secret can never be shown again, so it is printed even if the pool does not answer.
        say_json(key) if as_json else say(key["key"])


def _warn(key: Row, status: Status | None) -> None:
    for warning in (each for each in (status.model_warnings if status else ()) if SHARED_CACHE in each):
        say(warning, aside=True)
    if known := known_models(status):
        for name in (name for name in key["models"] or () if name not in known.owners):
            say(f"Warning: {known.where} has no model {name!r}.{did_you_mean(name, known.owners)}", aside=True)
        is_limited = key["budget_usd"] is not None or key.get("credit_usd") is not None
        if is_limited and (free := ", ".join(known.unpriced)):
            say(f"Warning: these have no price in {known.where}, so they use no budget or credit: {free}.", aside=True)


def _say_keys(rows: list[dict[str, Any]]) -> None:
    names = [name for name in _COLUMNS if any(row.get(name) is not None for row in rows)]
    say_table(
        [name.replace("_", " ").upper() for name in names], ([_cell(row[name]) for name in names] for row in rows)
    )


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    return ", ".join(value) if isinstance(value, tuple) else value
