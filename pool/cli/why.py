"""`pool why`: explains what happened to one request."""

from pool.admin.explanation import explained
from pool.cli.common import refresh_pool, state_folder
from pool.cli.output import say, say_json
from pool.store import ledger


def explain(request_id: str, as_json: bool) -> None:
    refresh_pool()
    with ledger.reading(state_folder().ledger) as reader:
        row = explained(reader, request_id)
    if as_json:
        return say_json(row)
    say("\n".join(f"{name.replace('_', ' ').capitalize():<12} {text}" for name, text in row["explanation"].items()))
