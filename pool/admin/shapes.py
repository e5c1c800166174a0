"""The JSON of the admin API's answers, for its OpenAPI description. A test holds the real answers to these."""

from typing import Any, Literal, NotRequired, TypedDict

import msgspec
from fastapi import Response

from pool.control.operations.messages import OperationStatus
from pool.store.audit import Entry

REFERENCE = "#/components/schemas/{name}"

described: dict[type, None] = {}  # Every type that a route answers with.


class Key(TypedDict):
    name: str
    state: Literal["live", "expired", "revoked"]
    ends_with: str
    models: list[str] | None
    rpm: int | None
    tpm: int | None
    concurrency: int | None
    always_usage: bool
    tier: Literal["standard", "flex"]
    budget_usd: float | None
    expires_at: str | None
    weight: float
    created_at: str
    overlap_ends_at: str | None
    spent_usd: float
    credit_usd: float | None


class KeyWithSecret(Key):
    key: str


class CreditedKey(Key):
    added_usd: float


class KeyList(TypedDict):
    keys: list[Key]


class UsageRow(TypedDict):
    day: NotRequired[str]
    key: NotRequired[str | None]
    model: NotRequired[str | None]
    tier: NotRequired[Literal["standard", "flex", "batch"] | None]
    sla: NotRequired[Literal["met", "missed"] | None]
    requests: int
    refused: int
    failed: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nano_usd: int
    cost_usd: float


class Usage(TypedDict):
    rows: list[UsageRow]


class RequestRow(TypedDict):
    """The main fields of a request's row in the ledger."""

    id: str
    ended_at: float
    key: str
    model: str | None
    tier: Literal["standard", "flex", "batch"]
    outcome: str
    code: str | None
    met_sla: bool | None
    batch: str | None
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nano_usd: int
    explanation: dict[str, str]


class OperationList(TypedDict):
    operations: list[OperationStatus]


class Audit(TypedDict):
    entries: list[Entry]


class Problem(TypedDict):
    detail: str


def answers(kind: type, status: int = 200) -> dict[str, Any]:
    """Returns the arguments that tell FastAPI what a route answers."""
    described.update({kind: None, Problem: None})

    def content(each: type) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": {"$ref": REFERENCE.format(name=each.__name__)}}}}

    problem = content(Problem) | {"description": "The message names the cause."}
    return {"status_code": status, "responses": {status: content(kind), "4XX": problem, "5XX": problem}}


def json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, {"cache-control": "no-store"}, "application/json")
