"""Keys: who gets in, how much they may have, what they pay, and what they cannot learn of each other."""

import json

import pytest

from router.protocol import Credit, ModelSpec, Price, Usage
from router.questions import CostsOf, SpendingOf, Spent
from tests.router.conftest import bearer, chat, key
from tests.wire import DONE, END, STREAM_HEAD, chunk, delta, post, usage, whole

PRICE = Price(input=120_000_000, cached_input=37_500_000, output=300_000_000)


def answer(prompt=100, cached=0, completion=10):
    details = {"cached_tokens": cached}
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, "prompt_tokens_details": details}
    return whole(json.dumps({"choices": [], "usage": counts}).encode())


async def served(rig, name="a", **counts):
    return await rig.relay(chat(max_tokens=10), answer(**counts), headers=bearer(name))


@pytest.mark.parametrize(
    "headers", [bearer("a"), "x-api-key: a\r\n", "authorization: bearer   a \r\n", bearer("stale") + "x-api-key: a\r\n"]
)
async def test_a_key_is_taken_from_either_header_and_never_reaches_the_engine(rig, headers):
    await rig.allow(key("a"))
    _, call = await rig.send(chat(), headers=headers)
    assert not {"authorization", "x-api-key"} & set(call.request.headers)


@pytest.mark.parametrize(
    ("headers", "cause"), [("", "needs an API"), (bearer("x"), "unknown"), (bearer("old"), "expired")]
)
async def test_without_a_valid_key_only_health_answers(rig, headers, cause):
    await rig.allow(key("a"), key("old", expires_at=1))
    refusals = [await rig.ask(chat(), headers=headers), await rig.ask({}, path="/v1/billing", headers=headers)]
    refusals += [await rig.get(path, headers=headers) for path in ("/v1/models", "/v1/models/m", "/openrouter/models")]
    assert {(it.status, it.error["code"], cause in it.error["message"]) for it in refusals} == {
        (401, "invalid_api_key", True)
    }
    assert [(await rig.get(path)).status for path in ("/health", "/ready")] == [200, 200]


async def test_revoking_the_last_key_closes_the_pool_and_lets_its_request_finish(rig):
    await rig.allow(key("a"))
    client, call = await rig.send(chat(), headers=bearer("a"))
    await rig.allow()
    assert [(await rig.ask(chat(), headers=each)).status for each in (bearer("a"), "")] == [401, 401]
    call.send(answer())
    assert (await client.response()).status == 200


async def test_a_key_sees_and_uses_only_its_models(rig):
    await rig.serve(ModelSpec("m", aliases=("best",), replicas=(rig.a,)), ModelSpec("secret", replicas=(rig.b,)))
    await rig.allow(key("a", models=("best",)))
    assert (await served(rig)).status == 200
    assert [each["id"] for each in (await rig.get("/v1/models", headers=bearer("a"))).json["data"]] == ["m"]
    assert (await rig.ask(chat(model="secret"), headers=bearer("a"))).status == 403
    assert "secret" not in (await rig.ask(chat(model="secre"), headers=bearer("a"))).error["message"]


async def test_requests_a_minute_refill_evenly_and_survive_a_change_of_other_keys(rig):
    await rig.allow(key("a", rpm=2))
    assert [(await served(rig)).headers["x-ratelimit-remaining-requests"] for _ in range(2)] == ["1", "0"]
    await rig.allow(key("a", rpm=2), key("b"))
    refused = await rig.ask(chat(), headers=bearer("a"))
    assert (refused.status, refused.error["code"], refused.headers["retry-after"]) == (429, "rate_limit_exceeded", "30")
    assert (refused.headers["x-ratelimit-limit-requests"], refused.headers["x-ratelimit-reset-requests"]) == (
        "2",
        "60.000s",
    )
    assert (await served(rig, "b")).status == 200
    await rig.advance(30)
    assert (await served(rig)).status == 200


async def test_tokens_are_reserved_at_once_and_settled_by_the_engines_count(rig):
    await rig.allow(key("a", tpm=1000))
    client, call = await rig.send(chat("word " * 500), headers=bearer("a"))
    assert "1,000 tokens a minute" in (await rig.ask(chat("word " * 500), headers=bearer("a"))).error["message"]
    call.send(answer(prompt=1490))
    await client.response()
    refused = await rig.ask(chat(max_tokens=1), headers=bearer("a"))
    assert 30 < int(refused.headers["retry-after"]) < 34
    await rig.advance(34)
    assert (await served(rig)).status == 200


async def test_a_request_that_the_pool_refuses_costs_no_quota(rig):
    await rig.serve(ModelSpec("m"))
    await rig.allow(key("a", rpm=1, tpm=50, concurrency=1))
    for _ in range(3):
        headers = (refused := await rig.ask(chat(), headers=bearer("a"))).headers
        left = headers["x-ratelimit-remaining-requests"], headers["x-ratelimit-remaining-tokens"]
        assert (refused.status, *left) == (503, "1", "50")


async def test_a_client_that_leaves_frees_its_slot_and_pays_for_what_it_got(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=PRICE))
    await rig.allow(key("a", concurrency=1))
    client, call = await rig.send(chat(stream=True), headers=bearer("a"))
    call.begin(*[delta(content="x")] * 3)
    await client.head()
    assert "1 requests at once" in (await rig.ask(chat(), headers=bearer("a"))).error["message"]
    client.leave()
    limited, left = await rig.records(2)
    assert (limited.outcome, left.outcome, left.key) == ("limited", "abandoned", "a")
    assert (left.usage.completion_tokens, left.usage.estimated) == (3, True)
    assert left.cost_nano == 120 * left.usage.prompt_tokens + 900
    assert (await served(rig)).status == 200


async def test_the_price_is_that_of_the_cached_and_uncached_tokens_and_a_failure_is_free(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=PRICE))
    await rig.relay(chat(), answer(prompt=1000, cached=801, completion=7))
    await rig.relay(chat(stream=True), STREAM_HEAD + chunk(delta(content="x")) + END)
    paid, failed = await rig.records(2)
    assert (paid.usage, paid.cost_nano) == (Usage(1000, 801, 7), 199 * 120 + 30_038 + 7 * 300)
    assert (failed.outcome, failed.code, failed.cost_nano) == ("failed", "engine_failed", 0)


async def test_a_budget_stops_the_next_request_until_the_month_turns(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=PRICE))
    rig.authority.state.date = lambda: 400
    await rig.allow(key("a", budget_nano=20_000), month_ends_at=1000, spent_nano={"a": 5000})
    assert (await served(rig)).status == 200
    await rig.allow(key("a", budget_nano=20_000), month_ends_at=1000, spent_nano={"a": 5000})  # the ledger lags
    refused = await rig.ask(chat(), headers=bearer("a"))
    assert (refused.status, refused.headers["retry-after"], refused.headers["x-should-retry"]) == (429, "600", "false")
    assert "$0.00002 " in refused.error["message"]
    await rig.allow(key("a", budget_nano=20_000), month_ends_at=500)  # the clock was set back
    assert (await rig.ask(chat(), headers=bearer("a"))).status == 429
    await rig.allow(key("a", budget_nano=20_000), month_ends_at=2000)
    assert (await served(rig)).status == 200


async def test_keys_share_no_cache_whatever_salt_they_send(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a, rig.b)))
    await rig.allow(key("a"), key("b"))
    prompt = "word " * 1000
    own = (await rig.send(chat(prompt), headers=bearer("a")))[1].request.json["cache_salt"]
    for stolen in (None, own, key("a").digest):
        _, call = await rig.send(chat(prompt, cache_salt=stolen), headers=bearer("b"))
        assert call.request.json["cache_salt"] != own
    tickets = [
        ticket for candidate in rig.admission.fleet.candidates.values() for ticket in candidate.replica.prefilling
    ]
    assert [ticket.cached_blocks for ticket in tickets] == [0] * 4
    assert (await rig.send(chat(prompt), headers=bearer("a")))[1].request.json["cache_salt"] == own


async def test_a_key_sets_the_tier_and_usage_whatever_the_body_says(rig):
    await rig.allow(key("a", flex=True, always_usage=True))
    sent = delta(content="x") + usage(5, 1) + DONE
    body = chat(stream=True, service_tier="priority")
    response = await rig.relay(body, STREAM_HEAD + chunk(sent) + END, headers=bearer("a"))
    assert (response.headers["x-pool-tier"], response.body) == ("flex", sent)


async def test_billing_asks_the_ledger_in_the_keys_own_name(rig):
    await rig.allow(key("a"))
    client = await rig.connect(post({"requestIds": ["1", "2", "1"]}, "/v1/billing", bearer("a")))
    assert await rig.answer({"2": 7}) == CostsOf("a", ["1", "2"])
    assert (await client.response()).json == {"requests": [{"requestId": "2", "costNanoUsd": 7}]}
    for bad in ({}, {"requestIds": [1]}, {"requestIds": ["x"] * 10_001}):
        assert (await rig.ask(bad, path="/v1/billing", headers=bearer("a"))).status == 400


async def test_cors_is_off_until_an_origin_is_named_and_then_covers_errors_and_answers(rig):
    page = "origin: https://app.example\r\naccess-control-request-headers: authorization, x-stainless-os\r\n"
    assert "access-control-allow-origin" not in (await rig.get("/v1/chat/completions", "OPTIONS", page)).headers
    await rig.allow(key("a"), cors_origins=("https://app.example",))
    preflight = await (await rig.connect(f"OPTIONS /v1/messages HTTP/1.1\r\nhost: x\r\n{page}\r\n".encode())).head()
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (
        204,
        "authorization, x-stainless-os",
    )
    for response in (
        await rig.ask(chat(), headers=page),
        await rig.relay(chat(), answer(), headers=page + bearer("a")),
    ):
        assert response.headers["access-control-allow-origin"] == "https://app.example"
    assert "access-control-allow-origin" not in (await rig.get("/health", headers="origin: https://x\r\n")).headers


@pytest.mark.parametrize("keys", [None, (key("a"),)], ids=["open", "keyed"])
async def test_the_pools_own_key_is_always_known_and_never_falls_back(rig, keys):
    await rig.allow(keys=keys, own_key=key("own", falls_back=False))
    await rig.serve(ModelSpec("m", fallbacks=("spare",)), ModelSpec("spare", replicas=(rig.a,)))
    assert (await served(rig)).headers["x-pool-model"] == "spare"
    assert (await rig.ask(chat(), headers=bearer("own"))).status == 503
    assert [record.key for record in await rig.records(2)] == ["a" if keys else "", "own"]


@pytest.mark.parametrize(
    ("fields", "terms", "cost"), [({}, {}, 8), ({"service_tier": "flex"}, {}, 6), ({}, {"flex": True}, 6)]
)
async def test_the_discount_is_for_flex_that_the_request_or_its_key_asked_for(rig, fields, terms, cost):
    await rig.allow(key("a", **terms))
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=Price(10**6, 0, 10**6, flex_discount=0.25)))
    await rig.relay(
        chat(stream=True, **fields),
        STREAM_HEAD + chunk(delta(content="x") + usage(5, 3) + DONE) + END,
        headers=bearer("a"),
    )
    assert [record.cost_nano for record in await rig.records()] == [cost]


async def test_a_key_is_told_its_own_terms_and_which_limit_it_has_met(rig):
    keys = key("credit"), key("budget", budget_nano=5), key("rpm", rpm=1)
    await rig.allow(*keys, credit={"credit": Credit(9, 9)}, spent_nano={"budget": 5})
    await rig.ask({}, headers=bearer("rpm"))
    for name in ("credit", "budget", "rpm"):
        refusal = await rig.ask(chat(), headers=bearer(name))
        assert (refusal.status, refusal.headers["x-pool-limit"]) == (429, name)
        assert (
            ("not a rate limit" in refusal.error["message"]) == ("x-should-retry" in refusal.headers) == (name != "rpm")
        )
    client = await rig.connect(f"GET /v1/key HTTP/1.1\r\nhost: x\r\n{bearer('budget')}\r\n".encode())
    assert await rig.answer(Spent(2)) == SpendingOf("budget")
    assert (await client.response()).json["budget_left_usd"] == 3e-9


async def test_a_burst_cannot_overdraw_prepaid_credit_by_more_than_a_request(rig):
    await rig.allow(key("a"), credit={"a": Credit(250, 0)})
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=Price(0, 0, 10**6)))
    body = chat(max_tokens=100, ignore_eos=True)
    (first, call), _ = [await rig.send(body, headers=bearer("a")) for _ in range(2)]
    refusal = await rig.ask(body, headers=bearer("a"))
    assert (refusal.status, refusal.headers["x-pool-limit"], refusal.headers["retry-after"]) == (429, "reserved", "1")
    call.send(answer())
    await first.response()
    assert await rig.send(body, headers=bearer("a"))


async def test_a_charge_that_never_reached_the_ledger_stops_counting(rig):
    await rig.serve(ModelSpec("m", replicas=(rig.a,), price=Price(10**9, 0, 0)))
    await rig.allow(key("a"), credit={"a": Credit(1, 0)})
    await rig.relay(chat(), whole(b'{"choices": [], "usage": {"prompt_tokens": 1}}'), headers=bearer("a"))
    for wait_s, status in ((1, 429), (10, 400)):
        await rig.advance(wait_s)
        await rig.allow(key("a"), credit={"a": Credit(1, 0)})
        assert (await rig.ask({}, headers=bearer("a"))).status == status
