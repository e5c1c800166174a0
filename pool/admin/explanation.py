"""Explains what happened to one request, for `pool why` and the admin API."""

import math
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
_POOL_ID = re.compile(r"(?:[a-z]+[-_]){0,2}([0-9a-f]{32})(?:-\w+)*")  # also within the id of a response or a result


class UnknownRequestError(PoolError):
    pass


def explained(reader: Ledger, given_id: str) -> Row:
    """Returns a request's row, with a sentence about each of its stages under `explanation`.

    The id is the pool's or the caller's own. A caller's retries may share one id, and then the newest is explained.
    """
    given_id = given_id.strip()
    pool_id, earlier = _POOL_ID.fullmatch(given_id.lower()), list[str]()
    row = reader.request(pool_id[1]) if pool_id else None
    if row is None and given_id.isascii() and (ids := reader.ids_for(given_id)):
        row, earlier = reader.request(ids[0]), ids[1:]
    if row is None:
        unlisted = "It may still be running, have had no valid key, or be older than ledger_days."
        if pool_id:
            raise UnknownRequestError(
                f"The ledger has no request {pool_id[1]}. {unlisted} POOL_STATE_DIR names the pool."
            )
        raise UsageError(
            f"No request in the ledger has that id. {unlisted} Give the response's x-request-id header, or the "
            "x-client-request-id or x-request-id header that the caller sent."
        )
    lines = *_explanation(row), ("Earlier ids", ", ".join(earlier))
    return row | {"explanation": {label.lower().replace(" ", "_"): text for label, text in lines if text}}


def _explanation(row: Row) -> Iterator[tuple[str, str | None]]:
    ended_at = datetime.fromtimestamp(row["ended_at"], UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    yield "Request", f"{row['route']}{' from ' + row['key'] if row['key'] else ''}, ended {ended_at}"
    yield "Outcome", _OUTCOMES[row["outcome"]] + (f" Its error was {row['code']}." if row["code"] else "")
    yield "Reason", row["reason"]
    yield "Missed", row["missed"] and "; and ".join(_miss(row, target) for target in row["missed"].split(","))
    yield "Likely cause", row["missed"] and _likely_cause(row)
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
        choice = f": {_CHOICES[row['choice']]}; it had {_others(row)}" if row["choice"] else ""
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
        tokens = f"{row['completion_tokens']:,} token{'s' * (row['completion_tokens'] != 1)}"
        got = f"none came, and the bill assumes {tokens}" if row["never_started"] else tokens
        yield "Answer", f"{got}, over {row['duration_s']:.3f} s in all; {cost}"
    yield "Trace", row["trace_id"]
    yield "Client id", row["client_request_id"]


def _miss(row: Row, target: str) -> str:
    if row["ttft_target_s"] is None:  # An earlier format of the ledger did not keep the targets.
        return _TARGETS[target]
    if target == "ttft":
        return f"{_TARGETS[target]}, {row['ttft_target_s']:g} s: {_first_token(row)}"
    pace = max(row["completion_tokens"] - 1, 0) / max(row["duration_s"] - row["ttft_s"], 0.001)
    got = f"it got about {pace:.1f}" if row["completion_tokens"] else "it was behind when it failed"
    return f"{_TARGETS[target]}, {row['pace_target']:g} tokens/s: {got}"


def _likely_cause(row: Row) -> str:
    """Names the stage that best accounts for a miss."""
    if row["lost_replica"]:
        return f"{row['lost_replica']} failed or stalled, and the request had to move to another replica"
    engine = f"the engine on {row['replica']}"
    beside = f", beside {_others(row)}" if row["beside"] else ", although it had no other request"
    if "ttft" not in row["missed"]:
        return f"{engine} stalled or decoded slowly{beside}"
    if not row["replica"] or (row["queue_s"] or 0) > row["ttft_s"] / 2:
        if row["protected"]:
            return "no replica had room, and a later turn of a conversation waits for room instead of being refused"
        return "it waited in the router, for room on a replica or for the router itself"
    if row["predicted_cached_tokens"] - row["cached_tokens"] > row["prompt_tokens"] / 2 > 0:
        return f"{engine} no longer had the prompt's prefix in its cache, and computed it again"
    if (row["predicted_ttft_s"] or 0) > (row["ttft_target_s"] or math.inf):
        why = "a later turn of a conversation is never refused" if row["protected"] else "happens with enforce = false"
        return f"the miss was predicted, but the request was admitted, as {why}"
    return f"{engine} stalled, or was much slower than predicted{beside}"


def _others(row: Row) -> str:
    return f"{row['beside']} other request{'s' * (row['beside'] != 1)}"


def _first_token(row: Row) -> str:
    if row["ttft_s"] is None:
        return "none came"
    return f"{'none came in ' if row['never_started'] else 'about ' * row['ttft_estimated']}{row['ttft_s']:.3f} s"
