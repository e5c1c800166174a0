"""The model list and its prices as marketplaces read them, and fallback between models."""

import json
from pathlib import Path

import jsonschema
import pytest

from router.protocol import ModelSpec, Price
from tests.router.conftest import bearer, chat, key
from tests.wire import capture, whole

SCHEMA = Path(__file__).parents[3] / "shared/data/openrouter-provider-schema.json"
PRICE = Price(120_000_000, 37_500_000, 10_000_000_000)
ANSWER = whole(b'{"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}')


@pytest.fixture
async def feed(rig):
    await rig.serve(
        ModelSpec("m", context_length=8192, price=PRICE, hub_id="org/m", tools=True),
        ModelSpec("loading", listed=False, placed=True),
        ModelSpec("waits", listed=False),
        *(ModelSpec(task, task, price=Price(0, 0, 0)) for task in ("embed", "rerank")),
    )
    await rig.allow(key("a"), public_catalog=True)
    return (await rig.get("/openrouter/models")).json["data"]


async def test_both_marketplaces_get_the_same_price_in_their_own_units(rig, feed):
    assert (await rig.get("/v1/models/m")).json["pricing"] == {"input": 0.12, "cached_input": 0.0375, "output": 10}
    sides = (*feed[0]["input_modalities"], *feed[0]["output_modalities"])
    prices = {price["type"]: price["cost_usd"] for side in sides for price in side["pricing"]}
    assert prices == {"prompt": "0.00000012", "cached_prompt": "0.0000000375", "completion": "0.00001"}
    assert [each["id"] for each in feed] == ["m", "loading", "embed", "rerank"]
    assert (await rig.ask(chat())).status == 401


@pytest.mark.skipif(not SCHEMA.exists(), reason="OpenRouter's schema is not beside the project")
def test_the_feed_validates_against_openrouters_schema(feed):
    schema = json.loads(SCHEMA.read_text()) | {"$ref": "#/components/schemas/ModelDocumentV2"}
    validator = jsonschema.Draft202012Validator(schema)
    assert [error.message for document in feed for error in validator.iter_errors(document)] == []
    assert not validator.is_valid(feed[0] | {"object": "model"})


async def test_the_next_model_that_the_key_may_use_answers_at_its_own_price(rig):
    await rig.serve(
        ModelSpec("m", fallbacks=("barred", "full", "spare"), price=Price(1, 1, 1)),
        ModelSpec("barred"),
        ModelSpec("full", replicas=(rig.a,)),
        ModelSpec("größe", aliases=("spare",), replicas=(rig.b,), price=PRICE),
    )
    await rig.allow(key("a", models=("m", "full", "spare")))
    client, call = await rig.send(chat(), headers=bearer("a"))
    call.send(capture("error_queue_full"))
    (await rig.call()).send(ANSWER)
    headers = (await client.response()).headers
    assert (headers["x-pool-model"], headers["x-pool-replica"]) == ("gr%C3%B6%C3%9Fe", "GPU-b")
    (record,) = await rig.records()
    assert (record.model, record.fell_back_from, record.cost_nano, record.id) == (
        "größe",
        "m",
        10_120,
        headers["inference-id"],
    )


async def test_where_all_refuse_the_caller_hears_the_first_refusal_and_a_bad_request_does_not_fall_back(rig):
    await rig.serve(
        ModelSpec("m", fallbacks=("n",)),
        ModelSpec("n", replicas=(rig.a,), fallbacks=("o",)),
        ModelSpec("o", replicas=(rig.b,)),
    )
    refused = await rig.relay(chat(), capture("error_context_too_long_stream"))
    assert (refused.status, "x-pool-model" in refused.headers) == (503, False)
    assert (await rig.relay(chat(model="n"), capture("error_context_too_long_stream"))).status == 400
    assert [(each.model, each.outcome) for each in await rig.records(2)] == [("m", "unavailable"), ("n", "invalid")]
    assert rig.calls.empty()
