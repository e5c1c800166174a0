"""A customer's whole life over HTTP alone, as a neocloud's own site would drive it."""

import json
from unittest.mock import ANY

import httpx
import jsonschema
import openai
import pytest

from tests.batches.conftest import CHAT, ended, line, results, submit
from tests.running import HELLO, Pool, eventually, stub_engine

PRICE = "price = { input = 0, output = 1000, flex_discount = 0.5 }"  # so that each answer here costs $0.002
SHORT = {"max_tokens": 2}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    catalog = '[pool]\nrouter_workers = 2\n[models.m]\nurls = ["{}"]\n'
    folder = tmp_path_factory.mktemp("customer")
    with stub_engine(folder) as (url, _), Pool(folder, catalog.format(url) + PRICE).up() as pool:
        pool.ops, pool.anyone = httpx.Client(base_url=pool.status()["ops_url"], timeout=30), pool.client()
        assert pool.ops.get("/admin/v1/keys", headers={"authorization": "Bearer"}).status_code == 401  # with no token
        yield pool


@pytest.fixture
def admin(pool):
    """Calls the admin API, and holds each answer to the API's own description."""
    headers = {"authorization": f"Bearer {json.loads(pool.do('admin-token', '--json'))['token']}"}
    description = pool.ops.get("/admin/v1/openapi.json", headers=headers).json()

    def call(method, route, body=None, status=200, query=None, **names):
        path, sent = f"/admin/v1{route}", headers | {"x-pool-actor": "site"}
        answer = pool.ops.request(method, path.format(**names), json=body, params=query, headers=sent)
        assert answer.status_code == status, answer.text
        responses = description["paths"][path][method.lower()]["responses"]
        schema = (responses.get(str(status)) or responses["4XX"])["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": description["components"]}).validate(answer.json())
        return answer.json()

    call.headers, call.paths = headers, description["paths"]
    return call


def ask(client, **fields):
    return client.chat.completions.create(model="m", messages=HELLO, **SHORT, **fields)


def own_key(client):
    return client.get("/key", cast_to=object)


def test_sign_up_credit_use_top_up_rotation_invoice_and_revocation(pool, admin):
    name = "acme/ü 1"
    new = admin("POST", "/keys", {"name": name, "rpm": 600, "budget_usd": 1, "credit_usd": 0})
    acme = pool.anyone.with_options(api_key=new["key"])
    admin("POST", "/keys", {"name": name}, status=409)

    def top_up(usd, payment):
        return admin("POST", "/keys/{name}/credit", {"usd": usd, "id": payment}, name=name)

    assert [(it["added_usd"], it["credit_usd"]) for it in (top_up(0.004, "p1"), top_up(0.004, "p1"))] == [
        (0.004, 0.004),
        (0, 0.004),
    ]
    first, _ = ask(acme), ask(acme)
    for use in (ask, lambda client: submit(client, [line(1)])):
        with pytest.raises(openai.RateLimitError, match=r"prepaid credit\. This is not a rate limit"):
            use(acme)
    assert own_key(acme) | {"name": name, "rpm": 600, "spent_usd": 0.004, "credit_usd": 0} == own_key(acme)

    top_up(0.01, "p2")
    ask(acme, service_tier="flex")
    batch = ended(acme, submit(acme, [line(n, **SHORT) for n in range(3)]))
    stored = acme.responses.create(model="m", input="Hi", max_output_tokens=2)

    rotated = acme.with_options(api_key=admin("POST", "/keys/{name}/rotate", {"overlap": "1h"}, name=name)["key"])
    assert own_key(acme) == own_key(rotated) and own_key(rotated)["credit_usd"] == 0.004
    newest = acme.with_options(api_key=admin("POST", "/keys/{name}/rotate", name=name)["key"])
    for old in (acme, rotated):
        with pytest.raises(openai.AuthenticationError):
            ask(old)
    assert len(results(newest, batch.output_file_id)) == 3 and newest.responses.retrieve(stored.id) == stored
    assert admin("PATCH", "/keys/{name}", {"budget_usd": 0.01, "rpm": None}, name=name)["rpm"] is None
    with pytest.raises(openai.RateLimitError, match=r"budget of \$0\.01 for this month\. This is not a rate limit"):
        ask(newest)

    invoice = admin("GET", "/usage", query={"key": name, "by": "tier,sla"})["rows"]
    paid = {(it["tier"], bool(it["sla"])): (it["requests"], it["cost_usd"]) for it in invoice if it["requests"]}
    assert paid == {("standard", True): (3, 0.006), ("flex", False): (1, 0.001), ("batch", False): (3, 0.003)}
    assert admin("GET", "/usage") == json.loads(pool.do("usage", "--json"))
    row = admin("GET", "/requests/{request_id}", request_id=first._request_id)
    assert (row["key"], row["cost_nano_usd"], row["met_sla"]) == (name, 2_000_000, row["missed"] is None)
    a_line = results(newest, batch.output_file_id)["0"]["id"]
    assert admin("GET", "/requests/{request_id}", request_id=a_line)["batch"] == batch.id

    assert admin("DELETE", "/keys/{name}", name=name) == admin("GET", "/keys/{name}", name=name) | {"state": "revoked"}
    with pytest.raises(openai.AuthenticationError):
        own_key(newest)
    admin("DELETE", "/keys/{name}", name=name, status=404)
    changes = admin("GET", "/audit", query={"subject": name})["entries"]
    assert [it["action"][4:] for it in changes] == ["create", "credit", "credit", "rotate", "rotate", "set", "revoke"]
    assert all(it["actor"] == "site" and it["via"].endswith("from 127.0.0.1") for it in changes)
    assert new["key"] not in json.dumps([changes, admin("GET", "/keys")])


def test_no_key_sees_what_another_has_not_even_a_later_key_of_the_same_name(pool, admin):
    def sign_up(name):
        return pool.anyone.with_options(api_key=admin("POST", "/keys", {"name": name})["key"])

    batch = ended(owner := sign_up("owner"), submit(owner, [line(1, **SHORT)]))
    stored, other = owner.responses.create(model="m", input="Hi", max_output_tokens=2), sign_up("other")
    assert own_key(other)["spent_usd"] == 0 < own_key(owner)["spent_usd"]
    assert other.post("/billing", body={"requestIds": [stored._request_id]}, cast_to=object) == {"requests": []}
    admin("DELETE", "/keys/{name}", name="owner")
    for it in (other, sign_up("owner")):
        assert not list(it.files.list()) and not list(it.batches.list())
        files = (it.files.retrieve, it.files.content, it.files.delete)
        for use, its_id in (
            *((use, file_id) for use in files for file_id in (batch.input_file_id, batch.output_file_id)),
            *((use, batch.id) for use in (it.batches.retrieve, it.batches.cancel)),
            *((use, stored.id) for use in (it.responses.retrieve, it.responses.delete, it.responses.input_items.list)),
        ):
            with pytest.raises(openai.NotFoundError):
                use(its_id)
        assert it.batches.create(input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h").errors
        for fields in ({"previous_response_id": stored.id}, {"input": [{"id": stored.output[0].id}]}):
            with pytest.raises(openai.BadRequestError, match="not found"):
                it.responses.create(model="m", **{"input": "Hi"} | fields)


def test_each_turn_finds_the_last_on_whichever_worker_and_no_prompt_reaches_the_disk(pool, admin):
    headers = {"authorization": f"Bearer {admin('POST', '/keys', {'name': 'agent'})['key']}", "connection": "close"}
    body = {"model": "m", "input": "a private marker", "max_output_tokens": 1}
    for _ in range(20):
        answer = pool.ops.post(f"{pool.anyone.base_url}responses", json=body, headers=headers).raise_for_status()
        body["previous_response_id"] = answer.json()["id"]
    files = [path for folder in (pool.state, pool.state / "run/") for path in folder.rglob("*") if path.is_file()]
    assert files and not [
        path for path in files if path.suffix not in (".py", ".pyc") and b"private marker" in path.read_bytes()
    ]


def test_no_admin_route_answers_without_the_token_or_for_another_origin(pool, admin):
    a_key = admin("POST", "/keys", {"name": "x"})["key"]
    routes = [(method, path) for path, methods in admin.paths.items() for method in methods]
    assert len(routes) > 12
    for method, path in (*routes, ("get", "/admin/v1/openapi.json"), ("options", "/admin/v1/keys")):
        path = path.replace("{name}", "x")
        for headers in ({}, {"authorization": f"Bearer {a_key}"}, {"authorization": "Bearer é".encode()}):
            assert pool.ops.request(method, path, headers=headers, content=b"{").status_code == 401
        foreign = pool.ops.request(method, path, headers=admin.headers | {"origin": "https://elsewhere.example"})
        assert foreign.status_code == 403 and "access-control-allow-origin" not in foreign.headers
    for method, path in (("get", "selftest-setup"), ("post", "stop"), ("post", "refresh")):
        assert pool.ops.request(method, f"/admin/v1/{path}", headers=admin.headers).status_code == 404
    assert {pool.ops.post(path).status_code for path in ("/", "/status", "/metrics")} == {405}
    assert pool.ops.get(f"{pool.anyone.base_url}../admin/v1/keys", headers=admin.headers).status_code == 404
    assert pool.ops.post("/admin/v1/keys", headers=admin.headers, content=bytes(2 << 20)).status_code == 413
    pool.do("admin-token", "--rotate")
    assert pool.ops.get("/admin/v1/keys", headers=admin.headers).status_code == 401


@pytest.mark.parametrize(
    "terms", [{"rpm": 0}, {"models": []}, {"name": ".."}, {"rmp": 5}, {"budget_usd": "5"}, {"expires_at": "2020-01-01"}]
)
def test_a_bad_term_is_named_and_makes_no_key(admin, terms):
    assert next(iter(terms)) in admin("POST", "/keys", {"name": "bad", **terms}, status=422)["detail"]
    admin("GET", "/keys/{name}", name="bad", status=404)


def test_a_field_in_the_url_is_refused_and_not_ignored(admin):
    assert "in the body" in admin("POST", "/operations", {"kind": "apply"}, 422, {"dry_run": True})["detail"]
    admin("POST", "/keys/{name}/rotate", None, 422, {"overlap": "24h"}, name="x")
    admin("GET", "/usage", None, 422, {"key": ["a", "b"]})


def test_an_operation_outlives_its_caller_and_is_recorded(pool, admin):
    with pool.ops.stream("POST", "/admin/v1/operations?follow=true", json={"kind": "apply"}, headers=admin.headers):
        pass
    (its_id,) = [it["id"] for it in admin("GET", "/operations")["operations"]]
    eventually(lambda: admin("GET", "/operations/{operation_id}", operation_id=its_id)["phase"] == "succeeded")
    changes = eventually(lambda: (found := admin("GET", "/audit", query={"subject": its_id})["entries"])[1:] and found)
    assert [(it["actor"], it["action"], it["details"]) for it in changes] == [
        ("admin", "operation.start", {"kind": "apply"}),
        ("admin", "operation.succeeded", ANY),
    ]
    assert admin("GET", "/status")["ready"]
