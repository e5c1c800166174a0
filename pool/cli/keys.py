"""`pool keys`."""

import time
from contextlib import AbstractContextManager
from typing import Any

import typer
from msgspec.structs import replace

from pool.cli.common import Json, known_models, refresh_pool, state_folder, with_options_of
from pool.cli.key_terms import Name, NewTerms, Terms, utc
from pool.cli.output import say, say_json, say_table
from pool.domain.status import Status
from pool.domain.vllm_versions import SHARED_CACHE
from pool.errors import UsageError, did_you_mean
from pool.store import keys, ledger
from pool.store.keys import Key
from pool.store.spending import Spending
from router.protocol import KeySpec

app = typer.Typer(
    help="Create, change and revoke API keys. They take effect at once, and need no running pool.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


_LIMITS = ("rpm", "tpm", "concurrency", "weight")
_COLUMNS = ("name", "state", "ends_with", *_LIMITS, "tier", "budget_usd", "spent_usd", "expires_at", "models")
_UNCONFIRMED = "The change is stored, but the running pool has not confirmed it, so it may not be in force yet."


@app.command(help="Make a key, and show it once. From the first key on, every request needs one.")
@with_options_of(Terms)
def create(name: str, as_json: bool, **given: Any) -> None:
    terms = Terms(name, **given).for_spec()
    with _editing_keys() as stored:
        key, secret = stored.create(name, time.time())
        key.spec = replace(key.spec, **terms)
    try:
        _warn(key.spec, refresh_pool(_UNCONFIRMED))
    finally:  # The secret can never be shown again, so it is printed even if the pool does not answer.
        say_json(_describe(key) | {"key": secret}) if as_json else say(secret)
    if not as_json:
        first = " From now on, the pool refuses requests that have no key." if len(stored.keys) == 1 else ""
        say(f"This is the key of {name}. It is not stored, and cannot be shown again.{first}", aside=True)


@app.command("set", help="Change a key's settings. Those that you leave out stay.")
@with_options_of(NewTerms)
def change(name: str, as_json: bool, **given: Any) -> None:
    if not (terms := NewTerms(name, **given).for_spec()):
        raise UsageError("Give something to change, such as --rpm 600 or --clear budget.")
    with _editing_keys() as stored:
        key = stored.find(name)
        key.spec = replace(key.spec, **terms)
    _warn(key.spec, refresh_pool(_UNCONFIRMED))
    if as_json:
        return say_json(_describe(key))
    _say_keys([_describe(key)])


@app.command()
def revoke(name: Name, as_json: Json = False) -> None:
    """Refuse a key from now on. Its running requests finish, and its usage stays in the ledger."""
    with _editing_keys() as stored:
        (key := stored.find(name)).revoked_at = time.time()
    refresh_pool(_UNCONFIRMED)
    if as_json:
        return say_json(_describe(key))
    last = "" if stored.live else " No key is left, so the pool refuses everyone until `pool keys create`."
    say(f"The key of {name} is revoked.{last}")


@app.command("list")
def show(as_json: Json = False) -> None:
    """Show each key's settings, and what it has spent in this month."""
    status = refresh_pool()
    with ledger.reading(state_folder().ledger):  # Opening the ledger warns of any damage to it.
        spent = Spending(state_folder().ledger).this_month()
    stored = keys.load(state_folder().keys).keys
    rows = [_describe(key) | {"spent_usd": spent.get(key.spec.name, 0) / 1e9} for key in stored]
    if as_json:
        say_json({"keys": rows})
    elif rows:
        _say_keys(rows)
    elif not (status and status.keys is not None):  # Otherwise a warning has said that the file is gone.
        say("There is no key, so the pool asks for none. `pool keys create NAME` makes one.")


def _editing_keys() -> AbstractContextManager[keys.Keys]:
    state_folder().require_own()
    return keys.editing(state_folder().keys)


def _warn(spec: KeySpec, status: Status | None) -> None:
    for warning in (each for each in (status.model_warnings if status else ()) if SHARED_CACHE in each):
        say(warning, aside=True)
    if known := known_models(status):
        for name in (name for name in spec.models if name not in known.owners):
            say(f"Warning: {known.where} has no model {name!r}.{did_you_mean(name, known.owners)}", aside=True)
        if spec.budget_nano is not None and (free := ", ".join(known.unpriced)):
            say(f"Warning: these have no price in {known.where}, so they cost nothing of a budget: {free}.", aside=True)


def _describe(key: Key) -> dict[str, Any]:
    spec = key.spec
    has_expired = spec.expires_at is not None and spec.expires_at <= time.time()
    return {
        "name": spec.name,
        "state": "revoked" if key.revoked_at else "expired" if has_expired else "live",
        "ends_with": key.ends_with,
        "models": spec.models or None,
        **{name: getattr(spec, name) for name in (*_LIMITS, "always_usage")},
        "tier": "flex" if spec.flex else "standard",
        "budget_usd": None if spec.budget_nano is None else spec.budget_nano / 1e9,
        "created_at": utc(key.created_at),
        "expires_at": spec.expires_at and utc(spec.expires_at),
    }


def _say_keys(rows: list[dict[str, Any]]) -> None:
    names = [name for name in _COLUMNS if any(row.get(name) is not None for row in rows)]
    say_table(
        [name.replace("_", " ").upper() for name in names], ([_cell(row[name]) for name in names] for row in rows)
    )


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9f}".rstrip("0").rstrip(".")
    return ", ".join(value) if isinstance(value, tuple) else value
