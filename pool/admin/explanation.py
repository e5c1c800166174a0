"""Explains what happened to one request, for `pool why` and the admin API."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from pool.errors import PoolError, UsageError
from pool.store.ledger import Ledger
from router.protocol import Choice, FlexReason, Outcome

Row = dict[str, Any]

_CHOICES = {
    Choice.ONLY: "it was the only replica that took requests",
    Choice.PREFIX: "it held more of the prompt's prefix than others did",
    Choice.LOAD: "it had the least work waiting, of the replicas with room",
    Choice.LOAD_OVER_PREFIX: "the replica that held more of the prompt's prefix was too busy",
}
_TIERS = {
    FlexReason.ASKED: "flex, as the request or its key asked",
    FlexReason.LONG: "flex, because its prompt could not start in time even on an idle replica",
}
_OUTCOMES = {
    Outcome.COMPLETED: "It was completed.",
    Outcome.ABANDONED: "Its client left, or stopped reading.",
    Outcome.INVALID: "It was rejected as invalid.",
    Outcome.LIMITED: "It was over its key's quota.",
    Outcome.REFUSED: "It was refused.",
    Outcome.UNAVAILABLE: "It found no replica.",
    Outcome.FAILED: "It failed.",
}
_TARGETS = {"ttft": "the target for the first token", "pace": "the target for the pace"}


class UnknownRequestError(PoolError):
    pass


def bare_id(text: str) -> str:
    """Returns the request id within the id of a response or of a batch's result."""
    if not (found := re.fullmatch(r"(?:[a-z]+[-_]){0,2}([0-9a-f]{32})(?:-\w+)*", text.strip().lower())):
        raise UsageError("That is not a request id. Use the 32 characters of the response's x-request-id header.")
    return found[1]


def explained(reader: Ledger, request_id: str) -> Row:
    """Returns the request's row, with a sentence about each of its stages under `explanation`."""
    if (row := reader.request(request_id)) is None:
        raise UnknownRequestError(
            f"The ledger has no request {request_id}. It may still be running, have had no valid key, or be older than "
            "ledger_days. POOL_STATE_DIR names the pool."
        )
    return row | {"explanation": {label.lower().replace(" ", "_"): text for label, text in _explanation(row) if text}}


def _explanation(row: Row) -> Iterator[tuple[str, str | None]]:
    ended_at = datetime.fromtimestamp(row["ended_at"], UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    yield "Request", f"{row['route']}{' from ' + row['key'] if row['key'] else ''}, ended {ended_at}"
    yield "Outcome", _OUTCOMES[row["outcome"]] + (f" Its error was {row['code']}." if row["code"] else "")
    yield "Reason", row["reason"]
    yield "Missed", row["missed"] and " and ".join(_TARGETS[target] for target in row["missed"].split(","))
    yield "Met", "the SLA" if row["met_sla"] else None
    why_not = "because its conversation was there" if row["protected"] else "which had no room or no replica"
    in_place = f", in place of {row['fell_back_from']}, {why_not}" if row["fell_back_from"] else ""
    yield "Model", row["model"] and row["model"] + in_place
    protected = "; protected, so admission could not refuse it" * row["protected"]
    yield "Conversation", row["conversation"] and f"turn {row['turn']} of {row['conversation']}{protected}"
    if row["replica"] or row["outcome"] == Outcome.REFUSED or row["never_started"] or row["slices"]:
        yield "Tier", f"a line of {row['batch']}" if row["batch"] else _TIERS.get(row["flex_because"], "standard")
        yield "Waited", f"{row['duration_s'] if row['queue_s'] is None else row['queue_s']:.3f} s in the router"
    if row["replica"]:
        others = f"{row['beside']} other request{'s' * (row['beside'] != 1)}"
        choice = f": {_CHOICES[row['choice']]}; it had {others}" if row["choice"] else ""
        yield "Went to", row["replica"] + choice
    yield (
        "Retried",
        row["lost_replica"] and f"after {row['lost_replica']} failed it, or its stream was moved from there",
    )
    if slices := row["slices"]:
        yield "Prefill", f"in {slices:,} slice{'s' * (slices > 1)}, while the request waited"
    if (predicted_s := row["predicted_ttft_s"]) is not None:
        yield "First token", f"{_first_token(row)}; {predicted_s:.3f} s was predicted"
    elif row["never_started"]:
        yield "First token", _first_token(row)
    if row["prompt_tokens"]:
        hit = f"{row['cached_tokens']:,} of {row['prompt_tokens']:,} prompt tokens"
        yield "Cache hit", f"{hit}; {row['predicted_cached_tokens']:,} were predicted"
        cost = f"${row['cost_nano_usd'] / 1e9:.9f}{', estimated' * row['estimated']}"
        yield "Answer", f"{row['completion_tokens']:,} tokens, over {row['duration_s']:.3f} s in all; {cost}"
    yield "Trace", row["trace_id"]


def _first_token(row: Row) -> str:
    if row["ttft_s"] is None:
        return "none came"
    return f"{'none came in ' if row['never_started'] else 'about ' * row['ttft_estimated']}{row['ttft_s']:.3f} s"
